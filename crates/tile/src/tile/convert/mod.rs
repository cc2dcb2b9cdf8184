//! Conversion of packed elements in a kernel: the route that each pair of formats takes.

#![allow(missing_docs, reason = "`#[cube]` adds a module with no docs")]

mod decode;
mod encode;
mod exponent;
mod integer;
mod native;
mod packed;
mod round;
mod wide;

use cubecl::prelude::*;
use decode::decode;
use encode::encode;
use integer::Integers;
pub(super) use native::decode_scaled;
pub(super) use packed::{centred, placed_in_bf16};
use wide::Quad;

use crate::{
    Format, Overflow,
    algebra::emit::{
        emitter::Emitter,
        word::Word,
        words::{self, NIBBLES},
    },
};

/// Converts one group of elements.
type Route = for<'a> fn(&[Word<'a>], Format, Format, Overflow) -> Vec<Word<'a>>;

/// Converts `count` elements that are packed little-endian in `words`, and packs the results
/// likewise. Unused bits of the last input word are ignored, and those of the last result are
/// zero.
///
/// There is one rounding, to nearest even, and subnormals are kept. The device's own instructions
/// are used where it has them. Every path gives the same bits, except that a NaN's sign and payload
/// are unspecified. Conversion to an integer saturates, and turns NaN into 0. Conversion to e2m1
/// saturates, and turns NaN into 6 of either sign. The conversion is cheapest if `count` is a
/// multiple of four, or of eight for a 4-bit format.
#[cube]
#[allow(unused_variables, reason = "they are used as the kernel is expanded")]
pub fn convert_words(
    words: &Sequence<u32>,
    #[comptime] count: usize,
    #[comptime] from: Format,
    #[comptime] to: Format,
    #[comptime] overflow: Overflow,
) -> Sequence<u32> {
    intrinsic!(|scope| {
        let emitter = Emitter::new(scope);
        let mut input: Vec<_> = words
            .iter_cloned()
            .map(|w| Word::new(&emitter, w))
            .collect();
        let needed = words::count(from, count);
        if input.len() < needed {
            crate::algebra::arch::build::refuse(
                scope,
                format!(
                    "{count} elements of {from} fill {needed} words, but `convert_words` got {}",
                    input.len()
                ),
            );
        }
        let (group, convert): (_, Route) = match from.is_packed() || to.is_packed() {
            true => (NIBBLES, packed::convert_eight),
            false => (4, convert_four),
        };
        input.truncate(needed);
        let padded = words::count(from, count.next_multiple_of(group));
        input.resize(padded, Word::new(&emitter, 0));
        let groups = input.chunks(words::count(from, group));
        let converted = groups.flat_map(|words| convert(words, from, to, overflow));

        let bits = count * to.bits();
        let mut output = Sequence::__expand_new(scope);
        for (start, word) in (0..bits).step_by(32).zip(converted) {
            let word = match bits - start {
                used @ 1..32 => word & ((1u32 << used) - 1),
                _ => word,
            };
            output.__expand_push_method(scope, word.value.into());
        }
        output
    })
}

/// Every fp8 value is exact in f16 and in bf16, and every 16-bit one in f32, so a route through a
/// wider format still rounds once.
fn convert_four<'a>(
    words: &[Word<'a>],
    from: Format,
    to: Format,
    overflow: Overflow,
) -> Vec<Word<'a>> {
    if from == to {
        return words.to_vec();
    }
    let wide = match from {
        Format::I64 if !to.is_integer() => integer::floats_of_i64(words, to),
        Format::I8 | Format::U8 if !to.is_integer() => integer::floats_of_bytes(words[0], from, to),
        _ if from.is_integer() => match Integers::unpack(words, from, to) {
            integers if to.is_integer() => return integers.pack(to),
            integers => integers.floats(from, to),
        },
        Format::E8m0 => exponent::decode(words[0], to),
        _ if from.fp8_family().is_some() => decode(words[0], from, to),
        _ => Quad::new(from, words),
    };
    match to {
        Format::I64 => integer::i64_of_floats(&wide),
        Format::I8 | Format::U8 => {
            vec![Word::low_bytes(
                wide.floats().map(|it| integer::small_integer(it, to, 0)),
            )]
        }
        _ if to.is_integer() => Integers::rounded(&wide, to).pack(to),
        Format::E8m0 => vec![exponent::encode(&wide)],
        _ if to.fp8_family().is_some() => vec![encode(&wide, to, overflow)],
        _ => wide.convert(to).words,
    }
}
