//! The host's description of a pipeline, and the plan that is made from it.

mod quantized;

use cubecl::prelude::*;
use wavetile_layout::atom::OUT_OF_RANGE;

use super::{
    PipelineArg, Schedule, Tiling,
    argument::{MapsLaunch, SharedLaunch, ViewsLaunch},
    form::{Design, Form, Path, Sources, has_whole_vectors},
    groups::{GroupsLaunch, Slots},
    scales::Coded,
};
use crate::{
    EpilogueArg, EpilogueSpec, Error, Family, Format, Operand, Plan, Product, Target, TensorView,
    blocks::epilogue::{check_indices, count_groups},
    lds::Boxes,
    quant::QuantizedTensor,
};

/// Workgroups that run together cover this many rows of the result, so that they share B in the cache.
const BAND: usize = 2048;
/// The LDS that an epilogue's reductions may take.
const REDUCTIONS: usize = 8 << 10;
/// The most stages. Each has barriers of its own.
const MOST_STAGES: usize = 32;

/// The operands of a [`Pipeline`](crate::Pipeline), with its tiling and its schedule.
///
/// A is `[.., M, K]` and B is `[.., K, N]`, in any float formats and with any strides. An operand
/// without the result's batch axes is broadcast over the batch. If the epilogue is
/// [gated](EpilogueSpec::gated), B has the gate's columns and then those of `up`.
#[derive(Clone, Debug)]
#[must_use]
pub struct PipelineSpec {
    operands: [TensorView; 2],
    /// The quantised tensors, for those of `operands` that are codes.
    quantized: [Option<QuantizedTensor>; 2],
    offsets: Option<TensorView>,
    indices: Option<TensorView>,
    tiling: Option<Tiling>,
    schedule: Schedule,
    reserved: usize,
}

impl PipelineSpec {
    /// A pipeline for the product of `a` and `b`, with [the default tiling](Self::usual_tiling).
    pub fn new(a: &TensorView, b: &TensorView) -> Self {
        PipelineSpec {
            operands: [a.clone(), b.clone()],
            quantized: [None, None],
            offsets: None,
            indices: None,
            tiling: None,
            schedule: Schedule::default(),
            reserved: 0,
        }
    }

    /// Divides the rows of A and of the result into groups. Each group has its own matrix in B,
    /// which is then `[groups, K, N]`. `offsets` is a vector of integers: the first row of each
    /// group, and then the end of the last group.
    ///
    /// Groups may have any size, including zero, and the host never reads the offsets. Rows that
    /// are in no group are not written. Offsets that do not ascend give wrong rows, but touch
    /// nothing outside a tensor.
    pub fn grouped(self, offsets: &TensorView) -> Self {
        PipelineSpec {
            offsets: Some(offsets.clone()),
            ..self
        }
    }

    /// Computes row `n` of the result from row `indices[n]` of A. The result has one row for each
    /// index. An index out of range, such as -1, gives a row of zeros. Tensor copies cannot gather,
    /// so all the waves copy.
    pub fn gathered(self, indices: &TensorView) -> Self {
        PipelineSpec {
            indices: Some(indices.clone()),
            ..self
        }
    }

    /// Uses `tiling` instead of the default.
    pub fn tiled(self, tiling: Tiling) -> Self {
        PipelineSpec {
            tiling: Some(tiling),
            ..self
        }
    }

    /// Uses `schedule` instead of the default.
    pub fn scheduled(self, schedule: Schedule) -> Self {
        PipelineSpec { schedule, ..self }
    }

    /// Leaves `bytes` of LDS free for your own use. The epilogue may take all the rest.
    pub fn reserving(self, bytes: usize) -> Self {
        PipelineSpec {
            reserved: bytes,
            ..self
        }
    }

    /// The tiling that the pipeline uses unless you [set one](Self::tiled).
    ///
    /// It is [`Tiling::new`] if the result has enough tiles for half the CUs, and the rest of the
    /// kernel fits in the remaining LDS and registers. Otherwise it is [`Tiling::compact`].
    pub fn usual_tiling(&self, target: &Target, epilogue: &EpilogueSpec) -> Tiling {
        // All quantised formats take the same tiling, so fp8 stands for them here.
        let (multiplied, mut formats) = (self.formats(), self.formats());
        if let Some(side) = self.quantized.iter().rposition(Option::is_some) {
            formats[side] = Format::E4m3;
            formats[1 - side] = if multiplied[1 - side].bits() < 16 {
                Format::Bf16
            } else {
                multiplied[1 - side]
            };
        }
        let [large, mut compact] = [Tiling::new, Tiling::compact].map(|it| it(target, formats));
        compact.depth = self.mx_depth(target).unwrap_or(compact.depth);
        if epilogue.halves() > 1 {
            return compact.for_gate(Product::instruction_for(target, multiplied));
        }
        if large == compact {
            return large;
        }
        let mut tiles = epilogue.lengths().unwrap_or_default();
        for (length, side) in tiles.iter_mut().rev().zip(large.tile.iter().rev()) {
            *length = length.div_ceil(*side);
        }
        let is_busy =
            tiles.into_iter().fold(2, usize::saturating_mul) >= target.compute_units.unwrap_or(0);
        let stages = large.stages * (large.tile[0] + large.tile[1]) * Boxes::LINE;
        let others = self
            .reserved
            .saturating_add(usize::from(epilogue.reduces()) * REDUCTIONS);
        let has_lds = stages.saturating_add(others) <= target.lds_limit;
        match is_busy && has_lds && self.spares_registers(target, epilogue) {
            true => large,
            false => compact,
        }
    }

    /// Whether the copies and the epilogue fit in the registers that AMD's large tile leaves free.
    /// They do not if an operand is realigned or widened, if an operand is transposed on RDNA, if
    /// addresses have 64 bits, or if the rows are grouped or gathered.
    fn spares_registers(&self, target: &Target, epilogue: &EpilogueSpec) -> bool {
        let operands = self.operands.each_ref();
        let formats = operands.map(TensorView::format);
        let is_along_k = |it: Operand| operands[it.index()].runs_along() == it.k_axis();
        let is_rdna = target.family().is_some_and(Family::is_rdna);
        let is_near = |it: &TensorView| it.descriptor().span() * it.format().bytes() < OUT_OF_RANGE;
        !self.chooses_rows()
            && self.quantized.iter().all(Option::is_none)
            && has_whole_vectors(operands)
            && Product::instruction_for(target, formats).formats == formats
            && (!is_rdna || Operand::BOTH.into_iter().all(is_along_k))
            && epilogue.only_tensor().is_some_and(is_near)
            && operands.into_iter().all(is_near)
    }

    /// A and B as they are stored in memory.
    pub fn operands(&self) -> &[TensorView; 2] {
        &self.operands
    }

    fn chooses_rows(&self) -> bool {
        self.offsets.is_some() || self.indices.is_some()
    }

    /// Checks that the operands' lengths give a [product of `lengths`](EpilogueSpec::product_lengths),
    /// and returns K.
    pub fn check_lengths(&self, lengths: &[usize]) -> Result<usize, Error> {
        let Some((batch, &[m, n])) = lengths.split_last_chunk() else {
            return Err(Error::Lengths {
                what: "result",
                found: lengths.to_vec(),
                expected: [&[1], lengths].concat(),
            });
        };
        let ([a, b], [stored, k]) = (&self.operands, self.operands[0].matrix_lengths());
        let rows = match &self.indices {
            Some(indices) => {
                let (what, expected) = ("vector of A's indices", vec![m]);
                let found = vec![check_indices(what, indices)?];
                if found != expected {
                    return Err(Error::Lengths {
                        what,
                        found,
                        expected,
                    });
                }
                stored
            }
            None => m,
        };
        a.check_shared_by("operand A", &[batch, &[rows, k]].concat())?;
        match &self.offsets {
            Some(offsets) => {
                let groups = count_groups(offsets, lengths)?;
                b.check_shared_by("operand B, with a matrix for each group,", &[groups, k, n])?;
            }
            None => b.check_shared_by("operand B", &[batch, &[k, n]].concat())?,
        }
        Ok(k)
    }

    /// Makes the plan of a kernel that finishes its tiles with `epilogue`. Also returns the
    /// arguments for the kernel's [`Pipeline`](crate::Pipeline) and [`Epilogue`](crate::Epilogue)
    /// parameters. You can bind more tensors to the plan, but it has its grid already.
    ///
    /// With split-K, the epilogue must do nothing except store the partial sums to one f32 tensor
    /// of `[parts, .., M, N]`. `wavetile_kernels::sum_parts` then adds the parts.
    pub fn plan(
        &self,
        client: &Client,
        epilogue: &EpilogueSpec,
    ) -> Result<(Plan, PipelineArg, EpilogueArg), Error> {
        let grouped = self.offsets.as_ref().map(|it| epilogue.clone().grouped(it));
        let epilogue = grouped.as_ref().unwrap_or(epilogue);
        let lengths = epilogue.lengths()?;
        let Schedule {
            parts,
            resident,
            mut cluster,
        } = self.schedule;
        let target = Target::of(client)?;
        let tiling = match self.tiling {
            Some(tiling) => tiling,
            None => self.usual_tiling(&target, epilogue),
        };
        self.check(&target, tiling, epilogue, &lengths)?;
        let k = self.check_lengths(&epilogue.product_lengths()?[usize::from(parts > 1)..])?;
        let Tiling {
            waves,
            depth,
            stages,
            ..
        } = tiling;
        let tile = [tiling.tile[0], tiling.tile[1] / epilogue.halves()];
        let mut plan = Plan::new(client, tile, waves[0].saturating_mul(waves[1]))?;
        if tiling.depth > 0 {
            self.check_quantized(tiling, tile[1])?;
        }
        // If one tile spans the axis, the other workgroup of a cluster has no tile, but would still
        // store scales for whole rows or columns.
        let matrix = [2, 1].map(|from_end| lengths[lengths.len() - from_end]);
        if (0..2).any(|axis| cluster[axis] > 1 && matrix[axis] <= tile[axis]) {
            cluster = [1; 2];
        }
        let ([a, b], up) = self.halved(epilogue)?;
        let sources = Sources {
            operands: [&a, &b],
            up: up.as_ref(),
            is_grouped: self.offsets.is_some(),
            is_gathered: self.indices.is_some(),
            multiplied: self.formats(),
            coded: Operand::BOTH.map(|operand| {
                let block = self.quantized[operand.index()].as_ref()?.scheme().block();
                Some(Coded {
                    block: block.lengths()[operand.k_axis().index()],
                    is_reordered: self.is_reordered(operand),
                })
            }),
            are_mx: self.are_mx(),
        };
        let design = Design::of(&plan, tiling, sources, epilogue.row_format())?;
        let (left, right, up) = match design.is_swapped {
            true => (
                b.transpose()?,
                a.transpose()?,
                up.map(|it| it.transpose()).transpose()?,
            ),
            false => (a, b, up),
        };
        let side_of_b = 1 - design.side_of_a();

        let (mut views, mut maps, mut resident) = (None, None, resident);
        if let Path::Copies(boxes) = design.path {
            plan = plan.with_producers(*resident.get_or_insert(1), cluster)?;
            let mut are_shared = [cluster[1] > 1, cluster[0] > 1];
            are_shared.rotate_left(design.is_swapped.into());
            let mut map = |tensor: &TensorView, side: usize| {
                plan.tensor_map(tensor, boxes[side], are_shared[side])
            };
            let (left, right) = (map(&left, 0)?, map(&right, 1)?);
            let up = up.map(|it| map(&it, side_of_b)).transpose()?;
            maps = Some(MapsLaunch::new(left, right, up.into()));
        } else {
            cluster = [1; 2];
            let mut view = |tensor: &TensorView, side| {
                plan.input_in_tiles(tensor, design.copier(side).shape())
            };
            let (left, right) = (view(&left, 0)?, view(&right, 1)?);
            let up = up.map(|it| view(&it, side_of_b)).transpose()?;
            let indices = self
                .indices
                .as_ref()
                .map(|it| plan.indices(it))
                .transpose()?;
            views = Some(ViewsLaunch::new(left, right, up.into(), indices.into()));
        }
        let scales = self.scales(&mut plan, &design)?;
        let lds = plan.lds_block(design.stage_bytes() * stages)?;
        let slots = Slots {
            shape: [0, 1].map(|axis| tile[axis] * cluster[axis]),
            band: (BAND / tile[0].max(128) / cluster[0]).max(1),
            is_persistent: resident.is_some(),
        };
        let (mut groups, mut covered) = (None, lengths);
        if let Some(offsets) = &self.offsets {
            covered = slots.grid(matrix, count_groups(offsets, &covered)?).into();
            let across = matrix[1].div_ceil(slots.shape[1]);
            groups = Some(GroupsLaunch::new(
                plan.indices(offsets)?,
                matrix[0],
                across,
                slots,
            ));
        }
        let grid = match resident {
            Some(resident) => plan.persistent_grid(covered, slots.band, resident)?,
            None => plan.grid_in_bands(covered, slots.band)?,
        };
        // If `c` is the output, a kernel may load what it has stored, and streamed stores do not
        // allow that.
        let may_stream = maps.is_some() && !design.is_swapped && !epilogue.is_in_place();
        let mut blocks = epilogue.computed_blocks(tile);
        let mut epilogue = plan.epilogue(epilogue)?;
        // Reserve the LDS for the blocks' amaxes first. Streamed stores take only what is left.
        let reserve = |block| {
            plan.reserve_reduction(&design.accumulators(), block)
                .is_ok()
        };
        if may_stream && blocks.all(reserve) {
            let spare = plan.spare_lds().saturating_sub(self.reserved);
            epilogue.stream(&mut plan, spare);
        }

        let steps = k.div_ceil(depth).max(1);
        let in_part = steps.div_ceil(parts);
        let holds_all = views.is_some() && in_part <= stages;
        let mut sides = [matrix[0], matrix[1], k]
            .into_iter()
            .zip([tile[0], tile[1], depth]);
        let is_ragged =
            self.chooses_rows() || sides.any(|(length, side)| !length.is_multiple_of(side));
        let form = Form {
            design,
            holds_all,
            has_passes: target.family().is_some_and(Family::is_amd) && is_ragged && !holds_all,
            is_split: parts > 1,
            is_persistent: resident.is_some(),
            chooses_rows: self.chooses_rows(),
            cluster: cluster[0] * cluster[1],
        };
        let shared = SharedLaunch::new(
            views.into(),
            maps.into(),
            lds,
            grid,
            groups.into(),
            scales,
            steps,
            in_part,
            form,
        );
        Ok((plan.without_further_grids(), PipelineArg(shared), epilogue))
    }

    /// A and B, and `None`. If the epilogue is gated: A and the gate's half of B, and the `up` half.
    fn halved(
        &self,
        epilogue: &EpilogueSpec,
    ) -> Result<([TensorView; 2], Option<TensorView>), Error> {
        let [a, b] = self.operands.clone();
        if epilogue.halves() == 1 {
            return Ok(([a, b], None));
        }
        let (axis, half) = (b.descriptor().rank() - 1, b.matrix_lengths()[1] / 2);
        Ok((
            [a, b.slice(axis, 0..half)?],
            Some(b.slice(axis, half..2 * half)?),
        ))
    }

    /// Checks the rules that `Plan`, `Product` and `Staging` do not check themselves.
    fn check(
        &self,
        target: &Target,
        tiling: Tiling,
        epilogue: &EpilogueSpec,
        lengths: &[usize],
    ) -> Result<(), Error> {
        let Schedule {
            parts,
            resident,
            cluster,
        } = self.schedule;
        let least = Tiling::least_stages(target);
        let reason = if !(least..=MOST_STAGES).contains(&tiling.stages) {
            let stages = if least == 1 { "stage" } else { "stages" };
            format!(
                "{tiling:?} needs at least {least} {stages} on this device, and at most {MOST_STAGES}"
            )
        } else if parts == 0 {
            "a schedule has at least one part of K".into()
        } else if resident == Some(0) {
            "a persistent schedule keeps at least one resident workgroup on each CU".into()
        } else if !matches!(cluster, [1, 1] | [2, 1] | [1, 2]) {
            format!("a cluster has one workgroup or two, not {cluster:?}")
        } else if parts > 1 && (self.offsets.is_some() || epilogue.halves() > 1) {
            format!(
                "K cannot be split into {parts} parts for rows in groups or for a gate; use one part"
            )
        } else if !tiling.tile[1].is_multiple_of(epilogue.halves()) {
            format!(
                "{tiling:?} needs an even number of columns, half for the gate and half for `up`"
            )
        } else if parts > 1
            && !(epilogue.only_stores_sums() && lengths.len() > 2 && lengths[0] == parts)
        {
            format!(
                "with K in {parts} parts, the epilogue may only store to one f32 tensor of \
                 [{parts}, .., M, N], and this one's result is {lengths:?}; apply the other terms \
                 with `sum_parts`"
            )
        } else {
            return Ok(());
        };
        Err(Error::Tiling { reason })
    }
}
