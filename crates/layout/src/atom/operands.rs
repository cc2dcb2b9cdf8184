//! Which lane and register holds each element of a matrix instruction's operands.

use super::MatrixInstruction;
use crate::{Accumulator, Arch, Digit, Distribution};

/// A lane of the portable form sums a square of this many rows and columns.
pub const PORTABLE_BLOCK: usize = 2;
/// K of the portable form: 16 bytes of a 16-bit format.
pub(super) const PORTABLE_DEPTH: usize = 8;

/// The lanes of the portable form along M and along N.
pub(super) fn portable_lanes(wave_size: usize) -> [usize; 2] {
    let columns = wave_size.clamp(1, 8);
    [wave_size / columns, columns]
}

impl MatrixInstruction {
    /// The M x K matrix A, in one wave.
    ///
    /// On RDNA 4 and gfx1250 the hardware numbers K in another order, the same for A and B. The
    /// sum is the same, and this order gives each lane one contiguous run.
    pub fn a_layout(&self) -> Distribution {
        self.operand(0)
    }

    /// The K x N matrix B, in one wave.
    pub fn b_layout(&self) -> Distribution {
        self.operand(1).transposed()
    }

    /// A, or the transpose of B.
    fn operand(&self, which: usize) -> Distribution {
        let (rows, depth) = (self.shape[which], self.shape[2]);
        match self.arch {
            None => {
                let [m_lanes, n_lanes] = portable_lanes(self.wave_size);
                let lanes = match which {
                    0 => [Digit::copies(n_lanes), Digit::rows(m_lanes, PORTABLE_BLOCK)],
                    _ => [Digit::rows(n_lanes, PORTABLE_BLOCK), Digit::copies(m_lanes)],
                };
                wave(
                    &[Digit::columns(depth, 1), Digit::rows(PORTABLE_BLOCK, 1)],
                    &lanes,
                )
            }
            Some(Arch::Sm90) => {
                let word = depth / 8;
                let registers = [
                    Digit::columns(word, 1),
                    Digit::rows(rows / 8, 8),
                    Digit::columns(2, depth / 2),
                ];
                wave(&registers, &[Digit::columns(4, word), Digit::rows(8, 1)])
            }
            Some(Arch::Gfx1100) => wave(
                &[Digit::columns(depth, 1)],
                &[Digit::rows(rows, 1), Digit::copies(2)],
            ),
            Some(_) => {
                let groups = self.wave_size / rows;
                let run = depth / groups;
                wave(
                    &[Digit::columns(run, 1)],
                    &[Digit::rows(rows, 1), Digit::columns(groups, run)],
                )
            }
        }
    }

    /// The M x N accumulators, in one wave.
    pub fn accumulator_layout(&self) -> Distribution {
        let Some(arch) = self.arch else {
            let [m_lanes, n_lanes] = portable_lanes(self.wave_size);
            return wave(
                &[
                    Digit::columns(PORTABLE_BLOCK, 1),
                    Digit::rows(PORTABLE_BLOCK, 1),
                ],
                &[
                    Digit::columns(n_lanes, PORTABLE_BLOCK),
                    Digit::rows(m_lanes, PORTABLE_BLOCK),
                ],
            );
        };
        let mut layouts = Accumulator::of(arch).iter().map(|layout| layout.wave());
        layouts
            .find(|layout| layout.shape() == self.shape[..2])
            .expect("every instruction's result has a layout")
    }
}

fn wave(registers: &[Digit], lanes: &[Digit]) -> Distribution {
    Distribution::new(registers, lanes, &[]).expect("every row of the table covers its matrix")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Where the sources that the table cites put a lane's element: its row of A or column of B,
    /// and its K.
    fn operand(instruction: MatrixInstruction, is_a: bool, lane: usize, i: usize) -> [usize; 2] {
        let [m, _, k] = instruction.shape;
        let per_word = 4 / instruction.formats[0].bytes();
        let (word, along) = (i / per_word, lane % 4 * per_word + i % per_word);
        match instruction.arch {
            Some(Arch::Sm90) if is_a => [lane / 4 + word % 2 * 8, along + word / 2 * k / 2],
            Some(Arch::Sm90) => [lane / 4, along + word * k / 2],
            Some(Arch::Gfx1100) => [lane % 16, i],
            Some(Arch::Gfx1201 | Arch::Gfx1250) => [lane % 16, lane / 16 * k / 2 + i],
            _ => [lane % m, lane / m * (k * m / 64) + i],
        }
    }

    fn accumulator(instruction: MatrixInstruction, lane: usize, i: usize) -> [usize; 2] {
        let n = instruction.shape[1];
        match instruction.arch {
            Some(Arch::Sm90) => [lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2],
            Some(Arch::Gfx1100) => [2 * i + lane / 16, lane % 16],
            Some(Arch::Gfx1201 | Arch::Gfx1250) => [lane / 16 * 8 + i, lane % 16],
            _ => [i / 4 * (256 / n) + lane / n * 4 + i % 4, lane % n],
        }
    }

    #[test]
    fn every_layout_follows_the_published_formulas() {
        for instruction in Arch::ALL.into_iter().flat_map(MatrixInstruction::all) {
            let check = |layout: Distribution, formula: &dyn Fn(usize, usize) -> [usize; 2]| {
                for lane in 0..instruction.wave_size {
                    for i in 0..layout.registers() {
                        let found = layout.position(0, lane, i);
                        assert_eq!(found, formula(lane, i), "{instruction}: lane {lane}, {i}");
                    }
                }
            };
            check(instruction.a_layout(), &|lane, i| {
                operand(instruction, true, lane, i)
            });
            check(instruction.b_layout().transposed(), &|lane, i| {
                operand(instruction, false, lane, i)
            });
            check(instruction.accumulator_layout(), &|lane, i| {
                accumulator(instruction, lane, i)
            });
        }
    }
}
