//! Protects accumulators that pass from one kind of MFMA to another.
//!
//! CDNA forwards an MFMA's accumulators to the next MFMA with no wait, but only if both are the
//! same instruction. Up to version 22, LLVM omits the wait between any two MFMAs, such as gfx950's
//! fp8 instructions with a K of 128 and of 32. LLVM does insert waits around a vector ALU
//! instruction. In a kernel that has two kinds of MFMA, the first accumulator of each chain
//! therefore passes through such an instruction.

use cubecl::{
    ir::{
        OpInserter,
        dialect::general::CopyOp,
        prelude::{Context, Op, OperationPtrExt},
    },
    prelude::*,
};
use pliron::value::Value;

use super::{HardwareOp, Operation, build::PerKernel, op};

#[derive(Default)]
struct State {
    first: Option<Operation>,
    is_mixed: bool,
    /// The MFMAs that `guard` has not handled yet.
    unguarded: Vec<HardwareOp>,
}

impl PerKernel for State {}

/// Emits [`Operation::Matrix`] or its scaled form and returns the sums, if the kernel may use it.
pub(in crate::algebra) fn emit_matrix(
    scope: &Scope,
    operation: Operation,
    operands: Vec<Value>,
) -> Option<Vec<Value>> {
    let operands = operands.into_iter().map(Into::into);
    let matrix = op::insert(scope, operation, operands)?;
    if matrix.instruction(scope.ctx()).arch.family().is_cdna() {
        let due = State::with(scope, |state| {
            state.is_mixed |= *state.first.get_or_insert(operation) != operation;
            state.unguarded.push(matrix);
            state.is_mixed.then(|| std::mem::take(&mut state.unguarded))
        });
        for matrix in due.into_iter().flatten() {
            guard(scope, matrix);
        }
    }
    Some(matrix.get_operation().results(scope.ctx()))
}

/// Passes the first accumulator of `matrix` through an XOR with zero, unless the same kind of MFMA
/// produced it.
fn guard(scope: &Scope, matrix: HardwareOp) {
    let operation = matrix.instruction(scope.ctx()).operation;
    let words = match operation {
        Operation::Matrix(instruction) => instruction.operand_words(),
        Operation::ScaledMatrix(instruction) => instruction.operand_words(),
        _ => unreachable!("{operation:?} has no sums"),
    };
    let (matrix, number) = (matrix.get_operation(), words.iter().sum());
    let sum = matrix.deref(scope.ctx()).get_operand(number);
    if maker(scope.ctx(), sum) == Some(operation) {
        return;
    }
    let before = scope.child(OpInserter::new_before_operation(matrix));
    let zero = NativeExpand::<u32>::from(0u32).value(&before);
    let zero = op::emit(&before, Operation::Opaque, [zero.into()]).expect("CDNA has it")[0];
    let sum = flipped::expand(&before, sum.into(), zero.into()).read_value(&before);
    pliron::operation::Operation::replace_operand(matrix, scope.ctx(), number, sum);
}

/// The hardware instruction that produced `value`.
fn maker(ctx: &Context, value: Value) -> Option<Operation> {
    let op = value.defining_op()?;
    match op.as_op::<CopyOp>(ctx) {
        Some(_) => maker(ctx, op.deref(ctx).get_operand(0)),
        None => Some(op.as_op::<HardwareOp>(ctx)?.instruction(ctx).operation),
    }
}

#[cube]
fn flipped(sum: f32, bits: u32) -> f32 {
    f32::reinterpret(u32::reinterpret(sum) ^ bits)
}
