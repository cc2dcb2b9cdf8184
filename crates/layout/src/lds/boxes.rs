//! The layout in which Hopper's tensor copies write a tile, and in which `wgmma` reads it.

use super::{LdsLayout, Swizzle};
use crate::{Axis, Descriptor, Error, Extent, Format, Layout, Mode, WIDEST_ACCESS};

/// A tile in LDS, cut into boxes along its contiguous axis.
///
/// A box has one *line* of 32, 64 or 128 bytes for each row of a row-major tile, or for each column
/// of a column-major one. The lines of a box are contiguous, and so are the boxes. The hardware
/// then swizzles each address: it XORs the bits from bit 7 up onto the index of the 16-byte vector
/// within its line. A row-major tile of 256 x 128 bf16 is two boxes of 256 lines:
///
/// ```text
/// bytes 0 to 32767        columns 0 to 63 of rows 0, 1, 2 ...
/// bytes 32768 to 65535    columns 64 to 127 of rows 0, 1, 2 ...
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Boxes {
    /// The format of the tile's elements.
    pub format: Format,
    /// The tile's rows and columns.
    pub shape: [usize; 2],
    /// The contiguous axis.
    pub along: Axis,
    /// The bytes in a line.
    pub line_bytes: usize,
    /// The order of the lines. 1 is the tile's own order; for other values see
    /// [`Boxes::interleaved`].
    pub interleave: usize,
}

impl Boxes {
    /// The bytes in the longest line.
    pub const LINE: usize = 128;
    /// The swizzle acts on addresses, so a box starts at a multiple of its period.
    pub const ALIGNMENT: usize = 1024;
    /// The lines after which the swizzle repeats.
    pub const PERIOD: usize = Self::ALIGNMENT / Self::LINE;

    /// The boxes for a tile of `shape` that is contiguous `along` an axis. Its length on that axis
    /// must be a multiple of 16 bytes. The last box may be wider than the rest of the tile.
    ///
    /// The number of lines must be a multiple of eight. If the tile takes more than one box, that
    /// number must also be a power of two.
    pub fn new(format: Format, shape: [usize; 2], along: Axis) -> Option<Self> {
        let length =
            Some(shape[along.index()]).filter(|it| it.is_multiple_of(format.per_byte()))?;
        let bytes = format.bytes_for(length);
        let padded = bytes.checked_next_power_of_two()?;
        let boxes = Boxes {
            format,
            shape,
            along,
            line_bytes: padded.min(Self::LINE),
            interleave: 1,
        };
        let fits = bytes > WIDEST_ACCESS
            && bytes.is_multiple_of(WIDEST_ACCESS)
            && boxes.lines().is_multiple_of(Self::PERIOD)
            && padded.checked_mul(boxes.lines())?.checked_ilog2()? < Swizzle::BITS as u32
            && (boxes.count() == 1 || boxes.lines().is_power_of_two());
        fits.then_some(boxes)
    }

    /// The lines in each box.
    pub fn lines(&self) -> usize {
        self.shape[self.along.other().index()]
    }

    /// The elements in a line.
    pub fn line_length(&self) -> usize {
        8 * self.line_bytes / self.format.bits()
    }

    /// How many boxes there are.
    pub fn count(&self) -> usize {
        self.shape[self.along.index()].div_ceil(self.line_length())
    }

    /// The bytes in all the boxes, which is the number that the tensor copies transfer.
    pub fn bytes(&self) -> usize {
        self.count() * self.lines() * self.line_bytes
    }

    /// The same tile with its lines interleaved. It is `None` unless the number of lines is a large
    /// enough power of two.
    ///
    /// In `wgmma`, a lane accumulates the results for two adjacent lines of B in every group of
    /// eight. After interleaving, the lane's lines from `ways` such groups are adjacent in the
    /// tile, so the lane can store their results in one access. With two ways, the tile's lines lie
    /// in the order 0 1 4 5 8 9 12 13, 2 3 6 7 10 11 14 15.
    pub fn interleaved(self, ways: usize) -> Option<Self> {
        let fits = [ways, self.lines()].into_iter().all(usize::is_power_of_two)
            && ways <= self.lines() / Self::PERIOD;
        (fits || ways == 1).then_some(Boxes {
            interleave: ways,
            ..self
        })
    }

    /// The digits of a line's position in a box, least significant first. Each is a size, and a
    /// step in the tile's lines.
    pub fn line_order(&self) -> [[usize; 2]; 4] {
        let (ways, group) = (self.interleave, self.interleave * Self::PERIOD);
        [
            [2, 1],
            [Self::PERIOD / 2, 2 * ways],
            [ways, 2],
            [self.lines() / group, group],
        ]
    }

    /// The layout of the tile.
    pub fn layout(&self) -> LdsLayout {
        if self.format.is_packed() {
            let layout = self.in_bytes().layout().of_pairs(self.format, self.along);
            return layout.expect("`new` has checked the shape");
        }
        let (axis, mut padded) = (self.along.index(), *self);
        padded.shape[axis] = self.shape[axis].next_power_of_two();
        let layout = || {
            let swizzle = match (self.count(), self.interleave) {
                (1, 1) => self.swizzle()?,
                _ => padded.rearrangement()?.then(&self.swizzle()?),
            };
            self.with_pitch(padded.shape[axis])?.swizzled(swizzle)
        };
        layout().expect("`new` has checked the shape")
    }

    /// The same boxes, with each pair of 4-bit elements as one byte.
    fn in_bytes(mut self) -> Self {
        self.shape[self.along.index()] /= 2;
        self.format = Format::U8;
        self
    }

    /// The swizzle that maps a dense tile's offsets to the offsets in the boxes. The tile's sides
    /// must be powers of two.
    fn rearrangement(&self) -> Result<Swizzle, Error> {
        let (size, dense) = (
            self.format.bytes(),
            self.with_pitch(self.shape[self.along.index()])?,
        );
        let order = Layout::<2, 2>::new(Axis::BOTH.map(|axis| {
            match axis == self.along {
                true => vec![Mode::new(self.shape[axis.index()], 1, axis.index())],
                false => Vec::from(
                    self.line_order()
                        .map(|[size, step]| Mode::new(size, step, axis.index())),
                ),
            }
        }))?;
        let in_hardware = Layout::<2, 1>::new(Axis::BOTH.map(|axis| match axis == self.along {
            true => vec![
                Mode::new(self.line_length(), size, 0),
                Mode::new(self.count(), self.lines() * self.line_bytes, 0),
            ],
            false => vec![Mode::new(self.lines(), self.line_bytes, 0)],
        }))?;
        // A dense tile has the same offsets with their bits in another order, which is a swizzle.
        let positions = dense.offsets()?.inverse()?;
        let moved = positions.then(&order.inverse()?)?.then(&in_hardware)?;
        let images: [u32; Swizzle::BITS] = std::array::from_fn(|bit| {
            let image = moved.apply([1 << bit]).filter(|_| 1 << bit >= size);
            image.map_or(1 << bit, |[offset]| offset as u32)
        });
        Swizzle::from_images(&images)
    }

    /// The tile with no swizzle, and `pitch` elements from one row or column to the next.
    fn with_pitch(&self, pitch: usize) -> Result<LdsLayout, Error> {
        let mut strides = [pitch; 2];
        strides[self.along.index()] = 1;
        let [lengths, strides] = [self.shape, strides].map(|pair| pair.map(Extent::Static));
        LdsLayout::new(self.format, Descriptor::mixed(&lengths, &strides)?)
    }

    fn swizzle(&self) -> Result<Swizzle, Error> {
        let [line, vector, own] = [Self::LINE, WIDEST_ACCESS, self.line_bytes].map(usize::ilog2);
        Swizzle::xor(line as usize, vector as usize, (own - vector) as usize)
    }
}
