//! Moves 4-bit elements among words.
//!
//! The kernel records the source of each nibble of a packed word. A later step can then read the
//! nibble from its source, and the compiler removes the unused packing.

use std::collections::HashMap;

use cubecl::prelude::*;
use pliron::value::Value;

use super::{
    bytes::Pick,
    emitter::Emitter,
    word::{Word, each_byte, each_half},
    words::{self, Byte, NIBBLES},
};
use crate::algebra::arch::{Operation, build::PerKernel};

/// A word, and which of its nibbles.
type Nibble = (Value, u8);

/// The nibbles that each packed word was made from.
#[derive(Default)]
struct Origins(HashMap<Value, Vec<Nibble>>);

impl PerKernel for Origins {}

fn origin(scope: &Scope, (word, place): Nibble) -> Nibble {
    let known = Origins::with(scope, |all| {
        all.0.get(&word)?.get(usize::from(place)).copied()
    });
    known.unwrap_or((word, place))
}

/// Packs nibbles into words. Those that stay in pairs move as bytes. A last word may end in junk.
pub(super) fn pack(scope: &Scope, nibbles: &[Nibble]) -> Vec<Value> {
    let emitter = Emitter::new(scope);
    // For one half of each new byte, a byte that has the right nibble in that half.
    let half = |nibbles: &[Nibble], half: usize| {
        let byte = |pair: &[Nibble]| -> Byte {
            let half = half.min(pair.len() - 1);
            let (word, place) = (Word::new(&emitter, pair[half].0), pair[half].1);
            let moved = match (usize::from(place % 2), half) {
                (0, 1) => word << 4,
                (1, 0) => word >> 4,
                _ => word,
            };
            (moved.value, place / 2)
        };
        Vec::from_iter(nibbles.chunks(2).map(byte))
    };
    let word = |nibbles: &[Nibble]| {
        if nibbles
            .iter()
            .zip(0..)
            .all(|(&it, place)| it == (nibbles[0].0, place))
        {
            return nibbles[0].0;
        }
        let [low, high] = [0, 1].map(|it| half(nibbles, it));
        let packed = |bytes: &[Byte]| words::pack(scope, bytes)[0];
        let word = match low == high {
            true => packed(&low),
            false => {
                Word::new(&emitter, each_byte(0x0f))
                    .choose(packed(&low), packed(&high))
                    .value
            }
        };
        let origins = nibbles.iter().map(|&it| origin(scope, it)).collect();
        Origins::with(scope, |all| all.0.insert(word, origins));
        word
    };
    nibbles.chunks(NIBBLES).map(word).collect()
}

/// If the two nibbles of byte `number` of `word` came from the same position in the two halves of
/// one word, returns that word and the bit at which the first nibble starts.
fn in_halves(word: Word<'_>, number: u8) -> Option<(Word<'_>, u32)> {
    let [low, high] = [0, 1].map(|half| origin(word.scope(), (word.value, 2 * number + half)));
    (high == (low.0, low.1 + 4)).then(|| (word.with(low.0), 4 * u32::from(low.1)))
}

/// Byte `number` of `word` with one nibble at the low end of each half, and zeros elsewhere.
fn from_byte(word: Word<'_>, number: u8) -> Word<'_> {
    let [even, odd] = [word, word >> 4].map(|it| it & each_byte(0x0f));
    // The sign of any of those bytes gives a zero.
    let (byte, zero) = (number.into(), Pick::Sign(1));
    even.permute(odd, [Pick::Byte(byte), zero, Pick::Byte(byte + 4), zero])
}

/// The nibbles of `word` as four pairs of halves. Each half has one nibble, and zeros elsewhere.
/// Each pair is returned with the bit at which its nibbles start, which is 0 or 4.
pub(in crate::algebra) fn spread(word: Word<'_>) -> [(Word<'_>, u32); 4] {
    [0, 1, 2, 3].map(|number| match in_halves(word, number) {
        Some((source, first)) => (
            (source >> (first & 8)) & each_half(15 << (first % 8)),
            first % 8,
        ),
        None => (from_byte(word, number), 0),
    })
}

/// The same with every nibble at bit 0, and with the `flipped` bits of each pair inverted.
pub(in crate::algebra) fn spread_and_flip(word: Word<'_>, flipped: u32) -> [Word<'_>; 4] {
    let operands = [each_half(15), flipped].map(|it| word.with(it));
    [0, 1, 2, 3].map(|number| {
        let direct = in_halves(word, number).and_then(|(source, first)| {
            (source >> first).apply::<1>(Operation::MaskAndFlip, &operands)
        });
        direct.map_or_else(|| from_byte(word, number) ^ flipped, |[pair]| pair)
    })
}
