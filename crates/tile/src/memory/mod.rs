//! Views of global memory and of LDS, and the transfers between them and registers.

mod address;
pub(crate) mod arena;
pub(crate) mod edge;
pub(crate) mod instructions;
pub(crate) mod lds;
pub(crate) mod notes;
pub(crate) mod origin;
pub(crate) mod placement;
pub(crate) mod position;
pub(crate) mod scheme;
pub(crate) mod space;
pub(crate) mod transfer;
pub(crate) mod view;

pub use instructions::{Chunk, await_copies, commit_copies, load_matrices, start_copy};
pub use lds::{Lds, LdsExpand};
pub use origin::{Origin, OriginExpand};
pub use scheme::{Block, Division, Recipe, ScaleRounding, Scheme};
pub use view::{View, ViewExpand};
