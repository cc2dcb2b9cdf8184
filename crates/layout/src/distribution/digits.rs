//! The digits of a register, lane or wave number.

use std::fmt;

use crate::Error;

/// One of a tile's two axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Axis {
    /// The axis that counts rows: down the tile.
    Rows,
    /// The axis that counts columns: across the tile.
    Columns,
}

impl Axis {
    /// Rows, then columns: the order of every shape and position.
    pub const BOTH: [Axis; 2] = [Axis::Rows, Axis::Columns];

    /// Its place in a shape or a position.
    pub const fn index(self) -> usize {
        self as usize
    }

    /// The other axis.
    pub const fn other(self) -> Axis {
        match self {
            Axis::Rows => Axis::Columns,
            Axis::Columns => Axis::Rows,
        }
    }
}

impl fmt::Display for Axis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["rows", "columns"][self.index()])
    }
}

/// One mixed-radix digit of a register, lane or wave number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Digit {
    /// The axis that the digit moves along, or `None` if all its values hold the same elements.
    pub axis: Option<Axis>,
    /// How many values it takes.
    pub size: usize,
    /// The rows or columns from one value to the next.
    pub step: usize,
}

impl Digit {
    /// `size` values that lie `step` apart along `axis`.
    pub const fn along(axis: Axis, size: usize, step: usize) -> Self {
        Digit {
            axis: Some(axis),
            size,
            step,
        }
    }

    /// `size` values that lie `step` rows apart.
    pub const fn rows(size: usize, step: usize) -> Self {
        Self::along(Axis::Rows, size, step)
    }

    /// `size` values that lie `step` columns apart.
    pub const fn columns(size: usize, step: usize) -> Self {
        Self::along(Axis::Columns, size, step)
    }

    /// `size` values that all hold the same elements.
    pub const fn copies(size: usize) -> Self {
        Digit {
            axis: None,
            size,
            step: 0,
        }
    }

    /// The smallest digit along `axis` that ends at `end`, if its step is a multiple of `least`.
    pub(crate) fn top(axis: Axis, least: usize, end: usize) -> Option<Self> {
        let values = end.is_multiple_of(least).then_some(end / least)?;
        let size = (2..=values).find(|&size| values.is_multiple_of(size))?;
        Some(Self::along(axis, size, end / size))
    }

    /// Its value at a row and column.
    pub(crate) fn value(self, position: [usize; 2]) -> usize {
        self.axis
            .map_or(0, |axis| position[axis.index()] / self.step % self.size)
    }
}

impl fmt::Display for Digit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.axis {
            Some(axis) => write!(f, "{axis} {} by {}", self.size, self.step),
            None => write!(f, "copies {}", self.size),
        }
    }
}

const MAX_DIGITS: usize = 8;
const SIZE_BITS: u32 = 11;
const STEP_BITS: u32 = 19;

/// The digits of one number, in a canonical form so that equal layouts compare equal.
///
/// Each digit is packed into a word, because every launch hashes its distributions. 0 ends the
/// list.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Digits([u32; MAX_DIGITS]);

impl Digits {
    pub fn new(digits: &[Digit]) -> Result<Self, Error> {
        let refuse = |reason| Err(Error::Distribution { reason });
        let mut words = [0; MAX_DIGITS];
        let (mut count, mut product) = (0, 1_usize);
        for &digit in digits.iter().filter(|digit| digit.size != 1) {
            let mut digit = if digit.axis.is_some() {
                digit
            } else {
                Digit::copies(digit.size)
            };
            product = product.saturating_mul(digit.size);
            if product == 0 || product >> SIZE_BITS != 0 || digit.step >> STEP_BITS != 0 {
                return refuse(format!(
                    "`{digit}` is out of range: registers, lanes and waves each count 1 to {}, \
                     and a step is under {}; use a smaller tile or more waves",
                    (1 << SIZE_BITS) - 1,
                    1 << STEP_BITS
                ));
            }
            if let Some(lower) = words[..count].last().map(|&word| unpack(word))
                && lower.axis == digit.axis
                && lower.step * lower.size == digit.step
            {
                digit = Digit {
                    size: lower.size * digit.size,
                    ..lower
                };
                count -= 1;
            }
            if count == MAX_DIGITS {
                return refuse(format!("a number has at most {MAX_DIGITS} digits"));
            }
            let axis = digit.axis.map_or(2, Axis::index);
            words[count] = ((axis << STEP_BITS | digit.step) << SIZE_BITS | digit.size) as u32;
            count += 1;
        }
        Ok(Digits(words))
    }

    pub fn iter(&self) -> impl Iterator<Item = Digit> + '_ {
        self.0
            .iter()
            .take_while(|&&word| word != 0)
            .map(|&word| unpack(word))
    }

    pub fn transposed(&self) -> Self {
        Digits(self.0.map(|word| match unpack(word).axis {
            Some(_) if word != 0 => word ^ 1 << (SIZE_BITS + STEP_BITS),
            _ => word,
        }))
    }

    /// The product of the digits' sizes.
    pub fn count(&self) -> usize {
        self.iter().map(|digit| digit.size).product()
    }

    /// Each digit with its value in `number`.
    fn values(&self, mut number: usize) -> impl Iterator<Item = (Digit, usize)> + '_ {
        self.iter().map(move |digit| {
            let value = number % digit.size;
            number /= digit.size;
            (digit, value)
        })
    }

    pub fn position(&self, number: usize) -> [usize; 2] {
        let mut position = [0; 2];
        for (digit, value) in self.values(number) {
            if let Some(axis) = digit.axis {
                position[axis.index()] += value * digit.step;
            }
        }
        position
    }

    pub fn is_first_copy(&self, number: usize) -> bool {
        self.values(number)
            .all(|(digit, value)| digit.axis.is_some() || value == 0)
    }
}

fn unpack(word: u32) -> Digit {
    Digit {
        axis: Axis::BOTH
            .get((word >> (SIZE_BITS + STEP_BITS)) as usize)
            .copied(),
        size: (word & ((1 << SIZE_BITS) - 1)) as usize,
        step: (word >> SIZE_BITS & ((1 << STEP_BITS) - 1)) as usize,
    }
}

impl fmt::Display for Digits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            &self
                .iter()
                .map(|digit| digit.to_string())
                .collect::<Vec<_>>()
                .join(", "),
        )
    }
}
