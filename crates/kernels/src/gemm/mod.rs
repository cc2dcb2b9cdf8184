//! A batched GEMM with a fused epilogue, for any strides and lengths.

mod kernel;
mod pipeline;
mod tiling;

use cubecl::prelude::*;
use wavetile::{
    EpilogueSpec, Error, Format, Plan, Target, TensorView, launch,
    quant::{Block, QuantizedTensor},
};

use kernel::{BlockScalesLaunch, OperandsLaunch, gemm};
use pipeline::Pipeline;
pub use tiling::GemmTiling;

/// The K that one pair of block scales covers.
const SCALE_BLOCK: usize = 128;
/// Workgroups that run together cover this many rows of tiles, so that they share B in the cache.
const BAND: usize = 16;

/// The product of A, `[.., M, K]`, and B, `[.., K, N]`, summed in f32.
///
/// The views may have any float formats and any strides: pass `weights.transpose()?` for an N x K matrix.
/// An operand without the result's batch axes is shared by the batch.
#[derive(Clone, Debug)]
#[must_use = "nothing is queued until `launch`"]
pub struct Gemm {
    a: TensorView,
    b: TensorView,
    block_scales: Option<[(TensorView, Block); 2]>,
    tiling: Option<GemmTiling>,
}

/// What the choice of a tiling looks at.
struct Problem {
    /// The matrices in the batch, M and N.
    result: [usize; 3],
    depth: usize,
    formats: [Format; 2],
    block_scaled: bool,
}

impl Gemm {
    /// The product of `a` and `b`.
    pub fn new(a: &TensorView, b: &TensorView) -> Self {
        Gemm {
            a: a.clone(),
            b: b.clone(),
            block_scales: None,
            tiling: None,
        }
    }

    /// The product of two quantised operands, which it dequantises as it sums. A has 1x128 blocks,
    /// and B has 128x128 blocks.
    pub fn quantized(a: &QuantizedTensor, b: &QuantizedTensor) -> Self {
        Gemm {
            block_scales: Some([a, b].map(|it| (it.scales().clone(), it.scheme().block()))),
            ..Self::new(a.codes(), b.codes())
        }
    }

    /// With a tiling of the caller's choice, for tuning it to a device.
    pub fn tiled(self, tiling: GemmTiling) -> Self {
        Gemm {
            tiling: Some(tiling),
            ..self
        }
    }

    /// Queues the product with its `epilogue`, which names the outputs, and does not wait for it.
    pub fn launch(&self, client: &Client, epilogue: &EpilogueSpec) -> Result<(), Error> {
        let (target, lengths) = (Target::of(client)?, epilogue.lengths()?);
        let problem = self.problem(&lengths)?;
        let tiling = match self.tiling {
            Some(tiling) => tiling,
            None => GemmTiling::choose(&target, &problem, epilogue)?,
        };
        tiling.check(&problem)?;
        let GemmTiling {
            tile: [rows, columns],
            waves,
            depth,
            stages,
        } = tiling;
        let mut plan = Plan::new(client, tiling.tile, waves[0].saturating_mul(waves[1]))?;
        let pipeline = Pipeline::new(&plan, tiling, [&self.a, &self.b], epilogue.row_format())?;

        let a = plan.input_in_tiles(&self.a, [rows, depth])?;
        let b = plan.input_in_tiles(&self.b, [depth, columns])?;
        let scales = match &self.block_scales {
            Some([(a, _), (b, _)]) => Some(BlockScalesLaunch::new(plan.input(a)?, plan.input(b)?)),
            None => None,
        };
        let operands = OperandsLaunch::new(a, b, scales.into());
        let lds = plan.lds_block(pipeline.staging.bytes().saturating_mul(stages))?;
        let (grid, epilogue) = (plan.grid_in_bands(lengths, BAND)?, plan.epilogue(epilogue)?);
        launch!(plan, gemm(operands, lds, epilogue, grid, pipeline))
    }

    /// Checks that the operands' lengths give a result of `lengths`.
    fn problem(&self, lengths: &[usize]) -> Result<Problem, Error> {
        let Some((batch, &[m, n])) = lengths.split_last_chunk() else {
            return Err(Error::Lengths {
                what: "result",
                found: lengths.to_vec(),
                expected: [&[1], lengths].concat(),
            });
        };
        let [_, k] = self.a.matrix_lengths();
        self.a
            .check_shared_by("operand A", &[batch, &[m, k]].concat())?;
        self.b
            .check_shared_by("operand B", &[batch, &[k, n]].concat())?;
        if let Some([(_, a), (_, b)]) = &self.block_scales
            && [*a, *b] != [Block::ROW_128, Block::SQUARE_128]
        {
            return Err(Error::Quantization {
                reason: format!(
                    "the GEMM takes A in 1x128 blocks and B in 128x128 blocks, not `{a}` and \
                     `{b}`; for a scale per row, column or tensor, pass the codes to `Gemm::new` \
                     and the scales to `EpilogueSpec::scales`, or else call `dequantize` first"
                ),
            });
        }
        Ok(Problem {
            result: [batch.iter().product(), m, n],
            depth: k,
            formats: [self.a.format(), self.b.format()],
            block_scaled: self.block_scales.is_some(),
        })
    }
}
