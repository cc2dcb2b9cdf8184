//! Scales, and the tile operations that quantise and dequantise with them.

mod arithmetic;
mod dequantize;
mod exponents;
mod operations;
mod prepare;
mod recipes;
mod scales;
mod scales_view;
mod view;

pub use operations::{Quantized, QuantizedExpand};
pub use recipes::tensor_scales;
pub use scales::{InverseScales, InverseScalesExpand, Scales, ScalesExpand};
pub use scales_view::{ScalesView, ScalesViewExpand};
pub use view::{QuantizedView, QuantizedViewExpand};
