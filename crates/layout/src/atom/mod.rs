//! Hardware instructions as data: their shapes, formats and layouts.

mod matrix;
mod operands;

pub use matrix::{MatrixInstruction, MatrixProperties};
pub use operands::PORTABLE_BLOCK;
