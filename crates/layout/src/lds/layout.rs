//! How a tile lies in LDS: plain, padded or swizzled, with static or runtime strides.

use std::fmt;

use super::Swizzle;
use crate::{Descriptor, Error, Extent, Format, WIDEST_ACCESS};

/// A descriptor for LDS, with its element format, its swizzle and the bytes set aside for it.
/// No two of its elements share memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LdsLayout {
    pub(super) format: Format,
    pub(super) descriptor: Descriptor,
    swizzle: Swizzle,
    capacity: usize,
    /// The runtime start and each runtime stride are multiples of this many bytes.
    alignment: usize,
    is_operand: bool,
}

impl LdsLayout {
    /// Row-major with no gaps.
    pub fn plain(format: Format, shape: [usize; 2]) -> Result<Self, Error> {
        Self::padded(format, shape, 0)
    }

    /// Row-major, with `padding` unused elements after each row.
    pub fn padded(format: Format, shape: [usize; 2], padding: usize) -> Result<Self, Error> {
        let strides = [shape[1].saturating_add(padding), 1].map(Extent::Static);
        Self::new(
            format,
            Descriptor::mixed(&shape.map(Extent::Static), &strides)?,
        )
    }

    /// Any static descriptor.
    pub fn new(format: Format, descriptor: Descriptor) -> Result<Self, Error> {
        if !descriptor.is_static() && !descriptor.is_padded() {
            let reason = "has runtime numbers; use `LdsLayout::with_capacity`";
            return Err(refuse(format, &descriptor, reason));
        }
        Self::with_capacity(
            format,
            descriptor,
            format.bytes_for(descriptor.span()),
            WIDEST_ACCESS,
        )
    }

    /// A descriptor that may have runtime numbers. The kernel is compiled for `capacity` bytes,
    /// and for runtime strides that are multiples of `alignment` bytes; both are checked here.
    pub fn with_capacity(
        format: Format,
        descriptor: Descriptor,
        capacity: usize,
        alignment: usize,
    ) -> Result<Self, Error> {
        let refuse = |reason: &str| Err(refuse(format, &descriptor, reason));
        let size = format.bytes();
        if descriptor.is_padded() {
            return refuse("has indices with no memory; to leave gaps in LDS, use a longer stride");
        }
        if descriptor.overlaps_itself() {
            return refuse("puts two elements in one place");
        }
        let needed = format.bytes_for(descriptor.span());
        if needed > capacity {
            return refuse(&format!(
                "needs {needed} bytes, but its capacity is {capacity}"
            ));
        }
        if !alignment.is_power_of_two() || alignment < size {
            return refuse(&format!(
                "needs an alignment that is a power of two from {size}, not {alignment}"
            ));
        }
        let strides = descriptor.strided.parts().iter().map(|part| part.stride);
        for number in strides.chain([descriptor.strided.start]) {
            let multiple = alignment / size * format.per_byte();
            if !number.is_static() && !number.get().is_multiple_of(multiple) {
                return refuse(&format!(
                    "has the runtime stride or start {number}, which is not a multiple of \
                     {alignment} bytes; lower the alignment, or make a unit stride static"
                ));
            }
        }
        Ok(LdsLayout {
            format,
            descriptor,
            swizzle: Swizzle::NONE,
            capacity,
            alignment,
            is_operand: false,
        })
    }

    /// The same layout with `swizzle` applied to its byte offsets.
    pub fn swizzled(&self, swizzle: Swizzle) -> Result<Self, Error> {
        // If two lanes hold the two 4-bit elements of a byte, each updates its element with a
        // whole-word access.
        let (kept, what) = match self.format.is_packed() {
            true => (size_of::<u32>(), "words"),
            false => (self.format.bytes(), "elements"),
        };
        if swizzle.kept_bytes() < kept {
            let reason = format!("would have its {what} torn apart by `{swizzle}`");
            return Err(refuse(self.format, &self.descriptor, &reason));
        }
        Ok(LdsLayout {
            swizzle: self.swizzle.then(&swizzle),
            ..*self
        })
    }

    /// The same memory with the last two axes swapped.
    pub fn transposed(&self) -> Result<Self, Error> {
        Ok(LdsLayout {
            descriptor: self.descriptor.transpose()?,
            ..*self
        })
    }

    /// The same layout, marked as that of a matrix product's operand.
    ///
    /// LDS does not record a tile's edges, and a product sums every element that it reads. A window
    /// on a marked layout therefore stores zeros for the elements beyond a tile's edges, whatever
    /// values the tile has there. The marked layout is also aligned for `wgmma`.
    ///
    /// If a product reads a view directly, stores to that view write those zeros even without the
    /// mark.
    pub fn as_operand(&self) -> Self {
        LdsLayout {
            is_operand: true,
            ..*self
        }
    }

    /// Whether it is marked [as an operand](Self::as_operand).
    pub fn is_operand(&self) -> bool {
        self.is_operand
    }

    /// The format of its elements.
    pub fn format(&self) -> Format {
        self.format
    }

    /// Its lengths and strides, before the swizzle.
    pub fn descriptor(&self) -> &Descriptor {
        &self.descriptor
    }

    /// Its swizzle.
    pub fn swizzle(&self) -> &Swizzle {
        &self.swizzle
    }

    /// The runtime start and each runtime stride are multiples of this many bytes.
    pub fn alignment(&self) -> usize {
        self.alignment
    }

    /// The LDS that it takes: a whole number of 16-byte vectors.
    pub fn bytes(&self) -> usize {
        self.swizzle
            .reach(self.capacity.min(usize::MAX / 2))
            .next_multiple_of(WIDEST_ACCESS)
    }

    /// The offset of the byte that holds the element at `index`, or `None` if there is no such
    /// element.
    pub fn byte_offset(&self, index: &[usize]) -> Option<usize> {
        let offset = self.descriptor.offset(index)? * self.format.bytes();
        Some(self.swizzle.apply(offset / self.format.per_byte()))
    }
}

fn refuse(format: Format, descriptor: &Descriptor, reason: &str) -> Error {
    Error::LdsLayout {
        layout: format!("{format} {descriptor}"),
        reason: reason.to_owned(),
    }
}

impl fmt::Display for LdsLayout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.format, self.descriptor)?;
        if self.swizzle != Swizzle::NONE {
            write!(f, " swizzled by {}", self.swizzle)?;
        }
        Ok(())
    }
}
