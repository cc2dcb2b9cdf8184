//! The tunings that suit a problem, and the choice among them.

use std::cell::RefCell;

use cubecl_common::hash::{StableHash, StableHasher};
use cubecl_environment::collections::HashMap;
use wavetile::{
    Arch, Error, Operand, Schedule, Tiling, WIDEST_ACCESS, isa::GroupInstruction, lds::Boxes,
};

use super::{Problem, SCALE_BLOCK, Tuning, parts, rows::Row, source::Source, workspace};

/// The bytes of a CU's LDS that the stages leave for the epilogue, in a kernel with producers.
const EPILOGUE_LDS: usize = 19 << 10;
/// The most rows in a tile, if the hardware computes the transposed product and A has block scales.
const MOST_SCALED_ROWS: usize = 64;

/// The most problems whose choice a thread remembers.
const REMEMBERED: usize = 4096;

thread_local! {
    /// The best candidate of each recent problem, since a search takes longer than a launch.
    static CHOSEN: RefCell<HashMap<StableHash, Option<Tuning>>> = RefCell::default();
}

impl Problem<'_> {
    /// The candidate with the best estimate, among those that need at most `room` bytes of workspace.
    pub fn best(&self, room: usize) -> Result<Tuning, Error> {
        let best = CHOSEN.with_borrow_mut(|chosen| {
            if chosen.len() >= REMEMBERED {
                chosen.clear();
            }
            let search = || self.estimates(room, false).first().map(|it| it.1);
            *chosen.entry(self.key(room)).or_insert_with(search)
        });
        let best = best.filter(|it| self.suits_epilogue(it));
        best.or_else(|| self.ranked(room).first().copied())
            .ok_or_else(|| Error::Tiling {
                reason: "no tiling of the GEMM both fits this device and suits the blocks of the \
                     output's scales; use smaller blocks whose sides are powers of two, such as \
                     1x128, or store the result unscaled and call `quantize`"
                    .into(),
            })
    }

    /// All the candidates that need at most `room` bytes of workspace, with the best first.
    pub fn ranked(&self, room: usize) -> Vec<Tuning> {
        let suitable = |is_last_resort| {
            let all = self
                .estimates(room, is_last_resort)
                .into_iter()
                .map(|it| it.1);
            Vec::from_iter(all.filter(|it| self.suits_epilogue(it)))
        };
        let usual = suitable(false);
        if usual.is_empty() {
            suitable(true)
        } else {
            usual
        }
    }

    fn suits_epilogue(&self, tuning: &Tuning) -> bool {
        self.epilogue.check_tile(self.stored_tile(tuning)).is_ok()
    }

    /// The tile of the kernel that has the epilogue.
    pub fn stored_tile(&self, tuning: &Tuning) -> [usize; 2] {
        match tuning.schedule.parts {
            1 => self.result_tile(tuning.tiling),
            _ => parts::tile_for(self.epilogue),
        }
    }

    /// The rows and columns of the result that a tile of sums gives.
    fn result_tile(&self, Tiling { tile, .. }: Tiling) -> [usize; 2] {
        [tile[0], tile[1] / self.epilogue.halves()]
    }

    /// A hash of all that [`estimates`](Self::estimates) depends on.
    fn key(&self, room: usize) -> StableHash {
        let operands = self.pipeline.operands().each_ref().map(|it| {
            let along = it.runs_along();
            (
                it.format(),
                along,
                it.line_alignment(along),
                it.descriptor().elements(),
            )
        });
        let epilogue = (
            self.result_size,
            self.epilogue.activation_function(),
            self.epilogue.tile_multiple(),
            self.epilogue.reduces(),
            self.epilogue.halves(),
        );
        let lengths = (&self.lengths, self.depth, self.groups, self.is_gathered);
        StableHasher::hash_one(&(
            self.target,
            operands,
            lengths,
            (
                self.is_block_scaled,
                self.has_row_scales,
                self.blocks,
                Operand::BOTH.map(|it| self.pipeline.is_reordered(it)),
                self.most_sums(),
                self.pipeline.mx_depth(&self.target),
            ),
            epilogue,
            room,
        ))
    }

    /// The candidates with their estimated times, fastest first. The epilogue may still refuse
    /// their tiles.
    fn estimates(&self, room: usize, is_last_resort: bool) -> Vec<(f32, Tuning)> {
        let (mut all, mut multiple) = (Vec::<(f32, Tuning)>::new(), self.epilogue.tile_multiple());
        multiple[1] = multiple[1].saturating_mul(self.epilogue.halves());
        // The epilogue divides a tile among lanes by halving it, which would cut a block that is
        // not a power of two.
        if !multiple.into_iter().all(usize::is_power_of_two) {
            return all;
        }
        for mut source in self.sources(room > 0) {
            source.has_producers &= !is_last_resort;
            for &row in self.rows(source, is_last_resort) {
                let Some(tuning) = self.tuning(source, row, multiple) else {
                    continue;
                };
                for parts in self.splits(&tuning, row.4, room > 0 && self.can_split()) {
                    for cluster in self.clusters(source, tuning.tiling) {
                        let schedule = Schedule {
                            parts,
                            cluster,
                            ..tuning.schedule
                        };
                        let tuning = Tuning { schedule, ..tuning };
                        if workspace::needed(self, &tuning) <= room
                            && all.iter().all(|it| it.1 != tuning)
                        {
                            all.push((self.estimate(source, &tuning, row.4), tuning));
                        }
                    }
                }
            }
        }
        all.sort_by(|a, b| a.0.total_cmp(&b.0));
        all
    }

    fn can_split(&self) -> bool {
        self.groups.is_none() && self.epilogue.halves() == 1
    }

    /// Whether the product uses `wgmma`, for which four waves work together.
    pub fn has_warpgroups(&self) -> bool {
        self.instruction
            .arch
            .is_some_and(GroupInstruction::exists_on)
    }

    /// Whether the product uses one of AMD's matrix instructions.
    pub fn is_amd(&self) -> bool {
        self.instruction.arch.is_some_and(Arch::is_amd)
    }

    /// The tuning for one `row` of a table of tilings, if it can launch. It has no split-K and no cluster.
    fn tuning(&self, source: Source, row: Row, multiple: [usize; 2]) -> Option<Tuning> {
        let (mut tile, mut waves, bytes, stages, resident) = row;
        let (target, instruction) = (&self.target, self.instruction);
        let size = instruction.formats[0]
            .bytes()
            .max(instruction.formats[1].bytes());
        let mx_depth = self.pipeline.mx_depth(target);
        let depth = (mx_depth.filter(|_| source.has_codes == [true; 2])).unwrap_or(bytes / size);
        let in_lds = |side: usize| match source.has_producers || source.has_codes[side] {
            true => source.bits[side],
            false => 8 * size,
        };
        // `wgmma` takes only its first operand through registers.
        let second = usize::from(waves[0] > 1);
        if self.has_warpgroups()
            && source.is_aligned
            && !source.is_direct[second]
            && source.is_direct[1 - second]
        {
            tile.reverse();
            waves.reverse();
        }
        if self.epilogue.halves() > 1 {
            Tiling { tile, waves, .. } = Tiling {
                tile,
                waves,
                depth,
                stages,
            }
            .for_gate(instruction);
        }
        if source.has_producers {
            self.suits_copies(source, tile, waves, depth, multiple)
                .then_some(())?;
        } else {
            tile = [0, 1].map(|axis| {
                let least = tile[axis].max(instruction.shape[axis] * waves[axis]);
                num_integer::lcm(least, multiple[axis])
            });
        }
        let is_amd = self.is_amd();
        // The rest is left for the epilogue.
        let room = match source.has_producers {
            true => target.lds_limit / resident - EPILOGUE_LDS / resident,
            false if is_amd && !self.epilogue.reduces() => target.lds_limit,
            false => target.lds_limit / 8 * 7,
        };
        // An operand that is contiguous along M or N is padded to a power of two in LDS.
        let padded = |side: usize| {
            if source.along_k[side] {
                tile[side]
            } else {
                tile[side].next_power_of_two()
            }
        };
        let [a, b] = [0, 1].map(|side| padded(side).saturating_mul(in_lds(side)));
        let step = a.saturating_add(b).div_ceil(8);
        // Registers hold one further step, so more than two stages help only direct loads.
        let least = Tiling::least_stages(target);
        let stages = match is_amd {
            true => (target.lds_limit / resident / depth / step)
                .min(stages)
                .clamp(least, least + 1),
            false => stages,
        };
        let tuning = Tuning {
            tiling: Tiling {
                tile,
                waves,
                depth,
                stages: stages.min(room / depth / step),
            },
            schedule: Schedule {
                resident: source.has_producers.then_some(resident),
                ..Schedule::default()
            },
            repacks: source.repacks,
        };
        // Where the product is transposed, a lane needs the block scale of one row in four.
        let has_registers = !self.has_row_scales || waves[0] > 1 || tile[0] <= MOST_SCALED_ROWS;
        let launches = has_registers
            && waves[0] * waves[1] * target.wave_size <= target.max_threads
            && tuning.tiling.stages >= least
            && self.suits_scales(tuning.tiling);
        launches.then_some(tuning)
    }

    /// Whether a tile is still fast when tensor copies load it.
    fn suits_copies(
        &self,
        source: Source,
        tile: [usize; 2],
        waves: [usize; 2],
        depth: usize,
        multiple: [usize; 2],
    ) -> bool {
        let is_boxes = |side: usize| {
            let (size, is_first) = (source.bits[side].div_ceil(8), waves[side] > 1);
            match source.along_k[side] {
                true => {
                    depth * source.bits[side] <= 8 * Boxes::LINE || tile[side].is_power_of_two()
                }
                // Each half of a gated B is copied by itself, in whole lines.
                false if side == 1 && self.epilogue.halves() > 1 => {
                    (tile[side] * size).is_multiple_of(2 * Boxes::LINE)
                }
                false => is_first || tile[side] * size > Boxes::LINE / 2,
            }
        };
        (0..2).all(|side| is_boxes(side) && tile[side].is_multiple_of(multiple[side]))
    }

    /// Whether each row of a dense result is a whole number of 16-byte vectors.
    pub fn has_aligned_result(&self) -> bool {
        (self.matrix()[1] / self.epilogue.halves()).is_multiple_of(WIDEST_ACCESS / self.result_size)
    }

    /// The split-K factors to try: 1, and those that give each CU one workgroup or several.
    fn splits(
        &self,
        tuning: &Tuning,
        resident: usize,
        may_split: bool,
    ) -> impl Iterator<Item = usize> {
        let (tiles, steps) = (
            self.tiles(tuning.tiling.tile),
            self.depth.div_ceil(tuning.tiling.depth),
        );
        let units = self
            .target
            .compute_units
            .filter(|_| may_split && self.lengths.len() < wavetile::MAX_RANK - 1);
        let filling = [1, 2, resident.max(2)].map(|times| {
            let parts = (times * units.unwrap_or(0) / tiles.max(1)).clamp(1, steps.max(1));
            steps.div_ceil(steps.div_ceil(parts).max(1))
        });
        std::iter::once(1).chain(filling.into_iter().filter(|&parts| parts > 1))
    }

    /// The clusters to try: none, and a pair that shares the larger of the two operands' tiles. A
    /// grouped GEMM may always share A, because a pair along M doubles the rows wasted at the end
    /// of a group.
    fn clusters(&self, source: Source, tiling: Tiling) -> impl Iterator<Item = [usize; 2]> {
        let [m, n] = self.matrix();
        let suits = move |axis: usize| {
            let is_larger = tiling.tile[1 - axis] >= tiling.tile[axis];
            let may_gain = is_larger || axis == 1 && self.groups.is_some();
            // Each workgroup of the pair copies half of the shared tile's lines.
            let divides = tiling.tile[1 - axis].is_multiple_of(2 * Boxes::PERIOD);
            source.has_producers && may_gain && divides && [m, n][axis] > tiling.tile[axis]
        };
        let pairs = [[2, 1], [1, 2]]
            .into_iter()
            .enumerate()
            .filter(move |it| suits(it.0));
        std::iter::once([1, 1]).chain(pairs.map(|it| it.1))
    }

    /// M and N.
    pub fn matrix(&self) -> [usize; 2] {
        *self
            .lengths
            .last_chunk()
            .expect("a result has rows and columns")
    }

    /// The tiles of this shape that cover the result.
    pub fn tiles(&self, tile: [usize; 2]) -> usize {
        let ([m, n], batch) = (self.matrix(), &self.lengths[..self.lengths.len() - 2]);
        let counts = [self.tiles_down(m, tile[0]), n.div_ceil(tile[1])];
        batch
            .iter()
            .chain(&counts)
            .fold(1, |all, &it| all.saturating_mul(it))
    }

    /// The number of tiles of `height` that cover `rows`. For a grouped GEMM it is an estimate,
    /// which assumes that the group sizes are exponentially distributed.
    fn tiles_down(&self, rows: usize, height: usize) -> usize {
        let Some(groups) = self.groups.filter(|&groups| groups > 0 && rows > 0) else {
            return rows.div_ceil(height);
        };
        let busy = groups as f32 * self.busy_share();
        let of_each = -1.0 / (-(height as f32) * busy / rows as f32).exp_m1();
        (busy * of_each).ceil() as usize
    }

    /// The share of B's matrices that some row is expected to use.
    pub fn busy_share(&self) -> f32 {
        let rows = self.matrix()[0] as f32;
        (self.groups).map_or(1.0, |groups| -(-rows / groups.max(1) as f32).exp_m1())
    }

    /// Checks a caller's tuning against the rules that the pipeline does not check itself.
    pub fn check(&self, tuning: Tuning) -> Result<Tuning, Error> {
        let reason = if tuning.schedule.parts > 1 && !self.can_split() {
            format!("{tuning} splits K, which rows in groups and a gate do not allow; use one part")
        } else if !self.suits_scales(tuning.tiling) {
            format!(
                "{:?} must have a depth and a tile width that divide 128, for block scales; with a \
                 gate, that is the width of each half",
                tuning.tiling
            )
        } else {
            return Ok(tuning);
        };
        Err(Error::Tiling { reason })
    }

    fn suits_scales(&self, tiling: Tiling) -> bool {
        !self.is_block_scaled
            || SCALE_BLOCK.is_multiple_of(tiling.depth)
                && SCALE_BLOCK.is_multiple_of(self.result_tile(tiling)[1])
    }
}
