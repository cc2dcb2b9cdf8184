//! The order of 4-bit weights that a GEMM widens with the fewest instructions.
//!
//! NVIDIA's matrix instructions give a lane two adjacent elements from every eight along K. After
//! reordering, the eight elements that a lane needs from every 32 lie in one word, and the two
//! elements of each pair are 16 bits apart:
//!
//! ```text
//! nibble     0  1  2  3  4  5  6  7 | 8  9 10 11 12 13 14 15 | ...
//! element    0  8 16 24  1  9 17 25 | 2 10 18 26  3 11 19 27 | ...
//! ```
//!
//! An ordinary descriptor describes the order, so every other call still finds each element.

use std::ops::Range;

use crate::{Axis, Descriptor, Error, Layout, Mode, TensorView};

/// Element `8 j + m` of a group lies at nibble `4 m + j`. These are the counts of `j` and of `m`.
const SIDES: [usize; 2] = [4, 8];

impl TensorView {
    /// The elements of a row that [`reordered`](Self::reordered) permutes among themselves.
    pub const REORDERED_GROUP: usize = SIDES[0] * SIDES[1];

    /// Views the same memory as 4-bit elements whose rows are in the order that a GEMM reads
    /// fastest. The rows must be contiguous, and their length must be a multiple of
    /// [32](Self::REORDERED_GROUP).
    ///
    /// This call moves no data. To convert a plain tensor to that order, use
    /// `wavetile_kernels::reorder_weights`.
    pub fn reordered(&self) -> Result<Self, Error> {
        let (descriptor, group) = (self.descriptor(), Self::REORDERED_GROUP);
        let last = descriptor.rank() - 1;
        let is_whole =
            descriptor.stride(last) == Some(1) && descriptor.length(last).is_multiple_of(group);
        if !self.format().is_packed() || !is_whole || descriptor.is_padded() {
            return Err(Error::Quantization {
                reason: format!(
                    "only contiguous rows of 4-bit elements that are multiples of {group} long can be \
                     reordered, not those of {self}; a GEMM takes them as they are"
                ),
            });
        }
        let groups = descriptor.split(last, group)?.split(last + 1, SIDES[0])?;
        self.with_descriptor(groups.transpose()?.merge(last + 1)?.merge(last)?)
    }

    /// If the tensor is [reordered](Self::reordered) along `axis`, the plain view of the same
    /// memory.
    pub fn as_stored(&self, axis: Axis) -> Option<Self> {
        let descriptor = self.descriptor();
        let number = (descriptor.rank() + axis.index()).checked_sub(2)?;
        let parts = descriptor
            .parts()
            .iter()
            .filter(|it| usize::from(it.axis) == number);
        let mut parts = parts.rev().map(|it| (it.length.get(), it.stride.get()));
        let is_reordered = self.format().is_packed()
            && !descriptor.is_padded()
            && parts
                .by_ref()
                .take(2)
                .eq([(SIDES[1], SIDES[0]), (SIDES[0], 1)])
            && parts.all(|(_, stride)| stride == Self::REORDERED_GROUP);
        is_reordered.then_some(())?;
        let stride = |axis| {
            if axis == number {
                Some(1)
            } else {
                descriptor.stride(axis)
            }
        };
        let strides = (0..descriptor.rank())
            .map(stride)
            .collect::<Option<Vec<_>>>()?;
        let plain = Descriptor::new(&Vec::from_iter(descriptor.lengths()), &strides).ok()?;
        self.with_descriptor(plain.offset_by(descriptor.start()).ok()?)
            .ok()
    }

    /// Slices its rows or columns. The slice of a reordered tensor is reordered too.
    pub(super) fn slice_in_order(&self, axis: Axis, range: Range<usize>) -> Result<Self, Error> {
        let number = (self.descriptor().rank() + axis.index()).saturating_sub(2);
        let (Some(stored), group) = (self.as_stored(axis), Self::REORDERED_GROUP) else {
            return self.slice(number, range);
        };
        if !range.start.is_multiple_of(group) || !range.end.is_multiple_of(group) {
            return Err(Error::Quantization {
                reason: format!(
                    "the {axis} {range:?} cut a group of reordered weights; start and end at \
                     multiples of {group}, or slice the weights before you reorder them"
                ),
            });
        }
        let part = stored.slice(number, range)?;
        match axis {
            Axis::Columns => part.reordered(),
            Axis::Rows => part.transpose()?.reordered()?.transpose(),
        }
    }

    /// Maps a position in a tile of `shape` that is [reordered](Self::reordered) along `axis`, to
    /// the position of the same element in [the plain view](Self::as_stored).
    pub fn reordering(shape: [usize; 2], axis: Axis) -> Result<Layout<2, 2>, Error> {
        let (group, length) = (Self::REORDERED_GROUP, shape[axis.index()]);
        if !length.is_multiple_of(group) {
            return Err(Error::Tiling {
                reason: format!(
                    "a tile of reordered weights needs a multiple of {group} {axis}, not {length}"
                ),
            });
        }
        Layout::new(Axis::BOTH.map(|side| {
            let modes = match side == axis {
                true => vec![(SIDES[1], SIDES[0]), (SIDES[0], 1), (length / group, group)],
                false => vec![(shape[side.index()], 1)],
            };
            Vec::from_iter(
                modes
                    .into_iter()
                    .map(|(size, step)| Mode::new(size, step, side.index())),
            )
        }))
    }
}
