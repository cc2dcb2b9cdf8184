//! A batched GEMM with a fused epilogue, for any strides and lengths.

mod blocks;
mod choice;
mod estimate;
mod gather;
mod grouped;
mod kernel;
mod parts;
mod reorder;
mod rows;
mod scales;
mod source;
mod tune;
mod tuning;
pub(crate) mod workspace;

use cubecl::prelude::*;
use wavetile::{
    Assume, EpilogueSpec, Error, Format, Operand, Output, Overflow, PipelineSpec, Plan, Product,
    Target, TensorView, Tiling,
    isa::MatrixInstruction,
    launch,
    quant::{Block, QuantizedTensor},
};

pub use grouped::GroupedGemm;
use kernel::gemm;
pub use parts::sum_parts;
pub use reorder::reorder_weights;
use scales::BlockScalesLaunch;
pub use tuning::Tuning;

/// The K that one pair of block scales covers.
const SCALE_BLOCK: usize = 128;

/// The product of A, `[.., M, K]`, and B, `[.., K, N]`, summed in f32.
///
/// The views may have any float formats and any strides: pass `weights.transpose()?` for an N x K matrix.
/// An operand without the result's batch axes is broadcast over the batch.
#[derive(Clone, Debug)]
#[must_use = "nothing is queued until `launch`"]
pub struct Gemm {
    operands: [TensorView; 2],
    /// The block scales of A and of B. A has none unless B has them too.
    block_scales: [Option<(TensorView, Block)>; 2],
    /// The operands that are dequantised before they are multiplied. `operands` has their codes.
    quantized: [Option<QuantizedTensor>; 2],
    /// The offsets of the groups, and in `indices` the rows of A to gather. Only a [`GroupedGemm`]
    /// has them.
    offsets: Option<TensorView>,
    indices: Option<TensorView>,
    tuning: Option<Tuning>,
    workspace: Option<TensorView>,
}

/// The facts that the choice of a tuning depends on.
struct Problem<'a> {
    target: Target,
    epilogue: &'a EpilogueSpec,
    pipeline: PipelineSpec,
    /// The product's batch axes, M and N. With a gate, N counts both halves.
    lengths: Vec<usize>,
    depth: usize,
    /// The bytes in an element of the result.
    result_size: usize,
    instruction: MatrixInstruction,
    is_block_scaled: bool,
    /// Whether A has block scales too.
    has_row_scales: bool,
    /// The blocks of the operands that are dequantised.
    blocks: [Option<Block>; 2],
    groups: Option<usize>,
    is_gathered: bool,
}

fn scales_of(tensor: &QuantizedTensor) -> (TensorView, Block) {
    (tensor.scales().clone(), tensor.scheme().block())
}

/// Whether `tensor` is fp8 in 128x128 blocks. The matrix instructions then multiply its codes, and
/// the main loop scales each step's sums.
fn has_square_blocks(tensor: &QuantizedTensor) -> bool {
    let scheme = tensor.scheme();
    scheme.format().fp8_family().is_some() && scheme.block() == Block::SQUARE_128
}

impl Gemm {
    /// The product of `a` and `b`.
    pub fn new(a: &TensorView, b: &TensorView) -> Self {
        Gemm {
            operands: [a.clone(), b.clone()],
            block_scales: [None, None],
            quantized: [None, None],
            offsets: None,
            indices: None,
            tuning: None,
            workspace: None,
        }
    }

    /// The product of two quantised operands, which are dequantised in the main loop.
    ///
    /// There are two choices. Both operands are fp8, with A in 1x128 blocks and B in 128x128
    /// blocks. Or the blocks of both lie along K, as in MXFP8 and MXFP4;
    /// [`quantized_weights`](Self::quantized_weights) lists those schemes.
    pub fn quantized(a: &QuantizedTensor, b: &QuantizedTensor) -> Self {
        let gemm = Self::new(a.codes(), b.codes());
        match has_square_blocks(b) {
            true => Gemm {
                block_scales: [a, b].map(|it| Some(scales_of(it))),
                ..gemm
            },
            false => Gemm {
                quantized: [a, b].map(|it| Some(it.clone())),
                ..gemm
            },
        }
    }

    /// The product of an A with no scales, such as bf16, and a quantised B. Pass `weights.transpose()?`
    /// for an N x K matrix.
    ///
    /// B is fp8 in 128x128 blocks, or has a scheme whose blocks lie along K. Such a block has a
    /// power of two of elements, as in MXFP4, NVFP4 and int4 in groups, or spans a whole row of the
    /// weights.
    ///
    /// With blocks along K, each weight is dequantised to the format of A, as
    /// [`dequantize`](crate::dequantize) does. But a weight that is too large for f16 becomes
    /// infinite. NVFP4's tensor scale is applied to the accumulators.
    pub fn quantized_weights(a: &TensorView, b: &QuantizedTensor) -> Self {
        let gemm = Self::new(a, b.codes());
        match has_square_blocks(b) {
            true => Gemm {
                block_scales: [None, Some(scales_of(b))],
                ..gemm
            },
            false => Gemm {
                quantized: [None, Some(b.clone())],
                ..gemm
            },
        }
    }

    /// Uses `tiling`, with the default schedule.
    pub fn tiled(self, tiling: Tiling) -> Self {
        self.tuned(tiling.into())
    }

    /// Uses `tuning`, such as one that [`tune`](Self::tune) found.
    pub fn tuned(self, tuning: Tuning) -> Self {
        Gemm {
            tuning: Some(tuning),
            ..self
        }
    }

    /// Provides scratch memory for split-K and for repacking the operands. The workspace is any
    /// dense tensor. Its contents do not matter, and launches on one stream can share it.
    ///
    /// If the workspace is smaller than [`workspace_bytes`](Self::workspace_bytes), or absent, the
    /// GEMM uses the fastest method that fits. It is an error if [your own tuning](Self::tuned)
    /// does not fit.
    pub fn with_workspace(self, workspace: &TensorView) -> Self {
        Gemm {
            workspace: Some(workspace.clone()),
            ..self
        }
    }

    /// The bytes of workspace with which this GEMM runs fastest. Most products need none.
    pub fn workspace_bytes(
        &self,
        client: &Client,
        epilogue: &EpilogueSpec,
    ) -> Result<usize, Error> {
        let problem = self.problem(client, epilogue)?;
        let tuning = self.tuning.map_or_else(|| problem.best(usize::MAX), Ok)?;
        Ok(workspace::needed(&problem, &tuning))
    }

    /// The tunings that suit this GEMM and fit its workspace, from the best estimate to the worst.
    /// [`launch`](Self::launch) uses the first, unless you set a tuning.
    pub fn candidates(
        &self,
        client: &Client,
        epilogue: &EpilogueSpec,
    ) -> Result<Vec<Tuning>, Error> {
        Ok(self.problem(client, epilogue)?.ranked(self.room()?))
    }

    /// Queues the product with its `epilogue`, which names the outputs, and does not wait for it.
    pub fn launch(&self, client: &Client, epilogue: &EpilogueSpec) -> Result<(), Error> {
        let problem = self.problem(client, epilogue)?;
        let tuning = match self.tuning {
            Some(tuning) => problem.check(tuning)?,
            None => problem.best(self.room()?)?,
        };
        let [a, b, parts] = workspace::divide(self.workspace.as_ref(), &problem, &tuning)?;
        let repacked = [a, b];
        if repacked.iter().chain([&parts]).any(Option::is_some) {
            self.check_overlaps(&problem, tuning)?;
        }

        // Every plan is made before any kernel is queued, so that a refusal writes nothing.
        let sum = parts
            .as_ref()
            .map(|parts| parts::prepare(client, parts, epilogue))
            .transpose()?;
        let to_parts = parts.map(|parts| EpilogueSpec::new(Output::new(&parts)));
        let spec = self
            .pipeline(&repacked)
            .tiled(tuning.tiling)
            .scheduled(tuning.schedule);
        let (mut plan, pipeline, epilogue) =
            spec.plan(client, to_parts.as_ref().unwrap_or(epilogue))?;
        // Assuming nothing about the scales lets more shapes share a kernel, but takes too many
        // registers on AMD chips.
        let mut input = |scales| match problem.has_warpgroups() {
            true => Ok(plan.input(scales)?.assuming(Assume::Nothing)),
            false => plan.input(scales),
        };
        let scales = match &self.block_scales {
            [a, Some((b, _))] => {
                let (a, b) = (a.as_ref().map(|it| input(&it.0)).transpose()?, input(b)?);
                let indices = self.indices.as_ref().filter(|_| a.is_some());
                let indices = indices.map(|it| plan.input(it)).transpose()?;
                let indices = indices.map(|it| it.assuming(Assume::Nothing));
                Some(BlockScalesLaunch::new(a.into(), b, indices.into()))
            }
            _ => None,
        };

        let mut tensor_scales = SequenceArg::new();
        for tensor in self
            .quantized
            .iter()
            .flatten()
            .filter(|it| it.tensor_scale().is_some())
        {
            tensor_scales.push(plan.scales_input(tensor)?);
        }

        for (side, to) in repacked.iter().enumerate() {
            let (from, indices) = (
                &self.operands[side],
                self.indices.as_ref().filter(|_| side == 0),
            );
            match (to, indices, &self.quantized[side]) {
                (Some(to), Some(indices), _) => gather::gather(client, from, indices, to)?,
                (Some(to), _, Some(from)) => {
                    // A weight that is clipped to fit f16 would give a finite but wrong product.
                    let range = match to.format() {
                        Format::F16 => Format::F32,
                        format => format,
                    };
                    crate::quantize::dequantize_within(
                        client,
                        &from.without_tensor_scale(),
                        to,
                        range,
                    )?
                }
                (Some(to), ..) => crate::convert(client, from, to, Overflow::default())?,
                (None, ..) => {}
            }
        }
        launch!(plan, gemm(pipeline, scales.into(), tensor_scales, epilogue))?;
        sum.map_or(Ok(()), |sum| sum())
    }

    /// The pipeline for the operands, or for their `repacked` copies where those exist. A repacked
    /// operand is already dequantised, and a repacked A is already gathered.
    fn pipeline(&self, repacked: &[Option<TensorView>; 2]) -> PipelineSpec {
        let [a, b] = [0, 1].map(|side| repacked[side].as_ref().unwrap_or(&self.operands[side]));
        let mut spec = (self.offsets.iter()).fold(PipelineSpec::new(a, b), PipelineSpec::grouped);
        for operand in Operand::BOTH {
            if let (Some(tensor), None) =
                (&self.quantized[operand.index()], &repacked[operand.index()])
            {
                spec = spec.quantized(operand, &tensor.without_tensor_scale());
            }
        }
        let indices = self.indices.iter().filter(|_| repacked[0].is_none());
        indices.fold(spec, PipelineSpec::gathered)
    }

    /// The size of the workspace in bytes, or 0 if there is none.
    fn room(&self) -> Result<usize, Error> {
        self.workspace.as_ref().map_or(Ok(0), workspace::held)
    }

    /// Checks for overlaps among the tensors of all the kernels, as if one kernel had them all.
    fn check_overlaps(&self, problem: &Problem, tuning: Tuning) -> Result<(), Error> {
        let mut plan = Plan::for_target(problem.target, problem.stored_tile(&tuning), 1)?;
        let scales = self.block_scales.iter().flatten().map(|it| &it.0);
        let scales = scales.chain(
            self.quantized
                .iter()
                .flatten()
                .flat_map(QuantizedTensor::parts),
        );
        for input in self.operands.iter().chain(scales).chain(&self.indices) {
            plan.input(input)?;
        }
        plan.epilogue(
            &self
                .offsets
                .iter()
                .fold(problem.epilogue.clone(), EpilogueSpec::grouped),
        )?;
        self.workspace
            .iter()
            .try_for_each(|it| plan.output(it).map(drop))
    }

    /// Checks that the operands and their scales suit each other and the result.
    fn problem<'a>(
        &'a self,
        client: &Client,
        epilogue: &'a EpilogueSpec,
    ) -> Result<Problem<'a>, Error> {
        let target = Target::of(client)?;
        let (lengths, pipeline) = (epilogue.product_lengths()?, self.pipeline(&[None, None]));
        let depth = pipeline.check_lengths(&lengths)?;
        self.check_blocks(epilogue)?;
        let blocks =
            (self.quantized.each_ref()).map(|it| it.as_ref().map(|it| it.scheme().block()));
        self.check_blocks_along_k(blocks)?;
        Ok(Problem {
            target,
            epilogue,
            instruction: Product::instruction_for(&target, pipeline.formats()),
            pipeline,
            blocks,
            lengths,
            depth,
            result_size: epilogue.row_format().map_or(2, |format| format.bytes()),
            is_block_scaled: self.block_scales[1].is_some(),
            has_row_scales: self.block_scales[0].is_some(),
            groups: self
                .offsets
                .as_ref()
                .map(|it| it.descriptor().elements() - 1),
            is_gathered: self.indices.is_some(),
        })
    }
}
