//! The ways in which a GEMM's operands can reach its main loop: as they are stored, or repacked.

use wavetile::{Axis, Operand, lds::Boxes};

use super::Problem;

/// The operands of the main loop, once any of them have been repacked. Each pair is for A and B.
#[derive(Clone, Copy)]
pub(super) struct Source {
    pub repacks: [bool; 2],
    /// The bits in an element.
    pub bits: [usize; 2],
    /// Whether the operand is dequantised in registers.
    pub has_codes: [bool; 2],
    /// Whether the operand is contiguous along K.
    pub along_k: [bool; 2],
    /// The alignment of the operand's start and strides, from 16 to 128 bytes. It is 0 for less
    /// than 16 bytes, or if the device gains nothing from knowing it.
    pub alignments: [usize; 2],
    /// Whether 16-byte copies can move both operands.
    pub is_aligned: bool,
    /// Whether `wgmma` can read the operand from LDS just as tensor copies write it. The other
    /// operand may then pass through registers.
    pub is_direct: [bool; 2],
    /// Whether producer waves load the operands by tensor copies.
    pub has_producers: bool,
}

impl Source {
    /// The bytes in an element of A (0) or B (1).
    pub fn size(&self, side: usize) -> f32 {
        self.bits[side] as f32 / 8.0
    }
}

impl Problem<'_> {
    /// The sources to try: the operands as they are stored, and every combination of repacking that
    /// might help.
    pub(super) fn sources(&self, may_repack: bool) -> impl Iterator<Item = Source> {
        let formats = self.instruction.formats;
        let lying = Operand::BOTH.map(|operand| {
            let tensor = &self.pipeline.operands()[operand.index()];
            let along = tensor.runs_along();
            // A group may start at any row, which in a column-major A may be inside a vector.
            let is_cut = self.groups.is_some() && (operand, along) == (Operand::A, Axis::Rows);
            let is_packed_across = tensor.format().is_packed() && along != operand.k_axis();
            let alignment =
                ((self.has_warpgroups() || self.is_amd()) && !is_cut && !is_packed_across)
                    .then(|| tensor.line_alignment(along));
            (
                tensor.format(),
                along == operand.k_axis(),
                alignment.flatten().unwrap_or(0),
            )
        });
        let source = move |repacks: [bool; 2]| {
            let facts = [0, 1].map(|side| {
                if repacks[side] {
                    (formats[side], true, Boxes::LINE)
                } else {
                    lying[side]
                }
            });
            let is_direct = [0, 1].map(|side| {
                let (format, along_k, _) = facts[side];
                format == formats[side] && (along_k || format.bytes() > 1)
            });
            let is_aligned = facts.iter().all(|it| it.2 > 0);
            Source {
                repacks,
                bits: facts.map(|it| it.0.bits()),
                has_codes: [0, 1].map(|side| self.blocks[side].is_some() && !repacks[side]),
                along_k: facts.map(|it| it.1),
                alignments: facts.map(|it| it.2),
                is_aligned,
                is_direct,
                has_producers: self.target.has_tensor_copies
                    && is_aligned
                    && (repacks[0] || !self.is_gathered)
                    && is_direct.contains(&true),
            }
        };
        let (plain, is_empty) = (
            source([false; 2]),
            self.depth == 0 || self.lengths.contains(&0),
        );
        let may_gain = [0, 1].map(|side| {
            let alignment = plain.alignments[side];
            let is_slow = match self.has_warpgroups() {
                true => !plain.is_direct[side] || alignment < Boxes::LINE,
                false => self.is_amd() && alignment == 0,
            };
            let gathers = side == 0 && self.is_gathered && self.target.has_tensor_copies;
            // Reordered codes are quick to read only in the main loop.
            let is_reordered = self.pipeline.is_reordered(Operand::BOTH[side]);
            may_repack && !is_empty && !is_reordered && (is_slow || gathers)
        });
        let choices = [[false, false], [true, false], [false, true], [true, true]];
        let is_worth_it =
            move |repacks: &[bool; 2]| (0..2).all(|side| may_gain[side] || !repacks[side]);
        choices.into_iter().filter(is_worth_it).map(source)
    }
}
