//! Moves bytes among the 32-bit words that tiles are kept in.

use cubecl::{
    ir::{dialect::memory::StoreOp, read_value},
    prelude::*,
};
use pliron::value::Value;

use super::{emitter::Emitter, index::Index, word::Word};
use crate::Format;

/// The bytes in a word.
pub(in crate::algebra) const WORD: usize = size_of::<u32>();

/// The 4-bit elements in a word.
pub(in crate::algebra) const NIBBLES: usize = 2 * WORD;

/// A word, and which of its bytes.
pub(in crate::algebra) type Byte = (Value, u8);

/// Byte `number` of `words`, which are little-endian.
pub(in crate::algebra) fn byte(words: &[Value], number: usize) -> Byte {
    (words[number / WORD], (number % WORD) as u8)
}

/// Packs bytes into words. Bytes that are in place cost nothing; a last word may end in junk.
pub(in crate::algebra) fn pack(scope: &Scope, bytes: &[Byte]) -> Vec<Value> {
    let emitter = Emitter::new(scope);
    let permute = |low: Value, high: Value, selector: [u8; 4]| {
        Word::new(&emitter, low)
            .bytes(high, selector.map(u32::from))
            .value
    };
    let word = |bytes: &[Byte]| {
        let mut bytes = bytes.to_vec();
        if bytes
            .iter()
            .zip(0..)
            .all(|(&byte, place)| byte == (bytes[0].0, place))
        {
            return bytes[0].0;
        }
        if sources(&bytes).len() > 2 {
            // Each pair of bytes is permuted together with its neighbours, which the next word of a
            // transpose needs. Four words then cost eight permutes instead of twelve.
            for pair in bytes.chunks_exact_mut(2) {
                let [(low, i), (high, j)] = [pair[0], pair[1]];
                let selector = [i & !1, (j & !1) + 4, i | 1, (j | 1) + 4];
                let joined = permute(low, high, selector);
                pair.copy_from_slice(&[(joined, i % 2 * 2), (joined, j % 2 * 2 + 1)]);
            }
        }
        let sources = sources(&bytes);
        let mut selector = [0; WORD];
        for (choice, &(word, place)) in selector.iter_mut().zip(&bytes) {
            *choice = if word == sources[0] { place } else { place + 4 };
        }
        permute(sources[0], sources[sources.len() - 1], selector)
    };
    bytes.chunks(WORD).map(word).collect()
}

/// The words that hold `count` elements of `format`.
pub(in crate::algebra) fn count(format: Format, count: usize) -> usize {
    format.bytes_for(count).div_ceil(WORD)
}

/// The bytes of element `number` of `words`. For a packed format, it gives a word and the number of
/// a nibble instead.
pub(in crate::algebra) fn element(format: Format, words: &[Value], number: usize) -> Vec<Byte> {
    if format.is_packed() {
        return vec![(words[number / NIBBLES], (number % NIBBLES) as u8)];
    }
    let bytes = number * format.bytes()..(number + 1) * format.bytes();
    bytes.map(|number| byte(words, number)).collect()
}

/// Like [`pack`], for the pieces that [`element`] gives.
pub(in crate::algebra) fn pack_elements(
    scope: &Scope,
    format: Format,
    pieces: &[Byte],
) -> Vec<Value> {
    match format.is_packed() {
        true => super::nibbles::pack(scope, pieces),
        false => pack(scope, pieces),
    }
}

/// The elements of `words` that have these `numbers`, packed in that order.
pub(in crate::algebra) fn picked(
    scope: &Scope,
    format: Format,
    words: &[Value],
    numbers: impl IntoIterator<Item = usize>,
) -> Vec<Value> {
    let pieces = numbers
        .into_iter()
        .flat_map(|it| element(format, words, it));
    pack_elements(scope, format, &Vec::from_iter(pieces))
}

fn sources(bytes: &[Byte]) -> Vec<Value> {
    let mut words = Vec::new();
    for (word, _) in bytes {
        if !words.contains(word) {
            words.push(*word);
        }
    }
    words
}

/// The `count` words that begin `skip` bytes into `words`, where `skip` is under `width`.
pub(in crate::algebra) fn skip_bytes(
    emitter: &Emitter<'_>,
    words: &[Value],
    skip: Index,
    width: usize,
    count: usize,
) -> Vec<Value> {
    let within = emitter.and(skip, WORD - 1);
    let spare = usize::from(within.known() != Some(0));
    let at = |words: &[Value], number: usize| words[number.min(words.len() - 1)];
    let mut words = words.to_vec();
    for step in [2, 1].into_iter().filter(|step| step * WORD < width) {
        let taken = emitter.less(0.into(), emitter.and(skip, step * WORD));
        words = (0..count + spare + step - 1)
            .map(|number| emitter.select(taken, at(&words, number + step), at(&words, number)))
            .collect();
    }
    if spare == 0 {
        return words[..count].to_vec();
    }
    let within = emitter.as_word(within);
    let shifted = |number| {
        let (low, high) = (at(&words, number), at(&words, number + 1));
        Word::new(emitter, low).shift_bytes(high, within).value
    };
    (0..count).map(shifted).collect()
}

/// New mutable words.
pub(in crate::algebra) fn cells(scope: &Scope, count: usize) -> Vec<Value> {
    (0..count)
        .map(|_| scope.create_local_mut(u32::__expand_as_type(scope), None))
        .collect()
}

pub(in crate::algebra) fn assign(scope: &Scope, cells: &[Value], words: &[Value]) {
    for (&cell, &word) in cells.iter().zip(words) {
        scope.register(&StoreOp::new(scope.ctx_mut(), cell, word));
    }
}

/// The present values of words that may be mutable.
pub(in crate::algebra) fn read(scope: &Scope, words: &[Value]) -> Vec<Value> {
    words.iter().map(|&word| read_value(scope, word)).collect()
}

/// Converts words to the `Sequence` that `#[cube]` functions take.
pub(in crate::algebra) fn sequence<T: CubePrimitive>(
    scope: &Scope,
    values: &[Value],
) -> SequenceExpand<T> {
    let mut sequence = Sequence::__expand_new(scope);
    for &value in values {
        sequence.__expand_push_method(scope, value.into());
    }
    sequence
}

pub(in crate::algebra) fn values<T: CubePrimitive>(
    scope: &Scope,
    sequence: &SequenceExpand<T>,
) -> Vec<Value> {
    sequence
        .iter_cloned()
        .map(|value| value.read_value(scope))
        .collect()
}
