//! Conversion from and to the integer formats. Whatever is out of range saturates.

use super::{
    decode::top_halves,
    wide::{INFINITY, MAGNITUDE, Quad},
};
use crate::{
    Format,
    algebra::emit::word::{Word, each_byte},
};

/// The f32 bits of 2^23. Every f32 from that value up is an integer.
const WHOLE: u32 = (127 + 23) << 23;
/// The f32 bits of 1.5 * 2^23. The low bits of its sum with a small float are the nearest integer.
pub(super) const ROUNDER: u32 = WHOLE | 1 << 22;
/// The f32 bits of 2^32.
const BEYOND: u32 = (127 + 32) << 23;
/// The f32 bits of 2^63.
const BEYOND_I64: u32 = (127 + 63) << 23;

/// Four integers, each in a word of its own.
pub(super) struct Integers<'a> {
    words: [Word<'a>; 4],
    is_signed: bool,
}

impl<'a> Integers<'a> {
    /// Unpacks four elements of `from`. An i64 saturates to u32 if `to` is u32, and otherwise to
    /// i32.
    pub(super) fn unpack(words: &[Word<'a>], from: Format, to: Format) -> Self {
        let is_signed = match from {
            Format::I64 => to != Format::U32,
            _ => matches!(from, Format::I8 | Format::I32),
        };
        let element = |i: usize| match from {
            Format::U8 => (words[0] >> (8 * i as u32)) & 0xff,
            Format::I8 => (((words[0] >> (8 * i as u32)) & 0xff) ^ 0x80) - 0x80,
            Format::I64 => {
                let (low, high) = (words[2 * i], words[2 * i + 1]);
                match is_signed {
                    true => (high ^ low.sign_mask()).if_above(0, high.sign_mask() ^ MAGNITUDE, low),
                    false => high.if_above(0, !high.sign_mask(), low),
                }
            }
            _ => words[i],
        };
        let words = std::array::from_fn(element);
        Integers { words, is_signed }
    }

    /// The nearest integers, as u32 if `to` is u32, and otherwise as i32. NaN gives 0.
    pub(super) fn rounded(floats: &Quad<'a>, to: Format) -> Self {
        let is_signed = to != Format::U32;
        let words = floats.floats().map(|float| {
            let (magnitude, negative) = (rounded_magnitude(float & MAGNITUDE), float.sign_mask());
            match is_signed {
                true => (magnitude.min((float >> 31) + MAGNITUDE) ^ negative) - negative,
                false => magnitude & !negative,
            }
        });
        Integers { words, is_signed }
    }

    /// Packed in the integer format `to`.
    pub(super) fn pack(&self, to: Format) -> Vec<Word<'a>> {
        let (least, greatest) = to.integer_range().expect("the format is an integer");
        let [low, high] = [least, greatest].map(|it| it.clamp(i32::MIN.into(), i32::MAX.into()));
        let held = self.words.map(|word| match (self.is_signed, to) {
            (_, Format::I64) | (true, Format::I32) | (false, Format::U32) => word,
            (true, _) => word.clamp_signed(low as i32, high as i32),
            (false, _) => word.min(high as u32),
        });
        match to {
            Format::I8 | Format::U8 => vec![Word::low_bytes(held)],
            Format::I64 => {
                let high = |low: Word<'a>| match self.is_signed {
                    true => low.sign_mask(),
                    false => low.with(0),
                };
                held.into_iter().flat_map(|low| [low, high(low)]).collect()
            }
            _ => held.to_vec(),
        }
    }

    /// Converts to f32 in a way that avoids double rounding in a later conversion to the float
    /// format `to`.
    pub(super) fn floats(&self, from: Format, to: Format) -> Quad<'a> {
        let floats = self.words.map(|word| {
            let negative = self.is_signed.then(|| word.sign_mask());
            let magnitude = negative.map_or(word, |negative| (word ^ negative) - negative);
            let float = float_of_magnitude(magnitude, from, to);
            negative.map_or(float, |_| float | (word & !MAGNITUDE))
        });
        Quad::new(Format::F32, &floats)
    }
}

/// [`ROUNDER`] plus the nearest integer of `to`, which has 4 or 8 bits, plus an even `offset`. NaN counts as 0.
pub(super) fn small_integer(float: Word<'_>, to: Format, offset: u32) -> Word<'_> {
    let (least, greatest) = to.integer_range().expect("the format is an integer");
    let zero = ROUNDER + offset;
    // A sum that is negative as a float is negative as an integer too.
    let sum = float.if_nan(0, float).times_plus(1.0, zero);
    sum.clamp_signed(zero as i32 + least as i32, zero as i32 + greatest as i32)
}

/// Converts four packed i8 or u8 to bf16 if `to` is bf16, and otherwise to f32. Both formats hold
/// them exactly.
pub(super) fn floats_of_bytes(word: Word<'_>, from: Format, to: Format) -> Quad<'_> {
    let offset = if from == Format::I8 { 0x80 } else { 0 };
    let (unsigned, less) = (word ^ each_byte(offset), WHOLE | offset | !MAGNITUDE);
    // The bits of 2^23, with a byte in the low bits, are the f32 for 2^23 plus that byte.
    let floats =
        [0, 1, 2, 3].map(|byte| unsigned.bytes(WHOLE, [byte, 5, 6, 7]).times_plus(1.0, less));
    match to {
        Format::Bf16 => Quad::new(to, &top_halves(floats)),
        _ => Quad::new(Format::F32, &floats),
    }
}

/// Converts four packed i64 to f32 in a way that avoids double rounding in a later conversion to
/// the float format `to`.
pub(super) fn floats_of_i64<'a>(words: &[Word<'a>], to: Format) -> Quad<'a> {
    let float = |element: usize| {
        let (low, high) = (words[2 * element], words[2 * element + 1]);
        let sign = high & !MAGNITUDE;
        let [low, high] = negated_where(high.sign_mask(), [low, high]);
        // Keep the 31 or 32 highest bits. The last of them is a sticky bit for all the lower ones.
        let top = ((high | 1).nearest_float() >> 23) - 127;
        let room = top ^ 31;
        let kept = (high << room) | (low >> 1 >> top) | (low << room).min(1);
        let float = float_of_magnitude(high.if_above(0, kept, low), Format::I64, to);
        (float + high.if_above(0, (top + 1) << 23, 0)) | sign
    };
    Quad::new(Format::F32, &[0, 1, 2, 3].map(float))
}

/// The nearest i64, packed. NaN gives 0.
pub(super) fn i64_of_floats<'a>(floats: &Quad<'a>) -> Vec<Word<'a>> {
    let integer = |float: Word<'a>| {
        let (magnitude, negative) = (float & MAGNITUDE, float.sign_mask());
        let (significand, shift) = (significand(magnitude), (magnitude - WHOLE) >> 23);
        let shifted = significand << (shift & 31);
        let carried = significand >> 1 >> (!shift & 31);
        let (low, high) = (
            shift.if_above(31, 0, shifted),
            shift.if_above(31, shifted, carried),
        );
        let low = magnitude.if_above(BEYOND - 1, low, rounded_magnitude(magnitude));
        let high = magnitude.if_above(BEYOND - 1, high, 0);
        let (exact, limit) = (
            negated_where(negative, [low, high]),
            [!negative, negative ^ MAGNITUDE],
        );
        [0, 1].map(|half| {
            let number = magnitude.if_above(BEYOND_I64 - 1, limit[half], exact[half]);
            magnitude.if_above(INFINITY, 0, number)
        })
    };
    floats.floats().into_iter().flat_map(integer).collect()
}

/// The low and the high word of an i64, which is negated if all bits of `mask` are set.
fn negated_where<'a>(mask: Word<'a>, [low, high]: [Word<'a>; 2]) -> [Word<'a>; 2] {
    [
        (low ^ mask) - mask,
        (high ^ mask) - low.if_above(0, 0, mask),
    ]
}

/// The f32 for the `magnitude` of an integer of `from`, on its way to the float format `to`.
fn float_of_magnitude(mut magnitude: Word<'_>, from: Format, to: Format) -> Word<'_> {
    if !Format::F32.holds(from) && to != Format::F32 {
        // A sticky bit replaces the low byte. The result is exact in f32, and lies on the same side
        // of every tie of a narrower format.
        let sticky = (magnitude | ((magnitude & 0xff) + 0xff)) & !0xff;
        magnitude = magnitude.if_above(1 << 24, sticky, magnitude);
    }
    magnitude.nearest_float()
}

/// The 24 significant bits of a normal f32.
fn significand(float: Word<'_>) -> Word<'_> {
    (float & 0x7f_ffff) | 0x80_0000
}

/// The u32 that is nearest to an f32 `magnitude`. A cast would leave NaN and overflow undefined.
fn rounded_magnitude(magnitude: Word<'_>) -> Word<'_> {
    let small = magnitude.times_plus(1.0, WHOLE) - WHOLE;
    let large = significand(magnitude) << ((magnitude - WHOLE) >> 23).min(8);
    let finite = magnitude.if_above(WHOLE, large, small);
    let number = magnitude.if_above(BEYOND - 1, u32::MAX, finite);
    magnitude.if_above(INFINITY, 0, number)
}
