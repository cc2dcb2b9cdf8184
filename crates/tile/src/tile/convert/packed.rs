//! Conversion from and to the 4-bit formats, a word of eight elements at a time.

use half::{bf16, f16};

use super::{
    convert_four,
    integer::{ROUNDER, small_integer},
    native,
    round::widen_magnitude,
    wide::Quad,
};
use crate::{
    Format, Overflow,
    algebra::{
        arch::Operation,
        emit::{
            nibbles::{spread, spread_and_flip},
            word::{Word, each_byte, each_half},
        },
    },
};

/// 2^23. A sum with this number has a unit in the last place of 1, so its low bits hold the rounded
/// integer.
const WHOLE: f32 = 8_388_608.0;

/// Converts eight elements, where the source or the target format has four bits.
pub(super) fn convert_eight<'a>(
    words: &[Word<'a>],
    from: Format,
    to: Format,
    overflow: Overflow,
) -> Vec<Word<'a>> {
    if from == to {
        return words.to_vec();
    }
    let (wide, words) = match from {
        Format::E2m1 => native::decode(words[0], to).unwrap_or_else(|| decode(words[0], to)),
        Format::I4 | Format::U4 => {
            let half = if to == Format::F16 { to } else { Format::Bf16 };
            let pairs = (!to.is_integer()).then(|| centred(words[0], from, half, None));
            let pairs = pairs.flatten().map(|pairs| (half, pairs.to_vec()));
            pairs.unwrap_or_else(|| widen_integers(words[0], from))
        }
        _ => (from, words.to_vec()),
    };
    let both = |to| {
        let halves = words.chunks(words.len() / 2);
        Vec::from_iter(halves.flat_map(|four| convert_four(four, wide, to, overflow)))
    };
    match to {
        Format::E2m1 => vec![encode(&both(Format::F32))],
        Format::I4 | Format::U4 if !wide.is_integer() => {
            let offset = if to == Format::I4 { 8 } else { 0 };
            let codes = both(Format::F32)
                .into_iter()
                .map(|it| small_integer(it, to, offset));
            vec![joined(codes, ROUNDER) ^ (offset * 0x1111_1111)]
        }
        Format::I4 | Format::U4 => {
            let (least, greatest) = to.integer_range().expect("the format is an integer");
            let clamped = |word: Word<'a>| word.clamp_signed(least as i32, greatest as i32) & 15;
            vec![joined(both(Format::I32).into_iter().map(clamped), 0)]
        }
        _ => both(to),
    }
}

/// The word of eight `codes`, each of which is `base` plus a nibble.
fn joined<'a>(codes: impl DoubleEndedIterator<Item = Word<'a>>, base: u32) -> Word<'a> {
    let word = codes.rev().reduce(|word, code| word * 16 + code);
    word.expect("there are eight codes") - base.wrapping_mul(0x1111_1111)
}

/// The e2m1 codes of eight floats.
///
/// The code of a magnitude is the minimum of three linear functions, one for each spacing of e2m1's
/// values. An f32 addition rounds each function, and rounding keeps their order.
fn encode<'a>(floats: &[Word<'a>]) -> Word<'a> {
    if let Some(codes) = native::encode(floats) {
        return codes;
    }
    let code = |float: &Word<'a>| {
        let magnitude = float.float_magnitude();
        let lines = [(2.0, 0.0), (1.0, 2.0), (0.5, 4.0)]
            .map(|(slope, start)| magnitude.times_plus(slope, (WHOLE + start).to_bits()));
        lines
            .into_iter()
            .fold(float.with((WHOLE + 7.0).to_bits()), Word::min)
    };
    let fields = joined(floats.iter().map(code), WHOLE.to_bits());
    let [even, odd] = [0, 1].map(|first| {
        Quad::new(Format::F32, &[0, 2, 4, 6].map(|it| floats[first + it])).top_bytes()
    });
    fields | ((even >> 4) & each_byte(0x08)) | (odd & each_byte(0x80))
}

fn half_bits(value: f32, format: Format) -> u32 {
    each_half(match format {
        Format::F16 => f16::from_f32(value).to_bits().into(),
        _ => bf16::from_f32(value).to_bits().into(),
    })
}

/// Eight e2m1 codes as pairs of bf16 that have 2^-126 times their values.
pub(in crate::algebra::tile) fn placed_in_bf16(word: Word<'_>) -> [Word<'_>; 4] {
    spread(word).map(|(pair, start)| (pair * ((1 << 12 | 1 << 6) >> start)) & each_half(0x81c0))
}

/// The values of eight e2m1 codes, in a wide format from which `to` is cheap to reach.
fn decode(word: Word<'_>, to: Format) -> (Format, Vec<Word<'_>>) {
    // With the fields in a wider format's places, subnormals line up and only the bias differs.
    let factor =
        |format: Format| word.with(half_bits(2_f32.powi(format.bias() as i32 - 1), format));
    let in_bf16 = Operation::MultiplyAddHalves(Format::Bf16);
    if to != Format::F16 && word.has(in_bf16) {
        let operands = [factor(Format::Bf16), word.with(each_half(0x8000))];
        let pairs = placed_in_bf16(word);
        let pairs = pairs
            .into_iter()
            .filter_map(|it| it.apply::<1>(in_bf16, &operands));
        return (Format::Bf16, pairs.flatten().collect());
    }
    if word.has(Operation::MultiplyF16) {
        let pairs = spread(word)
            .map(|(pair, start)| (pair << (12 - start) | pair << (9 - start)) & each_half(0x8e00));
        let operands = [factor(Format::F16)];
        let pairs = pairs
            .into_iter()
            .filter_map(|it| it.apply::<1>(Operation::MultiplyF16, &operands));
        let pairs = Vec::from_iter(pairs.flatten());
        if to != Format::Bf16 {
            return (Format::F16, pairs);
        }
        // No value needs rounding on the way to bf16.
        let floats = pairs
            .chunks(2)
            .map(|four| Quad::new(Format::F16, four).floats());
        return (to, floats.flat_map(super::decode::top_halves).collect());
    }
    let float = |place: u32| {
        let code = word >> (4 * place);
        let rebiased = ((code & 7) << 22) + (Format::E2m1.smallest_normal_bits() - (1 << 23));
        widen_magnitude(rebiased, Format::E2m1) | (code >> 3 << 31)
    };
    (Format::F32, (0..8).map(float).collect())
}

/// Eight 4-bit integers as bytes of the same signedness.
fn widen_integers(word: Word<'_>, from: Format) -> (Format, Vec<Word<'_>>) {
    let [even, odd] = [word, word >> 4].map(|it| match from {
        Format::U4 => it & each_byte(0x0f),
        _ => (it & each_byte(0x0f)) | ((it & each_byte(0x08)) * 0x1e),
    });
    let bytes = [[0, 4, 1, 5], [2, 6, 3, 7]].map(|bytes| even.bytes(odd, bytes));
    (
        if from == Format::U4 {
            Format::U8
        } else {
            Format::I8
        },
        bytes.into(),
    )
}

/// Converts eight 4-bit integers to four pairs of `to`, if `to` is f16 or bf16 and the chip has
/// packed arithmetic for it. Any `zero_points`, which are also pairs of `to`, are subtracted at no
/// extra cost.
pub(in crate::algebra::tile) fn centred<'a>(
    word: Word<'a>,
    from: Format,
    to: Format,
    zero_points: Option<&[Word<'a>]>,
) -> Option<[Word<'a>; 4]> {
    let operation = Operation::MultiplyAddHalves(to);
    word.has(operation).then_some(())?;
    let multiply_add = |a: Word<'a>, factor: f32, c: Word<'a>| {
        let operands = [word.with(half_bits(factor, to)), c];
        a.apply::<1>(operation, &operands).expect("the chip has it")[0]
    };
    // This power of two has a unit in the last place of 1, so an unsigned code can be put in its
    // low bits.
    let base = (1 << to.mantissa_bits()) as f32;
    let offset = if from == Format::I4 { 8 } else { 0 };
    let (pairs, less) = (
        spread_and_flip(word, half_bits(base, to) | each_half(offset)),
        word.with(half_bits(-base - offset as f32, to)),
    );
    Some(std::array::from_fn(|number| {
        let less = zero_points.map_or(less, |it| multiply_add(it[number], -1.0, less));
        multiply_add(pairs[number], 1.0, less)
    }))
}
