//! What a tile does with scales: amax, quantise, dequantise and re-encode.

use cubecl::prelude::*;

use super::{
    arithmetic,
    recipes::{to_codes, unsigned_offset},
};
use crate::{
    Format, Overflow, Reduction, Tile, TileExpand,
    algebra::{
        arch::build::refuse,
        emit::{
            emitter::{Condition, Emitter},
            words,
        },
        tile::contents::{Contents, History},
    },
    quant::{Block, Division, InverseScales, InverseScalesExpand, Scales, ScalesExpand, Scheme},
};

type Float = NativeExpand<f32>;

kernel_type! {
    /// A tile of codes with the scales that dequantise it. It can be an operand of
    /// [a product](Tile::multiply_accumulate).
    Quantized => QuantizedExpand {
        pub(in crate::algebra::tile) codes: TileExpand,
        pub(in crate::algebra::tile) scales: ScalesExpand,
    }
}

impl IntoMut for QuantizedExpand {
    fn into_mut(self, _: &Scope) -> Self {
        self
    }
}

#[cube]
impl Quantized {
    /// Pairs any `codes` with the `scales` of their blocks.
    pub fn new(codes: &Tile, scales: &Scales) -> Quantized {
        intrinsic!(|scope| QuantizedExpand {
            codes: codes.__expand_clone_method(scope),
            scales: scales.__expand_clone_method(scope),
        })
    }

    /// The codes.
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
    /// The greatest absolute value in each `block`, or in the part of the block that the tile
    /// holds. It propagates NaN. As with [`Tile::reduce`], the whole workgroup must reach it if a
    /// block spans waves.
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

    /// Finds the amax and the scale of each block, and rounds the scaled elements to codes. The tile
    /// must hold whole blocks. [`QuantizedView::store`](crate::quant::QuantizedView::store) does
    /// this and stores the result. NVFP4 needs a tensor scale, so use
    /// [`QuantizedView::quantize`](crate::quant::QuantizedView::quantize) for it.
    pub fn quantize(&self, #[comptime] scheme: Scheme) -> Quantized {
        intrinsic!(|scope| self.quantize(scope, scheme, None))
    }

    /// Divides by any `scales` as the scheme's recipe does, and rounds to its format. Any value
    /// beyond the bound saturates, including infinity.
    pub fn quantize_with(&self, scales: &Scales, #[comptime] scheme: Scheme) -> Tile {
        intrinsic!(|scope| self.quantize_with(scope, scales, scheme))
    }

    /// Multiplies by `inverses`, and rounds as [`Tile::quantize_with`] does.
    pub fn quantize_by(&self, inverses: &InverseScales, #[comptime] scheme: Scheme) -> Tile {
        intrinsic!(|scope| self.quantize_by(scope, inverses, scheme))
    }

    /// Subtracts any zero points, multiplies by `scales` in f32, and rounds to `format`. The product of a finite element and
    /// a finite scale saturates.
    pub fn dequantize(&self, scales: &Scales, #[comptime] format: Format) -> Tile {
        intrinsic!(|scope| self.dequantize(scope, scales, format))
    }

    /// Re-encodes an OCP fp8 tile as FNUZ, in which the same codes have half the value. Double the
    /// scales to compensate. -0 becomes 0, and NaN and infinity become NaN.
    pub fn halved_to_fnuz(&self) -> Tile {
        intrinsic!(|scope| self.halved_to_fnuz(scope))
    }
}

impl TileExpand {
    /// NVFP4 needs its `tensor_scale`.
    pub(super) fn quantize(
        &self,
        scope: &Scope,
        scheme: Scheme,
        tensor_scale: Option<&Self>,
    ) -> QuantizedExpand {
        let (shape, block) = (self.distribution.shape(), scheme.block());
        if (0..2).any(|axis| block.lengths()[axis].is_some_and(|length| length > shape[axis])) {
            refuse(
                scope,
                format!(
                    "a tile of {shape:?} does not hold a whole block of {block}; use one that does"
                ),
            );
        }
        let scales = ScalesExpand::of_tile(scope, self, scheme, tensor_scale);
        if !scheme.recipe().has_floor() && !scheme.recipe().is_mx() {
            let codes = self.quantize_without_floor(scope, &scales, scheme);
            return QuantizedExpand { codes, scales };
        }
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
        if scheme.has_zero_points() != scales.zero_points.is_some() {
            refuse(
                scope,
                "only one of the scheme and the scales has zero points; load the scales from the \
                 tensor's `QuantizedView`, and use its `scheme()`",
            );
        }
        // Scales that included the tensor scale would be f32.
        if scheme.has_tensor_scale() && scales.values.format == Format::E4m3 {
            refuse(
                scope,
                "these block scales lack NVFP4's tensor scale; call `load_scales` on the tensor's \
                 `QuantizedView`",
            );
        }
        if !divides(scheme, scales) {
            return self.quantize_by(scope, &scales.__expand_inverse_method(scope), scheme);
        }
        let factors = (scales.values).__expand_map_method(scope, arithmetic::taming_factor::expand);
        let tamed =
            |tile: &Self| tile.__expand_zip_method(scope, &factors, arithmetic::product::expand);
        let tame = Scales::__expand_new(scope, &tamed(&scales.values), scales.block);
        // Computing a reciprocal branches. Elements that were widened before the branch would all
        // stay live in registers.
        let inverses = tame.__expand_inverse_method(scope);
        let quotients =
            tamed(self).divided(scope, &tame, &inverses, arithmetic::any_quotient::expand);
        quotients.rounded(scope, scales, scheme)
    }

    /// Divides by the tile's own `scales`, for a recipe with no floor. Such scales may be outside
    /// the range of the fast division. Nearly all are inside it, and a lane whose scales are all
    /// inside takes the fast path.
    fn quantize_without_floor(&self, scope: &Scope, scales: &ScalesExpand, scheme: Scheme) -> Self {
        let emitter = Emitter::new(scope);
        let all = |tile: &Self, test: &dyn Fn(Float) -> NativeExpand<bool>| {
            let tests = tile
                .read(scope)
                .floats(scope)
                .into_iter()
                .map(|it| test(it).read_value(scope));
            tests.fold(Condition::Always, |all, it| {
                emitter.both(all, Condition::When(it))
            })
        };
        let mut is_usual = all(&scales.values, &|it| arithmetic::is_tame::expand(scope, it));
        // Under a block scale that has saturated, a quotient could overflow.
        if let Some(stored) = scales.stored.as_deref() {
            let limit = stored.format.largest().next_down();
            is_usual = emitter.both(
                is_usual,
                all(stored, &|it| {
                    arithmetic::is_within::expand(scope, it, limit)
                }),
            );
        }
        let short = |inner: &Emitter<'_>| {
            let scope = inner.scope;
            let inverses = Scales::__expand_new(scope, &scales.values, scales.block)
                .__expand_inverse_method(scope);
            let quotients = self.divided(scope, scales, &inverses, arithmetic::quotient::expand);
            quotients.rounded(scope, scales, scheme).read(scope).words
        };
        let long = |inner: &Emitter<'_>| {
            self.quantize_with(inner.scope, scales, scheme)
                .read(inner.scope)
                .words
        };
        let (format, count) = (scheme.format(), self.distribution.registers());
        let words = emitter.choose(is_usual, words::count(format, count), short, long);
        Contents {
            format,
            words,
            ..self.read(scope)
        }
        .tile(scope)
        .known_as(History::Codes)
    }

    /// These quotients as codes.
    fn rounded(&self, scope: &Scope, scales: &ScalesExpand, scheme: Scheme) -> Self {
        match scales.zero_points.as_deref() {
            Some(zero_points) => shifted::expand(scope, self, zero_points).known_as(History::Codes),
            None => self.saturated(scope, scheme),
        }
    }

    fn quantize_by(&self, scope: &Scope, inverses: &InverseScalesExpand, scheme: Scheme) -> Self {
        if scheme.has_zero_points() {
            refuse(
                scope,
                "inverse scales have no zero points; call `quantize_with`",
            );
        }
        self.__expand_zip_method(scope, &inverses.values, arithmetic::product::expand)
            .saturated(scope, scheme)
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
        let clamped = (bound < format.largest()
            || format.is_integer() && bound == format.largest())
        .then(|| self.__expand_map_method(scope, clamp));
        (clamped.as_ref().unwrap_or(self))
            .__expand_convert_with_method(scope, format, Overflow::Saturate)
            .known_as(History::Codes)
    }
}

/// The codes of `quotients` plus their `zero_points`.
#[cube]
fn shifted(quotients: &Tile, zero_points: &Tile) -> Tile {
    let format = zero_points.format();
    let signed = (zero_points - comptime!(unsigned_offset(format))).convert(Format::F32);
    to_codes(&(quotients + signed), format)
}

/// Whether a true division is needed, instead of a multiplication by the reciprocal. The reciprocal
/// of a power of two is exact.
fn divides(scheme: Scheme, scales: &ScalesExpand) -> bool {
    let powers = |it: Scheme| it.recipe().gives_powers_of_two();
    scheme.recipe().element == Division::Exact && !scales.scheme.is_some_and(powers)
}
