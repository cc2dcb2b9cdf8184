//! Rounding four wide elements to fp8.
//!
//! Each path first computes saturated codes. It then fixes NaN, overflow and FNUZ's missing -0 in
//! all four bytes at once, from the source's bits. The result therefore does not depend on how an
//! instruction treats those cases.

use half::f16;

use super::{
    round::round_magnitude,
    wide::{Magnitudes, Quad},
};
use crate::{
    Format, Overflow,
    algebra::{
        arch::Operation,
        emit::word::{Word, each_byte, each_half},
    },
};

const SIGNS: u32 = each_byte(0x80);
const FIELDS: u32 = each_byte(0x7f);

/// The four codes of `source` in `to`.
pub(super) fn encode<'a>(source: &Quad<'a>, to: Format, overflow: Overflow) -> Word<'a> {
    let magnitudes = source.magnitudes();
    let word = source.words[0];
    let native = word.has(Operation::EncodeFp8(to));
    let codes = if native {
        let codes = saturate(source, to, 1.0);
        // With no clamp before it, the instruction has kept NaN.
        if overflow == Overflow::Saturate && !word.has(Operation::Median) {
            return codes;
        }
        codes
    } else if !word.has(Operation::EncodeFp8(to.sibling())) {
        portable(source, &magnitudes, to)
    } else if to.is_fnuz() {
        fnuz_by_ocp(source, &magnitudes, to)
    } else {
        // FNUZ has dropped the sign of zero.
        saturate(source, to.sibling(), 0.5) | (source.top_bytes() & SIGNS)
    };

    // The limits are the ties above the largest values. Only e4m3's largest code is even.
    let (codes, nan) = match (overflow, to) {
        (Overflow::Saturate, _) => (codes, magnitudes.nan()),
        (_, Format::E4m3) => (codes, magnitudes.above(464.0)),
        (_, Format::E4m3Fnuz) => (codes, magnitudes.at_least(248.0)),
        (_, Format::E5m2Fnuz) => (codes, magnitudes.at_least(61440.0)),
        _ => {
            let infinite = magnitudes.at_least(61440.0) & FIELDS;
            (infinite.choose(each_byte(0x7c), codes), magnitudes.nan())
        }
    };
    match to.is_fnuz() {
        true => nan.choose(SIGNS, codes),
        false => codes | (nan & FIELDS),
    }
}

/// The chip's own codes for `scale * source`, saturated. `scale` is 0.5, 1 or 2.
fn saturate<'a>(source: &Quad<'a>, native: Format, scale: f32) -> Word<'a> {
    let word = source.words[0];
    let from_f16 = Operation::EncodeFp8FromF16(native);
    let codes = if source.format == Format::F16 && word.has(from_f16) {
        let factor = word.with(each_half(f16::from_f32(scale).to_bits().into()));
        let scaled = source.map(|pair| match scale {
            1.0 => pair,
            _ => pair
                .apply(Operation::MultiplyF16, &[factor])
                .map_or(pair, |[product]| product),
        });
        scaled.words[0].apply(from_f16, &scaled.words[1..])
    } else {
        let limit = match scale {
            0.5 => native.sibling().largest() * scale,
            _ => native.largest(),
        };
        let limits = [-limit, limit].map(|limit| word.with(limit.to_bits()));
        let floats = source.floats().map(|float| {
            let float = if scale == 1.0 {
                float
            } else {
                float.times(scale)
            };
            // AMD's convert does not saturate. NVIDIA's does, and it has no median.
            float
                .apply(Operation::Median, &limits)
                .map_or(float, |[clamped]| clamped)
        });
        floats[0].apply(Operation::EncodeFp8(native), &floats[1..])
    };
    let [codes] = codes.expect("the caller asked whether the chip has this format");
    codes
}

/// The FNUZ code of a value is the OCP code of twice that value, except for the top codes, which
/// OCP uses for NaN and infinity.
fn fnuz_by_ocp<'a>(source: &Quad<'a>, magnitudes: &Magnitudes<'a>, to: Format) -> Word<'a> {
    let doubled = saturate(source, to.sibling(), 2.0);
    without_negative_zero(if to == Format::E4m3Fnuz {
        // Past the tie between 224 and 240, 7E becomes 7F.
        doubled | (magnitudes.above(232.0) & each_byte(0x01))
    } else {
        // What rounds to 32768 or more has the OCP code 78 to 7B, and needs 7C to 7F.
        let top = saturate(source, to.sibling(), 1.0) | each_byte(0x04);
        magnitudes.at_least(30720.0).choose(top, doubled)
    })
}

fn portable<'a>(source: &Quad<'a>, magnitudes: &Magnitudes<'a>, to: Format) -> Word<'a> {
    let codes = magnitudes
        .floats()
        .map(|float| round_magnitude(float.min(to.largest().to_bits()), to));
    let fields = Word::low_bytes(codes);
    let signs = source.top_bytes() & SIGNS;
    match to.is_fnuz() {
        true => fields | (signs & (fields + FIELDS)),
        false => fields | signs,
    }
}

/// Adding 7F to a code's fields carries into the sign's place unless they are zero.
fn without_negative_zero(codes: Word<'_>) -> Word<'_> {
    codes & (((codes & FIELDS) + FIELDS) | FIELDS)
}
