//! NVIDIA's instructions as inline PTX, which both back ends share.

use cubecl::ir::{
    prelude::{Context, TypeHandle},
    types::scalar::Float32Type,
};
use pliron::builtin::types::FP32Type;

use crate::{
    Format,
    algebra::arch::Operation,
    isa::{GroupInstruction, MatrixInstruction},
};

/// The kind of register that an operand or a result takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    Word,
    Float,
    LdsAddress,
    GlobalAddress,
}

impl Class {
    /// The class of a number of type `ty`, in CubeCL's dialect or LLVM's.
    pub(super) fn of(ctx: &Context, ty: TypeHandle) -> Class {
        let float = ty == Float32Type::get(ctx).into() || ty == FP32Type::get(ctx).into();
        if float { Class::Float } else { Class::Word }
    }

    /// The class of operand `index`, whose type is `ty`.
    pub(super) fn of_operand(
        ctx: &Context,
        operation: Operation,
        index: usize,
        ty: TypeHandle,
    ) -> Class {
        match (operation, index) {
            (Operation::LoadMatrices { .. } | Operation::StartCopy { .. }, 0) => Class::LdsAddress,
            (Operation::StartGroupMatrix(_), 0 | 1) => Class::LdsAddress,
            (Operation::StartCopy { .. }, 1) => Class::GlobalAddress,
            _ => Class::of(ctx, ty),
        }
    }

    pub(super) fn constraint(self) -> char {
        match self {
            Class::Word | Class::LdsAddress => 'r',
            Class::Float => 'f',
            Class::GlobalAddress => 'l',
        }
    }
}

/// The PTX for an operation that NVIDIA has. `$0` and on are the results, then the operands.
pub(super) fn template(operation: Operation) -> String {
    match operation {
        Operation::PermuteBytes => "prmt.b32 $0, $1, $2, $3;".into(),
        Operation::ShiftBytes => "prmt.b32.f4e $0, $1, $2, $3;".into(),
        Operation::MaxHalves => "max.u16x2 $0, $1, $2;".into(),
        Operation::MaxMagnitudes => {
            "{ .reg .f32 a, b; abs.f32 a, $1; abs.f32 b, $2; max.NaN.f32 $0, a, b; }".into()
        }
        Operation::MultiplyF16 => "mul.rn.f16x2 $0, $1, $2;".into(),
        Operation::Pack(format) => format!("cvt.rn.{format}x2.f32 $0, $2, $1;"),
        Operation::UnpackF16 => {
            halves("mov.b32 {low, high}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high;")
        }
        Operation::EncodeFp8(format) => encode(format, "f32", "$2, $1", "$4, $3"),
        Operation::EncodeFp8FromF16(format) => encode(format, "f16x2", "$1", "$2"),
        Operation::DecodeE4m3ToF16 => halves(
            "mov.b32 {low, high}, $2; cvt.rn.f16x2.e4m3x2 $0, low; cvt.rn.f16x2.e4m3x2 $1, high;",
        ),
        Operation::Exp2 => "ex2.approx.ftz.f32 $0, $1;".into(),
        Operation::Reciprocal => "rcp.approx.ftz.f32 $0, $1;".into(),
        Operation::Tanh => "tanh.approx.f32 $0, $1;".into(),
        Operation::Matrix(instruction) => matrix(instruction),
        Operation::LoadMatrices { count, transposed } => format!(
            "ldmatrix.sync.aligned.m8n8.x{count}{}.shared.b16 {}, [${count}];",
            if transposed { ".trans" } else { "" },
            registers(0, count)
        ),
        Operation::StartCopy { cached } => {
            let level = if cached { "ca" } else { "cg" };
            format!("cp.async.{level}.shared.global [$0], [$1], 16, $2;")
        }
        Operation::CommitCopies => "cp.async.commit_group;".into(),
        Operation::AwaitCopies { pending } => format!("cp.async.wait_group {pending};"),
        Operation::StartGroupMatrix(group) => start_group(group),
        Operation::FinishGroupMatrix(group) => {
            let sums = group.accumulators();
            format!("wgmma.wait_group.sync.aligned 0; {}", moves(sums, sums))
        }
        Operation::FenceLds => "fence.proxy.async.shared::cta;".into(),
        Operation::Overfetch | Operation::UseBytes => String::new(),
        Operation::Median | Operation::DecodeFp8(_) => unreachable!("only AMD has {operation:?}"),
    }
}

fn halves(body: &str) -> String {
    format!("{{ .reg .b16 low, high; {body} }}")
}

fn encode(to: Format, from: &str, low: &str, high: &str) -> String {
    let convert = format!("cvt.rn.satfinite.{to}x2.{from}");
    halves(&format!(
        "{convert} low, {low}; {convert} high, {high}; mov.b32 $0, {{low, high}};"
    ))
}

fn matrix(instruction: MatrixInstruction) -> String {
    let [a, b] = instruction.operand_words();
    let sums = instruction.accumulators();
    format!(
        "{instruction} {}, {}, {}, {};",
        registers(0, sums),
        registers(sums, a),
        registers(sums + a, b),
        registers(sums + a + b, sums)
    )
}

fn start_group(group: GroupInstruction) -> String {
    let (
        GroupInstruction {
            format,
            columns,
            transposed,
            ..
        },
        sums,
    ) = (group, group.accumulators());
    // A descriptor counts in 16 bytes: the start, the stride of blocks, and that of eight lines.
    let [block, eight_lines] =
        [group.block_bytes(), 8 * group.line_bytes()].map(|bytes| bytes / 16);
    let (low, high) = (block << 16, eight_lines | 1 << 30);
    let [a_flag, b_flag] = transposed.map(u8::from);
    let step = |number: usize| {
        let [a, b] = [("a", 0), ("b", 1)].map(|(name, side)| {
            // Each takes 16 of K, which is 32 bytes along a line, or 16 lines.
            let low = low + number * if transposed[side] { 2 * eight_lines } else { 2 };
            format!("add.u32 low, start_{name}, {low}; mov.b64 {name}, {{low, {high}}};")
        });
        format!(
            "{a} {b} wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{format}.{format} {}, a, b, \
             1, 1, 1, {a_flag}, {b_flag}; ",
            registers(0, sums)
        )
    };
    format!(
        "{{ .reg .b32 low, start_a, start_b; .reg .b64 a, b; bfe.u32 start_a, ${sums}, 4, 14; \
         bfe.u32 start_b, ${}, 4, 14; {}wgmma.fence.sync.aligned; {}wgmma.commit_group.sync.aligned; }}",
        sums + 1,
        moves(sums, sums + 2),
        (0..group.shape()[2] / 16).map(step).collect::<String>()
    )
}

/// Copies `count` operands, from number `first` on, to the results. They end up in one register.
fn moves(count: usize, first: usize) -> String {
    (0..count)
        .map(|i| format!("mov.f32 ${i}, ${}; ", first + i))
        .collect()
}

fn registers(first: usize, count: usize) -> String {
    let names: Vec<_> = (first..first + count).map(|i| format!("${i}")).collect();
    format!("{{{}}}", names.join(", "))
}
