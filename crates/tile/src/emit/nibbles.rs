//! Moves 4-bit elements among words.
//!
//! The kernel remembers where each nibble of a packed word came from. A later step can then take it
//! from there, and the compiler drops the packing.

use std::collections::HashMap;

use cubecl::prelude::*;
use pliron::value::Value;

use super::{
    bytes::Pick,
    emitter::Emitter,
    word::{Word, each_byte, each_half},
    words::{self, Byte, NIBBLES},
};
use crate::algebra::arch::build::PerKernel;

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

/// The nibbles of `word` as four pairs of halves. Each half has one nibble, and zeros elsewhere. With each
/// pair comes the bit at which its nibbles start: 0, or 4 if that saves a shift and `may_be_high`.
pub(in crate::algebra) fn spread(word: Word<'_>, may_be_high: bool) -> [(Word<'_>, u32); 4] {
    std::array::from_fn(|pair| {
        let [low, high] =
            [0, 1].map(|half| origin(word.scope(), (word.value, (2 * pair + half) as u8)));
        if high == (low.0, low.1 + 4) {
            let first = 4 * u32::from(low.1);
            let start = if may_be_high { first % 8 } else { 0 };
            return (
                (word.with(low.0) >> (first - start)) & each_half(15 << start),
                start,
            );
        }
        let [even, odd] = [word, word >> 4].map(|it| it & each_byte(0x0f));
        // The sign of any of those bytes gives a zero.
        let (byte, zero) = (pair as u32, Pick::Sign(1));
        (
            even.permute(odd, [Pick::Byte(byte), zero, Pick::Byte(byte + 4), zero]),
            0,
        )
    })
}
