//! Four f32, f16 or bf16 elements in registers: conversion among the three, and tests of all four
//! at once.

use half::{bf16, f16};

use super::round::{round_magnitude, widen_magnitude};
use crate::{
    Format,
    algebra::{
        arch::Operation,
        emit::{
            bytes::Pick,
            word::{Word, each_half},
        },
    },
};

pub(super) const MAGNITUDE: u32 = 0x7fff_ffff;
pub(super) const INFINITY: u32 = f32::INFINITY.to_bits();

/// Four elements of f32, f16 or bf16, packed.
#[derive(Clone)]
pub(super) struct Quad<'a> {
    pub(super) format: Format,
    pub(super) words: Vec<Word<'a>>,
}

impl<'a> Quad<'a> {
    pub(super) fn new(format: Format, words: &[Word<'a>]) -> Self {
        let words = words.to_vec();
        Quad { format, words }
    }

    pub(super) fn map(&self, change: impl Fn(Word<'a>) -> Word<'a>) -> Self {
        let words = self.words.iter().copied().map(change).collect();
        Quad { words, ..*self }
    }

    /// The elements as f32 bits.
    pub(super) fn floats(&self) -> [Word<'a>; 4] {
        let unpack = |pair: Word<'a>| match self.format {
            Format::Bf16 => [pair << 16, pair & 0xffff_0000],
            _ => unpack_f16(pair),
        };
        match self.words[..] {
            [low, high] => {
                let ([a, b], [c, d]) = (unpack(low), unpack(high));
                [a, b, c, d]
            }
            _ => std::array::from_fn(|i| self.words[i]),
        }
    }

    /// The elements in `to`, which is f32, f16 or bf16.
    pub(super) fn convert(self, to: Format) -> Self {
        if self.format == to {
            return self;
        }
        let [a, b, c, d] = self.floats();
        match to {
            Format::F32 => Quad::new(to, &[a, b, c, d]),
            _ => Quad::new(to, &[pack(a, b, to), pack(c, d, to)]),
        }
    }

    /// The elements without their signs.
    pub(super) fn magnitudes(&self) -> Magnitudes<'a> {
        let mask = match self.format {
            Format::F32 => MAGNITUDE,
            _ => each_half(0x7fff),
        };
        Magnitudes(self.map(|word| word & mask))
    }

    /// The top byte of each element, which has its sign.
    pub(super) fn top_bytes(&self) -> Word<'a> {
        self.gather(Pick::Byte)
    }

    fn gather(&self, pick: fn(u32) -> Pick) -> Word<'a> {
        match self.words[..] {
            [low, high] => low.permute(high, [1, 3, 5, 7].map(pick)),
            _ => {
                let two =
                    |i: usize| self.words[i].permute(self.words[i + 1], [3, 7, 3, 7].map(pick));
                two(0).bytes(two(2), [0, 1, 4, 5])
            }
        }
    }
}

/// The absolute values of four elements. Their bits order as their values do, with NaN above
/// everything else.
pub(super) struct Magnitudes<'a>(Quad<'a>);

impl<'a> Magnitudes<'a> {
    pub(super) fn floats(&self) -> [Word<'a>; 4] {
        self.0.floats()
    }

    /// A byte of ones for each element that is NaN or above `limit`, which must be exact in f16
    /// and in bf16.
    pub(super) fn above(&self, limit: f32) -> Word<'a> {
        self.reaching(self.bits(limit) + 1)
    }

    /// Like [`Magnitudes::above`], but includes elements that equal `limit`.
    pub(super) fn at_least(&self, limit: f32) -> Word<'a> {
        self.reaching(self.bits(limit))
    }

    /// A byte of ones for each NaN.
    pub(super) fn nan(&self) -> Word<'a> {
        self.above(f32::INFINITY)
    }

    fn bits(&self, value: f32) -> u32 {
        match self.0.format {
            Format::F16 => f16::from_f32(value).to_bits().into(),
            Format::Bf16 => bf16::from_f32(value).to_bits().into(),
            _ => value.to_bits(),
        }
    }

    /// The sum carries into the empty sign bit of exactly the elements that reach `bits`.
    fn reaching(&self, bits: u32) -> Word<'a> {
        let headroom = match self.0.format {
            Format::F32 => 0x8000_0000 - bits,
            _ => each_half(0x8000 - bits),
        };
        self.0.map(|word| word + headroom).gather(Pick::Sign)
    }
}

fn unpack_f16(pair: Word<'_>) -> [Word<'_>; 2] {
    pair.apply(Operation::UnpackF16, &[]).unwrap_or_else(|| {
        [pair << 16, pair].map(|top| {
            let fields = (top & 0x7fff_0000) >> 3;
            let finite = widen_magnitude(
                fields + (Format::F16.smallest_normal_bits() - (1 << 23)),
                Format::F16,
            );
            fields.if_above((0x7c00 << 13) - 1, fields | INFINITY, finite) | (top & !MAGNITUDE)
        })
    })
}

/// Rounds two floats to a pair of f16 or bf16.
fn pack<'a>(low: Word<'a>, high: Word<'a>, to: Format) -> Word<'a> {
    if let Some([pair]) = low.apply(Operation::Pack(to), &[high]) {
        return pair;
    }
    if to == Format::Bf16 {
        let [low, high] = [low, high].map(|float| {
            let rounded = float + ((float >> 16) & 1) + 0x7fff;
            (float & MAGNITUDE).if_above(INFINITY, MAGNITUDE, rounded)
        });
        return low.bytes(high, [2, 3, 6, 7]);
    }
    let [low_code, high_code] = [low, high].map(|float| {
        let magnitude = float & MAGNITUDE;
        // 65536 would have infinity's code, if f16 had one more binade.
        let code = round_magnitude(magnitude.min(65536f32.to_bits()), to);
        magnitude.if_above(INFINITY, 0x7fff, code)
    });
    low_code.bytes(high_code, [0, 1, 4, 5]) | (low.bytes(high, [2, 3, 6, 7]) & each_half(0x8000))
}
