//! Portable rounding and widening of one magnitude, with no branch for subnormals.
//!
//! No subnormal f32 enters the arithmetic where it matters, so a device that flushes them gives
//! the same bits.

use crate::{Format, algebra::emit::word::Word};

/// Rounds the f32 `magnitude` to `to`, which is f16 or fp8 and has a code for the result. Only the
/// low 8 or 16 bits of the word returned are that code.
///
/// Adding a float whose last place is the result's last place makes the f32 adder round, and leaves
/// the significand, implicit one included, in the low bits of the sum. That float brings the
/// result's exponent in its own low bits, which are even, so ties stay even.
pub(super) fn round_magnitude(magnitude: Word<'_>, to: Format) -> Word<'_> {
    let kept = to.mantissa_bits();
    let least = to.smallest_normal_bits() >> 23;
    let exponent = (magnitude >> 23).max(least);
    // One integer multiply-add writes the exponent in both places.
    let addend = exponent * (1 << 23 | 1 << kept) + (((23 - kept) << 23) - (least << kept));
    magnitude.times_plus(1.0, addend)
}

/// The value of a finite magnitude of `from`, given its fields in an f32's places with the bias
/// changed.
///
/// That is already right for a normal code. A subnormal one has gained an implicit one, and
/// `2 * rebiased - smallest normal` takes it away. The right one is always the lesser.
pub(super) fn widen_magnitude(rebiased: Word<'_>, from: Format) -> Word<'_> {
    let minus_smallest = from.smallest_normal_bits() | 0x8000_0000;
    rebiased.min(rebiased.times_plus(2.0, minus_smallest))
}
