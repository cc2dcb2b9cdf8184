//! What a tile does with scales: amax, quantise, dequantise and re-encode.

use cubecl::prelude::*;

use super::arithmetic;
use crate::{
    Format, Overflow, Reduction, Tile, TileExpand,
    algebra::{
        arch::build::refuse,
        emit::emitter::{Condition, Emitter},
        tile::contents::{Contents, History},
    },
    quant::{Block, Division, InverseScales, InverseScalesExpand, Scales, ScalesExpand, Scheme},
};

type Float = NativeExpand<f32>;

kernel_type! {
    /// A tile of fp8 codes with the scales that dequantise it.
    Quantized => QuantizedExpand {
        codes: TileExpand,
        scales: ScalesExpand,
    }
}

impl IntoMut for QuantizedExpand {
    fn into_mut(self, _: &Scope) -> Self {
        self
    }
}

#[cube]
impl Quantized {
    /// The fp8 codes.
    pub fn codes(&self) -> Tile {
        intrinsic!(|scope| self.codes.__expand_clone_method(scope))
    }

    /// The scale of each block.
    pub fn scales(&self) -> Scales {
        intrinsic!(|_| self.scales.clone())
    }
}

#[cube]
impl Tile {
    /// The greatest magnitude in each `block`, or in as much of it as the tile holds. It keeps NaN.
    /// As with [`Tile::reduce`], the whole workgroup must reach it if a block spans waves.
    pub fn amax(&self, #[comptime] block: Block) -> Tile {
        intrinsic!(|scope| {
            let (shape, of_loaded) = (self.distribution.shape(), self.history == History::Loaded);
            let [rows, columns] = block.within(shape);
            let amax = self.__expand_reduce_blocks_method(scope, rows, columns, Reduction::AbsMax);
            match self.history {
                History::Reduced | History::Amax { .. } => amax,
                _ => amax.known_as(History::Amax {
                    block,
                    shape,
                    of_loaded,
                }),
            }
        })
    }

    /// Finds the amax and the scale of each block, and rounds the scaled elements to fp8. The tile
    /// must hold whole blocks. [`QuantizedView::store`](crate::quant::QuantizedView::store) does
    /// this and stores the result.
    pub fn quantize(&self, #[comptime] scheme: Scheme) -> Quantized {
        intrinsic!(|scope| self.quantize(scope, scheme))
    }

    /// Divides by any `scales` as the scheme's recipe does, and rounds to its format. Whatever
    /// passes the bound saturates, infinity too.
    pub fn quantize_with(&self, scales: &Scales, #[comptime] scheme: Scheme) -> Tile {
        intrinsic!(|scope| self.quantize_with(scope, scales, scheme))
    }

    /// Multiplies by `inverses`, and rounds as [`Tile::quantize_with`] does.
    pub fn quantize_by(&self, inverses: &InverseScales, #[comptime] scheme: Scheme) -> Tile {
        intrinsic!(|scope| self.quantize_by(scope, inverses, scheme))
    }

    /// Multiplies by `scales` in f32, and rounds to `format`. The product of a finite element and
    /// a finite scale saturates.
    pub fn dequantize(&self, scales: &Scales, #[comptime] format: Format) -> Tile {
        intrinsic!(|scope| self.dequantize(scope, scales, format))
    }

    /// An OCP tile's codes as FNUZ, where they mean half as much: double the scales to match.
    /// -0 becomes 0, and NaN and infinity become NaN.
    pub fn halved_to_fnuz(&self) -> Tile {
        intrinsic!(|scope| self.halved_to_fnuz(scope))
    }
}

impl TileExpand {
    fn quantize(&self, scope: &Scope, scheme: Scheme) -> QuantizedExpand {
        let (shape, block) = (self.distribution.shape(), scheme.block());
        if (0..2).any(|axis| block.lengths()[axis].is_some_and(|length| length > shape[axis])) {
            refuse(
                scope,
                format!(
                    "a tile of {shape:?} does not hold a whole block of {block}; use one that does"
                ),
            );
        }
        let amax = self.__expand_amax_method(scope, block);
        let scales = ScalesExpand {
            measured: Some(shape),
            ..Scales::__expand_from_amax(scope, &amax, scheme)
        };
        let inverses = scales.__expand_inverse_method(scope);
        let codes = if divides(scheme, &scales) {
            self.divided(scope, &scales, &inverses, arithmetic::quotient::expand)
                .saturated(scope, scheme)
        } else {
            self.quantize_by(scope, &inverses, scheme)
        };
        QuantizedExpand { codes, scales }
    }

    fn quantize_with(&self, scope: &Scope, scales: &ScalesExpand, scheme: Scheme) -> Self {
        if let Some(own) = scales.scheme.filter(|it| it.format() != scheme.format()) {
            refuse(
                scope,
                format!(
                    "scales that were computed for {} quantise to {}; use one scheme for both, or \
                     pass their values to `Scales::new` if you mean this",
                    own.format(),
                    scheme.format()
                ),
            );
        }
        if !divides(scheme, scales) {
            return self.quantize_by(scope, &scales.__expand_inverse_method(scope), scheme);
        }
        let factors = (scales.values).__expand_map_method(scope, arithmetic::taming_factor::expand);
        let tamed =
            |tile: &Self| tile.__expand_zip_method(scope, &factors, arithmetic::product::expand);
        let scales = Scales::__expand_new(scope, &tamed(&scales.values), scales.block);
        // A reciprocal branches, and elements that were widened before it would all stay live.
        let inverses = scales.__expand_inverse_method(scope);
        tamed(self)
            .divided(scope, &scales, &inverses, arithmetic::any_quotient::expand)
            .saturated(scope, scheme)
    }

    fn quantize_by(&self, scope: &Scope, inverses: &InverseScalesExpand, scheme: Scheme) -> Self {
        self.__expand_zip_method(scope, &inverses.values, arithmetic::product::expand)
            .saturated(scope, scheme)
    }

    fn dequantize(&self, scope: &Scope, scales: &ScalesExpand, format: Format) -> Self {
        let largest = format.largest();
        // Half the quotient leaves room for its rounding.
        let limit = largest / self.format.largest() / 2.0;
        let emitter = Emitter::new(scope);
        let small = |all, scale| {
            let within = arithmetic::is_within::expand(scope, scale, limit);
            emitter.both(all, Condition::When(within.read_value(scope)))
        };
        let words = |inner: &Emitter<'_>, product: &dyn Fn(&Scope, Float, Float) -> Float| {
            let products = self.__expand_zip_method(inner.scope, &scales.values, product);
            products
                .read(inner.scope)
                .converted(inner.scope, format, Overflow::Saturate)
                .words
        };
        let saturate =
            |scope: &Scope, q, s| arithmetic::saturated_product::expand(scope, q, s, largest);
        let words = emitter.choose(
            scales
                .values
                .read(scope)
                .floats(scope)
                .into_iter()
                .fold(Condition::Always, small),
            (self.distribution.registers() * format.bytes()).div_ceil(size_of::<u32>()),
            |inner| words(inner, &arithmetic::product::expand),
            |inner| words(inner, &saturate),
        );
        Contents {
            format,
            words,
            ..self.read(scope)
        }
        .tile(scope)
    }

    fn halved_to_fnuz(&self, scope: &Scope) -> Self {
        let tile = self.read(scope);
        let infinite = match self.format {
            Format::E4m3 => 0x7f,
            Format::E5m2 => 0x7c,
            other => {
                refuse(
                    scope,
                    format!("`halved_to_fnuz` takes e4m3 or e5m2, not {other}"),
                );
                return tile.tile(scope);
            }
        };
        let words = tile
            .words
            .iter()
            .map(|&word| arithmetic::fnuz_codes::expand(scope, word.into(), infinite).value(scope));
        Contents {
            format: self.format.sibling(),
            words: words.collect(),
            ..tile
        }
        .tile(scope)
    }

    /// `quotient` of each element, its scale and that scale's reciprocal.
    fn divided(
        &self,
        scope: &Scope,
        scales: &ScalesExpand,
        inverses: &InverseScalesExpand,
        quotient: impl Fn(&Scope, Float, Float, Float) -> Float,
    ) -> Self {
        let [scales, inverses] = [&scales.values, &inverses.values].map(|values| {
            let values = values.read(scope).widened(scope, self.distribution);
            values.floats(scope)
        });
        let tile = self.read(scope);
        let operands = tile.floats(scope).into_iter().zip(scales).zip(inverses);
        let values = operands.map(|((x, scale), inverse)| quotient(scope, x, scale, inverse));
        tile.with_floats(scope, values.collect()).tile(scope)
    }

    fn saturated(&self, scope: &Scope, scheme: Scheme) -> Self {
        let (format, bound) = (scheme.format(), scheme.bound());
        let clamp = |scope: &Scope, x| arithmetic::clamped::expand(scope, x, bound);
        let clamped = (bound != format.largest()).then(|| self.__expand_map_method(scope, clamp));
        (clamped.as_ref().unwrap_or(self))
            .__expand_convert_with_method(scope, format, Overflow::Saturate)
            .known_as(History::Codes)
    }
}

/// Whether a product with the reciprocal will not do. That of a power of two is exact.
fn divides(scheme: Scheme, scales: &ScalesExpand) -> bool {
    let powers = |it: Scheme| it.recipe().gives_powers_of_two();
    scheme.recipe().element == Division::Exact && !scales.scheme.is_some_and(powers)
}
