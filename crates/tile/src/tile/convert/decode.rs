//! Widening four fp8 codes, exactly.

use half::f16;

use super::{round::widen_magnitude, wide::Quad};
use crate::{
    Format,
    algebra::{
        arch::Operation,
        emit::{
            bytes::Pick::{Byte, Sign},
            word::{Word, each_byte, each_half},
        },
    },
};

const FIELDS: u32 = each_byte(0x7f);

/// The values of `codes`, in `to` or in the wide format from which `to` is cheapest to reach.
pub(super) fn decode(codes: Word<'_>, from: Format, to: Format) -> Quad<'_> {
    if from == Format::E5m2 && to == Format::F16 {
        return Quad::new(to, &high_bytes(codes));
    }
    if let Some(floats) = codes.apply::<4>(Operation::DecodeFp8(from), &[]) {
        return exactly(&Quad::new(Format::F32, &floats), to);
    }
    if let Some(pairs) = to_f16(codes, from) {
        return exactly(&Quad::new(Format::F16, &pairs), to);
    }
    Quad::new(Format::Bf16, &to_bf16(codes, from))
}

/// Values that came from fp8 need no rounding on the way to bf16.
fn exactly<'a>(values: &Quad<'a>, to: Format) -> Quad<'a> {
    let to_fp8 = to.fp8_family().is_some() || to == Format::E8m0;
    let narrower = to == Format::Bf16 || (to_fp8 && values.format == Format::F32);
    match narrower {
        true => Quad::new(Format::Bf16, &top_halves(values.floats())),
        false => values.clone(),
    }
}

/// Pairs of f16, if the chip has instructions for them.
fn to_f16(codes: Word<'_>, from: Format) -> Option<[Word<'_>; 2]> {
    let code = |value: f32| u32::from(f16::from_f32(value).to_bits());
    let (pairs, factors) = match from {
        _ if !codes.has(Operation::MultiplyF16) => return None,
        Format::E5m2 => return Some(high_bytes(codes)),
        Format::E4m3 if codes.has(Operation::DecodeE4m3ToF16) => {
            return codes.apply(Operation::DecodeE4m3ToF16, &[]);
        }
        Format::E5m2Fnuz => {
            // The value is half of the f16 with the same bits. In f16 the top binade is not finite,
            // so codes in that binade have their exponent lowered instead.
            let top = (((codes & FIELDS) + each_byte(0x04)) >> 5) & each_byte(0x04);
            let factors = top + each_byte(code(0.5) >> 8);
            (high_bytes(codes - top), high_bytes(factors))
        }
        _ => {
            // With the fields in f16's places, subnormals line up and only the bias differs.
            let placed = sign_extended(codes).map(|pair| (pair << 7) & each_half(0xbf80));
            let factor = code((1 << (Format::F16.bias() - from.bias())) as f32);
            (placed, [codes.with(each_half(factor)); 2])
        }
    };
    let nan = non_finite(codes, from);
    let [[low], [high]] = [
        (pairs[0] | nan[0]).apply(Operation::MultiplyF16, &factors[..1])?,
        (pairs[1] | nan[1]).apply(Operation::MultiplyF16, &factors[1..])?,
    ];
    Some([low, high])
}

/// Pairs of bf16, by plain arithmetic.
fn to_bf16(codes: Word<'_>, from: Format) -> [Word<'_>; 2] {
    let fields = codes & FIELDS;
    let rebias = each_half((127 - from.bias()) << 7);
    let rebiased = [[0, 4, 1, 4], [2, 4, 3, 4]]
        .map(|bytes| (fields.bytes(0, bytes) << (7 - from.mantissa_bits())) + rebias);
    let floats = Quad::new(Format::Bf16, &rebiased).floats();
    let magnitudes = top_halves(floats.map(|float| widen_magnitude(float, from)));
    // Under an exponent of all ones, e5m2's own fraction tells infinity from NaN.
    let ones = each_half(if from == Format::E5m2 { 0x7f80 } else { 0x7fc0 });
    let (signs, special) = (high_bytes(codes), non_finite(codes, from));
    [0, 1].map(|i| magnitudes[i] | (signs[i] & each_half(0x8000)) | (special[i] & ones))
}

/// Sixteen ones for each code that is NaN or infinite.
fn non_finite(codes: Word<'_>, from: Format) -> [Word<'_>; 2] {
    let fields = codes & FIELDS;
    let flags = match from {
        Format::E4m3 => fields + each_byte(0x01),
        Format::E5m2 => fields + each_byte(0x04),
        _ => codes & !(fields + FIELDS),
    };
    let even = flags << 8;
    [1, 3].map(|odd| flags.permute(even, [odd + 4, odd + 4, odd, odd].map(Sign)))
}

/// Each byte as a signed 16-bit integer.
fn sign_extended(word: Word<'_>) -> [Word<'_>; 2] {
    let even = word << 8;
    [1, 3].map(|odd| word.permute(even, [Byte(odd - 1), Sign(odd + 4), Byte(odd), Sign(odd)]))
}

/// Each byte on top of a zero byte.
fn high_bytes(word: Word<'_>) -> [Word<'_>; 2] {
    [[4, 0, 4, 1], [4, 2, 4, 3]].map(|bytes| word.bytes(0, bytes))
}

pub(super) fn top_halves([a, b, c, d]: [Word<'_>; 4]) -> [Word<'_>; 2] {
    [(a, b), (c, d)].map(|(low, high)| low.bytes(high, [2, 3, 6, 7]))
}
