//! Tile windows and LDS primitives for CubeCL kernels, right on wave32 and wave64.

mod error;
pub mod format;
pub mod isa;
pub mod target;

pub use error::Error;
pub use format::{Format, Overflow};
pub use target::{Arch, Target};
