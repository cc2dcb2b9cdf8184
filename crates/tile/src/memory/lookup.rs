//! Indexed views, which look up their rows or pages in a tensor on the device.
//!
//! Row `r` of such a view is row `r % page` of the page that entry `r / page` names. A plain gather
//! is the case of pages with one row.

use std::rc::Rc;

use cubecl::{ir::dialect::math::UDivOp, prelude::*};

use super::{
    placement::Placement,
    view::{Slice, View, ViewExpand},
};
use crate::{
    Axis, Distribution,
    algebra::{
        arch::build::refuse,
        emit::{
            coordinate::least_negative,
            emitter::{Condition, Emitter},
            index::{Facts, Index},
        },
    },
};

/// How the coordinates along one axis of a view become those of its descriptor.
#[derive(Clone)]
pub(super) struct Lookup {
    /// One row of integers.
    indices: ViewExpand,
    /// The rows that the view had before it was indexed.
    rows: Slice,
    /// If the entries are page numbers and not row numbers, the descriptor's axis that counts the
    /// pages.
    page_axis: Option<usize>,
    fetched: Option<Fetched>,
}

/// The entries that a window has loaded for the running thread.
#[derive(Clone)]
struct Fetched {
    /// The window's first coordinate along the indexed axis, and its distribution.
    start: Index,
    distribution: Distribution,
    /// One for each register.
    entries: Vec<Index>,
}

#[cube]
impl View {
    /// The view whose row `n` is row `indices[n]` of this one. It has a row for each index. Loads
    /// from it gather, and stores to it scatter.
    ///
    /// `indices` must be an input of integers: a vector, or one [`row`](Self::row) of a matrix. An
    /// index out of range, such as -1, loads zeros and stores nothing. A launch must not store to
    /// the same row through two indices, unless it uses [`store_add`](crate::Window::store_add).
    pub fn indexed(&self, indices: &View) -> View {
        intrinsic!(|scope| self.looked_up(scope, indices, None))
    }

    /// A view whose rows are those of the pages that `table` lists, in order. Each page is one
    /// matrix of this view along the batch axis `axis`. The result does not have that axis.
    ///
    /// `table` follows the same rules as the indices of [`indexed`](Self::indexed). Cut the result
    /// with [`until`](Self::until), so that the unused rows of the last page are never read.
    pub fn paged(&self, #[comptime] axis: usize, table: &View) -> View {
        intrinsic!(|scope| {
            let page = self.__expand_pick_method(scope, axis, 0.into());
            let page_axis = self.selection.picked.len();
            match page.selection.picked.len() > page_axis {
                true => page.looked_up(scope, table, Some(page_axis)),
                false => page,
            }
        })
    }
}

impl ViewExpand {
    fn looked_up(&self, scope: &Scope, indices: &ViewExpand, page_axis: Option<usize>) -> Self {
        let (emitter, mut view) = (Emitter::new(scope), self.clone());
        if let Some(reason) = indices
            .why_not_indices(&emitter)
            .or_else(|| self.why_not_indexed())
        {
            refuse(scope, reason);
            return view;
        }
        let lookup = Lookup {
            indices: indices.clone(),
            rows: Slice {
                first: self.unsliced(&emitter, Axis::Rows, 0.into()),
                length: self.length(&emitter, self.number_of(Axis::Rows)),
            },
            page_axis,
            fetched: None,
        };
        // More rows than this would wrap around.
        let most = lookup.split(&emitter, (least_negative(scope) - 1).into()).0;
        let count = emitter.min(indices.matrix_lengths(&emitter)[1], most);
        let length = emitter.mul(count, lookup.page());
        length.note_non_negative(scope, None);
        view.selection.slices[0] = Some(Slice {
            first: 0.into(),
            length,
        });
        view.selection.lookup = Some((Axis::Rows, Rc::new(lookup)));
        view
    }

    /// The reason, if any, why this view cannot be the indices or the page table of another tensor.
    pub(super) fn why_not_indices(&self, emitter: &Emitter<'_>) -> Option<String> {
        let has_batch = self.strided.rank() > 2 + self.selection.picked.len();
        Some(if !self.format.is_integer() {
            format!(
                "indices must be integers, but this view of them holds {}; write \
                 `data.indexed(&indices)`, with a tensor of an integer format",
                self.format
            )
        } else if self.format.is_packed() {
            format!(
                "indices cannot be {}; convert them to i32 first",
                self.format
            )
        } else if self.writable || self.memory.lds_place().is_some() {
            "indices must not change while the kernel runs, so they cannot lie in an output or in \
             LDS; bind them with `Plan::input`"
                .into()
        } else if has_batch || self.matrix_lengths(emitter)[0].facts().max > 1 {
            "indices must be one row, but this view of them may have more; pass a tensor of rank 1, \
             or choose a row with `pick` and `row`"
                .into()
        } else {
            return None;
        })
    }

    fn why_not_indexed(&self) -> Option<String> {
        Some(if self.memory.lds_place().is_some() {
            "a view of LDS cannot be indexed; index the view of global memory that you copy from or to"
                .into()
        } else if self.is_indexed() {
            "this view is indexed already; index its indices instead, as in \
             `data.indexed(&first.transposed().indexed(&second).transposed())`"
                .into()
        } else {
            return None;
        })
    }

    /// Entry `number` of a row of indices, or -1 if there is none.
    pub(super) fn entry(&self, emitter: &Emitter<'_>, number: Index) -> Index {
        self.coordinate_at(emitter, &self.index_of_entry(number))
    }

    fn index_of_entry(&self, number: Index) -> Vec<Index> {
        [&self.selection.picked[..], &[0.into(), number]].concat()
    }

    pub(in crate::algebra) fn is_indexed(&self) -> bool {
        self.selection.lookup.is_some()
    }

    /// The indexed axis and its lookup, if it has one.
    pub(super) fn lookup(&self) -> Option<(Axis, &Lookup)> {
        let (axis, lookup) = self.selection.lookup.as_ref()?;
        Some((*axis, lookup))
    }

    pub(super) fn lookup_along(&self, axis: Axis) -> Option<&Lookup> {
        self.lookup().filter(|it| it.0 == axis).map(|it| it.1)
    }

    /// Converts an `index` of the indexed view to an index of the descriptor, using its `entry` of
    /// the index tensor. Returns whether that entry is in range.
    pub(super) fn follow(
        &self,
        emitter: &Emitter<'_>,
        index: &mut [Index],
        entry: Index,
    ) -> Condition {
        let (axis, lookup) = self.lookup().expect("only an indexed view has entries");
        let axis = self.number_of(axis);
        let (row, count) = match lookup.page_axis {
            Some(page_axis) => {
                index[page_axis] = entry;
                let row = lookup.split(emitter, index[axis]).1;
                (row, self.length(emitter, page_axis))
            }
            None => (entry, lookup.rows.length),
        };
        index[axis] = emitter.add(lookup.rows.first, row);
        emitter.less(entry, count)
    }

    /// For each register of a tile at `origin`, the number of its entry of the indices.
    fn entry_numbers(
        &self,
        emitter: &Emitter<'_>,
        origin: &[Index],
        placement: &Placement,
    ) -> Option<Vec<Index>> {
        let (axis, lookup) = self.lookup()?;
        let start = self.unsliced(emitter, axis, origin[self.number_of(axis)]);
        let number = |register| {
            let row = emitter.add(start, placement.position(register)[axis.index()]);
            lookup.split(emitter, row).0
        };
        Some(Vec::from_iter(
            (0..placement.distribution.registers()).map(number),
        ))
    }

    /// For each register of a tile at `origin`, the offset of its entry in the buffer of the
    /// indices.
    pub(super) fn entry_offsets(
        &self,
        emitter: &Emitter<'_>,
        origin: &[Index],
        placement: &Placement,
    ) -> Option<Vec<Index>> {
        let (lookup, numbers) = (
            self.lookup()?.1,
            self.entry_numbers(emitter, origin, placement)?,
        );
        let offset = |number| lookup.indices.locate(emitter, &lookup.index_of(number)).0;
        Some(numbers.into_iter().map(offset).collect())
    }

    /// For each register of a tile at `origin`, its entry of the indices. Each entry is loaded
    /// once, or not at all if a window has already [fetched](Self::fetching) it.
    pub(super) fn entries(
        &self,
        emitter: &Emitter<'_>,
        origin: &[Index],
        placement: &Placement,
    ) -> Option<Vec<Index>> {
        let (axis, lookup) = self.lookup()?;
        let wanted = (origin[self.number_of(axis)], placement.distribution);
        if let Some(fetched) = &lookup.fetched
            && (fetched.start, fetched.distribution) == wanted
        {
            return Some(fetched.entries.clone());
        }
        let mut loaded: Vec<(Index, Index)> = Vec::new();
        let entry = |number| {
            let earlier = loaded.iter().find(|it| it.0 == number).map(|it| it.1);
            earlier.unwrap_or_else(|| {
                loaded.push((number, lookup.load(emitter, number)));
                loaded[loaded.len() - 1].1
            })
        };
        let numbers = self.entry_numbers(emitter, origin, placement)?;
        Some(numbers.into_iter().map(entry).collect())
    }

    /// The view for a window to keep. If `tile` gives a distribution and an origin, the view caches
    /// that tile's entries. The window can then move along its rows without loading the entries
    /// again.
    pub(in crate::algebra) fn fetching(
        &self,
        emitter: &Emitter<'_>,
        tile: Option<(&[Index], Distribution)>,
    ) -> Self {
        let mut view = self.clone();
        if let Some((axis, lookup)) = &mut view.selection.lookup {
            Rc::make_mut(lookup).fetched = tile.and_then(|(origin, distribution)| {
                let placement = Placement::new(emitter, distribution);
                Some(Fetched {
                    start: origin[self.number_of(*axis)],
                    distribution,
                    entries: self.entries(emitter, origin, &placement)?,
                })
            });
        }
        view
    }
}

impl Lookup {
    /// The rows that one entry stands for.
    fn page(&self) -> Index {
        self.page_axis.map_or(1.into(), |_| self.rows.length)
    }

    /// A power of two that divides the rows in a page.
    pub fn page_alignment(&self) -> usize {
        self.page().alignment()
    }

    /// The number of the entry for a `row` of the indexed view, and the row within its page.
    pub fn split(&self, emitter: &Emitter<'_>, row: Index) -> (Index, Index) {
        let page = self.page();
        if let Some(page) = page.known() {
            return (emitter.div(row, page.max(1)), emitter.rem(row, page.max(1)));
        }
        let [row_value, divisor] = [row, emitter.max(page, 1.into())].map(|it| emitter.value(it));
        let number = emitter.binary(UDivOp::new, row_value, divisor);
        let number = Index::variable(number, Facts::multiple_of(1));
        (number, emitter.sub(row, emitter.mul(number, page)))
    }

    /// Entry `number`, or -1 if there is none.
    pub fn load(&self, emitter: &Emitter<'_>, number: Index) -> Index {
        self.indices.entry(emitter, number)
    }

    fn index_of(&self, number: Index) -> Vec<Index> {
        self.indices.index_of_entry(number)
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        let key = |it: &Self| (it.rows, it.page_axis, it.index_of(0.into()));
        self.indices.is_same_as(&other.indices) && key(self) == key(other)
    }
}
