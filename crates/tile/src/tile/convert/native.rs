//! Conversion from and to e2m1 by gfx950's scaled converts, a word of eight codes at a time.
//!
//! One operation converts the first and the last byte of a word, so a word takes two operations and
//! a permute.

use crate::{
    Format,
    algebra::{arch::Operation, emit::word::Word},
};

const ONE: u32 = 1_f32.to_bits();

/// The values of eight codes in `to`, which is f32, f16 or bf16, if the chip can convert them.
/// They are multiplied by the f32 `scale`, of which only the exponent counts.
pub(in crate::algebra::tile) fn decode_scaled<'a>(
    codes: Word<'a>,
    scale: Word<'a>,
    to: Format,
) -> Option<Vec<Word<'a>>> {
    let operation = Operation::DecodeE2m1(to);
    codes.has(operation).then_some(())?;
    let pairs = |word: Word<'a>| match to {
        Format::F32 => word.apply::<4>(operation, &[scale]).map(Vec::from),
        _ => word.apply::<2>(operation, &[scale]).map(Vec::from),
    };
    let (outer, inner) = (pairs(codes)?, pairs(codes.bytes(codes, [1, 1, 2, 2]))?);
    let (first, last) = outer.split_at(outer.len() / 2);
    Some([first, &inner, last].concat())
}

/// The values of eight codes, in a wide format from which `to` is cheap to reach.
pub(super) fn decode(codes: Word<'_>, to: Format) -> Option<(Format, Vec<Word<'_>>)> {
    let wide = match to {
        Format::F16 | Format::Bf16 => to,
        _ => Format::F32,
    };
    Some((wide, decode_scaled(codes, codes.with(ONE), wide)?))
}

/// The codes of eight floats.
pub(super) fn encode<'a>(floats: &[Word<'a>]) -> Option<Word<'a>> {
    let any = floats[0];
    any.has(Operation::EncodeE2m1).then_some(())?;
    // Sources disagree on what the convert makes of NaN. The median turns that into a limit.
    let limits = [-1.0, 1.0].map(|sign| any.with((sign * Format::E2m1.largest()).to_bits()));
    let clamped = |number: usize| Some(floats[number].apply::<1>(Operation::Median, &limits)?[0]);
    let pairs = |numbers: [usize; 4]| {
        let [a, b, c, d] = numbers.map(clamped);
        Some(a?.apply::<1>(Operation::EncodeE2m1, &[b?, c?, d?, any.with(ONE)])?[0])
    };
    Some(pairs([0, 1, 6, 7])?.bytes(pairs([2, 3, 4, 5])?, [0, 4, 7, 3]))
}
