//! A pipeline's quantised operands: their formats, their scales, and the checks on them.

use cubecl::prelude::*;

use super::{Design, PipelineSpec, Tiling};
use crate::{
    Axis, Error, Format, Operand, Plan, Product, Target, TensorView,
    isa::ScaledInstruction,
    lds::Boxes,
    quant::{Block, QuantizedTensor, ScalesView, Scheme},
};

impl PipelineSpec {
    /// Replaces an operand by a quantised `tensor`. Its codes pass through LDS unchanged, and
    /// [`Step::accumulate`](crate::Step::accumulate) dequantises them in registers, to [the format
    /// of the other operand](Self::formats). The sides of the tile and the depth must each be a
    /// multiple or a divisor of the scale block's side.
    ///
    /// NVFP4 is faster and more exact [without its tensor scale](QuantizedTensor::without_tensor_scale).
    pub fn quantized(mut self, operand: Operand, tensor: &QuantizedTensor) -> Self {
        let (codes, k) = (tensor.codes(), operand.k_axis());
        self.operands[operand.index()] = codes.as_stored(k).unwrap_or_else(|| codes.clone());
        self.quantized[operand.index()] = Some(tensor.clone());
        self
    }

    /// The formats in which A and B are multiplied. A quantised operand takes the other operand's
    /// format if that is f16 or f32, and otherwise bf16.
    pub fn formats(&self) -> [Format; 2] {
        let stored = self.operands.each_ref().map(TensorView::format);
        [0, 1].map(|side| match (&self.quantized[side], stored[1 - side]) {
            (None, _) => stored[side],
            (_, other @ (Format::F16 | Format::F32)) => other,
            _ => Format::Bf16,
        })
    }

    /// Whether both operands have an e8m0 scale for every 32 elements along K, and neither is reordered.
    pub(super) fn are_mx(&self) -> bool {
        let mut blocks = self
            .quantized
            .iter()
            .zip([Block::MX, Block::MX.transposed()]);
        let is_plain = !Operand::BOTH.into_iter().any(|it| self.is_reordered(it));
        is_plain
            && blocks.all(|(tensor, block)| {
                let scheme = tensor.as_ref().map(QuantizedTensor::scheme);
                scheme.is_some_and(|it| (it.block(), it.scale_format()) == (block, Format::E8m0))
            })
    }

    /// The best depth of a step for two MX operands, if `target` has a [`ScaledInstruction`] for
    /// them. That depth is one cache line of the wider codes.
    ///
    /// A pipeline uses the scaled instruction if its depth is a multiple of 128. Otherwise it
    /// dequantises the operands.
    pub fn mx_depth(&self, target: &Target) -> Option<usize> {
        self.are_mx().then_some(())?;
        let codes = self.operands.each_ref().map(TensorView::format);
        ScaledInstruction::beside(Product::instruction_for(target, self.formats()), codes)?;
        Some(8 * Boxes::LINE / codes[0].bits().max(codes[1].bits()))
    }

    /// Whether an operand is quantised, and its codes are [reordered](TensorView::reordered) along K.
    pub fn is_reordered(&self, operand: Operand) -> bool {
        let stored = self.operands[operand.index()].descriptor();
        (self.quantized[operand.index()].as_ref())
            .is_some_and(|it| it.codes().descriptor() != stored)
    }

    /// The arguments for the scales of the quantised operands, in the order of [`Design::scaled`].
    pub(super) fn scales(
        &self,
        plan: &mut Plan,
        design: &Design,
    ) -> Result<SequenceArg<ScalesView>, Error> {
        let (mut operands, mut arguments) = (Operand::BOTH, SequenceArg::new());
        operands.rotate_left(design.is_swapped.into());
        for operand in operands {
            let Some(tensor) = &self.quantized[operand.index()] else {
                continue;
            };
            let halves = [1, design.halves][operand.index()];
            let width = tensor.codes().matrix_lengths()[1] / halves;
            for number in 0..halves {
                let half = match halves {
                    1 => tensor.clone(),
                    _ => tensor.slice(Axis::Columns, number * width..(number + 1) * width)?,
                };
                let half = if design.is_swapped {
                    half.transpose()?
                } else {
                    half
                };
                arguments.push(plan.scales_input(&half)?.with_exact_alignment());
            }
        }
        Ok(arguments)
    }

    /// Checks that the quantised operands suit each other and the `tiling`. `columns` is the width
    /// of a tile of the result.
    pub(super) fn check_quantized(&self, tiling: Tiling, columns: usize) -> Result<(), Error> {
        let shapes = [[tiling.tile[0], tiling.depth], [tiling.depth, columns]];
        let [a, b] = self
            .quantized
            .each_ref()
            .map(|it| it.as_ref().map(QuantizedTensor::scheme));
        let cut = [a, b].into_iter().zip(shapes).find_map(|(scheme, shape)| {
            Some((scheme?.block(), shape)).filter(|it| !it.0.nests_with(shape))
        });
        let reason = if let Some((block, shape)) = cut {
            format!(
                "an operand's tile of {shape:?} does not nest with its blocks (`{block}`); use a \
                 tiling whose sides divide a block's, or are multiples of them"
            )
        } else if a.is_some() && self.indices.is_some() {
            "a pipeline cannot gather the rows of a quantised A; gather them before you quantise them".into()
        } else if self.offsets.is_some() && a.is_some_and(|it| it.block().lengths()[0] > Some(1)) {
            "several rows of A share a scale, but a group may end among them; use blocks of one row"
                .into()
        } else if [a, b]
            .iter()
            .all(|it| it.is_some_and(Scheme::has_zero_points))
        {
            "only one operand of a product can have zero points; dequantise the other first".into()
        } else {
            return Ok(());
        };
        Err(Error::Quantization { reason })
    }
}
