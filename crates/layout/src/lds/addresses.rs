//! An LDS layout as a function: composed with a distribution, and inverted.

use super::{LdsLayout, Swizzle};
use crate::{Distribution, Error, Layout, Mode};

/// The LDS byte address of each register of each lane, from [`LdsLayout::addresses`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Addresses {
    /// From (register, lane, wave) to bytes from the tile's start, before the swizzle.
    pub offsets: Layout<3, 1>,
    /// The tile's first byte, before the swizzle.
    pub start: usize,
    /// The swizzle that is applied to `start` plus the offset.
    pub swizzle: Swizzle,
}

impl Addresses {
    /// The address of one register, if the distribution has it.
    pub fn of(&self, wave: usize, lane: usize, register: usize) -> Option<usize> {
        let [offset] = self.offsets.apply([register, lane, wave])?;
        Some(self.swizzle.apply(self.start + offset))
    }
}

impl LdsLayout {
    /// From (row, column) to bytes from the tile's start, before the swizzle. Rows and columns are
    /// the last two axes. A [packed](crate::Format::PACKED) format is an error, since its elements have no bytes of their own.
    pub fn offsets(&self) -> Result<Layout<2, 1>, Error> {
        if self.format().is_packed() {
            return Err(Error::LdsLayout {
                layout: self.to_string(),
                reason: "has two elements in each byte; ask `byte_offset` for each element".into(),
            });
        }
        let strided = self.descriptor().in_bytes(self.format());
        Layout::new([2, 1].map(|back| {
            let parts = strided.axis(strided.rank() - back).iter().rev();
            let modes = parts.map(|part| Mode::new(part.length.get(), part.stride.get(), 0));
            modes.collect()
        }))
    }

    /// The LDS address of each register of each lane, for a window at the tile's first element. It
    /// is the `distribution` composed with this layout.
    pub fn addresses(&self, distribution: &Distribution) -> Result<Addresses, Error> {
        Ok(Addresses {
            offsets: distribution.layout().then(&self.offsets()?)?,
            start: self.descriptor().start() * self.format().bytes(),
            swizzle: *self.swizzle(),
        })
    }

    /// The row and column of the element that starts at `byte`, or `None` if none does. In a direct
    /// load to LDS, the lane that writes `byte` must fetch this element.
    pub fn position_at(&self, byte: usize) -> Result<Option<[usize; 2]>, Error> {
        let (offsets, start) = (self.offsets()?, self.descriptor().start());
        let (positions, unswizzled) = (offsets.inverse()?, self.swizzle().inverse().apply(byte));
        let offset = unswizzled.checked_sub(start * self.format().bytes());
        Ok(offset.and_then(|offset| {
            let position = positions.apply([offset])?;
            (offsets.apply(position)? == [offset]).then_some(position)
        }))
    }
}
