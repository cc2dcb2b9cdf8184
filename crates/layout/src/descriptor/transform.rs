//! New descriptors from old: slice, permute, split, embed, merge and broadcast.

use std::ops::Range;

use super::{Descriptor, Extent, Part, Strided, check_rank};
use crate::Error;

impl Descriptor {
    /// The same elements, `elements` further into the buffer.
    pub fn offset_by(&self, elements: usize) -> Result<Self, Error> {
        let mut strided = self.strided;
        strided.start = Extent::Runtime(self.start().saturating_add(elements));
        Self::checked(strided, self.padding)
    }

    /// Keeps `range` of one axis. The new length and start are runtime values.
    pub fn slice(&self, axis: usize, range: Range<usize>) -> Result<Self, Error> {
        let part = self.even_axis("slice", axis)?;
        if range.start > range.end || range.end > part.length.get() {
            let reason = format!("{range:?} is not within axis {axis}");
            return Err(self.refuse("slice", reason));
        }
        let kept = Part {
            length: Extent::Runtime(range.len()),
            ..part
        };
        self.splice(axis..axis + 1, &[kept], 1)?
            .advanced(part, range.start)
    }

    /// Axis `i` of the result is axis `order[i]`.
    pub fn permute(&self, order: &[usize]) -> Result<Self, Error> {
        let rank = self.rank();
        if order.len() != rank || !(0..rank).all(|axis| order.contains(&axis)) {
            let reason = format!("{order:?} does not name each axis once");
            return Err(self.refuse("permute", reason));
        }
        Ok(Descriptor {
            strided: self.strided.permuted(order),
            ..*self
        })
    }

    /// Swaps the last two axes.
    pub fn transpose(&self) -> Result<Self, Error> {
        let rank = self.rank();
        if rank < 2 {
            return Err(self.refuse("transpose", "it has one axis".into()));
        }
        let mut order = [0, 1, 2, 3, 4, 5];
        order.swap(rank - 2, rank - 1);
        self.permute(&order[..rank])
    }

    /// Splits one axis into two. The second has the length `inner`.
    pub fn split(&self, axis: usize, inner: impl Into<Extent>) -> Result<Self, Error> {
        let (part, inner) = (self.even_axis("split", axis)?, inner.into());
        if inner.get() == 0 || part.length.get() % inner.get() != 0 {
            let reason = format!("{} does not divide axis {axis}", inner.get());
            return Err(self.refuse("split", reason));
        }
        let length = part.length.derive(inner, part.length.get() / inner.get());
        self.embed(axis, &[length, inner], &[inner, Extent::Static(1)])
    }

    /// Replaces one axis by several, with these `lengths`. The old coordinate is the sum of each
    /// new coordinate times its step, so several indices may name the same element.
    ///
    /// A filter of `taps` that slides along an axis is
    /// `embed(axis, &[positions, taps], &[stride, dilation])`.
    pub fn embed<T: Copy + Into<Extent>>(
        &self,
        axis: usize,
        lengths: &[T],
        steps: &[T],
    ) -> Result<Self, Error> {
        let part = self.even_axis("embed", axis)?;
        let new = Self::from_lists(lengths, steps)?;
        if new.span() > part.length.get() {
            let (last, length) = (new.span() - 1, part.length.get());
            let reason = format!(
                "{new} reaches coordinate {last}, but axis {axis} has {length}; pad it first, or \
                 shorten the new axes"
            );
            return Err(self.refuse("embed", reason));
        }
        let parts = new.strided.parts().iter().map(|new| Part {
            axis: part.axis + new.axis,
            ..part.with(new.length, part.stride * new.stride)
        });
        let parts = Strided::new(self.strided.start, parts);
        self.splice(axis..axis + 1, parts.parts(), lengths.len())
    }

    /// Merges `axis` and the next axis into one.
    ///
    /// If one stride cannot describe both axes, as in `[4, 6]:[8, 1]`, the merge is *uneven*. The
    /// merged axis then keeps both strides, costs a division per access, and cannot be sliced,
    /// split, embedded or padded. A merge with a padded axis is always uneven.
    pub fn merge(&self, axis: usize) -> Result<Self, Error> {
        self.existing_axis("merge", axis.saturating_add(1))?;
        let both = self
            .strided
            .axis(axis)
            .iter()
            .chain(self.strided.axis(axis + 1));
        let mut parts: Vec<Part<Extent>> = Vec::new();
        for &part in both {
            let part = Part {
                axis: axis as u8,
                ..part
            };
            // A part of length 1 adds nothing to an offset, but the mark of its padding must stay.
            let vanishes = |part: &Part<Extent>, into: &Part<Extent>| {
                part.length.get() == 1 && [0, into.padding].contains(&part.padding)
            };
            match parts.last_mut() {
                Some(outer) if vanishes(&part, outer) => outer.length = outer.length * part.length,
                Some(outer)
                    if vanishes(outer, &part)
                        || (outer.stride.get(), outer.padding)
                            == ((part.stride * part.length).get(), part.padding) =>
                {
                    *outer = Part {
                        length: outer.length * part.length,
                        ..part
                    };
                }
                _ => parts.push(part),
            }
        }
        self.splice(axis..axis + 2, &parts, 1)
    }

    /// Inserts an axis of `length` before `axis`, along which the same elements repeat.
    pub fn broadcast(&self, axis: usize, length: impl Into<Extent>) -> Result<Self, Error> {
        if axis > self.rank() {
            return Err(self.refuse("broadcast", format!("a new axis cannot be number {axis}")));
        }
        let part = Part::new(axis as u8, length.into(), Extent::Static(0));
        self.splice(axis..axis, &[part], 1)
    }

    /// Replaces the axes `old` by `new`, which are the parts of `axes` axes.
    pub(super) fn splice(
        &self,
        old: Range<usize>,
        new: &[Part<Extent>],
        axes: usize,
    ) -> Result<Self, Error> {
        let all = self.strided.parts().iter().copied();
        let before = all
            .clone()
            .filter(|part| usize::from(part.axis) < old.start);
        let after = all
            .filter(|part| usize::from(part.axis) >= old.end)
            .map(|part| Part {
                axis: part.axis + axes as u8 - old.len() as u8,
                ..part
            });
        let parts = before.chain(new.iter().copied()).chain(after);
        check_rank(parts.clone().count())?;
        Self::checked(Strided::new(self.strided.start, parts), self.padding)
    }

    fn existing_axis(&self, action: &'static str, axis: usize) -> Result<&[Part<Extent>], Error> {
        match self.strided.axis(axis) {
            [] => Err(self.refuse(action, format!("it has no axis {axis}"))),
            parts => Ok(parts),
        }
    }

    pub(super) fn even_axis(
        &self,
        action: &'static str,
        axis: usize,
    ) -> Result<Part<Extent>, Error> {
        match self.existing_axis(action, axis)? {
            [part] => Ok(*part),
            _ => Err(self.refuse(
                action,
                format!("axis {axis} is an uneven merge; merge last"),
            )),
        }
    }

    pub(super) fn refuse(&self, action: &'static str, reason: String) -> Error {
        Error::Transform {
            action,
            descriptor: self.to_string(),
            reason,
        }
    }
}
