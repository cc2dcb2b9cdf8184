//! The matrix instructions of each architecture.

use std::{fmt, ops::Deref};

use super::operands::{PORTABLE_BLOCK, PORTABLE_DEPTH, portable_lanes};
use crate::{Arch, Chip, Error, Format};

/// An instruction by which a wave adds the product of an M x K and a K x N matrix to an M x N
/// matrix of f32.
///
/// | architecture | f16, bf16 | its own fp8 |
/// |---|---|---|
/// | gfx90a | MFMA 16x16x16, 32x32x8 | |
/// | gfx942 | MFMA 16x16x16, 32x32x8 | MFMA 16x16x32, 32x32x16 |
/// | gfx950 | MFMA 16x16x32, 32x32x16 | MFMA 16x16x32, 32x32x16 |
/// | gfx1100 | WMMA 16x16x16 | |
/// | gfx1201 | WMMA 16x16x16 | WMMA 16x16x16 |
/// | gfx1250 | WMMA 16x16x32 | WMMA 16x16x64 |
/// | sm_90 | `mma.sync` 16x8x16 | `mma.sync` 16x8x32 |
///
/// The two fp8 formats of a family may be mixed. gfx90a takes subnormal inputs for zero, and
/// gfx1100 is inexact even on small integers. The lane layouts follow these sources:
///
/// - gfx90a, gfx942, gfx1100 and gfx1201: AMD's matrix instruction calculator 1.3.1
///   (ROCm/amd_matrix_instruction_calculator, e7603ec), which lacks gfx950 and gfx1250.
/// - All six AMD targets: `getSingleSubgroupLayout` in `IREEGPUAttrs.cpp` (iree-org/iree, 009c008).
/// - sm_90: `row_index` and `col_index` in CubeCL 0.11.4.
///
/// Its [fields](MatrixProperties) can be read but not changed, so every instruction is a real one:
///
/// ```compile_fail,E0594
/// # use wavetile_layout::{Arch, atom::MatrixInstruction};
/// let mut instruction = MatrixInstruction::all(Arch::Gfx942).next().unwrap();
/// instruction.shape = [8, 8, 8];
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatrixInstruction(MatrixProperties);

impl Deref for MatrixInstruction {
    type Target = MatrixProperties;

    fn deref(&self) -> &MatrixProperties {
        &self.0
    }
}

/// The fields of a [`MatrixInstruction`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct MatrixProperties {
    /// The architecture that has it, or `None` for [plain multiply-adds](MatrixInstruction::portable).
    pub arch: Option<Arch>,
    /// The lanes that take part.
    pub wave_size: usize,
    /// M, N and K.
    pub shape: [usize; 3],
    /// The formats of A and of B.
    pub formats: [Format; 2],
}

/// The shapes for operands of `bytes` bytes, the one with fewest accumulators first.
fn shapes(arch: Arch, bytes: usize) -> &'static [[usize; 3]] {
    match (arch, bytes) {
        (Arch::Gfx90a | Arch::Gfx942, 2) => &[[16, 16, 16], [32, 32, 8]],
        (Arch::Gfx942, 1) | (Arch::Gfx950, 1 | 2) => &[[16, 16, 32], [32, 32, 16]],
        (Arch::Gfx1100, 2) | (Arch::Gfx1201, 1 | 2) => &[[16, 16, 16]],
        (Arch::Gfx1250, 2) => &[[16, 16, 32]],
        (Arch::Gfx1250, 1) => &[[16, 16, 64]],
        (Arch::Sm90, 2) => &[[16, 8, 16]],
        (Arch::Sm90, 1) => &[[16, 8, 32]],
        _ => &[],
    }
}

impl MatrixInstruction {
    /// Every instruction of `arch`, at its usual wave size.
    pub fn all(arch: Arch) -> impl Iterator<Item = Self> {
        let pairs = Format::ALL
            .into_iter()
            .flat_map(|a| Format::ALL.map(|b| [a, b]));
        pairs.flat_map(move |formats| Self::with_formats(arch, formats))
    }

    fn with_formats(arch: Arch, formats: [Format; 2]) -> impl Iterator<Item = Self> {
        let info = arch.info();
        let exists = match formats.map(Format::fp8_family) {
            [None, None] => formats[0] == formats[1] && formats[0].bytes() == 2,
            families => families == [info.native_fp8; 2],
        };
        let shapes = if exists {
            shapes(arch, formats[0].bytes())
        } else {
            &[]
        };
        shapes.iter().map(move |&shape| {
            MatrixInstruction(MatrixProperties {
                arch: Some(arch),
                wave_size: info.usual_wave_size,
                shape,
                formats,
            })
        })
    }

    /// The smallest hardware instruction that `target` can run on these formats of A and B. With
    /// none, convert the operands to formats that have one, or take [`Self::portable`].
    pub fn for_target(target: &Chip, formats: [Format; 2]) -> Option<Self> {
        Self::with_formats(target.instruction_set()?, formats).find(|found| found.runs_on(target))
    }

    /// Plain multiply-adds behind the same interface, for any device and any formats.
    pub fn portable(target: &Chip, formats: [Format; 2]) -> Self {
        let [rows, columns] = portable_lanes(target.wave_size).map(|lanes| lanes * PORTABLE_BLOCK);
        MatrixInstruction(MatrixProperties {
            arch: None,
            wave_size: target.wave_size,
            shape: [rows, columns, PORTABLE_DEPTH],
            formats,
        })
    }

    /// Whether `target` can run it.
    pub fn runs_on(&self, target: &Chip) -> bool {
        self.wave_size == target.wave_size
            && self
                .arch
                .is_none_or(|arch| target.instruction_set() == Some(arch))
    }

    /// Checks that it flushes no fp8 value of A or B, which are stored in `formats`, once that is
    /// widened to its own format.
    pub fn check_widening(&self, formats: [Format; 2]) -> Result<(), Error> {
        for (from, to) in formats.into_iter().zip(self.formats) {
            let has_subnormals =
                from.fp8_family().is_some() && from.bias() + from.mantissa_bits() > to.bias();
            if self.arch == Some(Arch::Gfx90a) && has_subnormals {
                return Err(Error::Product {
                    reason: format!(
                        "the smallest {from} values are subnormal as {to}, and gfx90a's {self} \
                         takes those for zero; let `Product::new` choose the instruction"
                    ),
                });
            }
        }
        Ok(())
    }

    /// The words of A and of B that each lane passes.
    pub fn operand_words(&self) -> [usize; 2] {
        let elements = [self.a_layout(), self.b_layout()].map(|layout| layout.registers());
        [0, 1].map(|i| elements[i] * self.formats[i].bytes() / 4)
    }

    /// The accumulators that each lane holds.
    pub fn accumulators(&self) -> usize {
        self.shape[0] * self.shape[1] / self.wave_size
    }

    /// Its mnemonic.
    pub fn name(&self) -> String {
        let ([m, n, k], [a, b]) = (self.shape, self.formats);
        let kind = match self.arch {
            None => return format!("multiply-add {m}x{n}x{k} of {a} and {b}"),
            Some(Arch::Sm90) => {
                return format!("mma.sync.aligned.m{m}n{n}k{k}.row.col.f32.{a}.{b}.f32");
            }
            Some(Arch::Gfx90a | Arch::Gfx942 | Arch::Gfx950) => "mfma",
            Some(Arch::Gfx1100 | Arch::Gfx1201 | Arch::Gfx1250) => "wmma",
        };
        let second = if a.bytes() == 1 {
            format!("_{}", b.amd_name())
        } else {
            String::new()
        };
        format!("v_{kind}_f32_{m}x{n}x{k}_{}{second}", a.amd_name())
    }
}

impl fmt::Display for MatrixInstruction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.name())
    }
}

impl Format {
    /// Its name in AMD's mnemonics, which do not tell the two families apart.
    pub fn amd_name(self) -> &'static str {
        match self {
            Format::E4m3 | Format::E4m3Fnuz => "fp8",
            Format::E5m2 | Format::E5m2Fnuz => "bf8",
            _ => self.name(),
        }
    }
}
