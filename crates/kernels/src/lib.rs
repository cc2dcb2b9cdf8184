//! Ready kernels, written on the public API of [`wavetile`] alone.

mod convert;

pub use convert::{Tiling, convert, convert_tiled};
