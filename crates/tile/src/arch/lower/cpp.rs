//! Prints hardware instructions for CubeCL's C++ back end, with no header needed.

use std::collections::BTreeSet;

use cubecl::ir::prelude::{Context, Op, OperationPtrExt, Typed, Value, op_interface_impl};
use cubecl_cpp::{
    shared::{CppValue, OpToCPP, ty::TypeExtCPP},
    target::{Cuda, Hip},
};

use super::{
    amd::{self, Expression, Scalar, Type},
    ptx::{self, Class},
};
use crate::{
    Family,
    algebra::arch::{HardwareOp, Operation},
};

#[op_interface_impl]
impl OpToCPP<Cuda> for HardwareOp {
    fn to_cpp(&self, ctx: &Context) -> String {
        let (op, operation) = (self.get_operation(), self.instruction(ctx).operation);
        match operation {
            // This shadows CUDA's `__syncthreads`, which CubeCL calls for `sync_cube`, until the
            // end of the block.
            Operation::EnterTeam { .. } => {
                let barrier = ptx::template(operation);
                return format!(
                    "[[maybe_unused]] auto __syncthreads = [] {{ asm volatile(\"{barrier}\" ::: \"memory\"); }};\n"
                );
            }
            // CubeCL gives only the first bound, and `ptxas` ignores `setmaxnreg` without the second.
            Operation::Resident { workgroups } => {
                return format!(
                    "\n#undef __launch_bounds__\n#define __launch_bounds__(threads) \
                     __attribute__((launch_bounds(threads, {workgroups})))\n"
                );
            }
            _ => {}
        }
        let output = |value: Value| {
            let class = Class::of(ctx, value.get_type(ctx));
            format!("\"={}\"({})", class.constraint(), value.name(ctx))
        };
        let input = |(i, value): (usize, Value)| {
            let class = Class::of_operand(ctx, operation, i, value.get_type(ctx));
            let conversion = match class {
                Class::LdsAddress => "(unsigned)__cvta_generic_to_shared",
                Class::GlobalAddress => "__cvta_generic_to_global",
                Class::TensorMap => "&",
                Class::Word | Class::Float => "",
            };
            format!(
                "\"{}\"({conversion}({}))",
                class.constraint(),
                value.name(ctx)
            )
        };
        let outputs: Vec<_> = op.results(ctx).into_iter().map(output).collect();
        let inputs: Vec<_> = op
            .operands(ctx)
            .into_iter()
            .enumerate()
            .map(input)
            .collect();
        format!(
            "{}asm{}(\"{}\" : {} : {}{});\n",
            declare_results(self, ctx),
            if operation.is_pure() { "" } else { " volatile" },
            ptx::template(operation).replace('$', "%"),
            outputs.join(", "),
            inputs.join(", "),
            if operation.touches_memory() {
                " : \"memory\""
            } else {
                ""
            },
        )
    }
}

#[op_interface_impl]
impl OpToCPP<Hip> for HardwareOp {
    fn to_cpp(&self, ctx: &Context) -> String {
        let op = self.get_operation();
        let mut printer = Printer {
            ctx,
            family: self.instruction(ctx).arch.family(),
            operands: op.operands(ctx),
            typedefs: BTreeSet::new(),
            intrinsics: BTreeSet::new(),
        };
        let mut results = op.results(ctx).into_iter();
        let mut body = String::new();
        for expression in amd::expressions(self.instruction(ctx)) {
            let words = expression.result().words();
            let value = printer.print(&expression);
            if words == 0 {
                body += &format!("{value};\n");
                continue;
            }
            let bits = printer.type_name(Type::fill(Scalar::Int(32), words));
            body += &format!("{{ {bits} const bits = __builtin_bit_cast({bits}, {value});");
            for (i, result) in results.by_ref().take(words).enumerate() {
                // A bit cast of a vector's element would read the first one: `+` makes it a value.
                let word = if words == 1 {
                    "bits".into()
                } else {
                    format!("+bits[{i}]")
                };
                let ty = result.get_type(ctx).to_cpp(ctx);
                body += &format!(" {} = __builtin_bit_cast({ty}, {word});", result.name(ctx));
            }
            body += " }\n";
        }
        let declared = printer.typedefs.into_iter().chain(printer.intrinsics);
        let declared: String = declared.collect();
        format!("{}{{\n{declared}{body}}}\n", declare_results(self, ctx))
    }
}

fn declare_results(op: &HardwareOp, ctx: &Context) -> String {
    let declare = |result: Value| {
        format!(
            "{} {};\n",
            result.get_type(ctx).to_cpp(ctx),
            result.name(ctx)
        )
    };
    op.get_operation()
        .results(ctx)
        .into_iter()
        .map(declare)
        .collect()
}

struct Printer<'a> {
    ctx: &'a Context,
    family: Family,
    operands: Vec<Value>,
    typedefs: BTreeSet<String>,
    intrinsics: BTreeSet<String>,
}

impl Printer<'_> {
    fn type_name(&mut self, ty: Type) -> String {
        let scalar = match ty.scalar {
            Scalar::Int(64) => "long long",
            Scalar::Int(16) => "unsigned short",
            Scalar::Int(8) => "unsigned char",
            Scalar::Int(_) => "unsigned",
            Scalar::LdsPointer => "__attribute__((address_space(3))) void*",
            Scalar::F16 => "_Float16",
            Scalar::Bf16 => "__bf16",
            Scalar::F32 => "float",
        };
        let (name, count) = (ty.name(), ty.count);
        match count {
            0 => return "void".into(),
            1 => return scalar.into(),
            _ => {}
        }
        let typedef =
            format!("typedef {scalar} {name} __attribute__((ext_vector_type({count})));\n");
        self.typedefs.insert(typedef);
        name
    }

    fn print(&mut self, expression: &Expression) -> String {
        match expression {
            Expression::Operands(range, ty) => {
                let word = |value: &Value| {
                    format!("__builtin_bit_cast(unsigned, {})", value.name(self.ctx))
                };
                let words: Vec<_> = self.operands[range.clone()].iter().map(word).collect();
                let bits = self.type_name(Type::fill(Scalar::Int(32), words.len()));
                format!(
                    "__builtin_bit_cast({}, ({bits}{{{}}}))",
                    self.type_name(*ty),
                    words.join(", ")
                )
            }
            Expression::Constant { value, .. } => value.to_string(),
            // To decode a word's low half, older compilers use the short encoding with any
            // register. In that encoding, v128 and above mean the high halves of v0 and above.
            // LLVM's PR 116106 fixed this during release 20. Decoding the high half always uses the
            // long encoding.
            Expression::Call {
                builtin, arguments, ..
            } if self.family == Family::Rdna4
                && builtin.contains("cvt_pk_f32_")
                && matches!(arguments[1], Expression::Constant { value: 0, .. }) =>
            {
                let word = self.print(&arguments[0]);
                format!(
                    "(__clang_major__ < 21 ? {builtin}({word} << 16, 1) : {builtin}({word}, 0))"
                )
            }
            Expression::Call {
                builtin, arguments, ..
            } => {
                let arguments: Vec<_> = arguments.iter().map(|item| self.print(item)).collect();
                format!("{builtin}({})", arguments.join(", "))
            }
            Expression::Fields(call) => self.print(call),
            // The builtins take vectors of signed integers. The restricted parameter gives the read
            // an alias scope, without which LLVM first waits for every direct load to LDS.
            Expression::OnLds(call) => {
                let Expression::Call {
                    builtin, result, ..
                } = &**call
                else {
                    unreachable!("only a call has arguments");
                };
                let (count, pointer) = (result.count, self.operands[0].name(self.ctx));
                let scalar = if result.scalar == Scalar::Int(16) {
                    "short"
                } else {
                    "int"
                };
                format!(
                    "[](const void* __restrict__ at) {{ typedef {scalar} row \
                     __attribute__((ext_vector_type({count}))); \
                     return {builtin}((__attribute__((address_space(3))) row*)at); }}({pointer})"
                )
            }
            Expression::Convert(value, ty) => {
                format!(
                    "__builtin_convertvector({}, {})",
                    self.print(value),
                    self.type_name(*ty)
                )
            }
            Expression::Opaque(value) => {
                let (ty, value) = (self.type_name(value.result()), self.print(value));
                format!("({{ {ty} opaque = {value}; asm(\"\" : \"+v\"(opaque)); opaque; }})")
            }
            Expression::Intrinsic {
                name,
                arguments,
                result,
            } => {
                let types = Vec::from_iter(arguments.iter().map(|it| self.type_name(it.result())));
                let (result, function) = (self.type_name(*result), name.replace('.', "_"));
                self.intrinsics.insert(format!(
                    "__device__ {result} {function}({}) __asm(\"{name}\");\n",
                    types.join(", ")
                ));
                let arguments: Vec<_> = arguments.iter().map(|item| self.print(item)).collect();
                format!("{function}({})", arguments.join(", "))
            }
            Expression::Resize(value, ty) => {
                format!("(({}){})", self.type_name(*ty), self.print(value))
            }
            Expression::Resource { flags } => {
                let [address, bound] = [0, 1].map(|i| self.operands[i].name(self.ctx));
                let address = format!("(unsigned long long){address}");
                format!(
                    "({}{{(unsigned){address}, (unsigned)({address} >> 32) & 0xffff, {bound}, {flags}}})",
                    self.type_name(expression.result())
                )
            }
            Expression::LdsAddress(operand) => {
                let pointer = self.operands[*operand].name(self.ctx);
                format!("(({}){pointer})", self.type_name(expression.result()))
            }
            // The restricted parameter gives the load an alias scope. LLVM waits for every direct
            // load before a read of LDS that has none.
            Expression::ReadLds(operand, ty) => {
                let (ty, pointer) = (self.type_name(*ty), self.operands[*operand].name(self.ctx));
                format!(
                    "[](const void* __restrict__ at) {{ typedef {ty} __attribute__((may_alias)) bits; \
                     return *(const bits*)at; }}({pointer})"
                )
            }
            Expression::Fence => "asm volatile(\"\" ::: \"memory\")".into(),
            Expression::Multiply(factors) => {
                format!(
                    "({} * {})",
                    self.print(&factors[0]),
                    self.print(&factors[1])
                )
            }
        }
    }
}
