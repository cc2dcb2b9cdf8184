//! The shadow memories count in nibbles, so that two threads may each own half of a byte.

use std::ops::Range;

/// Which nibbles of its bytes an access touches. An access to one nibble has one byte.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Part {
    Whole,
    Low,
    High,
}

impl Part {
    pub const ALL: [Part; 3] = [Part::Whole, Part::Low, Part::High];

    /// Its bits in a byte.
    pub fn mask(self) -> u32 {
        match self {
            Part::Whole => 0xff,
            Part::Low => 0x0f,
            Part::High => 0xf0,
        }
    }

    /// Its nibbles in `bytes`.
    #[inline(always)]
    pub(super) fn of(self, bytes: Range<usize>) -> Range<usize> {
        let [before, after] = [Part::High, Part::Low].map(|it| usize::from(self == it));
        2 * bytes.start + before..2 * bytes.end - after
    }
}

/// The bytes that hold any of the nibbles of a fault.
#[inline(always)]
pub(super) fn in_bytes<T>(fault: Option<(Range<usize>, T)>) -> Option<(Range<usize>, T)> {
    fault.map(|(nibbles, cause)| (nibbles.start / 2..nibbles.end.div_ceil(2), cause))
}

/// The bytes that lie wholly within `nibbles`.
pub(super) fn whole_bytes(nibbles: Range<usize>) -> Range<usize> {
    nibbles.start.div_ceil(2)..nibbles.end / 2
}
