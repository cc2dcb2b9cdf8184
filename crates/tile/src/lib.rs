//! Tile windows and LDS primitives for CubeCL kernels, right on wave32 and wave64.
//!
//! On the host, a [`Descriptor`] says where elements lie, a [`Distribution`] says which lane holds
//! which, and a [`Plan`] checks both against the device and sizes the launch. In a kernel, a
//! [`View`] gives a [`Window`], which loads and stores a [`Tile`].
//!
//! These pages say wave, lane, workgroup and LDS for CubeCL's plane, unit, cube and shared memory.

pub mod descriptor;
pub mod distribution;
mod epilogue;
mod error;
pub mod format;
mod hash;
pub mod isa;
mod kernel;
pub mod lds;
mod matrix;
mod plan;
pub mod quant;
pub mod target;
mod tensor;

pub use descriptor::{Descriptor, Extent, MAX_RANK};
pub use distribution::{Accumulator, Axis, Digit, Distribution, Workgroup};
pub use epilogue::{
    Activation, Epilogue, EpilogueArg, EpilogueExpand, EpilogueSpec, Fragments, FragmentsExpand,
    Output, PendingEpilogue, PendingEpilogueExpand,
};
pub use error::Error;
pub use format::{Format, Overflow};
pub use kernel::{
    copy::{PendingCopy, PendingCopyExpand},
    lds::{Lds, LdsExpand},
    origin::{Origin, OriginExpand},
    reduce::Reduction,
    tile::{Tile, TileExpand},
    view::{View, ViewExpand},
    window::{Window, WindowExpand},
};
pub use lds::{Banks, LdsAccess, LdsLayout, Swizzle};
pub use matrix::{PendingProduct, PendingProductExpand, Product, Stage, StageExpand, Staging};
pub use plan::{Grid, GridArg, GridExpand, LdsArg, Plan, ViewArg};
pub use target::{Arch, Target};
pub use tensor::TensorView;

/// The bytes in the widest load or store that a lane can make.
pub const WIDEST_ACCESS: usize = 16;

/// The bytes that a cache reads or writes as one. A write of only part of them is slow.
pub const SECTOR: usize = 32;
