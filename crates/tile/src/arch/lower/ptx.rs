//! NVIDIA's instructions as inline PTX, which both back ends share.

use cubecl::ir::{
    prelude::{Context, TypeHandle},
    types::scalar::Float32Type,
};
use pliron::builtin::types::FP32Type;

use crate::{
    Format, Operand,
    algebra::arch::Operation,
    isa::{GroupInstruction, MatrixInstruction},
    lds::Boxes,
};

/// The kind of register that an operand or a result takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    Word,
    Float,
    LdsAddress,
    GlobalAddress,
    /// The address of a kernel parameter that is a tensor map.
    TensorMap,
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
            (Operation::StartGroupMatrix(group), _)
                if index == group.operands_of_a() || index == 0 && !group.a_in_registers =>
            {
                Class::LdsAddress
            }
            (Operation::LoadBox { .. }, 1) => Class::LdsAddress,
            (Operation::PrefetchMap, _)
            | (Operation::LoadBox { .. }, 2)
            | (Operation::StoreBox { .. }, 1) => Class::TensorMap,
            (Operation::AwaitTurn | Operation::PassTurn, _) => Class::Word,
            (_, 0) if operation.needs_tensor_copies() => Class::LdsAddress,
            (Operation::StartCopy { .. }, 1) | (Operation::AddFloats { .. }, 0) => {
                Class::GlobalAddress
            }
            _ => Class::of(ctx, ty),
        }
    }

    pub(super) fn constraint(self) -> char {
        match self {
            Class::Word | Class::LdsAddress => 'r',
            Class::Float => 'f',
            Class::GlobalAddress | Class::TensorMap => 'l',
        }
    }
}

/// The PTX for an operation that NVIDIA has. `$0` and on are the results, then the operands. For
/// entering a team, it is that team's barrier.
pub(super) fn template(operation: Operation) -> String {
    match operation {
        Operation::PermuteBytes => "prmt.b32 $0, $1, $2, $3;".into(),
        Operation::ShiftBytes => "prmt.b32.f4e $0, $1, $2, $3;".into(),
        Operation::RepeatHalf { is_high } => {
            let half = if is_high { "high" } else { "low" };
            halves(&format!("mov.b32 {{low, high}}, $1; mov.b32 $0, {{{half}, {half}}};"))
        }
        Operation::MaskAndFlip => "lop3.b32 $0, $1, $2, $3, 0x6a;".into(),
        Operation::MaxHalves => "max.u16x2 $0, $1, $2;".into(),
        Operation::MaxMagnitudes => {
            "{ .reg .f32 a, b; abs.f32 a, $1; abs.f32 b, $2; max.NaN.f32 $0, a, b; }".into()
        }
        Operation::MaxFloats => "max.NaN.f32 $0, $1, $2;".into(),
        Operation::MultiplyF16 => "mul.rn.f16x2 $0, $1, $2;".into(),
        Operation::MultiplyAddHalves(format) => format!("fma.rn.{format}x2 $0, $1, $2, $3;"),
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
        Operation::AddFloats { count } => format!("red.global.add.v{count}.f32 [$0], {};", registers(1, count)),
        Operation::CommitCopies => "cp.async.commit_group;".into(),
        Operation::AwaitCopies { pending } => format!("cp.async.wait_group {pending};"),
        Operation::StartGroupMatrix(group) => start_group(group),
        Operation::FinishGroupMatrix(group) => {
            let sums = group.accumulators();
            format!("wgmma.wait_group.sync.aligned 0; {}", moves(sums, sums))
        }
        // An event for the performance counters, which `ptxas` keeps in its place.
        Operation::KeepOrder => "pmevent 0;".into(),
        Operation::FenceLds => "fence.proxy.async.shared::cta;".into(),
        Operation::InitBarrier => "mbarrier.init.shared::cta.b64 [$0], $1; \
             fence.mbarrier_init.release.cluster;"
            .into(),
        Operation::Arrive => "mbarrier.arrive.shared::cta.b64 _, [$0];".into(),
        Operation::ArriveInCluster => {
            "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, $0, $1; \
             mbarrier.arrive.shared::cluster.b64 _, [remote]; }"
                .into()
        }
        Operation::ExpectBytes => "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;".into(),
        // The last operand lets the wave sleep for 10 ms. Without it, a waiting producer polls often
        // enough to slow the consumers.
        Operation::AwaitPhase => "{ .reg .pred ended; AGAIN: \
             mbarrier.try_wait.parity.shared::cta.b64 ended, [$0], $1, 10000000; @!ended bra AGAIN; }"
            .into(),
        Operation::LoadBox { rank, workgroups } => load_box(rank, workgroups),
        Operation::StoreBox { rank } => format!(
            "cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group [$1, {}], [$0]; \
             cp.async.bulk.commit_group;",
            registers(2, rank)
        ),
        Operation::PrefetchMap => "prefetch.tensormap [$0];".into(),
        Operation::AwaitStores => "cp.async.bulk.wait_group.read 0;".into(),
        Operation::SyncCluster => "barrier.cluster.arrive.relaxed; barrier.cluster.wait;".into(),
        Operation::EnterTeam { barrier, threads } => format!("bar.sync {barrier}, {threads};"),
        Operation::AwaitTurn => "bar.sync $0, 256;".into(),
        Operation::PassTurn => "bar.arrive $0, 256;".into(),
        Operation::SetRegisters { count, grows } => {
            let change = if grows { "inc" } else { "dec" };
            format!("setmaxnreg.{change}.sync.aligned.u32 {count};")
        }
        Operation::Overfetch | Operation::UseBytes | Operation::Scatter | Operation::Resident { .. } => String::new(),
        Operation::LoadPart | Operation::StorePart => unreachable!("only the emulator has {operation:?}"),
        Operation::ScaledMatrix(_) | Operation::DecodeE2m1(_) | Operation::EncodeE2m1 => unreachable!("only gfx950 has {operation:?}"),
        Operation::Median | Operation::DecodeFp8(_) | Operation::MoveLanes(_) | Operation::LoadTransposed { .. } | Operation::BufferLoad { .. } | Operation::BufferStore { .. } | Operation::DirectLoad | Operation::AwaitLoads { .. } | Operation::LoadLds { .. } | Operation::AwaitLds | Operation::Opaque | Operation::SyncLds | Operation::FirstLane | Operation::Schedule { .. } => unreachable!("only AMD has {operation:?}"),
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

fn load_box(rank: usize, workgroups: usize) -> String {
    let copy = |multicast: &str| {
        format!(
            "cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes\
             {multicast} [$0], [$2, {}], [$1]",
            registers(3, rank)
        )
    };
    match workgroups {
        1 => copy("") + ";",
        _ => format!(
            "{{ .reg .b16 mask; mov.b16 mask, {}; {}, mask; }}",
            (1 << workgroups) - 1,
            copy(".multicast::cluster")
        ),
    }
}

fn start_group(group: GroupInstruction) -> String {
    let (sums, steps) = (group.accumulators(), group.depth / group.step());
    let addresses = [sums, sums + group.operands_of_a()];
    let in_lds = &Operand::BOTH[usize::from(group.a_in_registers)..];
    let name = |operand: Operand| ["a", "b"][operand.index()];
    // A descriptor has three fields in units of 16 bytes: the start, the stride of boxes, and the
    // stride of eight lines.
    let describe = |operand: Operand, step: usize| {
        let (name, side) = (name(operand), operand.index());
        let start = group.offset(operand, 0, step * group.step()) / 16;
        let low = start + ((group.lines[side] * Boxes::LINE / 16) << 16);
        let high = (Boxes::ALIGNMENT / 16) | 1 << 30;
        format!("add.u32 low, start_{name}, {low}; mov.b64 {name}, {{low, {high}}}; ")
    };
    let flags = in_lds
        .iter()
        .filter(|_| group.formats[0].fp8_family().is_none());
    let flags =
        String::from_iter(flags.map(|it| format!(", {}", u8::from(group.transposed[it.index()]))));
    let multiply = |step: usize| {
        let words = group.operands_of_a() / steps;
        let a = match group.a_in_registers {
            true => registers(sums + step * words, words),
            false => "a".into(),
        };
        format!(
            "{}wgmma.mma_async.sync.aligned.m64n{}k{}.f32.{}.{} {}, {a}, b, {}, 1, 1{flags}; ",
            String::from_iter(in_lds.iter().map(|&it| describe(it, step))),
            group.columns,
            group.step(),
            group.formats[0],
            group.formats[1],
            registers(0, sums),
            u8::from(group.adds || step > 0),
        )
    };
    let start = |&it: &Operand| {
        format!(
            "bfe.u32 start_{}, ${}, 4, 14; ",
            name(it),
            addresses[it.index()]
        )
    };
    format!(
        "{{ .reg .b32 low, start_a, start_b; .reg .b64 a, b; {}{}wgmma.fence.sync.aligned; \
         {}wgmma.commit_group.sync.aligned; }}",
        String::from_iter(in_lds.iter().map(start)),
        moves(if group.adds { sums } else { 0 }, addresses[1] + 1),
        String::from_iter((0..steps).map(multiply))
    )
}

/// Copies `count` operands, from number `first` on, to the results. Each operand ends up in the
/// same register as its result.
fn moves(count: usize, first: usize) -> String {
    (0..count)
        .map(|i| format!("mov.f32 ${i}, ${}; ", first + i))
        .collect()
}

fn registers(first: usize, count: usize) -> String {
    let names: Vec<_> = (first..first + count).map(|i| format!("${i}")).collect();
    format!("{{{}}}", names.join(", "))
}
