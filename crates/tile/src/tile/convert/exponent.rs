//! E8M0, the format that is an exponent alone, to and from the wide floats.

use super::wide::Quad;
use crate::{
    Format,
    algebra::emit::word::{Word, each_byte},
};

/// Code 0 is 2^-127, which is subnormal in f32.
const LEAST: u32 = 1 << 22;

/// The values of four codes, in bf16 if `to` is bf16, and otherwise in f32.
pub(super) fn decode(codes: Word<'_>, to: Format) -> Quad<'_> {
    if to == Format::Bf16 {
        // The codes 00 and FF, whose bits are all equal, need the top bit of the fraction too.
        let changes = (codes ^ (codes >> 1)) & each_byte(0x7f);
        let fractions = !(changes + each_byte(0x7f)) & each_byte(0x80);
        let pairs = [[0, 4, 1, 5], [2, 6, 3, 7]].map(|bytes| fractions.bytes(codes, bytes) >> 1);
        return Quad::new(to, &pairs);
    }
    let floats = [0, 8, 16, 24].map(|place| {
        let code = (codes >> place) & 0xff;
        code.if_above(0xfe, f32::NAN.to_bits(), (code << 23).max(LEAST))
    });
    Quad::new(Format::F32, &floats)
}

pub(super) fn encode<'a>(source: &Quad<'a>) -> Word<'a> {
    let [a, b, c, d] = source.magnitudes().floats().map(|magnitude| {
        let finite = ((magnitude + 0x7f_ffff) >> 23).min(0xfe);
        let code = magnitude.if_above(f32::MAX.to_bits(), 0xff, finite);
        magnitude.if_above(LEAST, code, 0)
    });
    a | b << 8 | c << 16 | d << 24
}
