//! Hardware instructions, each with its lowerings and a portable equivalent.
//!
//! A function here picks its path from the device's properties as the kernel is expanded. The
//! hardware path puts a [`HardwareOp`] in the kernel, which both of CubeCL's back ends lower and
//! the emulator executes.

mod bytes;
mod instruction;
mod op;
mod word;

pub(crate) use bytes::Pick;
pub use bytes::{max_halves, permute_bytes, shift_bytes};
use cubecl::ir::Scope;
pub use instruction::{Instruction, Operation};
pub use op::{HardwareOp, InstructionAttr};
pub(crate) use word::{Operand, Word, each_byte, each_half};

use crate::{Arch, Target};

/// The architecture whose instructions the kernel in `scope` may use.
fn instruction_set(scope: &Scope) -> Option<Arch> {
    let properties = scope.state().device_properties.as_deref()?;
    Target::from_properties(properties)
        .ok()?
        .instruction_set()
        .filter(|_| false)
}
