//! Scaled fp8: recipes as data, and the tile operations that follow them bit for bit.
//!
//! A [`Scheme`] names the fp8 format, the [`Block`] that shares a scale and the [`Recipe`]. In a
//! kernel, [`Tile::quantize`](crate::Tile::quantize) does the rest:
//!
//! ```
//! use cubecl::prelude::*;
//! use wavetile::{Distribution, Grid, View, quant::Scheme};
//!
//! #[cube(launch, address_type = "dynamic")]
//! fn squares(
//!     input: &View,
//!     output: &mut View,
//!     scales: &mut View,
//!     grid: &Grid,
//!     #[comptime] held: Distribution,
//!     #[comptime] scheme: Scheme,
//! ) {
//!     let origin = grid.origin();
//!     let squares = input.window(held, &origin).load().map(|x| x * x);
//!     squares.quantize(scheme).store(output, scales, &origin);
//! }
//! # fn main() {}
//! ```
//!
//! [`Scales`] dequantise: `x = q * s`. What some libraries call a scale is their reciprocal, which
//! here is the other type, [`InverseScales`].

pub use crate::algebra::{
    memory::{Block, Division, Recipe, ScaleRounding, Scheme},
    tile::{InverseScales, InverseScalesExpand, Quantized, QuantizedExpand, Scales, ScalesExpand},
};
