//! The expression builder, and what is known of an index as a kernel is built.

pub(super) mod bytes;
mod carried;
pub(super) mod coordinate;
pub(super) mod emitter;
mod fingerprint;
pub(super) mod index;
pub(super) mod lanes;
pub(super) mod loaded;
pub(super) mod nibbles;
pub(super) mod variable;
pub(super) mod wave;
pub(super) mod word;
pub(super) mod words;

pub use bytes::{max_halves, permute_bytes, shift_bytes};
pub use lanes::exchange_lanes;
