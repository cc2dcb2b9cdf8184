//! Windows and tiles: load, store, map, reduce, slice, redistribute, multiply, convert and scale.

mod arithmetic;
mod broadcast;
pub(super) mod contents;
mod convert;
mod copy;
mod elementwise;
mod fragments;
mod indexed;
pub(super) mod multiply;
mod number;
mod place;
mod redistribute;
mod reduce;
mod scalar;
mod scale;
mod stream;
mod variable;
mod window;

pub use broadcast::{TileOrScalar, TileOrScalarExpand};
pub use contents::{Tile, TileExpand};
pub use convert::convert_words;
pub use copy::{PendingCopy, PendingCopyExpand};
pub use fragments::{Fragments, FragmentsExpand};
pub use indexed::{Indexed, IndexedExpand};
pub use multiply::{
    MxOperands, PendingProduct, PendingProductExpand, Product, TileOrView, matrix_multiply,
    sync_operands,
};
pub use reduce::Reduction;
pub use scale::{
    InverseScales, InverseScalesExpand, Quantized, QuantizedExpand, QuantizedView,
    QuantizedViewExpand, Scales, ScalesExpand, ScalesView, ScalesViewExpand, tensor_scales,
};
pub use window::{Window, WindowExpand};
