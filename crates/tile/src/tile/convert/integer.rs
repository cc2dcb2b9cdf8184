//! Conversion from and to the integer formats. Whatever is out of range saturates.

use super::wide::{INFINITY, MAGNITUDE, Quad};
use crate::{Format, algebra::emit::word::Word};

/// The f32 bits of 2^23, from which on every f32 is an integer.
const WHOLE: u32 = (127 + 23) << 23;
/// The f32 bits of 2^32.
const BEYOND: u32 = (127 + 32) << 23;

/// Four integers, each in a word of its own.
pub(super) struct Integers<'a> {
    words: [Word<'a>; 4],
    is_signed: bool,
}

impl<'a> Integers<'a> {
    /// Four packed elements of `from`. An i64 saturates to u32 if it goes `to` that, else to i32.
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

    /// The nearest integers, as u32 if they go `to` that, else as i32. NaN gives 0.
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

    /// As f32, such that rounding those to the float format `to` rounds only once.
    pub(super) fn floats(&self, from: Format, to: Format) -> Quad<'a> {
        let floats = self.words.map(|word| {
            let negative = self.is_signed.then(|| word.sign_mask());
            let mut magnitude = negative.map_or(word, |negative| (word ^ negative) - negative);
            if !Format::F32.holds(from) && to != Format::F32 {
                // One bit stands for the low byte. The result is exact in f32, and lies on the
                // same side of every tie of a narrower format.
                let sticky = (magnitude | ((magnitude & 0xff) + 0xff)) & !0xff;
                magnitude = magnitude.if_above(1 << 24, sticky, magnitude);
            }
            let float = magnitude.nearest_float();
            negative.map_or(float, |_| float | (word & !MAGNITUDE))
        });
        Quad::new(Format::F32, &floats)
    }
}

/// The u32 that is nearest to an f32 `magnitude`. A cast would leave NaN and overflow undefined.
fn rounded_magnitude(magnitude: Word<'_>) -> Word<'_> {
    let small = magnitude.times_plus(1.0, WHOLE) - WHOLE;
    let significand = (magnitude & 0x7f_ffff) | 0x80_0000;
    let large = significand << ((magnitude - WHOLE) >> 23).min(8);
    let finite = magnitude.if_above(WHOLE, large, small);
    let number = magnitude.if_above(BEYOND - 1, u32::MAX, finite);
    magnitude.if_above(INFINITY, 0, number)
}
