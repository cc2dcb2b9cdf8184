//! Portable rounding and widening of one magnitude, with no branch for subnormals.
//!
//! No subnormal f32 enters the arithmetic where it matters, so a device that flushes them gives
//! the same bits.

use crate::{Format, algebra::emit::word::Word};

/// Rounds the f32 `magnitude` to `to`, which is f16 or fp8 and has a code for the result. Only the
/// low 8 or 16 bits of the word returned are that code.
///
/// The function adds a float whose unit in the last place is that of the result. The f32 addition
/// then does the rounding, and leaves the significand, with its implicit one, in the low bits of
/// the sum. The added float also carries the result's exponent in its own low bits. Those bits form
/// an even number, so ties still round to even.
pub(super) fn round_magnitude(magnitude: Word<'_>, to: Format) -> Word<'_> {
    let kept = to.mantissa_bits();
    let least = to.smallest_normal_bits() >> 23;
    let exponent = (magnitude >> 23).max(least);
    // One integer multiply-add writes the exponent in both places.
    let addend = exponent * (1 << 23 | 1 << kept) + (((23 - kept) << 23) - (least << kept));
    magnitude.times_plus(1.0, addend)
}

/// The value of a finite magnitude of `from`. `rebiased` has the code's fields in an f32's bit
/// positions, with the exponent rebiased.
///
/// For a normal code, `rebiased` is already the value. A subnormal code has gained an implicit one,
/// which `2 * rebiased - smallest normal` removes. The correct value is always the smaller of the
/// two.
pub(super) fn widen_magnitude(rebiased: Word<'_>, from: Format) -> Word<'_> {
    let minus_smallest = from.smallest_normal_bits() | 0x8000_0000;
    rebiased.min(rebiased.times_plus(2.0, minus_smallest))
}
