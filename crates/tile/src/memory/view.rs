//! Views: memory, with the descriptor that addresses it.

use std::rc::Rc;

use cubecl::{prelude::*, std::FastDivmodExpand};
use pliron::value::Value;

use super::{
    edge::{Edge, Edges},
    lookup::Lookup,
    origin::{Origin, OriginExpand, batch_axis},
    space::Memory,
};
use crate::{
    Axis, Format,
    algebra::{
        arch::build::refuse,
        emit::{
            emitter::{Condition, Emitter},
            index::Index,
            loaded::OverflowCheck,
        },
    },
};
use wavetile_layout::descriptor::{Padding, Strided};

kernel_type! {
    /// A tensor in global memory or in LDS, as a kernel sees it.
    ///
    /// It is a kernel parameter, which [`Plan::input`](crate::Plan::input),
    /// [`Plan::output`](crate::Plan::output) or [`Plan::lds`](crate::Plan::lds) supplies, or it is
    /// borrowed from an [`Lds`](crate::Lds).
    View => ViewExpand {
        pub(in crate::algebra) memory: Memory,
        pub(in crate::algebra) format: Format,
        /// The descriptor, of rank 2 or more. Its start and strides are in bytes, or in nibbles for
        /// a packed format.
        pub(in crate::algebra) strided: Strided<Index>,
        /// In bytes too.
        pub(in crate::algebra) padding: Vec<Padding<Index>>,
        /// A fast divisor for each runtime length that an uneven merge divides by.
        pub(in crate::algebra) divisors: Vec<(Value, FastDivmodExpand<usize>)>,
        pub(in crate::algebra) selection: Selection,
        pub(in crate::algebra) writable: bool,
        pub(in crate::algebra) _overflow_check: OverflowCheck,
    }
}

/// All that tells two views apart, except their index tensors.
pub(in crate::algebra) type Identity = (Memory, bool, Format, Strided<Index>, [Option<Slice>; 2]);

/// The part of a view's descriptor that the kernel has selected.
#[derive(Clone, Default)]
pub(in crate::algebra) struct Selection {
    /// The picked coordinates of the descriptor's first axes, which the view no longer has.
    pub(super) picked: Vec<Index>,
    /// The range of the rows, and that of the columns.
    pub(super) slices: [Option<Slice>; 2],
    /// The axis whose coordinates come from an index tensor, if there is one. Its slice is then a
    /// range of the looked-up rows.
    pub(super) lookup: Option<(Axis, Rc<Lookup>)>,
}

#[derive(Clone, Copy, PartialEq)]
pub(in crate::algebra) struct Slice {
    /// It may be any number if the length is 0.
    pub first: Index,
    pub length: Index,
}

impl IntoMut for ViewExpand {
    fn into_mut(self, _: &Scope) -> Self {
        self
    }
}

#[cube]
impl View {
    /// The same memory with the last two axes swapped.
    pub fn transposed(&self) -> View {
        intrinsic!(|_| {
            let mut order: Vec<_> = (0..self.strided.rank()).collect();
            order[self.strided.rank() - 2..].reverse();
            let mut view = self.clone();
            view.strided = self.strided.permuted(&order);
            view.selection.slices.reverse();
            if let Some((axis, _)) = &mut view.selection.lookup {
                *axis = axis.other();
            }
            view
        })
    }

    /// The same memory, for code that must not store to it. A store is then an error.
    pub fn read_only(&self) -> View {
        intrinsic!(|_| ViewExpand {
            writable: false,
            ..self.clone()
        })
    }

    /// The rows or the columns from `start` up to `end`, where both bounds may be runtime values.
    /// Coordinates in the result count from `start`, and windows mask everything outside the range.
    ///
    /// The range is clamped to the view. It is empty if a bound is negative or `end` is before
    /// `start`, so no value of the bounds reaches outside the view.
    pub fn slice(&self, #[comptime] axis: Axis, start: usize, end: usize) -> View {
        intrinsic!(|scope| {
            let emitter = Emitter::new(scope);
            let [start, end] = [start, end].map(|bound| Index::coordinate(scope, bound));
            let end = emitter.select_index(emitter.is_negative(end), 0.into(), end);
            let end = emitter.min(self.length(&emitter, self.number_of(axis)), end);
            // A negative start is greater than any end, since the comparison is unsigned.
            let length = emitter.saturating_sub(end, start).at_most(end.facts().max);
            let mut view = self.clone();
            let slice = &mut view.selection.slices[axis.index()];
            let first = slice.map_or(start, |outer| emitter.add(outer.first, start));
            *slice = Some(Slice { first, length });
            view
        })
    }

    /// The [slice](Self::slice) that whole tiles of `length` cover. It leaves out any partial last
    /// tile.
    ///
    /// If `length` is a power of two, each such tile is wholly inside or wholly outside the result,
    /// so its lanes need no masks along `axis`. Use this view in a main loop, and load the partial
    /// tile after the loop.
    pub fn whole_tiles(&self, #[comptime] axis: Axis, #[comptime] length: usize) -> View {
        intrinsic!(|scope| {
            let (emitter, mut view) = (Emitter::new(scope), self.clone());
            if length == 0 {
                refuse(scope, "`whole_tiles` needs tiles of at least one element");
                return view;
            }
            let tiles = emitter.div(self.length(&emitter, self.number_of(axis)), length);
            let slice = &mut view.selection.slices[axis.index()];
            *slice = Some(Slice {
                first: slice.map_or(0.into(), |outer| outer.first),
                length: emitter.mul(tiles, length.into()),
            });
            view
        })
    }

    /// The [slice](Self::slice) from 0 up to `end`.
    pub fn until(&self, #[comptime] axis: Axis, end: usize) -> View {
        self.slice(axis, 0usize, end)
    }

    /// The part of the matrix at `origin` that has up to `rows` rows and `columns` columns, which
    /// may be runtime values. It is a [slice](Self::slice) along both axes, and has no batch axes.
    /// Like a slice, it is empty if it would start before the view.
    pub fn region(&self, origin: &Origin, rows: usize, columns: usize) -> View {
        intrinsic!(|scope| {
            let (emitter, mut view) = (Emitter::new(scope), self.clone());
            view.selection.picked = self.batch_at(scope, origin);
            let sides = Axis::BOTH.into_iter().zip(origin.corner(scope));
            for ((axis, start), most) in sides.zip([rows, columns]) {
                let (most, length) = (
                    Index::coordinate(scope, most),
                    self.length(&emitter, self.number_of(axis)),
                );
                let most = emitter.select_index(emitter.is_negative(most), 0.into(), most);
                view.selection.slices[axis.index()] = Some(Slice {
                    first: self.unsliced(&emitter, axis, start),
                    length: emitter.min(emitter.saturating_sub(length, start), most),
                });
            }
            view
        })
    }

    /// The slice that has only row `number`, such as one sequence's row of a page table. It has no
    /// row if the view has no such row.
    pub fn row(&self, number: usize) -> View {
        intrinsic!(|scope| {
            let end = Index::coordinate(scope, number).plus(1).give(scope);
            let mut view = self.__expand_slice_method(scope, Axis::Rows, number, end);
            if let Some(slice) = &mut view.selection.slices[0] {
                slice.length = slice.length.at_most(1);
            }
            view
        })
    }

    /// The part of the view whose coordinate on the batch axis `axis` is `number`, such as one
    /// expert's weights or one page of a cache. The result does not have that axis. If `number` is
    /// out of range, such as -1, windows of the result load zeros and store nothing.
    pub fn pick(&self, #[comptime] axis: usize, number: usize) -> View {
        intrinsic!(|scope| {
            let mut view = self.clone();
            if let Some(axis) = self.batch_axis(scope, axis) {
                let mut order: Vec<_> = (0..self.strided.rank()).collect();
                order[self.selection.picked.len()..=axis].rotate_right(1);
                view.strided = self.strided.permuted(&order);
                view.selection.picked.push(Index::coordinate(scope, number));
            }
            view
        })
    }

    /// The length of the rows or the columns, which are the last two axes. A tensor of rank 1 is
    /// one row.
    pub fn length(&self, #[comptime] axis: Axis) -> usize {
        intrinsic!(|scope| self
            .length(&Emitter::new(scope), self.number_of(axis))
            .give(scope))
    }

    /// The length of a batch axis. The axes are numbered from the first, as they are on the host.
    pub fn batch_length(&self, #[comptime] axis: usize) -> usize {
        intrinsic!(|scope| {
            let (emitter, axis) = (Emitter::new(scope), self.batch_axis(scope, axis));
            let length = axis.map_or(0.into(), |axis| self.length(&emitter, axis));
            length.give(scope)
        })
    }

    /// How many axes it has before its rows and columns.
    pub fn batch_axes(&self) -> comptime_type!(usize) {
        intrinsic!(|_| self.rank() - 2)
    }

    /// Whether the view is known to be contiguous along `axis`. It is false for a padded axis, an
    /// uneven merge and an indexed axis, although windows may still use wide accesses there.
    pub fn is_contiguous(&self, #[comptime] axis: Axis) -> comptime_type!(bool) {
        intrinsic!(|_| self.is_contiguous(axis))
    }

    /// The format of its elements.
    pub fn format(&self) -> comptime_type!(Format) {
        intrinsic!(|_| self.format)
    }
}

impl ViewExpand {
    /// What `view.format()` calls inside `comptime!`.
    #[doc(hidden)]
    pub fn format(&self) -> Format {
        self.format
    }

    /// The number of axes, not counting picked ones.
    pub(in crate::algebra) fn rank(&self) -> usize {
        self.strided.rank() - self.selection.picked.len()
    }

    /// The number of the descriptor's axis for the rows or the columns.
    pub(in crate::algebra) fn number_of(&self, axis: Axis) -> usize {
        self.strided.rank() - 2 + axis.index()
    }

    /// The number of the descriptor's axis for one of the view's batch axes. If the view has no
    /// such axis, the kernel is rejected.
    fn batch_axis(&self, scope: &Scope, axis: usize) -> Option<usize> {
        batch_axis(scope, "view", axis, self.rank()).map(|axis| axis + self.selection.picked.len())
    }

    /// The descriptor's coordinates before the row, for a window at `origin`.
    pub(in crate::algebra) fn batch_at(&self, scope: &Scope, origin: &OriginExpand) -> Vec<Index> {
        let shown = origin.batch_coordinates(scope, self.rank());
        [&self.selection.picked[..], &shown].concat()
    }

    /// Whether the kernel has picked a part of it.
    pub(in crate::algebra) fn is_picked(&self) -> bool {
        !self.selection.picked.is_empty()
    }

    /// Whether the two have the same element at each of the descriptor's indices.
    pub(in crate::algebra) fn is_same_as(&self, other: &Self) -> bool {
        let have_same_indices = match (self.lookup(), other.lookup()) {
            (Some(own), Some(other)) => own.0 == other.0 && own.1.is_same_as(other.1),
            (own, other) => own.is_none() && other.is_none(),
        };
        self.identity() == other.identity() && have_same_indices
    }

    pub(in crate::algebra) fn identity(&self) -> Identity {
        let slices = self.selection.slices;
        (
            self.memory,
            self.writable,
            self.format,
            self.strided,
            slices,
        )
    }

    /// The length of one of the descriptor's axes, after any slice.
    pub(in crate::algebra) fn length(&self, emitter: &Emitter<'_>, axis: usize) -> Index {
        let sliced = axis.checked_sub(self.number_of(Axis::Rows));
        if let Some(slice) = sliced.and_then(|axis| self.selection.slices[axis]) {
            return slice.length;
        }
        let parts = self.strided.axis(axis).iter();
        parts.fold(1.into(), |length, part| emitter.mul(length, part.length))
    }

    /// The lengths of the rows and the columns, after any slice.
    pub(in crate::algebra) fn matrix_lengths(&self, emitter: &Emitter<'_>) -> [Index; 2] {
        Axis::BOTH.map(|axis| self.length(emitter, self.number_of(axis)))
    }

    /// Whether neighbours along `axis` are neighbours in memory.
    pub(in crate::algebra) fn is_contiguous(&self, axis: Axis) -> bool {
        let is_element = |stride: Index| stride.known() == Some(self.format.bytes());
        self.strided.is_contiguous(axis, is_element) && self.lookup_along(axis).is_none()
    }

    /// The descriptor's coordinate for a row or a column of the view.
    pub(in crate::algebra) fn unsliced(
        &self,
        emitter: &Emitter<'_>,
        axis: Axis,
        coordinate: Index,
    ) -> Index {
        let slice = self.selection.slices[axis.index()];
        slice.map_or(coordinate, |slice| emitter.add(slice.first, coordinate))
    }

    /// Applies `half` to the numbers of its slice along `axis`, and says whether it has one.
    pub(super) fn halve_slice(&mut self, axis: Axis, mut half: impl FnMut(Index) -> Index) -> bool {
        let slice = &mut self.selection.slices[axis.index()];
        *slice = slice.map(|it| Slice {
            first: half(it.first),
            length: half(it.length),
        });
        slice.is_some()
    }

    /// The edges of a tile of `shape` at `origin`.
    pub(in crate::algebra) fn edges(
        &self,
        emitter: &Emitter<'_>,
        origin: &[Index],
        shape: [usize; 2],
    ) -> Edges {
        let rows = origin.len() - 2;
        let mut edges = [0, 1].map(|axis| {
            let (start, length) = (origin[rows + axis], self.length(emitter, rows + axis));
            Edge::of(emitter, start, length, shape[axis])
        });
        let present = (0..rows).fold(Condition::Always, |present, axis| {
            emitter.both(
                present,
                emitter.less(origin[axis], self.length(emitter, axis)),
            )
        });
        if present != Condition::Always {
            let rows = edges[0].unwrap_or(Edge::whole(shape[0]));
            let end = emitter.select_index(present, rows.end, 0.into());
            edges[0] = Some(Edge { end, ..rows });
        }
        edges
    }
}
