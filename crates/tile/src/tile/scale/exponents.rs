//! Dequantises MXFP4 by gfx950's scaled convert, which adds a scale's exponent as it widens a code.

use cubecl::prelude::*;

use crate::{
    Format, TileExpand,
    algebra::{
        arch::{self, Operation},
        emit::{
            emitter::Emitter,
            word::Word,
            words::{self, NIBBLES},
        },
        tile::{contents::Contents, convert::decode_scaled},
    },
    quant::ScalesExpand,
};

impl TileExpand {
    /// The f32 products of e2m1 codes and e8m0 scales, if the chip has that convert and each word of
    /// codes lies in one block.
    ///
    /// The instruction can give bf16 too. We use only f32, because only there do two sources agree
    /// on its handling of subnormals and overflow.
    pub(super) fn by_exponents(&self, scope: &Scope, scales: &ScalesExpand) -> Option<Contents> {
        arch::host_of(scope, Operation::DecodeE2m1(Format::F32))?;
        ((self.format, scales.values.format) == (Format::E2m1, Format::E8m0)).then_some(())?;
        let (held, coarse) = (self.distribution, scales.values.distribution);
        let blocks = held.block_registers(coarse.block_in(&held)?, &coarse);
        let is_one_block = |word: &[usize]| word == [word[0]; NIBBLES];
        blocks.chunks(NIBBLES).all(is_one_block).then_some(())?;

        let emitter = Emitter::new(scope);
        let (codes, exponents) = (self.read(scope), scales.values.read(scope).words);
        let mut products = Vec::new();
        for (&word, block) in codes.words.iter().zip(blocks.into_iter().step_by(NIBBLES)) {
            let (four, place) = words::byte(&exponents, block);
            let scale = ((Word::new(&emitter, four) >> (8 * u32::from(place))) & 0xff) << 23;
            let floats = decode_scaled(Word::new(&emitter, word), scale, Format::F32)?;
            products.extend(floats.iter().map(|it| it.value));
        }
        Some(Contents {
            format: Format::F32,
            words: products,
            ..codes
        })
    }
}
