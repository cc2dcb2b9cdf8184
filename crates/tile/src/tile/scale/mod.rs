//! Scales, and the tile operations that quantise and dequantise with them.

mod arithmetic;
mod operations;
mod scales;
mod view;

pub use operations::{Quantized, QuantizedExpand};
pub use scales::{InverseScales, InverseScalesExpand, Scales, ScalesExpand};
pub use view::{QuantizedView, QuantizedViewExpand};
