//! Multiplies codes by their scales. Every path gives the bits of an f32 product that is rounded once.

use cubecl::prelude::*;
use pliron::value::Value;

use super::arithmetic;
use crate::{
    Format, Overflow, TileExpand,
    algebra::{
        arch::{self, Operation, build::refuse},
        emit::{
            emitter::{Condition, Emitter},
            word::{Word, each_half},
            words::{self, NIBBLES},
        },
        tile::{
            contents::Contents,
            convert::{centred, placed_in_bf16},
        },
    },
    quant::ScalesExpand,
};

type Float = NativeExpand<f32>;

impl TileExpand {
    /// The values in `format`. A product of finite numbers that is too large for it saturates.
    pub(super) fn dequantize(&self, scope: &Scope, scales: &ScalesExpand, format: Format) -> Self {
        let (largest, range) = (format.largest(), self.format.integer_range());
        let code = range.map_or(self.format.largest(), |(least, most)| {
            most as f32 - least as f32
        });
        // Half the quotient leaves room for its rounding.
        let limit = largest / code / 2.0;
        let emitter = Emitter::new(scope);
        let small = |all, scale| {
            let within = arithmetic::is_within::expand(scope, scale, limit);
            emitter.both(all, Condition::When(within.read_value(scope)))
        };
        let saturate =
            |scope: &Scope, q, s| arithmetic::saturated_product::expand(scope, q, s, largest);
        let values = scales.values.read(scope).floats(scope);
        let words = emitter.choose(
            values.into_iter().fold(Condition::Always, small),
            words::count(format, self.distribution.registers()),
            |inner| self.times(inner.scope, scales, format).words,
            |inner| {
                let products = self.in_f32_times(inner.scope, scales, &saturate);
                products
                    .converted(inner.scope, format, Overflow::Saturate)
                    .words
            },
        );
        Contents {
            format,
            words,
            ..self.read(scope)
        }
        .tile(scope)
    }

    /// Like `dequantize`, but with no test for overflow, so f16 and bf16 overflow to infinity.
    pub(in crate::algebra::tile) fn times(
        &self,
        scope: &Scope,
        scales: &ScalesExpand,
        format: Format,
    ) -> Contents {
        if scales
            .zero_points
            .as_ref()
            .is_some_and(|it| it.format != self.format)
        {
            let reason = format!(
                "codes of {} are dequantised with the zero points of another format",
                self.format
            );
            refuse(scope, reason);
        }
        let tile = self.read(scope);
        let words = self
            .in_halves_times(scope, scales, format)
            .unwrap_or_else(|| {
                let products = (self.by_exponents(scope, scales)).unwrap_or_else(|| {
                    self.in_f32_times(scope, scales, &arithmetic::product::expand)
                });
                let is_short = matches!(scales.values.format, Format::E8m0 | Format::E4m3);
                if (self.format, format) == (Format::E2m1, Format::Bf16) && is_short {
                    // These products are exact in bf16, so their top halves need no rounding.
                    let tops = (0..products.words.len()).map(|number| 2 * number + 1);
                    return words::picked(scope, format, &products.words, tops);
                }
                products.converted(scope, format, Overflow::Saturate).words
            });
        Contents {
            format,
            words,
            ..tile
        }
    }

    fn in_f32_times(
        &self,
        scope: &Scope,
        scales: &ScalesExpand,
        product: &dyn Fn(&Scope, Float, Float) -> Float,
    ) -> Contents {
        let subtract = |scope: &Scope, q: Float, z| q.__expand_sub_method(scope, z);
        let centred = scales
            .zero_points
            .as_deref()
            .map(|it| self.__expand_zip_method(scope, it, subtract));
        let products =
            centred
                .as_ref()
                .unwrap_or(self)
                .__expand_zip_method(scope, &scales.values, product);
        products.read(scope)
    }

    /// Two elements at a time, if the chip has such arithmetic and `format` holds both factors exactly.
    fn in_halves_times(
        &self,
        scope: &Scope,
        scales: &ScalesExpand,
        format: Format,
    ) -> Option<Vec<Value>> {
        let is_whole = self.distribution.registers().is_multiple_of(NIBBLES);
        (is_whole && scales.suit_halves(scope, self.format, format)).then_some(())?;
        let operation = Operation::MultiplyAddHalves(format);

        let emitter = Emitter::new(scope);
        let spread = |tile: &TileExpand| {
            let values = tile
                .read(scope)
                .converted(scope, format, Overflow::default());
            let words = values.broadcast(scope, self.distribution).words;
            Vec::from_iter(words.into_iter().map(|it| Word::new(&emitter, it)))
        };
        let (factors, zero_points) = (
            spread(&scales.values),
            scales.zero_points.as_deref().map(spread),
        );
        let codes = match &zero_points {
            None if scales.are_rebiased => {
                let words = self.read(scope).words.into_iter();
                words
                    .flat_map(|word| placed_in_bf16(Word::new(&emitter, word)))
                    .collect()
            }
            None => spread(self),
            Some(zero_points) => {
                let words = self
                    .read(scope)
                    .words
                    .into_iter()
                    .zip(zero_points.chunks(NIBBLES / 2));
                let pairs = words.map(|(word, own)| {
                    centred(Word::new(&emitter, word), self.format, format, Some(own))
                });
                pairs.collect::<Option<Vec<_>>>()?.concat()
            }
        };
        // Adding -0 keeps the sign of a zero product.
        let nothing = Word::new(&emitter, each_half(0x8000));
        let products = codes.into_iter().zip(factors);
        products
            .map(|(code, factor)| Some(code.apply::<1>(operation, &[factor, nothing])?[0].value))
            .collect()
    }
}

impl ScalesExpand {
    /// Whether `codes` can be multiplied by these scales with packed arithmetic on pairs of
    /// `format`.
    pub(super) fn suit_halves(&self, scope: &Scope, codes: Format, format: Format) -> bool {
        let is_exact = |it: Format| {
            it == format || it.bits() <= 8 && (it, format) != (Format::E8m0, Format::F16)
        };
        arch::host_of(scope, Operation::MultiplyAddHalves(format)).is_some()
            && is_exact(codes)
            && is_exact(self.values.format)
            && (codes.is_packed() || self.zero_points.is_none())
    }
}
