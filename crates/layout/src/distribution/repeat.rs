//! Distributions that repeat a smaller one in further registers or waves, and the way back.

use super::{Axis, Digit, Digits, Distribution};
use crate::Error;

impl Distribution {
    /// Each lane holds `repeat.size` times as much, in new highest registers. The coordinates
    /// from `repeat.step` on move apart to make room for the new digit.
    pub fn repeated(&self, repeat: Digit) -> Result<Self, Error> {
        let open = |digits: &Digits| {
            let mut opened = Vec::new();
            for digit in digits.iter() {
                if digit.axis != repeat.axis || digit.step * digit.size <= repeat.step {
                    opened.push(digit);
                    continue;
                }
                let below = (repeat.step / digit.step).max(1);
                let step = digit.step * below;
                if !digit.size.is_multiple_of(below) || !step.is_multiple_of(repeat.step) {
                    return Err(Error::Distribution {
                        reason: format!("`{repeat}` cuts `{digit}` unevenly, in {self}"),
                    });
                }
                opened.extend([
                    Digit {
                        size: below,
                        ..digit
                    },
                    Digit {
                        size: digit.size / below,
                        step: step * repeat.size,
                        ..digit
                    },
                ]);
            }
            Ok(opened)
        };
        let mut registers = open(&self.registers)?;
        registers.push(repeat);
        Self::new(&registers, &open(&self.lanes)?, &open(&self.waves)?)
    }

    /// Undoes one repeat along `axis`: the least factor of the furthest register digit, provided
    /// that its step is at least `keep`. It gives the smaller distribution and that repeat.
    pub fn without_repeat(&self, axis: Axis, keep: usize) -> Option<(Self, Digit)> {
        let along = self
            .registers
            .iter()
            .filter(|digit| digit.axis == Some(axis));
        let furthest = along.max_by_key(|digit| digit.step)?;
        let factor = (2..).find(|&factor| furthest.size.is_multiple_of(factor))?;
        let repeat = Digit::along(axis, factor, furthest.step * furthest.size / factor);
        let close = |digits: &Digits| -> Vec<Digit> {
            let closed = digits.iter().map(|digit| match digit {
                _ if digit == furthest => Digit {
                    size: digit.size / factor,
                    ..digit
                },
                _ if digit.axis == Some(axis) && digit.step > furthest.step => Digit {
                    step: digit.step / factor,
                    ..digit
                },
                _ => digit,
            });
            closed.collect()
        };
        let smaller = Self::new(
            &close(&self.registers),
            &close(&self.lanes),
            &close(&self.waves),
        );
        smaller
            .ok()
            .filter(|_| repeat.step >= keep)
            .map(|smaller| (smaller, repeat))
    }

    /// One wave's distribution, side by side in `waves`, the lowest digit first. Each is an axis
    /// and a count, and waves along no axis hold copies.
    pub fn across_waves(&self, waves: [(Option<Axis>, usize); 2]) -> Result<Self, Error> {
        let waves = waves.map(|(axis, size)| match axis {
            Some(axis) => Digit::along(axis, size, self.shape()[axis.index()]),
            None => Digit::copies(size),
        });
        Self::new(&self.register_digits(), &self.lane_digits(), &waves)
    }
}
