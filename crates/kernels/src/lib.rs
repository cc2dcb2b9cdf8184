//! Ready kernels, written on the public API of [`wavetile`] alone.

pub mod attention;
mod convert;
mod lanes;
mod quantize;

pub use attention::Attention;
pub use convert::{Tiling, convert, convert_tiled};
pub use quantize::{
    Amax, Extras, amax, amax_to_tensor_scale, dequantize, quantize, quantize_blocks, quantize_both,
    quantize_with, reencode_fnuz,
};
mod gemm;

pub use gemm::{Gemm, GroupedGemm, Tuning, reorder_weights, sum_parts};
pub use wavetile::Tiling as GemmTiling;

/// Below this many elements the launch takes longer than the work, so a few general kernels serve
/// all shapes.
const SMALL: usize = 1 << 20;
/// Matrices whose sides are no longer than this share a few kernels. A larger matrix may get a
/// further kernel, which fits its shape more closely.
const LARGE_SIDE: usize = 8192;
