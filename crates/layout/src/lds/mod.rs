//! Layouts of tiles in LDS, the model of their bank conflicts, and the solver that chooses them.

mod banks;
mod layout;
mod linear;
mod model;
mod solver;
mod swizzle;

pub use banks::{BankProperties, BankRule, Banks, Direction, InstructionCost};
pub use layout::LdsLayout;
pub use model::{Conflicts, LdsAccess, LdsInstructions};
pub use swizzle::Swizzle;
