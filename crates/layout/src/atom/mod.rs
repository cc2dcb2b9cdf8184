//! Hardware instructions as data: their shapes, formats and layouts.

mod buffer;
mod copy;
mod group;
mod lanes;
mod matrix;
mod scaled;
mod table;

pub use buffer::{OUT_OF_RANGE, buffer_flags};
pub use copy::{CopyInstruction, CopyKind};
pub use group::GroupInstruction;
pub use lanes::LaneMove;
pub use matrix::{MatrixInstruction, MatrixProperties, PORTABLE_BLOCK};
pub use scaled::ScaledInstruction;

use crate::Axis;

/// One of the two matrices of a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operand {
    /// The left one, of M rows and K columns.
    A,
    /// The right one, of K rows and N columns.
    B,
}

impl Operand {
    /// A, then B: the order of every pair of formats or layouts.
    pub const BOTH: [Operand; 2] = [Operand::A, Operand::B];

    /// Its place in such a pair.
    pub const fn index(self) -> usize {
        self as usize
    }

    /// The axis that K lies along.
    pub const fn k_axis(self) -> Axis {
        match self {
            Operand::A => Axis::Columns,
            Operand::B => Axis::Rows,
        }
    }
}
