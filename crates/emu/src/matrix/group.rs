//! `wgmma`: the layout of its operands, and what one wave computes.
//!
//! The address formulas are written independently of the library's, so that a mistake in either
//! shows.

use wavetile::{Format, isa::GroupInstruction};

use super::{Arithmetic, short_sums::ShortSums};
use crate::hardware::{swizzle, widen_f16};

/// The bytes in a line of an operand in LDS.
pub(crate) const LINE: usize = 128;
const LANES: usize = 32;
const WAVES: usize = 4;
/// The rows that one wave sums.
const ROWS: usize = 16;

/// B, in the form that its arithmetic takes.
pub(crate) enum Right {
    Plain(Vec<f32>),
    Short(ShortSums),
}

/// A sequence of `wgmma` instructions. Side 0 is A, and side 1 is B.
pub(crate) struct GroupProduct {
    pub group: GroupInstruction,
    fp8_values: [[f32; 256]; 2],
}

impl GroupProduct {
    pub fn new(group: GroupInstruction) -> Self {
        let fp8_values = group.formats.map(super::fp8_values);
        GroupProduct { group, fp8_values }
    }

    /// The words of A that a lane holds, if A is in registers.
    pub fn words_of_a(&self) -> usize {
        ROWS * self.group.depth * self.group.formats[0].bytes() / 4 / LANES
    }

    /// Returns the offset of each box from the operand's address, the bytes in each box, and the
    /// bytes that are read from each line of the last box.
    pub fn boxes(&self, side: usize) -> (Vec<usize>, usize, usize) {
        let group = self.group;
        let across = [WAVES * ROWS, group.columns][side];
        let (lines, along) = match group.transposed[side] {
            true => (group.depth, across),
            false => (across, group.depth),
        };
        let width = along * group.formats[side].bytes();
        let count = width.div_ceil(LINE);
        let starts = (0..count).map(|number| number * group.lines[side] * LINE);
        (starts.collect(), lines * LINE, width - (count - 1) * LINE)
    }

    /// Calls `put` with each element of 4 `N` bytes, and its place among them.
    #[inline(always)]
    fn decode<const N: usize>(
        &self,
        side: usize,
        words: [u32; N],
        mut put: impl FnMut(usize, f32),
    ) {
        let half = |i: usize| (words[i / 2] >> (i % 2 * 16)) as u16;
        let byte = |i: usize| usize::from((words[i / 4] >> (i % 4 * 8)) as u8);
        match self.group.formats[side] {
            Format::F16 => (0..2 * N).for_each(|i| put(i, widen_f16(half(i)))),
            Format::Bf16 => {
                (0..2 * N).for_each(|i| put(i, f32::from_bits(u32::from(half(i)) << 16)))
            }
            _ => (0..4 * N).for_each(|i| put(i, self.fp8_values[side][byte(i)])),
        }
    }

    /// `count` rows of A or columns of B, from `first` on, as a row-major matrix. `load` gives the
    /// 16 bytes at an address in LDS.
    fn gather(
        &self,
        side: usize,
        address: usize,
        [first, count]: [usize; 2],
        load: impl Fn(usize) -> [u32; 4],
    ) -> Vec<f32> {
        let (depth, size) = (self.group.depth, self.group.formats[side].bytes());
        // For the M or N axis, and for K: the first index, the length, and the stride in the
        // result.
        let mut axes = [
            (first, count, [depth, 1][side]),
            (0, depth, [1, count][side]),
        ];
        if self.group.transposed[side] {
            axes.reverse();
        }
        let [(first_line, lines, line_stride), (start, length, stride)] = axes;
        let mut matrix = vec![0.0; count * depth];
        for along in (0..length).step_by(16 / size) {
            let byte = (start + along) * size;
            let top = address + byte / LINE * self.group.lines[side] * LINE + byte % LINE;
            for line in 0..lines {
                let words = load(swizzle(top + (first_line + line) * LINE, LINE));
                let at = line * line_stride + along * stride;
                self.decode(side, words, |i, value| matrix[at + i * stride] = value);
            }
        }
        matrix
    }

    /// The rows of A that a `wave` of the workgroup multiplies.
    pub fn left_in_lds(
        &self,
        wave: usize,
        address: usize,
        load: impl Fn(usize) -> [u32; 4],
    ) -> Vec<f32> {
        self.gather(0, address, [wave % WAVES * ROWS, ROWS], load)
    }

    /// The rows of A, from a wave's registers. Every four registers hold 32 bytes of K, in the
    /// layout of `mma.sync`.
    pub fn left_in_registers(&self, registers: &[&[u32]]) -> Vec<f32> {
        let (depth, size) = (self.group.depth, self.group.formats[0].bytes());
        let mut matrix = vec![0.0; ROWS * depth];
        for (register, words) in registers.iter().enumerate() {
            for (lane, &word) in words.iter().enumerate() {
                let (row, byte) = (
                    lane / 4 + register % 2 * 8,
                    register / 2 * 16 + lane % 4 * 4,
                );
                let at = row * depth + byte / size;
                self.decode(0, [word], |i, value| matrix[at + i] = value);
            }
        }
        matrix
    }

    pub fn right(&self, address: usize, load: impl Fn(usize) -> [u32; 4]) -> Right {
        let (columns, format) = (self.group.columns, self.group.formats[1]);
        let matrix = self.gather(1, address, [0, columns], load);
        match format.fp8_family() {
            Some(_) => Right::Short(ShortSums::new(&matrix, columns, format)),
            None => Right::Plain(matrix),
        }
    }

    /// Fills a wave's `results`. `before` is its accumulators, or nothing for zeros.
    pub fn multiply(
        &self,
        left: &[f32],
        right: &Right,
        before: &[&[u32]],
        results: &mut [&mut [u32]],
    ) {
        let columns = self.group.columns;
        // Lanes 4 r to 4 r + 3 hold every other column of row r, or of row r + 8.
        let place = |register: usize, row: usize| {
            (row + register / 2 % 2 * 8) * columns + register / 4 * 8 + register % 2
        };
        let mut sums = vec![0.0; ROWS * columns];
        for (register, words) in before.iter().enumerate() {
            for (row, words) in words.as_chunks::<4>().0.iter().enumerate() {
                let sums = &mut sums[place(register, row)..][..7];
                (0..4).for_each(|lane| sums[2 * lane] = f32::from_bits(words[lane]));
            }
        }
        match right {
            Right::Plain(right) => {
                Arithmetic::Plain.multiply_add(&mut sums, left, right, self.group.depth)
            }
            Right::Short(right) => right.multiply_add(&mut sums, left, self.group.formats[0]),
        }
        for (register, words) in results.iter_mut().enumerate() {
            for (row, words) in words.as_chunks_mut::<4>().0.iter_mut().enumerate() {
                let sums = &sums[place(register, row)..][..7];
                *words = std::array::from_fn(|lane| sums[2 * lane].to_bits());
            }
        }
    }
}
