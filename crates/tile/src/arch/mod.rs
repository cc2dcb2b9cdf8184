//! Targets, their hardware instructions and the lowerings of those, and the state of the kernel
//! that is being built.

#![allow(missing_docs, reason = "`#[cube]` adds a module with no docs")]

pub(super) mod agreement;
mod approximate;
pub(super) mod build;
pub(super) mod direct;
pub(super) mod forwarding;
pub(super) mod group;
mod instruction;
mod lower;
mod older;
pub(super) mod op;
pub(super) mod recount;
mod target;
pub(super) mod team;
mod turns;

use std::{
    cell::Cell,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
};

pub use approximate::{approximate_exp2, approximate_reciprocal, approximate_tanh};
use cubecl::prelude::*;
pub use instruction::{Instruction, Operation, Work};
pub use older::run_as;
pub use op::{HardwareOp, InstructionAttr};
pub use target::{ATTACHED_FINGERPRINT, EMULATOR_FINGERPRINT, RuntimeKind, Target};
pub use team::{produce, producer_count};
pub use turns::in_turns;

use crate::Arch;

/// The device that the kernel in `scope` is expanded for.
pub(in crate::algebra) fn target(scope: &Scope) -> Option<Target> {
    Target::from_properties(scope.state().device_properties.as_deref()?).ok()
}

/// The architecture whose instructions the kernel in `scope` may use.
pub(in crate::algebra) fn instruction_set(scope: &Scope) -> Option<Arch> {
    target(scope)?.instruction_set()
}

/// The architecture that will run `operation`, if the kernel in `scope` may use it.
pub(in crate::algebra) fn host_of(scope: &Scope, operation: Operation) -> Option<Arch> {
    let target = target(scope)?;
    // An emulator may run an architecture at the other wave size, which its wave-wide
    // instructions do not fit.
    target.instruction_set().filter(|&arch| {
        operation.exists_on(arch)
            && (!operation.needs_tensor_copies() || target.has_tensor_copies)
            && (!operation.is_wave_wide() || target.wave_size == arch.info().usual_wave_size)
    })
}

/// Whether this kernel may use `operation`. Prefer this to a test for a particular chip.
#[cube]
#[allow(unused_variables, reason = "they are used as the kernel is expanded")]
pub fn has(#[comptime] operation: Operation) -> comptime_type!(bool) {
    intrinsic!(|scope| host_of(scope, operation).is_some())
}

/// Rejects the kernel that is being built, so that [`launch!`](crate::launch) returns `reason` as
/// its error. Call it under a compile-time condition, to check the arguments of your own building
/// block. Inside a runtime branch, it rejects the kernel whether or not the branch is taken.
#[cube]
#[allow(unused_variables, reason = "they are used as the kernel is expanded")]
pub fn refuse(#[comptime] reason: String) {
    intrinsic!(|scope| build::refuse(scope, reason))
}

/// A scheduling barrier: the compiler moves no instruction across this point, and computes `values`
/// before it. It changes no result, and does nothing on a device that has no such barrier.
///
/// Use it after a batch of loads, so that they are all in flight together. Or use it before loads
/// that should reuse the registers from which `values` were computed.
#[cube]
#[allow(unused_variables, reason = "they are used as the kernel is expanded")]
pub fn keep_order(values: &Sequence<f32>) {
    intrinsic!(|scope| {
        let values = values.iter_cloned().map(|it| it.read_value(scope).into());
        op::emit(scope, Operation::KeepOrder, values);
    })
}

/// Asks the compiler to schedule `count` instructions of one kind of `work` next. A series of these
/// calls gives the order for the basic block that contains them.
///
/// It changes no result: the compiler keeps every dependency, and ignores a request that it cannot
/// meet. It is `sched_group_barrier` on AMD, and does nothing elsewhere.
#[cube]
#[allow(unused_variables, reason = "they are used as the kernel is expanded")]
pub fn schedule(#[comptime] work: Work, #[comptime] count: usize) {
    intrinsic!(|scope| if count > 0 {
        op::emit(scope, Operation::Schedule { work, count }, []);
    })
}

/// Whether the kernel is built for the emulator, whose checker needs extra annotations.
pub(in crate::algebra) fn is_emulated(scope: &Scope) -> bool {
    !IS_FOR_COMPILER.get()
        && target(scope).is_some_and(|target| target.runtime == RuntimeKind::Emulator)
}

thread_local! {
    static IS_FOR_COMPILER: Cell<bool> = const { Cell::new(false) };
}

/// Runs `expand` so that a kernel that was launched on an emulator is expanded for the real chip.
/// Otherwise the kernel may contain emulator-only operations, which no compiler accepts.
#[doc(hidden)]
pub fn for_compiler<T>(expand: impl FnOnce() -> T) -> T {
    let before = IS_FOR_COMPILER.replace(true);
    let expanded = catch_unwind(AssertUnwindSafe(expand));
    IS_FOR_COMPILER.set(before);
    expanded.unwrap_or_else(|panic| resume_unwind(panic))
}
