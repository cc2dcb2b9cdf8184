//! The outputs that a kernel stores by tensor copies, and the LDS in which it stages them.

use cubecl::prelude::*;
use pliron::{basic_block::BasicBlock, context::Ptr, value::Value};

use super::{LdsExpand, tensor_map::Copies, view::Identity};
use crate::algebra::{
    arch::{Operation, build::PerKernel, op},
    emit::emitter::{Condition, Emitter},
};

/// An output with a tensor map, whose box is the rows that one wave holds.
#[derive(Clone)]
pub(in crate::algebra) struct Stream {
    pub view: Identity,
    pub map: Value,
    pub copies: Copies,
    /// Slots of one box for each wave.
    pub lds: LdsExpand,
    /// The block of the latest store, and the slots that have been filled there since the last wait.
    pub filled: Option<(Ptr<BasicBlock>, usize)>,
}

#[derive(Default)]
pub(in crate::algebra) struct Streams {
    pub all: Vec<Stream>,
    /// Whether the code at this point is followed by a wait for the stores.
    pub is_awaited_later: bool,
}

impl PerKernel for Streams {}

/// Emits `work` for the first lane of each wave.
pub(in crate::algebra) fn in_first_lane(emitter: &Emitter<'_>, work: impl FnOnce(&Emitter<'_>)) {
    let is_first = plane_elect::expand(emitter.scope).read_value(emitter.scope);
    emitter.when(Condition::When(is_first), work);
}

/// Waits until the wave's stores have read their LDS.
pub(in crate::algebra) fn await_stores(scope: &Scope) {
    in_first_lane(&Emitter::new(scope), |emitter| {
        op::emit(emitter.scope, Operation::AwaitStores, []);
    });
    sync_plane::expand(scope);
}
