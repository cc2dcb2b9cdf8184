//! Padding: indices of a descriptor that have no element in memory.
//!
//! [`Descriptor::pad`] lengthens an axis and marks its part as padded. Later transforms may split
//! that part, permute the pieces and merge them with other parts, but every piece keeps the mark.
//! The sum of the marked coordinates times their strides is therefore always the index's position
//! along the padded axis. One comparison of that sum tells whether the index is padding.

use super::{Descriptor, Extent, Part, Strided};
use crate::Error;

/// The most axes of a descriptor that can be padded.
pub const MAX_PADDED: usize = 3;

/// The data along one padded axis. Both numbers are distances in memory, as strides are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Padding<T> {
    /// From the axis's coordinate 0 to its first element.
    pub before: T,
    /// From the start of its first element to the end of its last.
    pub extent: T,
}

impl<T> Padding<T> {
    /// The same padding, with `number` applied to both fields.
    pub fn map<U>(self, mut number: impl FnMut(T) -> U) -> Padding<U> {
        Padding {
            before: number(self.before),
            extent: number(self.extent),
        }
    }
}

impl Descriptor {
    /// Makes an axis longer, with `before` indices in front and `after` behind. They are padding:
    /// they have no memory, so a load gives zero and a store does nothing. Reductions count those
    /// zeros like any other element.
    ///
    /// Up to three axes can be padded, each once. Pad an axis before you split, embed or merge it.
    pub fn pad(&self, axis: usize, before: usize, after: usize) -> Result<Self, Error> {
        let part = self.even_axis("pad", axis)?;
        if (before, after) == (0, 0) {
            return Ok(*self);
        }
        let (length, number) = (part.length.get(), self.padding().len());
        let fault = if part.padding != 0 {
            Some(format!(
                "axis {axis} is padded already; pad it once, by the sum"
            ))
        } else if number == MAX_PADDED {
            Some(format!(
                "{MAX_PADDED} axes are padded already, which is the most"
            ))
        } else if part.stride.get() == 0 && length > 1 && self.span() > 0 {
            Some(format!(
                "axis {axis} is broadcast; copy the tensor to a dense one"
            ))
        } else {
            None
        };
        if let Some(reason) = fault {
            return Err(self.refuse("pad", reason));
        }
        // The stride is what distinguishes padding from data, so it is needed even where it never
        // steps between two elements.
        let stride = match part.stride.get() {
            0 => Extent::Runtime(1),
            _ => part.stride,
        };
        let padded = Part {
            length: Extent::Runtime(length.saturating_add(before).saturating_add(after)),
            stride,
            padding: number as u8 + 1,
            ..part
        };
        let mut this = *self;
        this.padding[number] = Padding {
            before: before.saturating_mul(stride.get()),
            extent: (length.checked_sub(1)).map_or(0, |last| last * stride.get() + 1),
        };
        this.splice(axis..axis + 1, &[padded], 1)
    }

    /// The data along each axis that has been [padded](Self::pad), in elements.
    pub fn padding(&self) -> &[Padding<usize>] {
        &self.padding[..self.padded.into()]
    }

    /// Whether any axis has been [padded](Self::pad).
    pub fn is_padded(&self) -> bool {
        self.padded > 0
    }

    /// The same descriptor, with the start of `part` moved forward by `steps`.
    pub(super) fn advanced(&self, part: Part<Extent>, steps: usize) -> Result<Self, Error> {
        let (mut this, mut distance) = (*self, steps.saturating_mul(part.stride.get()));
        if let Some(number) = part.padded_by() {
            let Padding { before, extent } = &mut this.padding[number];
            let within_padding = distance.min(*before);
            (*before, distance) = (*before - within_padding, distance - within_padding);
            *extent = extent.saturating_sub(distance);
        }
        this.offset_by(distance)
    }

    /// The parts that belong to padded axis `number`.
    pub(super) fn parts_padded_by(&self, number: usize) -> impl Iterator<Item = &Part<Extent>> {
        let parts = self.strided.parts().iter();
        parts.filter(move |part| part.padded_by() == Some(number))
    }

    /// Unpadded lengths and strides that cover all of this descriptor's elements. They may also
    /// cover other elements of the tensor that it was made from. Each padded axis becomes one part
    /// again.
    pub(super) fn footprint(&self) -> Strided<Extent> {
        let mut start = self.start();
        let data = self.padding().iter().enumerate().map(|(number, padding)| {
            let moving = self
                .parts_padded_by(number)
                .filter(|part| part.length.get() > 1);
            let (stride, reach) = moving.fold((0, 0), |(stride, reach), part| {
                let (length, own) = (part.length.get(), part.stride.get());
                (num_integer::gcd(stride, own), reach + (length - 1) * own)
            });
            let stride = stride.max(1);
            let first = padding.before.div_ceil(stride);
            let end = (reach + 1).min(padding.before + padding.extent);
            let length = end.div_ceil(stride).saturating_sub(first);
            start += first * stride - padding.before;
            Part::new(0, length.into(), stride.into())
        });
        let plain = self.strided.parts().iter().filter(|part| part.padding == 0);
        let parts: Vec<_> = plain.copied().chain(data).collect();
        Strided::new(start.into(), parts)
    }
}
