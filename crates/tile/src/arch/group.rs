//! Hopper's `wgmma`, by which four waves multiply matrices that lie in LDS.

use cubecl::prelude::*;
use pliron::value::Value;
use wavetile_layout::{atom::GroupInstruction, lds::Boxes};

use super::{Operation, build::refuse, op};
use crate::WIDEST_ACCESS;

/// The alignment of a block of LDS that may hold a product's operands.
pub(in crate::algebra) fn operand_alignment(scope: &Scope) -> usize {
    match super::host_of(scope, Operation::FenceLds) {
        Some(_) => Boxes::ALIGNMENT,
        None => WIDEST_ACCESS,
    }
}

/// Makes LDS writes visible to `wgmma`: the lane's own, and those that a barrier has ordered before
/// this point.
pub(in crate::algebra) fn fence(scope: &Scope) {
    op::emit(scope, Operation::FenceLds, []);
}

/// Starts the instruction `group` on its `operands`. The result may only be passed to [`finish`].
pub(in crate::algebra) fn start(
    scope: &Scope,
    group: GroupInstruction,
    operands: &[Value],
) -> Vec<Value> {
    emit(scope, Operation::StartGroupMatrix(group), operands)
}

/// Waits for the results of one or more [`start`]s, and gives the sums.
pub(in crate::algebra) fn finish(
    scope: &Scope,
    group: GroupInstruction,
    started: &[Value],
) -> Vec<Value> {
    let finish = |sums| emit(scope, Operation::FinishGroupMatrix(group), sums);
    started
        .chunks(group.accumulators())
        .flat_map(finish)
        .collect()
}

fn emit(scope: &Scope, operation: Operation, operands: &[Value]) -> Vec<Value> {
    op::emit(scope, operation, operands.iter().map(|&value| value.into())).unwrap_or_else(|| {
        refuse(
            scope,
            "this device has no `wgmma`; make the product from its own plan",
        );
        vec![NativeExpand::<f32>::from(0.0).value(scope); operation.results().0]
    })
}
