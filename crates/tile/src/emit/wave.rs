//! Whether every lane of a wave is active at the current point of a kernel.

#![allow(missing_docs, reason = "`#[cube]` adds a module with no docs")]

use std::collections::HashSet;

use cubecl::{
    ir::{
        dialect::synchronization::{SyncOp, SyncScope},
        prelude::OperationPtrExt,
    },
    prelude::*,
};
use pliron::{basic_block::BasicBlock, context::Ptr, linked_list::ContainsLinkedList};

use super::{emitter::Condition, variable::block};
use crate::algebra::arch::{HardwareOp, Operation, build::PerKernel};

/// The blocks that contain an operation which needs every lane of a wave.
#[derive(Default)]
struct WholeWaves(HashSet<Ptr<BasicBlock>>);

impl PerKernel for WholeWaves {}

/// Records that the current block needs every lane of a wave, for example because it has a matrix
/// product.
pub(in crate::algebra) fn note_whole(scope: &Scope) {
    let block = block(scope);
    WholeWaves::with(scope, |blocks| blocks.0.insert(block));
}

/// Whether all `lanes` of the wave are active. Unless that is known at compile time, the kernel
/// tests it at run time.
pub(in crate::algebra) fn is_whole(scope: &Scope, lanes: usize) -> Condition {
    match is_known_whole(scope) {
        true => Condition::Always,
        false => Condition::When(are_all_active::expand(scope, lanes).read_value(scope)),
    }
}

/// Whether all lanes are known to be active in the current block. They are if the block is in no
/// branch or loop, has a barrier or a `sync_plane`, or has been [recorded](note_whole) as needing
/// them.
fn is_known_whole(scope: &Scope) -> bool {
    let block = block(scope);
    if WholeWaves::with(scope, |blocks| blocks.0.contains(&block)) {
        return true;
    }
    let ctx = scope.ctx();
    let is_barrier = |op: Ptr<pliron::operation::Operation>| {
        let is_sync_lds = |it: HardwareOp| it.instruction(ctx).operation == Operation::SyncLds;
        (op.as_op::<SyncOp>(ctx)).is_some_and(|it| it.scope(ctx).0 >= SyncScope::Plane)
            || op.as_op(ctx).is_some_and(is_sync_lds)
    };
    block == scope.state().entry_func.get_entry_block(ctx)
        || (block.deref(ctx).iter(ctx)).any(is_barrier)
}

#[cube]
fn are_all_active(#[comptime] lanes: usize) -> bool {
    let ballot = plane_ballot(true);
    let mut active = ballot.extract(0usize);
    if comptime!(lanes > 32) {
        active &= ballot.extract(1usize);
    }
    active == 0xffff_ffffu32
}
