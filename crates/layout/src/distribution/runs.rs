//! Runs: the elements of a lane that are consecutive in memory. Windows and the bank model both use
//! them.

use super::{Axis, Distribution};
use crate::WIDEST_ACCESS;

/// A lane's registers, grouped into equally long runs of elements that are consecutive in memory.
pub struct Runs {
    /// The axis that they lie along.
    pub axis: Axis,
    /// The registers of each run, in the order of memory.
    pub registers: Vec<Vec<usize>>,
}

impl Distribution {
    /// A lane's runs along the contiguous axis. If both axes are contiguous, it picks the one with
    /// the longer runs.
    pub fn longest_runs(&self, is_contiguous: impl Fn(Axis) -> bool) -> Runs {
        let along = |axis| Runs {
            axis,
            registers: self.runs(axis),
        };
        let singles = || Runs {
            axis: Axis::Columns,
            registers: (0..self.registers()).map(|one| vec![one]).collect(),
        };
        let contiguous = Axis::BOTH.into_iter().filter(|&axis| is_contiguous(axis));
        let longest = contiguous.map(along).max_by_key(Runs::length);
        longest.unwrap_or_else(singles)
    }
}

impl Runs {
    /// The elements in each run.
    pub fn length(&self) -> usize {
        self.registers[0].len()
    }

    /// The widest access, of at most `limit` bytes, that divides a run of `size`-byte elements.
    pub fn widest(&self, size: usize, limit: usize) -> usize {
        let divides = 1 << (self.length() * size).trailing_zeros();
        WIDEST_ACCESS.min(limit).min(divides)
    }
}
