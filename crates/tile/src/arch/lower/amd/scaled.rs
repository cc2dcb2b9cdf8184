//! gfx950's instructions on MX codes: the scaled MFMA, and the scaled converts of e2m1.
//!
//! Each instruction can select any byte of a register, but older compilers encode some selections
//! wrongly. They swap bytes 1 and 2 of a convert (LLVM's pull request 151286), and misplace the
//! byte of an MFMA's scale (140183). The converts here therefore use only bytes 0 and 3, and the
//! MFMA uses only byte 0.

use super::{Expression, FLOAT, Scalar, Type, WORD, call, constant, operands, zero};
use crate::{Format, isa::ScaledInstruction};

const OUTER_BYTES: [u32; 2] = [0, 3];

pub(super) fn decode(format: Format) -> Vec<Expression> {
    let result = match format {
        Format::F16 => Type::fill(Scalar::F16, 1),
        Format::Bf16 => Type::fill(Scalar::Bf16, 1),
        _ => Type::fill(Scalar::F32, 2),
    };
    let name = format!("cvt_scalef32_pk_{format}_fp4");
    let pair = |byte| {
        let arguments = vec![operands(0, WORD), operands(1, FLOAT), constant(32, byte)];
        call(&name, arguments, result)
    };
    OUTER_BYTES.map(pair).into()
}

/// Each convert fills one byte of a register. Starting from an operand saves clearing one.
pub(super) fn encode() -> Expression {
    let pairs = OUTER_BYTES.into_iter().zip([0, 2]);
    pairs.fold(operands(0, WORD), |old, (byte, first)| {
        let mut arguments = vec![old];
        arguments.extend([first, first + 1, 4].map(|it| operands(it, FLOAT)));
        arguments.push(constant(32, byte));
        call("cvt_scalef32_pk_fp4_f32", arguments, WORD)
    })
}

/// The builtin takes eight words in every format, so this calls the intrinsic.
pub(super) fn matrix(instruction: ScaledInstruction) -> Expression {
    let [a, b] = (instruction.operand_words()).map(|words| Type::fill(Scalar::Int(32), words));
    let sums = Type::fill(Scalar::F32, instruction.unscaled().accumulators());
    let codes = a.words() + b.words();
    let mut arguments = vec![
        operands(0, a),
        operands(a.words(), b),
        operands(codes, sums),
    ];
    arguments.extend(instruction.format_codes().map(|it| constant(32, it)));
    for scale in (codes + sums.words()..).take(2) {
        // The hardware reads a constant scale as an f32, and LLVM treats two zero scales as an
        // unscaled MFMA.
        arguments.extend([zero(32), Expression::Opaque(operands(scale, WORD).into())]);
    }
    let name = instruction
        .name()
        .trim_start_matches("v_")
        .replace('_', ".");
    Expression::Intrinsic {
        name: format!("llvm.amdgcn.{name}.{}.{}", a.name(), b.name()),
        arguments,
        result: sums,
    }
}
