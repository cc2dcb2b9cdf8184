//! The matrix instructions that a warpgroup runs on operands in LDS.

use super::{
    Operand,
    table::{self, Group, Operands},
};
use crate::{Arch, Format, lds::Boxes};

/// A sequence of Hopper's `wgmma` instructions, by which a warpgroup of four waves multiplies a 64
/// x K matrix by a K x N matrix. Each instruction covers 32 bytes of K.
///
/// B lies in LDS as [`Boxes`] with lines of 128 bytes, and so does A unless it is in registers.
/// Wave `w` of the warpgroup accumulates the 16 rows from `16 w` on. Its accumulators are laid out
/// like `mma.sync` 16x8 results side by side, and it holds A as for `mma.sync`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct GroupInstruction {
    /// The architecture that has it.
    pub arch: Arch,
    /// The formats of A and of B: both f16, both bf16, or any two of e4m3 and e5m2.
    pub formats: [Format; 2],
    /// N: a multiple of 8, up to 256.
    pub columns: usize,
    /// K: a multiple of 128 bytes.
    pub depth: usize,
    /// For A and for B, whether the operand is contiguous along M or N instead of K. fp8 operands
    /// must be contiguous along K.
    pub transposed: [bool; 2],
    /// The lines in each box of A and of B. The instructions may read only some of those lines.
    pub lines: [usize; 2],
    /// Whether A comes from registers.
    pub a_in_registers: bool,
    /// Whether it adds to accumulators. Otherwise it starts from zero.
    pub adds: bool,
}

/// The shape of the smallest instruction, and the rest of its row in the table.
fn row(arch: Arch, formats: [Format; 2]) -> Option<([usize; 3], Group)> {
    table::rows(arch, formats).find_map(|row| match row.operands {
        Operands::Lds(group) => Some((row.shape, group)),
        Operands::Registers(_) => None,
    })
}

impl GroupInstruction {
    /// The sequence that covers the whole N and K of LDS tiles of `m` x `k` and `k` x `n`, if
    /// `arch` has such an instruction for these formats.
    pub fn find(
        arch: Arch,
        formats: [Format; 2],
        [m, n, k]: [usize; 3],
        transposed: [bool; 2],
    ) -> Option<Self> {
        let (least, group) = row(arch, formats)?;
        let line = Boxes::LINE / formats[0].bytes();
        let fits = m.is_multiple_of(least[0])
            && n.is_multiple_of(least[1])
            && n <= group.most_columns
            && k.is_multiple_of(line)
            && (group.can_transpose || transposed == [false; 2]);
        fits.then_some(GroupInstruction {
            arch,
            formats,
            columns: n,
            depth: k,
            transposed,
            lines: [0, 1].map(|side| if transposed[side] { k } else { [m, n][side] }),
            a_in_registers: false,
            adds: true,
        })
    }

    /// Whether `arch` has any such instruction.
    pub fn exists_on(arch: Arch) -> bool {
        let mut formats = Format::ALL.into_iter();
        formats.any(|format| row(arch, [format; 2]).is_some())
    }

    fn row(self) -> ([usize; 3], Group) {
        row(self.arch, self.formats).expect("`find` took it from the table")
    }

    /// The waves in a warpgroup.
    pub fn waves(self) -> usize {
        self.row().1.waves
    }

    /// M, N and K.
    pub fn shape(self) -> [usize; 3] {
        [self.row().0[0], self.columns, self.depth]
    }

    /// The K of one instruction of the sequence.
    pub fn step(self) -> usize {
        self.row().0[2]
    }

    /// If the instruction accumulates with less precision than f32: the largest K that it may sum
    /// before its result is added to f32 accumulators.
    pub fn promotion_interval(self) -> Option<usize> {
        self.row().1.promotion_interval
    }

    /// The accumulators that each lane holds.
    pub fn accumulators(self) -> usize {
        self.shape()[0] * self.columns / self.threads()
    }

    /// How many operands the instruction takes for A: one for its address, or one for each word
    /// that a lane holds.
    pub fn operands_of_a(self) -> usize {
        match self.a_in_registers {
            true => self.shape()[0] * self.depth * self.formats[0].bytes() / 4 / self.threads(),
            false => 1,
        }
    }

    fn threads(self) -> usize {
        self.waves() * self.arch.info().usual_wave_size
    }

    /// Where an element of `operand` lies before the swizzle, in bytes. `across` is its row of A or
    /// its column of B.
    pub fn offset(self, operand: Operand, across: usize, k: usize) -> usize {
        let side = operand.index();
        let (line, along) = match self.transposed[side] {
            true => (k, across),
            false => (across, k),
        };
        let byte = along * self.formats[side].bytes();
        (byte / Boxes::LINE * self.lines[side] + line) * Boxes::LINE + byte % Boxes::LINE
    }
}
