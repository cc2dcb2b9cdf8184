//! The parts of a CubeCL server that `wavetile-emu` and `wavetile-attach` share.
//!
//! Use one of those two crates. This one only serves them, and may change in any release.

mod isa;
mod memory;
mod rows;
mod threads;

pub use isa::{Isa, Limits};
pub use memory::Memory;
pub use rows::{Rows, has_plain_rows};
pub use threads::{Close, FIRST_DEVICE, start, stop_unused};
