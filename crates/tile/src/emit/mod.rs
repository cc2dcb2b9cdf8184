//! The expression builder, and what is known of an index as a kernel is built.

pub(crate) mod bytes;
mod carried;
pub(crate) mod coordinate;
pub(crate) mod emitter;
pub(crate) mod index;
mod loaded;
pub(crate) mod variable;
pub(crate) mod word;
pub(crate) mod words;

pub use bytes::{max_halves, permute_bytes, shift_bytes};
