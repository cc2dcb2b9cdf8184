//! Groups of direct loads to LDS, on hardware that counts single loads.
//!
//! A kernel waits for all but its latest `n` groups of copies. AMD's wait counts instructions
//! instead of groups. If every group has at least `m` loads, it is safe to leave `n * m` loads in
//! flight. Whenever the kernel commits a group that is smaller than all before it, every wait so
//! far is rewritten.

use cubecl::{
    ir::{
        AddressSpace, OpInserter,
        interfaces::side_effects::{MemoryEffect, MemoryEffectsOp},
        prelude::{OperationPtrExt, Typed},
        types::PointerType,
    },
    prelude::*,
};
use pliron::{
    basic_block::BasicBlock, context::Ptr, linked_list::ContainsLinkedList, op::op_cast,
    value::Value,
};

use super::{HardwareOp, Operation, build::PerKernel, op};

/// The most that `s_waitcnt vmcnt` can leave in flight.
const MOST_OUTSTANDING: usize = 63;

#[derive(Default)]
struct State {
    has_loads: bool,
    /// The basic block of each load since the last commit, in source order.
    uncommitted: Vec<Option<Ptr<BasicBlock>>>,
    /// The fewest loads that any group so far is sure to have.
    least: Option<usize>,
    /// Each wait, with the groups that it leaves in flight.
    waits: Vec<(HardwareOp, usize)>,
    first_thread: Option<Value>,
}

impl PerKernel for State {}

fn block(scope: &Scope) -> Option<Ptr<BasicBlock>> {
    scope.inserter().get_insertion_block(scope.ctx())
}

/// Changes the state, and brings the kernel's waits up to date with it.
fn update(scope: &Scope, change: impl FnOnce(&mut State)) {
    let (waits, least) = State::with(scope, |state| {
        change(state);
        let least = state.has_loads.then(|| state.least.unwrap_or(0));
        (state.waits.clone(), least)
    });
    for (wait, groups) in waits {
        let outstanding = least.map(|it| it.saturating_mul(groups).min(MOST_OUTSTANDING));
        wait.change_to(scope.ctx(), Operation::AwaitLoads { outstanding });
    }
}

/// Whether the kernel has a direct load so far.
pub(in crate::algebra) fn has_loads(scope: &Scope) -> bool {
    State::with(scope, |it| it.has_loads)
}

/// Waits for the wave's own accesses to LDS, unless this basic block has just done so.
///
/// A direct load reaches LDS by a different path than those accesses, and LLVM puts no wait between
/// them. Without this wait, a direct load could overwrite bytes that an earlier load has not read
/// yet. An earlier store could also overwrite the direct load's bytes.
pub(in crate::algebra) fn await_lds(scope: &Scope) {
    let ctx = scope.ctx();
    let is_in_lds = |effect: &MemoryEffect| {
        effect.value().is_some_and(|pointer| {
            let of = pointer.get_type(ctx).deref(ctx);
            (of.downcast_ref::<PointerType>())
                .is_none_or(|it| it.address_space == AddressSpace::Shared)
        })
    };
    // Whether LDS is idle after `op`, if that changes it.
    let leaves_idle = |op: Ptr<pliron::operation::Operation>| {
        match op
            .as_op::<HardwareOp>(ctx)
            .map(|it| it.instruction(ctx).operation)
        {
            Some(Operation::AwaitLds | Operation::SyncLds) => return Some(true),
            Some(Operation::DirectLoad) => return None,
            _ => {}
        }
        let has_blocks = op.deref(ctx).num_regions() > 0;
        let op = op.dyn_op(ctx);
        let uses_lds = |it: &dyn MemoryEffectsOp| it.memory_effects(ctx).iter().any(is_in_lds);
        (has_blocks || op_cast::<dyn MemoryEffectsOp>(&*op).is_some_and(uses_lds)).then_some(false)
    };
    let latest = block(scope).and_then(|it| it.deref(ctx).iter(ctx).rev().find_map(leaves_idle));
    if latest != Some(true) {
        op::emit(scope, Operation::AwaitLds, []);
    }
}

/// Emits one [`Operation::DirectLoad`].
pub(in crate::algebra) fn load(scope: &Scope, operands: impl IntoIterator<Item = Value>) {
    op::emit(
        scope,
        Operation::DirectLoad,
        operands.into_iter().map(Into::into),
    );
    let block = block(scope);
    update(scope, |state| {
        state.has_loads = true;
        state.uncommitted.push(block);
    });
}

/// Ends a group. A load in a different basic block may not have run, so it does not count.
pub(in crate::algebra) fn commit(scope: &Scope) {
    // The compiler could otherwise swap two groups' loads, as they write different bytes.
    if State::with(scope, |it| !it.uncommitted.is_empty()) {
        op::emit(scope, Operation::AwaitLoads { outstanding: None }, []);
    }
    let here = block(scope);
    update(scope, |state| {
        let certain = state.uncommitted.drain(..).filter(|&it| it == here).count();
        state.least = Some(state.least.map_or(certain, |least| least.min(certain)));
    });
}

/// Waits for all but the latest `groups`.
pub(in crate::algebra) fn wait(scope: &Scope, groups: usize) {
    let wait = op::insert(scope, Operation::AwaitLoads { outstanding: None }, []);
    update(scope, |state| {
        state.waits.extend(wait.map(|it| (it, groups)))
    });
}

/// The number of the wave's first thread, in a scalar register. It is read at the start of the
/// kernel, because the compiler would not hoist the read out of a loop.
pub(in crate::algebra) fn first_thread(scope: &Scope) -> Value {
    State::with(scope, |it| it.first_thread).unwrap_or_else(|| {
        let entry = scope.state().entry_func.get_entry_block(scope.ctx());
        let start = scope.child(OpInserter::new_at_block_start(entry));
        let first = op::emit(
            &start,
            Operation::FirstLane,
            [UNIT_POS::expand(&start).into()],
        );
        let first = first.expect("a chip with direct loads has it")[0];
        let first = usize::__expand_cast_from(&start, NativeExpand::<u32>::from(first));
        let first = first.value(&start);
        State::with(scope, |it| it.first_thread = Some(first));
        first
    })
}
