//! Recognises the distributions that `ldmatrix` delivers.

use super::{Axis, Digit, Distribution};
use crate::{Format, WIDEST_ACCESS};

/// How a wave reads a tile as 8 x 8 matrices of 16-bit elements, four at a time.
pub struct MatrixRows {
    /// The 16-byte rows whose addresses the lanes pass. Each run yields the next four words.
    pub rows: Distribution,
    /// Whether the matrices are transposed on the way.
    pub transposed: bool,
}

impl Distribution {
    /// The matrices that deliver this distribution from memory that runs along `axis`, if any do.
    pub fn matrix_rows(&self, format: Format, axis: Axis) -> Option<MatrixRows> {
        let per_word = (format.bytes() <= 2).then_some(4 / format.bytes())?;
        let in_word = per_word.ilog2() as usize;
        let (lanes, registers) = (bits(self.lane_digits()), bits(self.register_digits()));
        if lanes.len() != 5
            || registers
                .get(..in_word + 2)?
                .iter()
                .any(|digit| digit.size != 2)
        {
            return None;
        }
        let (word, rest) = registers.split_at(in_word);
        let (matrices, rest) = rest.split_at(2);
        let (near, far) = ([word, &lanes[..2]].concat(), lanes[2..].to_vec());
        let row = Digit::along(axis, WIDEST_ACCESS / format.bytes(), 1);
        let (across, transposed) = match bits(vec![row]) {
            row if row == near => (far, false),
            row if row == far => (near, true),
            _ => return None,
        };
        // Lanes that run along a row are served as well by a plain load.
        if across.iter().any(|digit| digit.axis != Some(axis.other())) {
            return None;
        }
        let (registers, lanes) = ([&[row], rest].concat(), [&across, matrices].concat());
        let rows = Distribution::new(&registers, &lanes, &self.wave_digits()).ok()?;
        (rows.runs(axis)[0].len() == row.size).then_some(MatrixRows { rows, transposed })
    }
}

/// The same digits with every factor of two as a digit of its own.
fn bits(digits: Vec<Digit>) -> Vec<Digit> {
    let mut bits = Vec::new();
    for mut digit in digits {
        while digit.size.is_multiple_of(2) {
            bits.push(Digit { size: 2, ..digit });
            (digit.size, digit.step) = (digit.size / 2, digit.step * 2);
        }
        bits.extend((digit.size > 1).then_some(digit));
    }
    bits
}
