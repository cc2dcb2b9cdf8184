//! The blocks of scales that a GEMM's operands may have.

use wavetile::{EpilogueSpec, Error, Operand, quant::Block};

use super::{Gemm, SCALE_BLOCK};

impl Gemm {
    /// Checks that the main loop can dequantise operands that have these `blocks`.
    pub(super) fn check_blocks_along_k(&self, blocks: [Option<Block>; 2]) -> Result<(), Error> {
        let is_along_k = |operand: Operand| {
            let (sides, k) = (blocks[operand.index()]?.lengths(), operand.k_axis());
            let is_thin = sides[k.other().index()].is_none_or(|side| side == 1);
            Some(is_thin && sides[k.index()].is_none_or(usize::is_power_of_two))
        };
        let reason = match Operand::BOTH
            .into_iter()
            .find(|&it| is_along_k(it) == Some(false))
        {
            Some(operand) => format!(
                "the GEMM takes fp8 with A in 1x128 blocks and B in 128x128 blocks, or blocks that \
                 lie along K and have a power of two of elements, but {operand:?} has `{}`; B is \
                 K x N, so pass `weights.transpose()?`, or else call `dequantize` first",
                blocks[operand.index()].unwrap_or(Block::Tensor)
            ),
            None if blocks[0].is_some() && self.indices.is_some() => {
                "the GEMM gathers the rows of a quantised A only if that is fp8 in 1x128 blocks; \
                 gather them before you quantise them"
                    .into()
            }
            None => return Ok(()),
        };
        Err(Error::Quantization { reason })
    }

    /// Checks that the main loop can apply the operands' block scales.
    pub(super) fn check_blocks(&self, epilogue: &EpilogueSpec) -> Result<(), Error> {
        let [a, Some((_, b))] = &self.block_scales else {
            return Ok(());
        };
        let (a, columns) = (
            a.as_ref().map(|it| it.1),
            self.operands[1].matrix_lengths()[1],
        );
        let is_fp8 = self.operands[0].format().fp8_family().is_some();
        let reason = if a.is_some_and(|a| a != Block::ROW_128 || !is_fp8) {
            format!(
                "with B in 128x128 blocks, the GEMM takes A as fp8 in 1x128 blocks, not {}`{b}`; for a scale \
                 per row, column or tensor, pass the codes to `Gemm::new` and the scales to \
                 `EpilogueSpec::scales`, or else call `dequantize` first",
                a.map_or(String::new(), |a| format!("`{a}` and "))
            )
        } else if epilogue.halves() > 1 && !columns.is_multiple_of(2 * SCALE_BLOCK) {
            format!(
                "the gate and `up` must each have whole blocks of {SCALE_BLOCK} columns, but they \
                 have {} columns each; pad both before you quantise them",
                columns / 2
            )
        } else {
            return Ok(());
        };
        Err(Error::Quantization { reason })
    }
}
