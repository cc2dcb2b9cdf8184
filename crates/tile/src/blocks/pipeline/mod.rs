//! The pipeline of a main loop: how a product's operands pass through LDS.

mod stage;
mod staging;

pub use stage::{Stage, StageExpand};
pub use staging::Staging;
