//! The f32 arithmetic of one scale and of one element.
//!
//! Tests and maxima are made on bits, since a device's float `max` drops NaN.

use cubecl::prelude::*;

use crate::quant::{Division, ScaleRounding, Scheme};

const INFINITY: u32 = f32::INFINITY.to_bits();
const NAN: u32 = f32::NAN.to_bits();
const LARGEST: u32 = f32::MAX.to_bits();
const FRACTION: u32 = 0x7f_ffff;
/// The ends of E8M0's range: 2^-127, which is subnormal, and 2^127.
const LEAST_POWER: u32 = 0x0040_0000;
const LARGEST_POWER: u32 = 0x7f00_0000;
/// The range of *tame* scales, 2^-83 to 2^126. For those, [`quotient`] is exact wherever an error
/// could change an fp8 code.
const LEAST_TAME: u32 = (127 - 83) << 23;
const LARGEST_TAME: u32 = (127 + 126) << 23;

#[cube]
fn magnitude(value: f32) -> u32 {
    u32::reinterpret(value) & 0x7fff_ffff
}

#[cube]
pub(super) fn scale(amax: f32, #[comptime] scheme: Scheme) -> f32 {
    let recipe = comptime!(scheme.recipe());
    let amax = max(magnitude(amax), comptime!(recipe.floor.to_bits()).runtime());
    let quotient = match comptime!(recipe.scale) {
        Division::Exact => f32::reinterpret(amax) / comptime!(scheme.bound()),
        Division::ByReciprocal => f32::reinterpret(amax) * comptime!(1.0 / scheme.bound()),
    };
    let bits = u32::reinterpret(quotient);
    let up = (bits + FRACTION) & INFINITY;
    let finite = amax < INFINITY;
    f32::reinterpret(match comptime!(recipe.rounding) {
        ScaleRounding::None
        | ScaleRounding::Integer
        | ScaleRounding::NvDivisor
        | ScaleRounding::NvMultiplier => bits,
        ScaleRounding::PowerOfTwo => select(finite, up, amax),
        ScaleRounding::MxUp => select(finite, select(bits > LEAST_POWER, up, LEAST_POWER), NAN),
        ScaleRounding::MxFloor | ScaleRounding::MxEven => {
            let emax = comptime!((scheme.bound().to_bits() & INFINITY) - 1f32.to_bits());
            let quarter = comptime!(u32::from(recipe.rounding == ScaleRounding::MxEven) << 21);
            let binade = (amax + quarter) & INFINITY;
            select(
                finite,
                select(binade > emax, binade - emax, LEAST_POWER),
                NAN,
            )
        }
    })
}

/// NVFP4's scale of a block, before it is rounded to e4m3. That rounding would saturate an infinite
/// scale, so such a block gets NaN instead.
#[cube]
pub(super) fn nv_scale(amax: f32, tensor_scale: f32, #[comptime] scheme: Scheme) -> f32 {
    let least = comptime!(2_f32.powi(-9));
    let scale = if comptime!(scheme.recipe().rounding == ScaleRounding::NvDivisor) {
        let scale = tensor_scale * (amax / comptime!(scheme.bound()));
        select(is_within(scale, comptime!(least / 2.0)), 0.125f32, scale)
    } else {
        let scale = amax / (tensor_scale * comptime!(scheme.bound()));
        select(
            scale == 0.0,
            1.0f32,
            select(scale < least, least.runtime(), scale),
        )
    };
    select(
        magnitude(amax) < INFINITY,
        scale,
        f32::reinterpret(NAN.runtime()),
    )
}

/// NVFP4's tensor scale, which maps the tensor's amax to the largest code times the largest block
/// scale.
#[cube]
pub(super) fn tensor_scale(amax: f32, #[comptime] scheme: Scheme) -> f32 {
    let top = comptime!(scheme.bound() * scheme.scale_format().largest());
    let amax = magnitude(amax);
    let scale = if comptime!(scheme.recipe().rounding == ScaleRounding::NvDivisor) {
        // PyTorch divides a number by a tensor in these two steps.
        (1.0f32 / f32::reinterpret(amax)) * top
    } else {
        f32::reinterpret(amax) / top
    };
    let is_usable = scale > 0.0 && magnitude(scale) < INFINITY;
    select(
        amax < INFINITY,
        select(is_usable, scale, 1.0f32),
        f32::reinterpret(NAN.runtime()),
    )
}

/// `scale`, or `instead` if it is zero.
#[cube]
pub(super) fn unless_zero(scale: f32, #[comptime] instead: f32) -> f32 {
    select(scale == 0.0, instead.runtime(), scale)
}

/// `1 / scale`, for a scale that a recipe made.
#[cube]
pub(super) fn reciprocal(scale: f32, #[comptime] is_power_of_two: bool) -> f32 {
    if comptime!(!is_power_of_two) {
        1.0f32 / scale
    } else {
        let bits = u32::reinterpret(scale);
        let finite = LARGEST_POWER - (bits & INFINITY);
        let other = select(bits == INFINITY, 0u32, NAN);
        f32::reinterpret(select(bits < INFINITY, finite, other))
    }
}

/// `x / scale` rounded once, from the rounded reciprocal: the first product is corrected by its
/// exact remainder. The scale must be tame (2^-83 to 2^126) or not finite, and the quotient must
/// not overflow.
#[cube]
pub(super) fn quotient(x: f32, scale: f32, reciprocal: f32) -> f32 {
    let first = x * reciprocal;
    // Avoid multiplying an infinite scale by its zero quotient. The signs are chosen to keep -0.
    let scale = f32::reinterpret(min(u32::reinterpret(scale), LARGEST));
    let excess = fma(first, scale, -x);
    fma(excess, -reciprocal, first)
}

/// Like [`quotient`], for any `x`, and for a scale of zero too.
#[cube]
pub(super) fn any_quotient(x: f32, scale: f32, reciprocal: f32) -> f32 {
    let (first, corrected) = (x * reciprocal, quotient(x, scale, reciprocal));
    select(corrected.is_nan(), first, corrected)
}

/// Whether `scale`, which may be any number, is in the range that [`quotient`] accepts.
#[cube]
pub(super) fn is_tame(scale: f32) -> bool {
    u32::reinterpret(scale) - LEAST_TAME <= comptime!(LARGEST_TAME - LEAST_TAME)
}

/// A signed power of two whose product with `scale` is tame, zero or not finite. Its product with
/// an element is exact unless their quotient is far outside fp8's range.
#[cube]
pub(super) fn taming_factor(scale: f32) -> f32 {
    let (bits, one) = (magnitude(scale), comptime!(1f32.to_bits()));
    let large = select(bits > LARGEST_TAME, comptime!(one - (2 << 23)), one);
    let factor = select(bits < LEAST_TAME, comptime!(one + (66 << 23)), large);
    f32::reinterpret(factor | (u32::reinterpret(scale) ^ bits))
}

#[cube]
pub(super) fn product(a: f32, b: f32) -> f32 {
    a * b
}

#[cube]
pub(super) fn divide(a: f32, b: f32) -> f32 {
    a / b
}

/// Clamps `x`, and propagates NaN.
#[cube]
pub(super) fn clamped(x: f32, #[comptime] bound: f32) -> f32 {
    let (high, low) = (bound.runtime(), comptime!(-bound).runtime());
    select(x > high, high, select(x < low, low, x))
}

#[cube]
pub(super) fn is_within(scale: f32, #[comptime] limit: f32) -> bool {
    magnitude(scale) <= comptime!(limit.to_bits())
}

/// `q * scale`, which is at most `largest` in magnitude if both are finite.
#[cube]
pub(super) fn saturated_product(q: f32, scale: f32, #[comptime] largest: f32) -> f32 {
    let finite = max(magnitude(q), magnitude(scale)) < INFINITY;
    select(finite, clamped(q * scale, largest), q * scale)
}

/// Four OCP codes as the FNUZ codes of half their values. `infinite` is the least field that is
/// not finite.
#[cube]
pub(super) fn fnuz_codes(codes: u32, #[comptime] infinite: u32) -> u32 {
    let fields = codes & 0x7f7f_7f7f;
    let nan = (fields + comptime!((0x80 - infinite) * 0x0101_0101)) & 0x8080_8080u32;
    let signs = codes & (fields + 0x7f7f_7f7f) & 0x8080_8080u32;
    (fields & ((nan - (nan >> 7)) ^ 0x7f7f_7f7f)) | signs | nan
}
