//! The one operation by which every hardware instruction enters CubeCL's IR.

use std::fmt;

use cubecl::ir::{
    AddressSpace, CanMaterialize, ExpandValue, Scope,
    interfaces::side_effects::{MemoryEffect, MemoryEffectsOp},
    prelude::{
        Context, Op, OperationPtrExt, Value, op_interface_impl, op_traits, pliron_attr, pliron_op,
    },
};
use cubecl::prelude::CubePrimitive;
use pliron::{
    combine::{Parser, unexpected_any},
    opts::dce::SideEffects,
    parsable::{Parsable, ParseResult, StateStream},
    printable::{Printable, State},
};

use super::{Instruction, Operation, instruction::Register};

/// The attribute that says which instruction a [`HardwareOp`] is.
#[pliron_attr(name = "wavetile.instruction", verifier = "succ")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct InstructionAttr(Instruction);

impl Printable for InstructionAttr {
    fn fmt(&self, _: &Context, _: &State, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0)
    }
}

impl Parsable for InstructionAttr {
    type Arg = ();
    type Parsed = Self;

    fn parse<'a>(text: &mut StateStream<'a>, _: ()) -> ParseResult<'a, Self> {
        unexpected_any("a wavetile instruction, which has no text form")
            .parse_stream(text)
            .into_result()
    }
}

/// A hardware instruction in a kernel. Its [`Operation`] says what its operands and results are.
#[pliron_op(
    name = "wavetile.hardware",
    format,
    attributes = (wavetile_instruction: InstructionAttr),
    verifier = "succ"
)]
#[op_traits(CanMaterialize)]
pub struct HardwareOp;

impl HardwareOp {
    /// Which instruction this is.
    pub fn instruction(&self, ctx: &Context) -> Instruction {
        let attribute = self.get_attr_wavetile_instruction(ctx);
        attribute.expect("`emit` sets the attribute").0
    }

    /// Changes this to another `operation`, which must have the same operands and results.
    pub(super) fn change_to(&self, ctx: &Context, operation: Operation) {
        let instruction = Instruction {
            operation,
            ..self.instruction(ctx)
        };
        self.set_attr_wavetile_instruction(ctx, InstructionAttr(instruction));
    }
}

#[op_interface_impl]
impl SideEffects for HardwareOp {
    fn has_side_effects(&self, ctx: &Context) -> bool {
        !self.instruction(ctx).operation.is_pure()
    }
}

#[op_interface_impl]
impl MemoryEffectsOp for HardwareOp {
    fn memory_effects(&self, ctx: &Context) -> Vec<MemoryEffect> {
        let operands = self.get_operation().operands(ctx);
        match self.instruction(ctx).operation {
            Operation::LoadMatrices { .. }
            | Operation::LoadTransposed { .. }
            | Operation::BufferLoad { .. }
            | Operation::LoadLds { .. } => vec![MemoryEffect::Read(operands[0])],
            Operation::BufferStore { .. } => vec![MemoryEffect::Write(operands[0])],
            Operation::AddFloats { .. } => vec![
                MemoryEffect::Read(operands[0]),
                MemoryEffect::Write(operands[0]),
            ],
            Operation::DirectLoad => vec![
                MemoryEffect::Read(operands[0]),
                MemoryEffect::Write(operands[4]),
            ],
            Operation::StartCopy { .. } => vec![
                MemoryEffect::Write(operands[0]),
                MemoryEffect::Read(operands[1]),
            ],
            Operation::StartGroupMatrix(_) | Operation::FinishGroupMatrix(_) => {
                vec![MemoryEffect::ReadAllInSpace(AddressSpace::Shared)]
            }
            Operation::CommitCopies
            | Operation::AwaitCopies { .. }
            | Operation::AwaitLoads { .. }
            | Operation::FenceLds => {
                vec![MemoryEffect::WriteAllInSpace(AddressSpace::Shared)]
            }
            operation
                if operation.needs_tensor_copies()
                    || matches!(operation, Operation::AwaitLds | Operation::SyncLds) =>
            {
                vec![
                    MemoryEffect::ReadAllInSpace(AddressSpace::Shared),
                    MemoryEffect::WriteAllInSpace(AddressSpace::Shared),
                ]
            }
            _ => Vec::new(),
        }
    }
}

/// Emits `operation` and returns its results, or emits nothing if the kernel may not use it.
pub(in crate::algebra) fn emit(
    scope: &Scope,
    operation: Operation,
    operands: impl IntoIterator<Item = ExpandValue>,
) -> Option<Vec<Value>> {
    let op = insert(scope, operation, operands)?;
    Some(op.get_operation().results(scope.ctx()))
}

/// As [`emit`], but returns the operation itself.
pub(super) fn insert(
    scope: &Scope,
    operation: Operation,
    operands: impl IntoIterator<Item = ExpandValue>,
) -> Option<HardwareOp> {
    let arch = super::host_of(scope, operation)?;
    let operands = operands.into_iter().map(|operand| operand.value(scope));
    let (count, register) = operation.results();
    let result_type = match register {
        Register::Word => u32::__expand_as_type(scope),
        Register::Float => f32::__expand_as_type(scope),
    };
    let operands = operands.collect();
    let op = HardwareOp {
        op: pliron::operation::Operation::new(
            scope.ctx_mut(),
            HardwareOp::get_concrete_op_info(),
            vec![result_type; count],
            operands,
            Vec::new(),
            0,
        ),
    };
    let attribute = InstructionAttr(Instruction { arch, operation });
    op.set_attr_wavetile_instruction(scope.ctx(), attribute);
    scope.register(&op);
    Some(op)
}
