//! Hardware instructions, each with its lowerings and a portable equivalent.
//!
//! A function here picks its path from the device's properties as the kernel is expanded. The
//! hardware path puts a [`HardwareOp`] in the kernel, which both of CubeCL's back ends lower and
//! the emulator executes.

mod approximate;
mod bytes;
mod group;
mod instruction;
mod lower;
mod matrix;
mod memory;
mod op;
mod word;

pub use approximate::{approximate_exp2, approximate_reciprocal, approximate_tanh};
pub(crate) use bytes::{Pick, max_magnitude};
pub use bytes::{max_halves, permute_bytes, shift_bytes};
use cubecl::prelude::*;
pub use group::GroupInstruction;
pub use instruction::{Instruction, Operation};
pub use matrix::{MatrixInstruction, MatrixProperties, matrix_multiply};
pub use memory::{Chunk, await_copies, commit_copies, load_matrices, start_copy};
pub(crate) use memory::{emit_copy, overfetch};
pub use op::{HardwareOp, InstructionAttr};
pub(crate) use word::{Operand, Word, each_byte, each_half};

use crate::{Arch, Target};

/// The device that the kernel in `scope` is expanded for.
pub(crate) fn target(scope: &Scope) -> Option<Target> {
    Target::from_properties(scope.state().device_properties.as_deref()?).ok()
}

/// The architecture whose instructions the kernel in `scope` may use.
fn instruction_set(scope: &Scope) -> Option<Arch> {
    target(scope)?.instruction_set()
}

/// The architecture that will run `operation`, if the kernel in `scope` may use it.
pub(crate) fn host_of(scope: &Scope, operation: Operation) -> Option<Arch> {
    let target = target(scope)?;
    // An emulator may run an architecture at the other wave size, which its wave-wide
    // instructions do not fit.
    target.instruction_set().filter(|&arch| {
        operation.exists_on(arch)
            && (!operation.is_wave_wide() || target.wave_size == arch.info().usual_wave_size)
    })
}

/// Whether this kernel may use `operation`.
#[cube]
#[allow(unused_variables, reason = "they are used as the kernel is expanded")]
fn has(#[comptime] operation: Operation) -> comptime_type!(bool) {
    intrinsic!(|scope| host_of(scope, operation).is_some())
}
