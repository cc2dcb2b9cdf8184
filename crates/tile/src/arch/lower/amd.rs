//! AMD's instructions as expressions over compiler intrinsics, which both back ends share.
//!
//! Inline assembly would hide them from the compiler, which must insert their wait states.

use std::ops::Range;

use crate::{
    Family, Format,
    algebra::arch::{Instruction, Operation},
    isa::MatrixInstruction,
};

mod memory;

mod lanes;

mod scaled;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Scalar {
    Int(u32),
    F16,
    Bf16,
    F32,
    LdsPointer,
}

/// A scalar, or a vector if `count` is above 1. A `count` of 0 is the void result of a statement.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Type {
    pub(super) scalar: Scalar,
    pub(super) count: usize,
}

pub(super) enum Expression {
    /// The bits of consecutive operands.
    Operands(Range<usize>, Type),
    /// An integer of this many bits.
    Constant {
        bits: u32,
        value: u32,
    },
    Call {
        builtin: String,
        #[cfg_attr(
            not(any(feature = "hip", feature = "cuda")),
            expect(dead_code, reason = "only LLVM reads it")
        )]
        intrinsic: String,
        arguments: Vec<Expression>,
        result: Type,
    },
    /// A call whose builtin gives a vector, but whose intrinsic gives a structure.
    Fields(Box<Expression>),
    /// A call whose only argument is the first operand, which is the LDS address of the result.
    OnLds(Box<Expression>),
    /// A float conversion that rounds to nearest even.
    Convert(Box<Expression>, Type),
    Multiply(Box<[Expression; 2]>),
    /// The same value, in vector registers, but the compiler cannot see how it was computed. This
    /// is an empty assembly statement, which emits no instruction.
    Opaque(Box<Expression>),
    /// A call of an intrinsic that some compilers have no builtin for. C++ declares it by its name.
    Intrinsic {
        name: String,
        arguments: Vec<Expression>,
        result: Type,
    },
    /// An integer with its high bits dropped, or with zeros added.
    Resize(Box<Expression>, Type),
    /// The resource of a buffer, from its address and its bound, which are the first two operands.
    Resource {
        flags: u32,
    },
    /// This operand, which points into LDS.
    LdsAddress(usize),
    /// A load from LDS, through the pointer in this operand.
    ReadLds(usize, Type),
    /// Emits no instruction, but the compiler moves no memory access across it.
    Fence,
}

const NOTHING: Type = Type::fill(Scalar::Int(32), 0);
const WORD: Type = Type::fill(Scalar::Int(32), 1);
const FLOAT: Type = Type::fill(Scalar::F32, 1);
const FLOAT_PAIR: Type = Type::fill(Scalar::F32, 2);
const F16_PAIR: Type = Type::fill(Scalar::F16, 1);

impl Scalar {
    const fn bits(self) -> usize {
        match self {
            Scalar::Int(bits) => bits as usize,
            Scalar::F16 | Scalar::Bf16 => 16,
            Scalar::F32 | Scalar::LdsPointer => 32,
        }
    }
}

impl Type {
    /// As many of `scalar` as fill `words` registers.
    pub(super) const fn fill(scalar: Scalar, words: usize) -> Type {
        let count = words * 32 / scalar.bits();
        Type { scalar, count }
    }

    pub(super) const fn words(self) -> usize {
        self.count * self.scalar.bits() / 32
    }

    /// LLVM's name for it in an overloaded intrinsic.
    pub(super) fn name(self) -> String {
        let scalar = match self.scalar {
            Scalar::Int(bits) => format!("i{bits}"),
            Scalar::F16 => "f16".into(),
            Scalar::Bf16 => "bf16".into(),
            Scalar::F32 => "f32".into(),
            Scalar::LdsPointer => "p3".into(),
        };
        match self.count {
            1 => scalar,
            count => format!("v{count}{scalar}"),
        }
    }
}

impl Expression {
    pub(super) fn result(&self) -> Type {
        match self {
            Self::Operands(_, result)
            | Self::Call { result, .. }
            | Self::Convert(_, result)
            | Self::Intrinsic { result, .. }
            | Self::Resize(_, result)
            | Self::ReadLds(_, result) => *result,
            Self::Resource { .. } => Type::fill(Scalar::Int(32), 4),
            Self::LdsAddress(_) => Type::fill(Scalar::LdsPointer, 1),
            Self::Fence => NOTHING,
            &Self::Constant { bits, .. } => Type {
                scalar: Scalar::Int(bits),
                count: 1,
            },
            Self::Multiply(factors) => factors[0].result(),
            Self::Opaque(value) | Self::Fields(value) | Self::OnLds(value) => value.result(),
        }
    }
}

/// The expressions whose bits, in order, are the results of an operation that AMD has.
pub(super) fn expressions(Instruction { arch, operation }: Instruction) -> Vec<Expression> {
    let words = |order: [usize; 3]| order.map(|i| operands(i, WORD)).into();
    let floats = |range: Range<usize>| range.map(|i| operands(i, FLOAT)).collect::<Vec<_>>();
    let on_floats = |name: &str, count| overloaded(name, "f", ".f32", floats(0..count), FLOAT);
    vec![match operation {
        Operation::PermuteBytes => call("perm", words([1, 0, 2]), WORD),
        Operation::ShiftBytes => call("alignbyte", words([1, 0, 2]), WORD),
        Operation::MaxHalves => {
            let result = Type::fill(Scalar::Int(16), 1);
            Expression::Call {
                builtin: "__builtin_elementwise_max".into(),
                intrinsic: "llvm.umax.v2i16".into(),
                arguments: vec![operands(0, result), operands(1, result)],
                result,
            }
        }
        Operation::MultiplyF16 => {
            Expression::Multiply([0, 1].map(|i| operands(i, F16_PAIR)).into())
        }
        Operation::Median => on_floats("fmed3", 3),
        // LLVM folds a product and its rounding into `v_fma_mixlo_f16 a, b, 0`, whose sum with +0
        // turns -0 into +0. `llvm.arithmetic.fence` would stop that too, but crashes LLVM 22 on
        // a value that all lanes share.
        Operation::Pack(Format::F16) => {
            let floats = Expression::Opaque(operands(0, FLOAT_PAIR).into());
            Expression::Convert(floats.into(), F16_PAIR)
        }
        Operation::Pack(_) => {
            Expression::Convert(operands(0, FLOAT_PAIR).into(), Type::fill(Scalar::Bf16, 1))
        }
        Operation::UnpackF16 => Expression::Convert(operands(0, F16_PAIR).into(), FLOAT_PAIR),
        // Each convert fills half a register. Starting from an operand saves clearing one.
        Operation::EncodeFp8(format) => [0, 2].into_iter().fold(operands(0, WORD), |old, first| {
            let mut arguments = floats(first..first + 2);
            arguments.extend([old, flag(first == 2)]);
            call(
                &format!("cvt_pk_{}_f32", format.amd_name()),
                arguments,
                WORD,
            )
        }),
        Operation::DecodeFp8(format) => {
            let name = format!("cvt_pk_f32_{}", format.amd_name());
            let half = |high| call(&name, vec![operands(0, WORD), flag(high)], FLOAT_PAIR);
            return vec![half(false), half(true)];
        }
        Operation::DecodeE2m1(format) => return scaled::decode(format),
        Operation::EncodeE2m1 => scaled::encode(),
        Operation::ScaledMatrix(instruction) => scaled::matrix(instruction),
        Operation::MoveLanes(how) => lanes::moved(how),
        Operation::Opaque => Expression::Opaque(operands(0, WORD).into()),
        Operation::LoadTransposed { bits } => lanes::transposed(bits),
        Operation::Exp2 => on_floats("exp2", 1),
        Operation::Reciprocal => on_floats("rcp", 1),
        Operation::Matrix(instruction) => matrix(instruction),
        Operation::Overfetch | Operation::UseBytes | Operation::Scatter => return Vec::new(),
        _ => return memory::expressions(arch, operation),
    }]
}

fn operands(first: usize, of: Type) -> Expression {
    Expression::Operands(first..first + of.words(), of)
}

fn flag(value: bool) -> Expression {
    constant(1, value.into())
}

fn zero(bits: u32) -> Expression {
    constant(bits, 0)
}

fn constant(bits: u32, value: u32) -> Expression {
    Expression::Constant { bits, value }
}

fn call(name: &str, arguments: Vec<Expression>, result: Type) -> Expression {
    overloaded(name, "", "", arguments, result)
}

/// A call whose builtin name and intrinsic name each have a suffix.
fn overloaded(
    name: &str,
    builtin: &str,
    intrinsic: &str,
    arguments: Vec<Expression>,
    result: Type,
) -> Expression {
    Expression::Call {
        builtin: format!("__builtin_amdgcn_{name}{builtin}"),
        intrinsic: format!("llvm.amdgcn.{}{intrinsic}", name.replace('_', ".")),
        arguments,
        result,
    }
}

fn matrix(instruction: MatrixInstruction) -> Expression {
    let family = instruction
        .arch
        .expect("only a hardware instruction is emitted")
        .family();
    let [words, _] = instruction.operand_words();
    let format = instruction.formats[0];
    let cdna = family.is_cdna();
    // The intrinsics that are older than LLVM's bf16 type take integers.
    let scalar = match format {
        Format::F16 => Scalar::F16,
        Format::Bf16 if matches!(family, Family::Cdna4 | Family::Gfx125) => Scalar::Bf16,
        Format::Bf16 => Scalar::Int(16),
        _ if instruction.format_codes().is_some() => Scalar::Int(32),
        _ => Scalar::Int(if cdna { 64 } else { 32 }),
    };
    let input = Type::fill(scalar, words);
    let sums = Type::fill(Scalar::F32, instruction.accumulators());
    let [a, b, c] = [
        operands(0, input),
        operands(words, input),
        operands(2 * words, sums),
    ];
    let mnemonic = instruction.name();
    let name = mnemonic.trim_start_matches("v_");
    if let Some(codes) = instruction.format_codes() {
        // Only the scaled form has an intrinsic. Scales of constant zero select the unscaled one.
        let mut arguments = vec![a, b, c];
        arguments.extend(codes.into_iter().chain([0; 4]).map(|it| constant(32, it)));
        let types = format!(".{0}.{0}", input.name());
        let name = name.replace("mfma", "mfma_scale");
        return overloaded(&name, "", &types, arguments, sums);
    }
    if cdna {
        // The narrow 16-bit forms keep the names that they had on gfx90a.
        let name = match (format, words) {
            (Format::F16, 2) => name.replace("_f16", "f16"),
            (Format::Bf16, 2) => name.replace("_bf16", "bf16_1k"),
            _ => name.into(),
        };
        return call(&name, vec![a, b, c, zero(32), zero(32), zero(32)], sums);
    }
    // gfx1250 also takes modifiers and reuse hints, which are all off.
    let off = || flag(false);
    let (suffix, arguments) = match (family, format.fp8_family()) {
        (Family::Rdna3, _) => ("_w32", vec![a, b, c]),
        (Family::Rdna4, _) => ("_w32_gfx12", vec![a, b, c]),
        (_, Some(_)) => ("", vec![a, b, zero(16), c, off(), off()]),
        _ => ("", vec![off(), a, off(), b, zero(16), c, off(), off()]),
    };
    overloaded(
        name,
        suffix,
        &format!(".{}.{}", sums.name(), input.name()),
        arguments,
        sums,
    )
}
