//! Rewrites hardware instructions for CubeCL's LLVM back end.

use cubecl::ir::prelude::{
    Context, DialectConversionRewriter, Inserter, OneResultInterface, Op, OperandsInfo,
    OperationPtrExt, Result, Rewriter, TypeHandle, Typed, Value, op_interface_impl,
};
use cubecl_llvm::shared::{
    intrinsic::call_op,
    to_llvm::{ToLLVMDialect, constant::insert_int_const, ty::cube_type_to_llvm},
};
use pliron::builtin::types::{BF16Type, FP16Type, FP32Type, IntegerType, Signedness};
use pliron_llvm::{
    attributes::FastmathFlagsAttr,
    llvm_attrs::{LlvmAttrValue, LlvmAttributesAttr},
    op_interfaces::{
        BinArithOp, CastOpInterface, CastOpWithNNegInterface, FastMathFlags,
        FloatBinArithOpWithFastMathFlags,
    },
    ops::{
        AddrSpaceCastOp, AndOp, BitcastOp, ExtractElementOp, ExtractValueOp, FMulOp, FPExtOp,
        FPTruncOp, InlineAsmOp, InsertElementOp, PoisonOp, PtrToIntOp, TruncOp, ZExtOp,
    },
    types::{PointerType, StructLayout, StructType, VectorType, VectorTypeKind, VoidType},
};

use super::{
    amd::{self, Expression, Scalar, Type},
    ptx::{self, Class},
};
use crate::algebra::arch::{HardwareOp, Instruction, Operation};

/// LLVM numbers these address spaces alike for both vendors.
const GLOBAL: u32 = 1;
const SHARED: u32 = 3;

#[op_interface_impl]
impl ToLLVMDialect for HardwareOp {
    fn rewrite(
        &self,
        ctx: &mut Context,
        rewriter: &mut DialectConversionRewriter,
        _: &OperandsInfo,
    ) -> Result<()> {
        let (op, instruction) = (self.get_operation(), self.instruction(ctx));
        let operands = op.operands(ctx);
        let results = op.results(ctx).into_iter();
        let types: Vec<_> = results
            .map(|value| cube_type_to_llvm(ctx, value.get_type(ctx)))
            .collect();
        let mut builder = Builder {
            ctx,
            rewriter,
            operands,
        };
        let values = match instruction.arch.is_amd() {
            true => builder.intrinsics(instruction, &types),
            false => builder.inline_ptx(instruction.operation, &types)?,
        };
        rewriter.replace_operation_with_values(ctx, op, values);
        Ok(())
    }
}

struct Builder<'a> {
    ctx: &'a mut Context,
    rewriter: &'a mut DialectConversionRewriter,
    operands: Vec<Value>,
}

impl Builder<'_> {
    fn insert<O: OneResultInterface>(&mut self, build: impl FnOnce(&mut Context) -> O) -> Value {
        let op = build(self.ctx);
        self.rewriter.insert_op(self.ctx, &op);
        op.get_result(self.ctx)
    }

    fn cast<O: CastOpInterface>(&mut self, value: Value, to: TypeHandle) -> Value {
        if value.get_type(self.ctx) == to {
            return value;
        }
        self.insert(|ctx| O::new(ctx, value, to))
    }

    fn convert<O: CastOpInterface + FastMathFlags>(
        &mut self,
        value: Value,
        to: TypeHandle,
    ) -> Value {
        self.insert(|ctx| {
            let op = O::new(ctx, value, to);
            op.set_fast_math_flags(ctx, FastmathFlagsAttr::default());
            op
        })
    }

    fn constant(&mut self, bits: u32, value: usize) -> Value {
        insert_int_const(self.ctx, self.rewriter, bits, value as i128)
    }

    fn integer(&self, bits: u32) -> TypeHandle {
        IntegerType::get(self.ctx, bits, Signedness::Signless).into()
    }

    fn handle(&self, ty: Type) -> TypeHandle {
        let scalar = match ty.scalar {
            Scalar::Int(bits) => self.integer(bits),
            Scalar::F16 => FP16Type::get(self.ctx).into(),
            Scalar::Bf16 => BF16Type::get(self.ctx).into(),
            Scalar::F32 => FP32Type::get(self.ctx).into(),
            Scalar::LdsPointer => PointerType::get(self.ctx, SHARED).into(),
        };
        match ty.count {
            0 => VoidType::get(self.ctx).into(),
            1 => scalar,
            count => VectorType::get(self.ctx, scalar, count as u32, VectorTypeKind::Fixed).into(),
        }
    }

    fn intrinsics(&mut self, instruction: Instruction, types: &[TypeHandle]) -> Vec<Value> {
        let mut results = Vec::new();
        for expression in amd::expressions(instruction) {
            let registers = registers_of(expression.result());
            let value = self.evaluate(&expression);
            if registers.count == 0 {
                continue;
            }
            let value = self.cast::<BitcastOp>(value, self.handle(registers));
            for i in 0..registers.count {
                let register = match registers.count {
                    1 => value,
                    _ => self.element(value, i),
                };
                results.push(self.cast::<BitcastOp>(register, types[results.len()]));
            }
        }
        results
    }

    fn evaluate(&mut self, expression: &Expression) -> Value {
        let result = self.handle(expression.result());
        match expression {
            Expression::Operands(range, ty) => {
                let words = self.operands[range.clone()].to_vec();
                let value = self.gather(&words, registers_of(*ty));
                self.cast::<BitcastOp>(value, result)
            }
            &Expression::Constant { bits, value } => self.constant(bits, value as usize),
            Expression::Call {
                intrinsic,
                arguments,
                ..
            }
            | Expression::Intrinsic {
                name: intrinsic,
                arguments,
                ..
            } => {
                let arguments = arguments.iter().map(|item| self.evaluate(item)).collect();
                self.insert(|ctx| call_op(ctx, intrinsic, result, arguments))
            }
            Expression::Convert(value, ty) => {
                let value = self.evaluate(value);
                match ty.scalar {
                    Scalar::F32 => self.convert::<FPExtOp>(value, result),
                    _ => self.convert::<FPTruncOp>(value, result),
                }
            }
            Expression::Opaque(value) => {
                let value = self.evaluate(value);
                self.assembly(None, "", "=v,0", vec![value], result)
            }
            Expression::Resize(value, ty) => {
                let value = self.evaluate(value);
                match ty.words() {
                    0 => self.cast::<TruncOp>(value, result),
                    _ => self.insert(|ctx| ZExtOp::new_with_nneg(ctx, value, result, false)),
                }
            }
            &Expression::Resource { flags } => {
                let address = self.address(self.operands[0], GLOBAL, 64);
                let mask = self.constant(64, (1 << 48) - 1);
                let address = self.insert(|ctx| AndOp::new(ctx, address, mask));
                let halves = self.handle(Type::fill(Scalar::Int(32), 2));
                let halves = self.cast::<BitcastOp>(address, halves);
                let [low, high] = [0, 1].map(|half| self.element(halves, half));
                let words = [
                    low,
                    high,
                    self.operands[1],
                    self.constant(32, flags as usize),
                ];
                self.gather(&words, expression.result())
            }
            Expression::LdsAddress(_)
            | Expression::ReadLds(..)
            | Expression::OnLds(_)
            | Expression::Fields(_)
            | Expression::Fence => {
                unreachable!("only gfx950 needs these, and this back end does not know that chip")
            }
            Expression::Multiply(factors) => {
                let [a, b] = factors.each_ref().map(|factor| self.evaluate(factor));
                let exact = FastmathFlagsAttr::default();
                self.insert(|ctx| FMulOp::new_with_fast_math_flags(ctx, a, b, exact))
            }
        }
    }

    fn element(&mut self, vector: Value, number: usize) -> Value {
        let index = self.constant(32, number);
        self.insert(|ctx| ExtractElementOp::new(ctx, vector, index))
    }

    /// Combines `words` into one value of the type `registers`.
    fn gather(&mut self, words: &[Value], registers: Type) -> Value {
        let scalar = self.handle(Type {
            count: 1,
            ..registers
        });
        if registers.count == 1 {
            return self.cast::<BitcastOp>(words[0], scalar);
        }
        let vector = self.handle(registers);
        let empty = self.insert(|ctx| PoisonOp::new(ctx, vector));
        (0..registers.count).fold(empty, |vector, i| {
            let element = self.cast::<BitcastOp>(words[i], scalar);
            let index = self.constant(32, i);
            self.insert(|ctx| InsertElementOp::new(ctx, vector, element, index))
        })
    }

    fn inline_ptx(&mut self, operation: Operation, types: &[TypeHandle]) -> Result<Vec<Value>> {
        let output = |&ty| format!("={}", Class::of(self.ctx, ty).constraint());
        let mut constraints: Vec<_> = types.iter().map(output).collect();
        let mut inputs = self.operands.clone();
        for (i, input) in inputs.iter_mut().enumerate() {
            let class = Class::of_operand(self.ctx, operation, i, input.get_type(self.ctx));
            constraints.push(class.constraint().into());
            *input = match class {
                Class::LdsAddress => self.address(*input, SHARED, 32),
                Class::GlobalAddress => self.address(*input, GLOBAL, 64),
                Class::Word | Class::Float => *input,
                Class::TensorMap => unreachable!("a device on this back end has no tensor copies"),
            };
        }

        if operation.touches_memory() {
            constraints.push("~{memory}".into());
        }
        let result = match *types {
            [] => VoidType::get(self.ctx).into(),
            [only] => only,
            _ => StructType::get_unnamed(self.ctx, (types.to_vec(), StructLayout::Unpacked)).into(),
        };
        let (template, constraints) = (ptx::template(operation), constraints.join(","));
        let value = self.assembly(Some(operation), &template, &constraints, inputs, result);
        if types.len() == 1 {
            return Ok(vec![value]);
        }
        (0..types.len() as u32)
            .map(|field| {
                let op = ExtractValueOp::new(self.ctx, value, vec![field])?;
                Ok(self.insert(|_| op))
            })
            .collect()
    }

    /// Inline assembly with the effects of `operation`, or with no effect.
    fn assembly(
        &mut self,
        operation: Option<Operation>,
        template: &str,
        constraints: &str,
        inputs: Vec<Value>,
        result: TypeHandle,
    ) -> Value {
        let pure = operation.is_none_or(Operation::is_pure);
        let mut attributes = LlvmAttributesAttr::new();
        attributes.set("nounwind", LlvmAttrValue::Unit);
        attributes.set(
            if pure { "willreturn" } else { "convergent" },
            LlvmAttrValue::Unit,
        );
        if !operation.is_some_and(Operation::touches_memory) {
            // `memory(none)`, without which no load could move past it.
            attributes.set("memory", LlvmAttrValue::Int(0));
        }
        self.insert(|ctx| {
            let op = InlineAsmOp::new(ctx, result, inputs, template, constraints, !pure);
            op.set_attr_llvm_inline_asm_attrs(ctx, attributes);
            op
        })
    }

    fn address(&mut self, pointer: Value, space: u32, bits: u32) -> Value {
        let pointer =
            self.cast::<AddrSpaceCastOp>(pointer, PointerType::get(self.ctx, space).into());
        self.cast::<PtrToIntOp>(pointer, self.integer(bits))
    }
}

/// The 32-bit registers that hold `ty`. Floats stay floats, so that accumulators need no casts.
fn registers_of(ty: Type) -> Type {
    let scalar = if ty.scalar == Scalar::F32 {
        Scalar::F32
    } else {
        Scalar::Int(32)
    };
    Type::fill(scalar, ty.words())
}
