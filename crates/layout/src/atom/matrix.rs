//! The matrix instructions that one wave runs on operands in its registers.

use std::{fmt, ops::Deref};

use super::{
    Operand,
    table::{self, FLUSH_SUBNORMALS, Inputs, Kind, Operands, Row, SHORT_FP8_SUMS},
};
use crate::{Arch, Chip, Digit, Distribution, Error, Format};

/// In the portable fallback, each lane accumulates a square block with this many rows and columns.
pub const PORTABLE_BLOCK: usize = 2;
/// The K of the portable fallback: 16 bytes of a 16-bit format.
const PORTABLE_DEPTH: usize = 8;

/// An instruction by which a wave adds the product of an M x K and a K x N matrix to an M x N
/// matrix of f32.
///
/// | family | f16, bf16 | its own fp8 |
/// |---|---|---|
/// | CDNA 1 | MFMA 16x16x16, 32x32x8, for f16 only | |
/// | CDNA 2 | MFMA 16x16x16, 32x32x8 | |
/// | CDNA 3 | MFMA 16x16x16, 32x32x8 | MFMA 16x16x32, 32x32x16 |
/// | CDNA 4 | MFMA 16x16x32, 32x32x16 | MFMA 16x16x32, 32x32x16, 16x16x128, 32x32x64 |
/// | RDNA 2 | | |
/// | RDNA 3 | WMMA 16x16x16 | |
/// | RDNA 4 | WMMA 16x16x16 | WMMA 16x16x16 |
/// | gfx1250 | WMMA 16x16x32 | WMMA 16x16x64 |
/// | Ampere | `mma.sync` 16x8x16 | |
/// | Ada, Hopper, Blackwell | `mma.sync` 16x8x16 | `mma.sync` 16x8x32 |
///
/// The two fp8 formats of a family may be mixed. CDNA 2 flushes subnormal inputs to zero, and RDNA
/// 3 is inexact even on small integers. The layouts are in the hardware's own order.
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

impl MatrixInstruction {
    /// Every instruction of `arch`, at its usual wave size.
    pub fn all(arch: Arch) -> impl Iterator<Item = Self> {
        let pairs = Format::ALL
            .into_iter()
            .flat_map(|a| Format::ALL.map(|b| [a, b]));
        pairs.flat_map(move |formats| Self::with_formats(arch, formats))
    }

    pub(super) fn with_formats(arch: Arch, formats: [Format; 2]) -> impl Iterator<Item = Self> {
        let in_registers = |row: &&Row| matches!(row.operands, Operands::Registers(_));
        let rows = table::rows(arch, formats).filter(in_registers);
        rows.map(move |row| {
            MatrixInstruction(MatrixProperties {
                arch: Some(arch),
                wave_size: arch.info().usual_wave_size,
                shape: row.shape,
                formats,
            })
        })
    }

    /// Its row of the table. The portable fallback has no row.
    fn row(&self) -> Option<&'static Row> {
        table::rows(self.arch?, self.formats).find(|row| row.shape == self.shape)
    }

    /// The smallest hardware instruction that `target` can run on these formats of A and B. If
    /// there is none, convert the operands to formats that have an instruction, or use
    /// [`Self::portable`].
    pub fn for_target(target: &Chip, formats: [Format; 2]) -> Option<Self> {
        Self::with_formats(target.instruction_set()?, formats).find(|found| found.runs_on(target))
    }

    /// Plain multiply-adds behind the same interface, for any device and any formats.
    pub fn portable(target: &Chip, formats: [Format; 2]) -> Self {
        let lane_columns = target.wave_size.clamp(1, 8);
        let [rows, columns] =
            [target.wave_size / lane_columns, lane_columns].map(|lanes| lanes * PORTABLE_BLOCK);
        MatrixInstruction(MatrixProperties {
            arch: None,
            wave_size: target.wave_size,
            shape: [rows, columns, PORTABLE_DEPTH],
            formats,
        })
    }

    /// The instruction of the same shape that takes A in B's format, and B in A's.
    pub fn with_swapped_formats(&self) -> Self {
        MatrixInstruction(MatrixProperties {
            formats: [self.formats[1], self.formats[0]],
            ..self.0
        })
    }

    /// The instruction that covers a K of `depth` in the fewest steps. That is this instruction, or
    /// one with the same M and N and a larger K that divides `depth`.
    ///
    /// The instruction with the larger K has the same accumulator layout, and each lane holds the
    /// same row of A and column of B. It can therefore replace several of these instructions, and
    /// takes their operand words concatenated.
    pub fn for_depth(&self, depth: usize) -> Self {
        let fits = |it: &Self| depth.is_multiple_of(it.shape[2]);
        let deepest = self.deeper().filter(fits).max_by_key(|it| it.shape[2]);
        deepest.unwrap_or(*self)
    }

    /// The greatest K of an instruction that [`for_depth`](Self::for_depth) can give.
    pub fn greatest_depth(&self) -> usize {
        let depths = self.deeper().map(|it| it.shape[2]);
        depths.max().unwrap_or(self.shape[2])
    }

    fn deeper(&self) -> impl Iterator<Item = Self> {
        let ([m, n, k], formats) = (self.shape, self.formats);
        let all = (self.arch.into_iter()).flat_map(move |arch| Self::with_formats(arch, formats));
        all.filter(move |it| it.shape[..2] == [m, n] && it.shape[2] > k)
    }

    /// The codes that tell an `f8f6f4` instruction the formats of A and B, in its `cbsz` and `blgp`
    /// fields. Other instructions have the formats in their names.
    pub fn format_codes(&self) -> Option<[u32; 2]> {
        let [a, b] = self.formats.map(format_code);
        (self.row()?.kind == Kind::F8f6f4).then_some([a?, b?])
    }

    /// Whether `target` can run it.
    pub fn runs_on(&self, target: &Chip) -> bool {
        self.wave_size == target.wave_size
            && self
                .arch
                .is_none_or(|arch| target.instruction_set() == Some(arch))
    }

    /// Checks that the instruction flushes no fp8 value to zero, when A and B are stored in
    /// `formats` and widened to the instruction's formats.
    ///
    /// Integer formats are an error too, because the f32 sums would be rounded.
    pub fn check_widening(&self, formats: [Format; 2]) -> Result<(), Error> {
        if let Some(format) = formats
            .iter()
            .chain(&self.formats)
            .find(|it| it.is_integer())
        {
            return Err(Error::Product {
                reason: format!(
                    "an operand holds {format}, but products sum in f32, which would round a sum of \
                     integers; `convert` it to a float format first"
                ),
            });
        }
        for (from, to) in formats.into_iter().zip(self.formats) {
            let has_subnormals =
                from.fp8_family().is_some() && from.bias() + from.mantissa_bits() > to.bias();
            let flushing = self
                .arch
                .filter(|arch| FLUSH_SUBNORMALS.contains(&arch.family()));
            if let Some(arch) = flushing.filter(|_| has_subnormals) {
                return Err(Error::Product {
                    reason: format!(
                        "the smallest {from} values are subnormal as {to}, and {arch}'s {self} \
                         takes those for zero; let `Product::new` choose the instruction"
                    ),
                });
            }
        }
        Ok(())
    }

    /// Whether the instruction accumulates with only 14 bits, as Ada's does on fp8.
    /// `wavetile::isa::matrix_multiply` then runs it on zero accumulators, and adds its result to
    /// the real accumulators in f32.
    pub fn has_short_sums(&self) -> bool {
        let is_short = |arch: Arch| SHORT_FP8_SUMS.contains(&arch.family());
        self.formats[0].fp8_family().is_some() && self.arch.is_some_and(is_short)
    }

    /// The M x K matrix A, in one wave.
    pub fn a_layout(&self) -> Distribution {
        self.along_rows(Operand::A)
    }

    /// The K x N matrix B, in one wave.
    pub fn b_layout(&self) -> Distribution {
        self.along_rows(Operand::B).transposed()
    }

    /// A, or the transpose of B.
    fn along_rows(&self, operand: Operand) -> Distribution {
        if let Some(Operands::Registers(held)) = self.row().map(|row| row.operands) {
            let [registers, lanes] = held[operand.index()];
            return wave(registers, lanes);
        }
        // In the portable fallback, a lane holds the whole rows and columns that its sums need.
        let [m_lanes, n_lanes] = [0, 1].map(|axis| self.shape[axis] / PORTABLE_BLOCK);
        let lanes = match operand {
            Operand::A => [Digit::copies(n_lanes), Digit::rows(m_lanes, PORTABLE_BLOCK)],
            Operand::B => [Digit::rows(n_lanes, PORTABLE_BLOCK), Digit::copies(m_lanes)],
        };
        let line = Digit::columns(PORTABLE_DEPTH, 1);
        wave(&[line, Digit::rows(PORTABLE_BLOCK, 1)], &lanes)
    }

    /// The M x N accumulators, in one wave.
    pub fn accumulator_layout(&self) -> Distribution {
        if let Some(row) = self.row() {
            return row.accumulators.wave();
        }
        let [m_lanes, n_lanes] = [0, 1].map(|axis| self.shape[axis] / PORTABLE_BLOCK);
        let registers = [Digit::columns, Digit::rows].map(|digit| digit(PORTABLE_BLOCK, 1));
        let lanes = [
            Digit::columns(n_lanes, PORTABLE_BLOCK),
            Digit::rows(m_lanes, PORTABLE_BLOCK),
        ];
        wave(&registers, &lanes)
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
        let Some(row) = self.row() else {
            return format!("multiply-add {m}x{n}x{k} of {a} and {b}");
        };
        let kind = match row.kind {
            Kind::Mfma => "mfma",
            Kind::F8f6f4 => return format!("v_mfma_f32_{m}x{n}x{k}_f8f6f4"),
            Kind::Wmma => "wmma",
            Kind::MmaSync | Kind::Wgmma => {
                return format!("mma.sync.aligned.m{m}n{n}k{k}.row.col.f32.{a}.{b}.f32");
            }
        };
        let second = match row.inputs {
            Inputs::Half => String::new(),
            Inputs::Fp8 => format!("_{}", b.amd_name()),
        };
        format!("v_{kind}_f32_{m}x{n}x{k}_{}{second}", a.amd_name())
    }
}

/// The code for `format` in an `f8f6f4` instruction, if the instruction supports that format.
pub(super) fn format_code(format: Format) -> Option<u32> {
    match format {
        Format::E4m3 => Some(0),
        Format::E5m2 => Some(1),
        Format::E2m1 => Some(4),
        _ => None,
    }
}

fn wave(registers: &[Digit], lanes: &[Digit]) -> Distribution {
    Distribution::new(registers, lanes, &[]).expect("every row of the table covers its matrix")
}

impl fmt::Display for MatrixInstruction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.name())
    }
}

impl Format {
    /// The format's name in AMD's mnemonics, which do not distinguish OCP from FNUZ.
    pub fn amd_name(self) -> &'static str {
        match self {
            Format::E4m3 | Format::E4m3Fnuz => "fp8",
            Format::E5m2 | Format::E5m2Fnuz => "bf8",
            _ => self.name(),
        }
    }
}
