//! Quantisation: recipes as data, and the tile operations that follow them bit for bit.
//!
//! A [`Scheme`] names the format of the codes, the [`Block`] that shares a scale and the [`Recipe`]. A
//! [`QuantizedTensor`] is codes, scales and a scheme together. A kernel sees it as a
//! [`QuantizedView`], whose `store` finds the scales and rounds the tile:
//!
//! ```
//! use cubecl::prelude::*;
//! use wavetile::{Distribution, Grid, View, quant::QuantizedView};
//!
//! #[cube(launch, address_type = "dynamic")]
//! fn squares(input: &View, output: &mut QuantizedView, grid: &Grid, #[comptime] held: Distribution) {
//!     let origin = grid.origin();
//!     let squares = input.window(held, &origin).load().map(|x| x * x);
//!     output.store(&squares, &origin);
//! }
//! # fn main() {}
//! ```
//!
//! [`Scales`] dequantise: `x = q * s`. Some libraries call the reciprocal of `s` the scale. Here
//! that reciprocal has a separate type, [`InverseScales`].

pub use crate::algebra::{
    host::{
        QuantizedArg, QuantizedTensor, ScalesArg, TensorDivisor, TensorMultiplier, TensorScale,
    },
    memory::{Block, Division, Recipe, ScaleRounding, Scheme},
    tile::{
        InverseScales, InverseScalesExpand, Quantized, QuantizedExpand, QuantizedView,
        QuantizedViewExpand, Scales, ScalesExpand, ScalesView, ScalesViewExpand, tensor_scales,
    },
};
