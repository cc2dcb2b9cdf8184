//! Where a step's loads and stores go among its matrix instructions, on AMD.
//!
//! A wave issues its instructions in order, and a matrix instruction runs for many cycles. One load
//! or store after a matrix instruction is free, but a long batch of them leaves the matrix cores
//! idle. Below, `M` is a few matrix instructions, `G` is a global load, `R` and `W` are an LDS read
//! and write, and `|` is a barrier:
//!
//! ```text
//! through registers   | R R R M G M G M G  M R M R M | M M M  W M W M W M
//! by direct loads     | R R R M   M R M R  M R M R M | M M M  G M G M G M
//! ```

use std::ops::Range;

use super::form::Form;
use crate::{Operand, WIDEST_ACCESS, isa::Work};

/// The part of a step over which each kind of access is spread, in percent of the step's matrix
/// instructions. Loads to registers go early, so that they have most of the step to arrive.
const LOADS_TO_REGISTERS: Range<usize> = 0..20;
const STORES: Range<usize> = 75..100;
/// The LDS reads come first. Direct loads follow the barrier that frees their stage, and have all
/// of the next step to arrive.
const READS: Range<usize> = 0..45;
const DIRECT_LOADS: Range<usize> = 60..100;

impl Form {
    /// The order of one step, as arguments of [`schedule`](crate::isa::schedule()).
    pub(super) fn order(&self) -> Vec<(Work, usize)> {
        let (tiling, product) = (self.tiling, self.product);
        let usual = product.instruction().for_depth(tiling.depth);
        let instruction = self.mx.map_or(usual, |it| it.instruction.unscaled());
        if !self.has_buffers || self.holds_all || instruction.arch.is_none() {
            return Vec::new();
        }
        let [m, n, k] = instruction.shape;
        let sums = product.accumulators().registers() * instruction.wave_size;
        let products = sums / (m * n) * (tiling.depth / k);
        let chunks = |elements: [usize; 2], sizes: [usize; 2]| -> usize {
            let of = |side: usize| (elements[side] * sizes[side]).div_ceil(WIDEST_ACCESS);
            of(0) + of(1)
        };
        let pieces = |side: usize| self.pieces.iter().filter(|it| it.side == side).count();
        let copied = [0, 1].map(|side| self.copier(side).registers() * pieces(side));
        let in_lds = self.layouts.map(|it| it.format().bytes());
        let loads = chunks(copied, self.stored_sizes);

        // Each access, with the number of matrix instructions before it.
        let spread = |work: Work, count: usize, part: Range<usize>| {
            let [first, end] = [part.start, part.end].map(|percent| products * percent / 100);
            (0..count).map(move |number| (first + 1 + number * (end - first) / count, work))
        };
        let mut accesses = Vec::new();
        if self.is_direct {
            // The operands of the first slice of K are read first. The others are read during its product.
            let slice = chunks(
                Operand::BOTH.map(|it| product.operand(it).registers()),
                in_lds,
            );
            let all = slice * tiling.depth / product.depth();
            let first = slice.min(all.div_ceil(2));
            accesses.extend(std::iter::repeat_n((0, Work::LdsLoad), first));
            accesses.extend(spread(Work::LdsLoad, all - first, READS));
            let part = match self.refills_own_stage() {
                true => DIRECT_LOADS,
                false => LOADS_TO_REGISTERS,
            };
            accesses.extend(spread(Work::GlobalLoad, loads, part));
        } else {
            // The compiler places the LDS loads itself, because registers are scarce on this path.
            accesses.extend(spread(Work::GlobalLoad, loads, LOADS_TO_REGISTERS));
            accesses.extend(spread(Work::LdsStore, chunks(copied, in_lds), STORES));
        }
        accesses.sort_by_key(|access| access.0);

        let (mut order, mut done) = (Vec::new(), 0);
        for same in accesses.chunk_by(|a, b| a == b) {
            let (before, work) = same[0];
            order.extend([(Work::Matrix, before - done), (work, same.len())]);
            done = before;
        }
        order.push((Work::Matrix, products.saturating_sub(done)));
        order
    }
}
