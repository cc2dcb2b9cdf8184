//! New descriptors from old: slice, permute, split, merge and broadcast.

use std::ops::Range;

use super::{Descriptor, Extent, Part, Strided, check_rank};
use crate::Error;

impl Descriptor {
    /// The same elements, `elements` further into the buffer.
    pub fn offset_by(&self, elements: usize) -> Result<Self, Error> {
        let mut strided = self.strided;
        strided.start = Extent::Runtime(self.start().saturating_add(elements));
        Self::checked(strided)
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
            .offset_by(range.start.saturating_mul(part.stride.get()))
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

    /// Makes two axes of one; the second has length `inner`.
    pub fn split(&self, axis: usize, inner: impl Into<Extent>) -> Result<Self, Error> {
        let (part, inner) = (self.even_axis("split", axis)?, inner.into());
        if inner.get() == 0 || part.length.get() % inner.get() != 0 {
            let reason = format!("{} does not divide axis {axis}", inner.get());
            return Err(self.refuse("split", reason));
        }
        let length = part.length.derive(inner, part.length.get() / inner.get());
        let outer = Part {
            axis: part.axis,
            length,
            stride: part.stride * inner,
        };
        let inner = Part {
            axis: part.axis + 1,
            length: inner,
            stride: part.stride,
        };
        self.splice(axis..axis + 1, &[outer, inner], 2)
    }

    /// Makes one axis of `axis` and the next.
    ///
    /// Where the first does not continue the second in memory the merge is *uneven*: the axis
    /// keeps both strides, costs a division per access, and cannot be sliced or split.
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
            match parts.last_mut() {
                Some(outer) if part.length.get() == 1 => outer.length = outer.length * part.length,
                Some(outer)
                    if outer.length.get() == 1
                        || outer.stride.get() == (part.stride * part.length).get() =>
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
        let part = Part {
            axis: axis as u8,
            length: length.into(),
            stride: Extent::Static(0),
        };
        self.splice(axis..axis, &[part], 1)
    }

    /// Replaces the axes `old` by `new`, which are the parts of `axes` axes.
    fn splice(&self, old: Range<usize>, new: &[Part<Extent>], axes: usize) -> Result<Self, Error> {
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
        Self::checked(Strided::new(self.strided.start, parts))
    }

    fn existing_axis(&self, action: &'static str, axis: usize) -> Result<&[Part<Extent>], Error> {
        match self.strided.axis(axis) {
            [] => Err(self.refuse(action, format!("it has no axis {axis}"))),
            parts => Ok(parts),
        }
    }

    fn even_axis(&self, action: &'static str, axis: usize) -> Result<Part<Extent>, Error> {
        match self.existing_axis(action, axis)? {
            [part] => Ok(*part),
            _ => Err(self.refuse(
                action,
                format!("axis {axis} is an uneven merge; merge last"),
            )),
        }
    }

    fn refuse(&self, action: &'static str, reason: String) -> Error {
        Error::Transform {
            action,
            descriptor: self.to_string(),
            reason,
        }
    }
}
