//! The layout in which Hopper's tensor copies write a tile, and in which `wgmma` reads it.

use super::{LdsLayout, Swizzle};
use crate::{Axis, Descriptor, Error, Extent, Format, Layout, Mode, WIDEST_ACCESS};

/// A tile in LDS, cut into boxes along its contiguous axis.
///
/// A box has one *line* of 32, 64 or 128 bytes for each row of a row-major tile, or for each column
/// of a column-major one. The lines of a box lie end to end, and so do the boxes. The hardware then
/// XORs the bits of an address from 7 up onto the number of the 16-byte vector within its line.
/// A row-major tile of 256 x 128 bf16 is two boxes of 256 lines:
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
    /// The axis that lines run along.
    pub along: Axis,
    /// The bytes in a line.
    pub line_bytes: usize,
    /// The order of the lines: 1 for the tile's own, or else see [`Boxes::interleaved`].
    pub interleave: usize,
}

impl Boxes {
    /// The bytes in the longest line.
    pub const LINE: usize = 128;
    /// The swizzle acts on addresses, so a box starts at a multiple of its period.
    pub const ALIGNMENT: usize = 1024;
    /// The lines after which the swizzle repeats.
    pub const PERIOD: usize = Self::ALIGNMENT / Self::LINE;

    /// For a tile of `shape` that is contiguous `along` an axis, with whole vectors of 16 bytes there.
    /// The last box may be wider than what is left of the tile.
    ///
    /// The tile needs a multiple of eight lines, and a power of two if it takes more than one box.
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

    /// The bytes in all the boxes, which is what tensor copies bring.
    pub fn bytes(&self) -> usize {
        self.count() * self.lines() * self.line_bytes
    }

    /// The same tile with its lines in another order, if they are a power of two and there are enough.
    ///
    /// A lane of `wgmma` sums two neighbouring lines of B in every eight. In this order, its lines from
    /// `ways` such groups are neighbours in the tile, so it can store them together. With two ways, the
    /// tile's lines lie in the order 0 1 4 5 8 9 12 13, 2 3 6 7 10 11 14 15.
    pub fn interleaved(self, ways: usize) -> Option<Self> {
        let fits = [ways, self.lines()].into_iter().all(usize::is_power_of_two)
            && ways <= self.lines() / Self::PERIOD;
        (fits || ways == 1).then_some(Boxes {
            interleave: ways,
            ..self
        })
    }

    /// The digits of a line's place in a box, lowest first: each one's size, and its step among the
    /// lines of the tile.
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

    /// From the offsets of a dense tile to those in the boxes. The tile's sides are powers of two.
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
