//! The table of matrix instructions. Every layout is in the hardware's own order, from these sources:
//!
//! - gfx908, gfx90a, gfx942, gfx1100 and gfx1201: AMD's matrix instruction calculator 1.3.1
//!   (ROCm/amd_matrix_instruction_calculator, e7603ec), which lacks gfx950 and gfx1250.
//! - gfx950: `getSingleSubgroupLayout` in `IREEGPUAttrs.cpp` (iree-org/iree, 009c008).
//! - gfx950's `f8f6f4` instructions: Composable Kernel's `mx_mfma_op` test. IREE gives each lane the
//!   same row but numbers K differently, which changes no sum of an unscaled product.
//! - gfx1250: `GFX1250/MmaAtom.cpp` (ROCm/FlyDSL, aa88bf0).
//! - `mma.sync`: `row_index` and `col_index` in CubeCL 0.11.4.
//! - `wgmma`: `make_gmma_desc` in CUTLASS's `mma_traits_sm90_gmma.hpp`.

use crate::{
    Accumulator::{self, Mfma16x16, Mfma32x32, Mma16x8, WmmaRdna3, WmmaRdna4},
    Arch, Digit,
    Family::{
        self, Ada, Ampere, Blackwell, Cdna1, Cdna2, Cdna3, Cdna4, Gfx125, Hopper, Rdna3, Rdna4,
    },
    Format,
};
use Inputs::{Fp8, Half};
use Kind::{F8f6f4, Mfma, MmaSync, Wgmma, Wmma};

/// One instruction, for each pair of formats that its `inputs` allow.
pub(super) struct Row {
    pub families: &'static [Family],
    pub kind: Kind,
    pub inputs: Inputs,
    /// M, N and K.
    pub shape: [usize; 3],
    /// How one wave holds its part of the result.
    pub accumulators: Accumulator,
    pub operands: Operands,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Mfma,
    /// An MFMA that takes the formats of A and B as two codes, instead of having them in its
    /// mnemonic.
    F8f6f4,
    Wmma,
    MmaSync,
    Wgmma,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Inputs {
    /// Two of f16, or two of bf16.
    Half,
    /// Any two formats of the architecture's own fp8 family.
    Fp8,
}

/// Where an instruction finds A and B.
#[derive(Clone, Copy)]
pub(super) enum Operands {
    /// In the registers of one wave: A, and the transpose of B.
    Registers([Held; 2]),
    Lds(Group),
}

/// The digits of a register number, and those of a lane number.
pub(super) type Held = [&'static [Digit]; 2];

/// An instruction that a warpgroup runs on operands in LDS. Its row of the table gives the smallest
/// N.
#[derive(Clone, Copy)]
pub(super) struct Group {
    /// The waves that run it, stacked along M.
    pub waves: usize,
    /// The greatest N.
    pub most_columns: usize,
    /// Whether an operand may be contiguous along M or N.
    pub can_transpose: bool,
    /// If it accumulates with less precision than f32, the largest K that we let it sum.
    pub promotion_interval: Option<usize>,
}

/// A digit along M, or along N in the transpose of B.
const fn m(size: usize, step: usize) -> Digit {
    Digit::rows(size, step)
}

const fn k(size: usize, step: usize) -> Digit {
    Digit::columns(size, step)
}

/// For an instruction in which A and the transpose of B have the same layout.
const fn alike(registers: &'static [Digit], lanes: &'static [Digit]) -> Operands {
    Operands::Registers([[registers, lanes]; 2])
}

const fn row(
    families: &'static [Family],
    kind: Kind,
    inputs: Inputs,
    shape: [usize; 3],
    accumulators: Accumulator,
    operands: Operands,
) -> Row {
    Row {
        families,
        kind,
        inputs,
        shape,
        accumulators,
        operands,
    }
}

pub(super) const NVIDIA: &[Family] = &[Ampere, Ada, Hopper, Blackwell];

/// For each family and kind of input, the row with the fewest accumulators and the least K comes first.
#[rustfmt::skip]
const ROWS: &[Row] = &[
    row(&[Cdna1, Cdna2, Cdna3], Mfma, Half, [16, 16, 16], Mfma16x16, alike(&[k(4, 1)], &[m(16, 1), k(4, 4)])),
    row(&[Cdna1, Cdna2, Cdna3], Mfma, Half, [32, 32, 8], Mfma32x32, alike(&[k(4, 1)], &[m(32, 1), k(2, 4)])),
    row(&[Cdna4], Mfma, Half, [16, 16, 32], Mfma16x16, alike(&[k(8, 1)], &[m(16, 1), k(4, 8)])),
    row(&[Cdna4], Mfma, Half, [32, 32, 16], Mfma32x32, alike(&[k(8, 1)], &[m(32, 1), k(2, 8)])),
    row(&[Cdna3, Cdna4], Mfma, Fp8, [16, 16, 32], Mfma16x16, alike(&[k(8, 1)], &[m(16, 1), k(4, 8)])),
    row(&[Cdna3, Cdna4], Mfma, Fp8, [32, 32, 16], Mfma32x32, alike(&[k(8, 1)], &[m(32, 1), k(2, 8)])),
    row(&[Cdna4], F8f6f4, Fp8, [16, 16, 128], Mfma16x16, alike(&[k(16, 1), k(2, 64)], &[m(16, 1), k(4, 16)])),
    row(&[Cdna4], F8f6f4, Fp8, [32, 32, 64], Mfma32x32, alike(&[k(16, 1), k(2, 32)], &[m(32, 1), k(2, 16)])),
    row(&[Rdna3], Wmma, Half, [16, 16, 16], WmmaRdna3, alike(&[k(16, 1)], &[m(16, 1), Digit::copies(2)])),
    row(&[Rdna4], Wmma, Half, [16, 16, 16], WmmaRdna4, alike(&[k(4, 1), k(2, 8)], &[m(16, 1), k(2, 4)])),
    row(&[Rdna4], Wmma, Fp8, [16, 16, 16], WmmaRdna4, alike(&[k(8, 1)], &[m(16, 1), k(2, 8)])),
    row(&[Gfx125], Wmma, Half, [16, 16, 32], WmmaRdna4, alike(&[k(8, 1), k(2, 16)], &[m(16, 1), k(2, 8)])),
    row(&[Gfx125], Wmma, Fp8, [16, 16, 64], WmmaRdna4, alike(&[k(8, 1), k(4, 16)], &[m(16, 1), k(2, 8)])),
    row(NVIDIA, MmaSync, Half, [16, 8, 16], Mma16x8, Operands::Registers([
        [&[k(2, 1), m(2, 8), k(2, 8)], &[k(4, 2), m(8, 1)]],
        [&[k(2, 1), k(2, 8)], &[k(4, 2), m(8, 1)]],
    ])),
    row(&[Ada, Hopper, Blackwell], MmaSync, Fp8, [16, 8, 32], Mma16x8, Operands::Registers([
        [&[k(4, 1), m(2, 8), k(2, 16)], &[k(4, 4), m(8, 1)]],
        [&[k(4, 1), k(2, 16)], &[k(4, 4), m(8, 1)]],
    ])),
    row(&[Hopper], Wgmma, Half, [64, 8, 16], Mma16x8, Operands::Lds(Group {
        waves: 4, most_columns: 256, can_transpose: true, promotion_interval: None,
    })),
    row(&[Hopper], Wgmma, Fp8, [64, 8, 32], Mma16x8, Operands::Lds(Group {
        waves: 4, most_columns: 256, can_transpose: false, promotion_interval: Some(128),
    })),
];

/// The families whose matrix instructions flush subnormal operands to zero.
pub(super) const FLUSH_SUBNORMALS: &[Family] = &[Cdna2];

/// The families whose `mma.sync` keeps 14 bits of a sum of fp8 products. Microsoft's MMA-Sim and the
/// SageAttention2 paper each found that by experiment.
pub(super) const SHORT_FP8_SUMS: &[Family] = &[Ada];

/// The rows of `arch` that take these formats of A and B.
pub(super) fn rows(arch: Arch, formats: [Format; 2]) -> impl Iterator<Item = &'static Row> {
    let inputs = match formats {
        // CDNA 1's instructions for bf16 have half the K, and are not in the table.
        [Format::Bf16, _] if arch.family() == Cdna1 => None,
        [Format::F16, Format::F16] | [Format::Bf16, Format::Bf16] => Some(Half),
        _ => (arch.info().native_fp8)
            .filter(|&family| formats.map(Format::fp8_family) == [Some(family); 2])
            .map(|_| Fp8),
    };
    ROWS.iter()
        .filter(move |row| row.families.contains(&arch.family()) && Some(row.inputs) == inputs)
}
