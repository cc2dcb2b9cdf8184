//! The usual distributions, and those derived from another.

use std::collections::HashMap;

use num_integer::gcd;

use super::{Axis, Digit, Digits, Distribution, Workgroup};
use crate::Error;

impl Distribution {
    /// Each lane holds `vector` consecutive elements of a row, and the next lane holds the next
    /// `vector`, so a wave's accesses are coalesced. The workgroup repeats that pattern down the
    /// tile until the tile is covered.
    pub fn raked(workgroup: Workgroup, shape: [usize; 2], vector: usize) -> Result<Self, Error> {
        Self::blocked(workgroup, shape, [1, vector])
    }

    /// Each lane holds blocks of `block` rows and columns. The blocks go to lanes first, then to
    /// waves, then to further registers, and fill the columns before the rows. Any lanes or waves
    /// that are left over hold copies.
    pub fn blocked(
        workgroup: Workgroup,
        shape: [usize; 2],
        block: [usize; 2],
    ) -> Result<Self, Error> {
        Self::blocked_in_runs(workgroup, shape, block, workgroup.wave_size)
    }

    /// Like [`blocked`](Self::blocked), but at most `run` consecutive lanes lie side by side. The
    /// wave's other lanes go down the rows first. `run` is a power of two.
    pub fn blocked_in_runs(
        workgroup: Workgroup,
        shape: [usize; 2],
        block: [usize; 2],
        run: usize,
    ) -> Result<Self, Error> {
        check_blocks(shape, block)?;
        if !run.is_power_of_two() {
            let reason = format!("{run} lanes are not a wave, nor a power of two within one");
            return Err(Error::Distribution { reason });
        }
        let mut covered = block;
        let mut spread = |mut count: usize, run: usize| {
            let order = [
                (Axis::Columns, run),
                (Axis::Rows, count),
                (Axis::Columns, count),
            ];
            let [columns, rows, more_columns] = order.map(|(axis, most)| {
                let step = &mut covered[axis.index()];
                let size = gcd(shape[axis.index()] / *step, gcd(count, most));
                let digit = Digit::along(axis, size, *step);
                *step *= digit.size;
                count /= digit.size;
                digit
            });
            [columns, rows, more_columns, Digit::copies(count)]
        };
        let lanes = spread(workgroup.wave_size, run);
        let waves = spread(workgroup.waves, workgroup.waves);
        let registers = [
            Digit::columns(block[1], 1),
            Digit::rows(block[0], 1),
            Digit::columns(shape[1] / covered[1], covered[1]),
            Digit::rows(shape[0] / covered[0], covered[0]),
        ];
        Self::of_covering(&registers, &lanes, &waves)
    }

    /// The same registers with rows and columns swapped.
    pub fn transposed(&self) -> Self {
        Distribution {
            registers: self.registers.transposed(),
            lanes: self.lanes.transposed(),
            waves: self.waves.transposed(),
        }
    }

    /// The distribution of one value for each `block` of rows and columns. Every lane that holds
    /// part of a block holds a copy of that block's value. Reductions produce such a distribution,
    /// and broadcasts take one.
    pub fn per_block(&self, block: [usize; 2]) -> Result<Self, Error> {
        check_blocks(self.shape(), block)?;
        let coarsen = |digits: &Digits| {
            let mut coarse = Vec::new();
            for digit in digits.iter() {
                let (within, across) = digit.cut(block).ok_or_else(|| Error::Distribution {
                    reason: format!("blocks of {block:?} cut `{digit}` unevenly, in {self}"),
                })?;
                coarse.extend([Digit::copies(within), across]);
            }
            Ok::<_, Error>(coarse)
        };
        let mut registers = coarsen(&self.registers)?;
        registers.retain(|digit| digit.axis.is_some());
        Self::new(&registers, &coarsen(&self.lanes)?, &coarsen(&self.waves)?)
    }

    /// The same elements in each lane, reordered so that consecutive registers are consecutive
    /// along `axis`.
    pub fn with_registers_along(&self, axis: Axis) -> Self {
        let mut registers = self.register_digits();
        registers.sort_by_key(|digit| (digit.axis != Some(axis), digit.step));
        Self::new(&registers, &self.lane_digits(), &self.wave_digits()).unwrap_or(*self)
    }

    /// The distribution of a 4-bit tile's bytes, where each byte holds two neighbours along `axis`.
    #[doc(hidden)]
    pub fn in_pairs(&self, axis: Axis) -> Result<Self, Error> {
        self.per_block(Axis::BOTH.map(|it| if it == axis { 2 } else { 1 }))
    }

    /// Whether the two neighbours along `axis` that share a byte are always in the same lane.
    #[doc(hidden)]
    pub fn has_pairs(&self, axis: Axis) -> bool {
        self.runs(axis)[0].len().is_multiple_of(2)
    }

    /// [`per_block`](Self::per_block) for the whole of `axis`: reducing the columns leaves one
    /// value for each row.
    pub fn reduced(&self, axis: Axis) -> Self {
        self.per_block(self.whole(axis))
            .expect("a whole axis cuts no digit")
    }

    /// Whether any block of `block` rows and columns is spread over more than one wave.
    pub fn crosses_waves(&self, block: [usize; 2]) -> bool {
        self.waves
            .iter()
            .any(|digit| digit.cut(block).is_some_and(|(within, _)| within > 1))
    }

    /// The bytes of LDS that waves need to exchange these reduced values: one f32 for each value
    /// that a wave holds.
    #[doc(hidden)]
    pub fn trading_bytes(&self) -> usize {
        let distinct = self.lanes.iter().filter(|digit| digit.axis.is_some());
        let lanes: usize = distinct.map(|digit| digit.size).product();
        self.waves.count() * lanes * self.registers() * size_of::<f32>()
    }

    /// For each register, the register of `coarse` that holds the value of its block.
    #[doc(hidden)]
    pub fn block_registers(&self, block: [usize; 2], coarse: &Distribution) -> Vec<usize> {
        let registers: HashMap<_, _> = (0..coarse.registers())
            .map(|register| (coarse.position(0, 0, register), register))
            .collect();
        let holder = |register| {
            let [row, column] = self.position(0, 0, register);
            registers[&[row / block[0], column / block[1]]]
        };
        (0..self.registers()).map(holder).collect()
    }

    /// The block that spans `axis` and is one element thick.
    pub fn whole(&self, axis: Axis) -> [usize; 2] {
        let mut block = self.shape();
        block[axis.other().index()] = 1;
        block
    }
}

impl Digit {
    /// Splits the digit at the size of a block. Returns how many of its values stay within one
    /// block, and the digit that counts blocks.
    pub fn cut(self, block: [usize; 2]) -> Option<(usize, Digit)> {
        let Some(axis) = self.axis else {
            return Some((1, self));
        };
        let length = block[axis.index()];
        if self.step.is_multiple_of(length) {
            Some((
                1,
                Digit {
                    step: self.step / length,
                    ..self
                },
            ))
        } else if length.is_multiple_of(self.step * self.size) {
            Some((self.size, Digit::along(axis, 1, 1)))
        } else if length.is_multiple_of(self.step) && self.size.is_multiple_of(length / self.step) {
            let within = length / self.step;
            Some((within, Digit::along(axis, self.size / within, 1)))
        } else {
            None
        }
    }
}

fn check_blocks(shape: [usize; 2], block: [usize; 2]) -> Result<(), Error> {
    if (0..2).all(|axis| shape[axis] > 0 && shape[axis].is_multiple_of(block[axis])) {
        return Ok(());
    }
    Err(Error::Distribution {
        reason: format!("blocks of {block:?} do not fill a tile of {shape:?}"),
    })
}
