//! Scales, and the tile operations that quantise and dequantise with them.

mod arithmetic;
mod operations;
mod planned;
mod scales;

pub use operations::{Quantized, QuantizedExpand};
pub use scales::{InverseScales, InverseScalesExpand, Scales, ScalesExpand};
