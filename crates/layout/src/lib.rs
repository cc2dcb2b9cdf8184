//! The host values of wavetile: chips, formats, descriptors, distributions, LDS layouts and
//! hardware atoms.
//!
//! Nothing here needs CubeCL or a device, so you can make, print and test a layout in ordinary
//! Rust. The `wavetile` crate re-exports what a kernel's author needs.

mod algebra;
mod arch;
pub mod atom;
mod chip;
pub mod descriptor;
pub mod distribution;
mod error;
mod family;
mod format;
pub mod hash;
pub mod lds;

pub use algebra::{Layout, Mode};
pub use arch::{Arch, ArchInfo};
pub use chip::Chip;
pub use descriptor::{Descriptor, Extent, MAX_RANK};
pub use distribution::{Accumulator, Axis, Digit, Distribution, Route, Workgroup};
pub use error::Error;
pub use family::{Family, Fp8Family};
pub use format::{Format, Overflow};
pub use lds::{Banks, LdsAccess, LdsLayout, Swizzle};

/// The bytes in the widest load or store that a lane can make.
pub const WIDEST_ACCESS: usize = 16;

/// The bytes in a cache sector, which a cache reads or writes as a unit. A partial write of a
/// sector is slow.
pub const SECTOR: usize = 32;
