//! The matrix instructions that apply MX scales in hardware: gfx950's `v_mfma_scale`.
//!
//! The layouts are those of Composable Kernel's `mx_mfma_op` test and of AMD's rocjitsu emulator.

use std::fmt;

use super::{MatrixInstruction, matrix::format_code};
use crate::{Digit, Distribution, Format};

/// An instruction by which a wave adds the product of two matrices of MX codes to a matrix of f32.
/// Each [`BLOCK`](Self::BLOCK) of codes along K has an e8m0 scale.
///
/// A and the transpose of B have the same layouts. Each lane supplies one scale of A and one of B.
/// With fp8, those are not the scales of the codes that the same lane holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ScaledInstruction {
    unscaled: MatrixInstruction,
    formats: [Format; 2],
}

impl ScaledInstruction {
    /// The number of codes that share a scale.
    pub const BLOCK: usize = 32;

    /// The scaled instruction that has the same accumulators as `other`, for A and B in these
    /// `formats`. Each format may be e2m1, e4m3 or e5m2.
    pub fn beside(other: MatrixInstruction, formats: [Format; 2]) -> Option<Self> {
        formats
            .into_iter()
            .try_for_each(|it| format_code(it).map(drop))?;
        let unscaled = MatrixInstruction::with_formats(other.arch?, [Format::E4m3; 2])
            .find(|it| it.format_codes().is_some() && it.shape[..2] == other.shape[..2])?;
        Some(ScaledInstruction { unscaled, formats })
    }

    /// The same instruction on e4m3 with no scales. It has the same shape and accumulators.
    pub fn unscaled(&self) -> MatrixInstruction {
        self.unscaled
    }

    /// The formats of the codes of A and of B.
    pub fn formats(&self) -> [Format; 2] {
        self.formats
    }

    /// The numbers that name those formats in its `cbsz` and `blgp` fields.
    pub fn format_codes(&self) -> [u32; 2] {
        (self.formats).map(|it| format_code(it).expect("`beside` has checked the formats"))
    }

    /// The codes of A (0), or of the transpose of B (1), in one wave.
    pub fn codes_layout(&self, side: usize) -> Distribution {
        match self.formats[side].is_packed() {
            true => self.blocks_layout(),
            false => self.unscaled.a_layout(),
        }
    }

    /// The layout in which each lane holds the block whose scale it supplies.
    pub fn blocks_layout(&self) -> Distribution {
        let [rows, _, depth] = self.unscaled.shape;
        let blocks = Digit::columns(depth / Self::BLOCK, Self::BLOCK);
        let lanes = [Digit::rows(rows, 1), blocks];
        Distribution::new(&[Digit::columns(Self::BLOCK, 1)], &lanes, &[])
            .expect("an operand has one block for each lane")
    }

    /// The words of codes of A and of B that each lane passes.
    pub fn operand_words(&self) -> [usize; 2] {
        self.formats.map(|it| it.bytes_for(Self::BLOCK) / 4)
    }

    /// Its mnemonic.
    pub fn name(&self) -> String {
        self.unscaled.name().replace("mfma", "mfma_scale")
    }
}

impl fmt::Display for ScaledInstruction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.name())
    }
}
