//! The vendors' formulas for the element of a matrix that each lane holds in each register.
//!
//! They do not use the library's table, so a mistake in that table gives wrong sums here.

use wavetile::{Arch, Family, isa::MatrixInstruction};

/// The row of A or the column of B that element `i` of a lane has, and its K.
pub(crate) fn operand(
    instruction: MatrixInstruction,
    is_a: bool,
    lane: usize,
    i: usize,
) -> [usize; 2] {
    let [m, _, k] = instruction.shape;
    let per_word = 4 / instruction.formats[0].bytes();
    let (word, along) = (i / per_word, lane % 4 * per_word + i % per_word);
    // The two halves of a wave alternate along K.
    let in_turns = |run: usize| [lane % 16, i / run * 2 * run + lane / 16 * run + i % run];
    match instruction.arch.map(Arch::family) {
        Some(family) if !family.is_amd() && is_a => {
            [lane / 4 + word % 2 * 8, along + word / 2 * k / 2]
        }
        Some(family) if !family.is_amd() => [lane / 4, along + word * k / 2],
        Some(Family::Rdna3) => [lane % 16, i],
        Some(Family::Rdna4) => in_turns(2 * per_word),
        Some(Family::Gfx125) => in_turns(8),
        // A lane of an `f8f6f4` instruction has 16 bytes from each half of K.
        _ if k * m / 64 == 32 => [lane % m, i / 16 * k / 2 + lane / m * 16 + i % 16],
        _ => [lane % m, lane / m * (k * m / 64) + i],
    }
}

/// The row and the column of a lane's accumulator `i`.
pub(crate) fn accumulator(instruction: MatrixInstruction, lane: usize, i: usize) -> [usize; 2] {
    let n = instruction.shape[1];
    match instruction.arch.map(Arch::family) {
        Some(family) if !family.is_amd() => [lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2],
        Some(Family::Rdna3) => [2 * i + lane / 16, lane % 16],
        Some(Family::Rdna4 | Family::Gfx125) => [lane / 16 * 8 + i, lane % 16],
        _ => [i / 4 * (256 / n) + lane / n * 4 + i % 4, lane % n],
    }
}

#[cfg(test)]
mod tests {
    use wavetile::Distribution;

    use super::*;

    /// Checking only the sums would miss an order of K that is wrong in the same way for A and B.
    #[test]
    fn the_librarys_table_follows_the_published_formulas() {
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
