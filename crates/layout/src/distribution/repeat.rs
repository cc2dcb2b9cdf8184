//! Distributions that repeat a smaller one over more registers or waves, and the inverse
//! operations.

use super::{Axis, Digit, Digits, Distribution};
use crate::Error;

impl Distribution {
    /// A distribution in which each lane holds `repeat.size` times as many elements. `repeat`
    /// becomes the most significant register digit. Along its axis, the coordinates from
    /// `repeat.step` on move apart to make room for the new digit.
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

    /// Removes one repeat along `axis`, and returns the smaller distribution and that repeat. The
    /// repeat is the smallest factor of the register digit with the largest step, and its step must
    /// be at least `keep`.
    pub fn without_repeat(&self, axis: Axis, keep: usize) -> Option<(Self, Digit)> {
        let along = self.registers.iter().filter(|it| it.axis == Some(axis));
        let furthest = along.max_by_key(|digit| digit.step)?;
        let repeat = Digit::top(axis, furthest.step, furthest.step * furthest.size)?;
        Some((self.without(repeat)?, repeat)).filter(|_| repeat.step >= keep)
    }

    /// The inverse of [`repeated`](Self::repeated), if `repeat` is part of a register digit.
    pub(crate) fn without(&self, repeat: Digit) -> Option<Self> {
        let end = repeat.step * repeat.size;
        let close = |digits: &Digits| {
            let mut closed = Vec::new();
            for digit in digits.iter() {
                let own_end = digit.step * digit.size;
                closed.push(match digit {
                    _ if digit.axis != repeat.axis || own_end <= repeat.step => digit,
                    _ if digit.step >= end => Digit {
                        step: digit.step / repeat.size,
                        ..digit
                    },
                    _ if repeat.step.is_multiple_of(digit.step) && own_end.is_multiple_of(end) => {
                        Digit {
                            size: digit.size / repeat.size,
                            ..digit
                        }
                    }
                    _ => return None,
                });
            }
            Some(closed)
        };
        let [registers, lanes, waves] = [&self.registers, &self.lanes, &self.waves].map(close);
        let smaller = Self::new(&registers?, &lanes?, &waves?).ok()?;
        (smaller.workgroup() == self.workgroup()).then_some(smaller)
    }

    /// The distribution of a slice of `length` rows or columns. Lanes and waves that held other
    /// parts of the axis now hold copies. If `length` does not divide evenly among the digits, the
    /// slice is raked instead.
    pub fn sliced(&self, axis: Axis, length: usize) -> Result<Self, Error> {
        let cut = |digits: &Digits| {
            let mut kept = Vec::new();
            for digit in digits.iter() {
                let size = match digit.axis == Some(axis) {
                    true => digit.size.min(length / digit.step).max(1),
                    false => digit.size,
                };
                kept.extend([Digit { size, ..digit }, Digit::copies(digit.size / size)]);
            }
            kept
        };
        let mut registers = cut(&self.registers);
        registers.retain(|digit| digit.axis.is_some());
        let mut shape = self.shape();
        shape[axis.index()] = length;
        match Self::new(&registers, &cut(&self.lanes), &cut(&self.waves)) {
            Ok(it) if (it.shape(), it.workgroup()) == (shape, self.workgroup()) => Ok(it),
            _ => Self::raked(self.workgroup(), shape, 1),
        }
    }

    /// Repeats this one-wave distribution over `waves`, least significant digit first. Each entry
    /// is an axis and a count. Waves with no axis hold copies.
    #[doc(hidden)]
    pub fn across_waves(&self, waves: [(Option<Axis>, usize); 2]) -> Result<Self, Error> {
        let waves = waves.map(|(axis, size)| match axis {
            Some(axis) => Digit::along(axis, size, self.shape()[axis.index()]),
            None => Digit::copies(size),
        });
        Self::new(&self.register_digits(), &self.lane_digits(), &waves)
    }
}
