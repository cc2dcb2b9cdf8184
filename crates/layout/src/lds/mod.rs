//! Layouts of tiles in LDS, the model of their bank conflicts, and the solver that chooses them.

mod addresses;
mod arena;
mod banks;
mod boxes;
mod layout;
mod linear;
mod model;
mod packed;
mod passes;
mod solver;
mod swizzle;

pub use addresses::Addresses;
pub use arena::Arena;
pub use banks::{BankProperties, BankRule, Banks, Direction, InstructionCost};
pub use boxes::Boxes;
pub use layout::LdsLayout;
pub use model::{Conflicts, LdsAccess, LdsInstructions};
pub use passes::Passes;
pub use swizzle::Swizzle;
