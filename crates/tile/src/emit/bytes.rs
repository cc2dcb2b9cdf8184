//! Rearranging the bytes and halves of registers.

#![allow(missing_docs, reason = "`#[cube]` adds a module with no docs")]

use cubecl::prelude::*;

use super::{
    emitter::Emitter,
    word::{Operand, Word},
};
use crate::algebra::arch::Operation;

/// Picks four of the eight bytes of `low` and `high`: byte `i` of the result is byte
/// `selector[i]`, where 0 to 3 are those of `low`. One `v_perm_b32` or `prmt`.
#[cube]
#[allow(unused_variables, reason = "they are used as the kernel is expanded")]
pub fn permute_bytes(low: u32, high: u32, #[comptime] selector: [u8; 4]) -> u32 {
    intrinsic!(|scope| {
        if selector.iter().any(|&byte| byte > 7) {
            crate::algebra::arch::build::refuse(
                scope,
                format!(
                    "`permute_bytes` got the selector {selector:?}; two words have bytes 0 to 7"
                ),
            );
            return low;
        }
        let picks = selector.map(|byte| Pick::Byte(byte.into()));
        let emitter = Emitter::new(scope);
        Word::new(&emitter, low).permute(high, picks).value.into()
    })
}

/// Bytes `bytes..bytes + 4` of the eight in `low` and `high`, for `bytes` from 0 to 3. One
/// `v_alignbyte_b32` or `prmt`.
#[cube]
#[allow(unused_variables, reason = "they are used as the kernel is expanded")]
pub fn shift_bytes(low: u32, high: u32, bytes: u32) -> u32 {
    intrinsic!(|scope| {
        let emitter = Emitter::new(scope);
        Word::new(&emitter, low)
            .shift_bytes(high, bytes)
            .value
            .into()
    })
}

/// The unsigned maximum of each 16-bit half. On the absolute values of two pairs of f16 or bf16, it
/// is a maximum that propagates NaN. One `v_pk_max_u16` or `max.u16x2`.
#[cube]
#[allow(unused_variables, reason = "they are used as the kernel is expanded")]
pub fn max_halves(a: u32, b: u32) -> u32 {
    intrinsic!(|scope| {
        let emitter = Emitter::new(scope);
        let [a, b] = [a, b].map(|value| Word::new(&emitter, value));
        match a.apply(Operation::MaxHalves, &[b]) {
            Some([larger]) => larger.value.into(),
            None => ((a.max(b) & 0xffff_0000) | (a & 0xffff).max(b & 0xffff))
                .value
                .into(),
        }
    })
}

/// The bits of the greatest absolute value among some f32 `words`, or of a NaN if there is one. On
/// NVIDIA it takes one `max.NaN` for each word, whereas an integer maximum would need a mask first.
pub(in crate::algebra) fn max_magnitude<'a>(words: &[Word<'a>]) -> Word<'a> {
    let [low, high] = match words {
        [word] => return *word & 0x7fff_ffff,
        _ => <[_; 2]>::from(words.split_at(words.len() / 2)),
    };
    let [a, b] = [low, high].map(|half| match half {
        [word] if word.has(Operation::MaxMagnitudes) => *word,
        _ => max_magnitude(half),
    });
    a.apply(Operation::MaxMagnitudes, &[b])
        .map_or_else(|| a.max(b), |[larger]| larger)
}

/// Where one byte of a permutation comes from.
#[derive(Clone, Copy)]
pub(in crate::algebra) enum Pick {
    /// This one of the eight bytes.
    Byte(u32),
    /// Eight copies of the top bit of this byte, which must be an odd one.
    Sign(u32),
}

impl Word<'_> {
    /// Four bytes from this word (0 to 3) and `high` (4 to 7).
    pub(in crate::algebra) fn permute(self, high: impl Operand, picks: [Pick; 4]) -> Self {
        if let [
            Pick::Byte(first @ (0 | 2)),
            Pick::Byte(b),
            Pick::Byte(c),
            Pick::Byte(d),
        ] = picks
            && [b, c, d] == [first + 1, first, first + 1]
            && let Some([word]) = self.apply(Operation::RepeatHalf { is_high: first > 0 }, &[])
        {
            return word;
        }
        let high = self.with(high);
        let amd = self.arch().is_some_and(|arch| arch.is_amd());
        let selector = picks
            .iter()
            .rev()
            .fold(0, |selector, pick| match (pick, amd) {
                (Pick::Byte(byte), true) => selector << 8 | byte,
                (Pick::Sign(byte), true) => selector << 8 | (8 + byte / 2),
                (Pick::Byte(byte), false) => selector << 4 | byte,
                (Pick::Sign(byte), false) => selector << 4 | (8 + byte),
            });
        if let Some([word]) = self.apply(Operation::PermuteBytes, &[high, self.with(selector)]) {
            return word;
        }
        let byte = |index: u32| (if index < 4 { self } else { high } >> (index % 4 * 8)) & 0xff;
        let [a, b, c, d] = picks.map(|pick| match pick {
            Pick::Byte(index) => byte(index),
            Pick::Sign(index) => (self.with(0) - (byte(index) >> 7)) & 0xff,
        });
        a | b << 8 | c << 16 | d << 24
    }

    /// The four bytes that begin `bytes` into this word and `high`, for `bytes` from 0 to 3.
    pub(in crate::algebra) fn shift_bytes(self, high: impl Operand, bytes: impl Operand) -> Self {
        let (high, bytes) = (self.with(high), self.with(bytes));
        if let Some([shifted]) = self.apply(Operation::ShiftBytes, &[high, bytes]) {
            return shifted;
        }
        // `high` moves in two steps because a shift by 32 is undefined.
        let bits = (bytes & 3) << 3;
        (self >> bits) | (high << 1 << (self.with(31) - bits))
    }

    /// The lowest byte of each word.
    pub(in crate::algebra) fn low_bytes([a, b, c, d]: [Self; 4]) -> Self {
        let lowest = [0, 4, 0, 4];
        a.bytes(b, lowest).bytes(c.bytes(d, lowest), [0, 1, 4, 5])
    }

    /// [`Word::permute`] of whole bytes.
    pub(in crate::algebra) fn bytes(self, high: impl Operand, bytes: [u32; 4]) -> Self {
        self.permute(high, bytes.map(Pick::Byte))
    }
}
