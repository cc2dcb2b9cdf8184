//! Edits an expanded kernel, to plant the mistakes that the library would refuse or never make.

use cubecl::{
    ir::prelude::{Context, OperationPtrExt, Ptr, Value},
    prelude::Scope,
};
use pliron::{linked_list::ContainsLinkedList, op::Op as _, operation::Operation as Op};
use wavetile::isa::{HardwareOp, Operation};

fn collect(ctx: &Context, op: Ptr<Op>, wanted: fn(Operation) -> bool, found: &mut Vec<Ptr<Op>>) {
    let hardware = op.as_op::<HardwareOp>(ctx);
    found.extend(hardware.and_then(|it| wanted(it.instruction(ctx).operation).then_some(op)));
    for region in op.deref(ctx).regions() {
        for block in region.deref(ctx).iter(ctx) {
            let ops = block.deref(ctx).iter(ctx);
            ops.for_each(|op| collect(ctx, op, wanted, found));
        }
    }
}

/// The kernel's hardware instructions that are `wanted`, in the order of the code.
pub fn find(scope: &Scope, wanted: fn(Operation) -> bool) -> Vec<Ptr<Op>> {
    let (kernel, mut found) = (scope.state().entry_func.get_operation(), Vec::new());
    collect(scope.ctx(), kernel, wanted, &mut found);
    assert!(!found.is_empty(), "the kernel has no such instruction");
    found
}

pub fn erase(scope: &Scope, ops: &[Ptr<Op>]) {
    ops.iter().for_each(|&op| Op::erase(op, scope.ctx_mut()));
}

pub fn set_operand(scope: &Scope, op: Ptr<Op>, operand: usize, value: Value) {
    Op::replace_operand(op, scope.ctx(), operand, value);
}

/// Makes the first operand of `op` point at element `index` of its allocation.
pub fn set_address(scope: &Scope, mut op: Ptr<Op>, index: Value) {
    let ctx = scope.ctx();
    while Op::get_opid(op, ctx).to_string() != "memory.index" {
        op = op.operand(ctx, 0).defining_op().expect("it is a pointer");
    }
    set_operand(scope, op, 1, index);
}
