//! Where an element of a view lies, and how many of its neighbours follow it in memory.

use cubecl::{prelude::*, std::FastDivmodExpand};
use pliron::value::Value;
use wavetile_layout::descriptor::{Arithmetic, MAX_PADDED, Part};

use super::{space::Space, view::ViewExpand};
use crate::{
    Axis,
    algebra::emit::{
        emitter::{Condition, Emitter},
        index::{Facts, Index},
    },
};

impl ViewExpand {
    /// The byte offset of the element at `index`, and whether that element has memory. Padding has
    /// no memory, and nor does a gathered row whose index is out of range. Both results are valid
    /// only if `index` is within the view's lengths.
    pub(in crate::algebra) fn locate(
        &self,
        emitter: &Emitter<'_>,
        index: &[Index],
    ) -> (Index, Condition) {
        let entry = self.lookup().map(|(axis, lookup)| {
            let coordinate = self.unsliced(emitter, axis, index[self.number_of(axis)]);
            lookup.load(emitter, lookup.split(emitter, coordinate).0)
        });
        self.locate_by(emitter, index, entry)
    }

    /// Like `locate`, but an indexed view uses the given `entry` of its index tensor instead of
    /// loading one.
    pub(super) fn locate_by(
        &self,
        emitter: &Emitter<'_>,
        index: &[Index],
        entry: Option<Index>,
    ) -> (Index, Condition) {
        let mut index = self.in_descriptor(emitter, index);
        let is_named = entry.map_or(Condition::Always, |it| self.follow(emitter, &mut index, it));
        let (offset, distances) = self.distances(emitter, &index);
        let padded = self.padding.iter().zip(distances);
        let is_data = padded.fold(is_named, |so_far, (padding, distance)| {
            emitter.both(so_far, emitter.less(distance, padding.extent))
        });
        (offset, is_data)
    }

    /// Whether the offset between two elements of a matrix depends only on the difference of their
    /// coordinates.
    pub(super) fn is_linear(&self) -> bool {
        self.is_regular() && !self.is_indexed()
    }

    /// Whether its descriptor has no padding, and no uneven merge in the rows or the columns.
    pub(super) fn is_regular(&self) -> bool {
        self.padding.is_empty() && Axis::BOTH.iter().all(|&axis| !self.innermost(axis).1)
    }

    /// In a [linear](Self::is_linear) view, the byte offset of a move by `by` rows and columns.
    pub(super) fn distance(&self, emitter: &Emitter<'_>, by: [Index; 2]) -> Index {
        let (mut strided, divisors) = (self.strided, &self.divisors);
        strided.start = 0.into();
        let index = [vec![0.into(); strided.rank() - 2], by.into()].concat();
        strided.locate(&Live { emitter, divisors }, &index, &[]).0
    }

    /// `index` with the starts of the slices added.
    fn in_descriptor(&self, emitter: &Emitter<'_>, index: &[Index]) -> Vec<Index> {
        let mut index = index.to_vec();
        for axis in Axis::BOTH {
            let coordinate = &mut index[self.number_of(axis)];
            *coordinate = self.unsliced(emitter, axis, *coordinate);
        }
        index
    }

    fn distances(&self, emitter: &Emitter<'_>, index: &[Index]) -> (Index, [Index; MAX_PADDED]) {
        let divisors = &self.divisors;
        (self.strided).locate(&Live { emitter, divisors }, index, &self.padding)
    }

    /// Whether vector accesses are possible along `axis`.
    pub(in crate::algebra) fn has_runs(&self, axis: Axis) -> bool {
        let (inner, is_merged) = self.innermost(axis);
        // The bank model assumes that an uneven merge in LDS moves one element at a time.
        let is_global = matches!(self.memory.space, Space::Global { .. });
        inner.stride.known() == Some(self.format.bytes())
            && (!is_merged || is_global && inner.length.alignment() > 1)
            && !(self.is_indexed() && inner.padded_by().is_some())
            && (self.lookup_along(axis)).is_none_or(|it| it.page_alignment() > 1 && !is_merged)
    }

    /// A power of two that limits the length of a vector access along `axis`, which must
    /// [have runs](Self::has_runs). From `index` on, runs of that many elements never cross a
    /// discontinuity in memory or the border of any padding. `None` means that there is no limit.
    pub(super) fn run_limit(
        &self,
        emitter: &Emitter<'_>,
        axis: Axis,
        index: &[Index],
    ) -> Option<usize> {
        let (inner, is_merged) = self.innermost(axis);
        let part = match self.lookup_along(axis) {
            Some(lookup) => Some(lookup.page_alignment()),
            None => is_merged.then(|| inner.length.alignment()),
        };
        let within_part = part.map(|alignment| {
            let first = self.unsliced(emitter, axis, index[self.number_of(axis)]);
            first.alignment().min(alignment)
        });
        let within_data = inner.padded_by().map(|number| {
            let distance = self
                .distances(emitter, &self.in_descriptor(emitter, index))
                .1[number];
            let bytes = distance
                .alignment()
                .min(self.padding[number].extent.alignment());
            (bytes / self.format.bytes()).max(1)
        });
        within_part.into_iter().chain(within_data).min()
    }

    /// The part of `axis` whose coordinate changes fastest, and whether there are others.
    fn innermost(&self, axis: Axis) -> (Part<Index>, bool) {
        let parts = self.strided.axis(self.number_of(axis));
        (parts[parts.len() - 1], parts.len() > 1)
    }
}

/// The offset function's arithmetic on a kernel's values.
struct Live<'a> {
    emitter: &'a Emitter<'a>,
    divisors: &'a [(Value, FastDivmodExpand<usize>)],
}

impl Arithmetic for Live<'_> {
    type Number = Index;

    fn known(&self, number: Index) -> Option<usize> {
        number.known()
    }

    fn mul_add(&self, sum: Index, a: Index, b: Index) -> Index {
        let emitter = self.emitter;
        let shared = emitter.add(sum, emitter.mul(a.varying(), b));
        emitter.add(shared, emitter.mul(a.constant.into(), b))
    }

    fn sub(&self, a: Index, b: Index) -> Index {
        self.emitter.sub(a, b)
    }

    fn div_rem(&self, a: Index, b: Index) -> (Index, Index) {
        let emitter = self.emitter;
        let Some((length, _)) = b.variable else {
            let length = b.constant.max(1);
            let remainder = emitter
                .rem(a, length)
                .aligned_to(a.alignment().min(b.alignment()));
            return (emitter.div(a, length), remainder);
        };
        let divisor = self.divisors.iter().find(|divisor| divisor.0 == length);
        let (_, divisor) = divisor.expect("every inner runtime length has its divisor");
        let quotient = divisor.__expand_div_method(emitter.scope, emitter.value(a).into());
        let quotient = Index::variable(quotient.value(emitter.scope), Facts::multiple_of(1));
        (quotient, emitter.sub(a, emitter.mul(quotient, b)))
    }
}
