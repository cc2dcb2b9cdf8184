//! Portable rounding and widening of one magnitude, with no branch for subnormals.
//!
//! No subnormal f32 enters the arithmetic where it matters, so a device that flushes them gives
//! the same bits.

use super::Format;
use crate::isa::Word;

/// Rounds the f32 `magnitude` to `to`, which is f16 or fp8 and has a code for the result. Only the
/// low 8 or 16 bits of the word returned are that code.
///
/// Adding a power of two whose last place is the result's last place makes the f32 adder round,
/// and leaves the significand, implicit one included, in the low bits of the sum.
pub(super) fn round_magnitude(magnitude: Word<'_>, to: Format) -> Word<'_> {
    let dropped = 23 - to.mantissa_bits();
    let smallest = to.smallest_normal_bits();
    let binade = (magnitude & f32::INFINITY.to_bits()).max(smallest);
    // The change of bias rides in the low bits of that power of two. It is even, so ties stay even.
    let rebias = (smallest >> dropped).wrapping_neg() % (1 << (8 * to.bytes()));
    let factor = f32::from_bits((127 + dropped) << 23 | rebias);
    binade.times_plus(factor, magnitude) + (binade >> dropped)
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
