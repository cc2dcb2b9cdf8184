//! Origins: where a window starts.

use cubecl::prelude::*;

use super::notes::Notes;
use crate::algebra::{
    arch::build::{PerKernel, refuse},
    emit::{
        emitter::Emitter,
        index::Index,
        variable::{Conflict, Variable},
    },
};

kernel_type! {
    /// The position of a window's first element. [`Grid::origin`](crate::Grid::origin) gives the
    /// origin of the running workgroup's tile.
    ///
    /// An origin has a row, a column, and any number of batch coordinates before them. A window
    /// matches the coordinates with its view's axes from the last axis backwards. If the view has
    /// more axes, the extra axes start at 0. If the view has fewer, the whole batch shares the
    /// view. The row and the column may be negative, as `origin.row() - 1` is on the first tile.
    ///
    /// An origin is a value: you can assign it in a loop, choose it with `if`, and keep it in a
    /// struct.
    Origin => OriginExpand {
        /// Two or more, ending with the row and the column.
        coordinates: Variable,
        /// For each coordinate, a power of two that divides every value that it has been given.
        alignments: Vec<usize>,
        /// How many of the first coordinates `in_batch` added.
        added: usize,
        /// Whether it comes from a `let mut` origin. A loop reads such an origin before its next
        /// value is known, so the real alignment is often better than the known one.
        pub(super) is_from_variable: bool,
    }
}

#[cube]
impl Origin {
    /// The origin at `row` and `column`. If you write a coordinate as a product such as
    /// `step * 64`, the window knows its alignment.
    pub fn at(row: usize, column: usize) -> Origin {
        intrinsic!(|scope| OriginExpand::zero(scope).__expand_with_method(scope, row, column))
    }

    /// The origin at another row and column, with the same batch coordinates.
    pub fn with(&self, row: usize, column: usize) -> Origin {
        intrinsic!(|scope| {
            let corner = [row, column].map(|number| Index::coordinate(scope, number));
            self.replaced(scope, corner)
        })
    }

    /// The origin with `number` as a new first batch coordinate. At least one view of the kernel
    /// must have that many axes. The origin of a grid over a batch has its batch coordinates
    /// already.
    pub fn in_batch(&self, number: usize) -> Origin {
        intrinsic!(|scope| {
            let number = Index::coordinate(scope, number);
            OriginExpand {
                added: self.added + 1,
                ..self.edited(scope, |coordinates| coordinates.insert(0, number))
            }
        })
    }

    /// Its coordinate on a batch axis. The axes are numbered from the first, so on a grid over
    /// `[sequences, heads, rows, columns]`, `batch(1)` is the head.
    pub fn batch(&self, #[comptime] axis: usize) -> usize {
        intrinsic!(|scope| {
            let axis = batch_axis(scope, "origin", axis, self.alignments.len());
            let coordinate = axis.map_or(0.into(), |axis| self.coordinates(scope)[axis]);
            coordinate.give(scope)
        })
    }

    /// The origin with its coordinate on the batch axis `axis` replaced by `number`, for example by
    /// the key head that belongs to a query head. If `number` is out of range for a view, such as
    /// -1, that view's window loads zeros and stores nothing.
    pub fn with_batch(&self, #[comptime] axis: usize, number: usize) -> Origin {
        intrinsic!(|scope| {
            let number = Index::coordinate(scope, number);
            let axis = batch_axis(scope, "origin", axis, self.alignments.len());
            self.edited(scope, |coordinates| {
                if let Some(axis) = axis {
                    coordinates[axis] = number;
                }
            })
        })
    }

    /// Its row.
    pub fn row(&self) -> usize {
        intrinsic!(|scope| self.corner(scope)[0].give(scope))
    }

    /// Its column.
    pub fn column(&self) -> usize {
        intrinsic!(|scope| self.corner(scope)[1].give(scope))
    }

    /// With the row and the column swapped.
    pub fn transposed(&self) -> Origin {
        intrinsic!(|scope| {
            let [row, column] = self.corner(scope);
            self.replaced(scope, [column, row])
        })
    }

    /// The same place in a tensor that has one element for each block of `rows` by `columns`.
    pub fn per_block(&self, #[comptime] rows: usize, #[comptime] columns: usize) -> Origin {
        intrinsic!(|scope| {
            if rows == 0 || columns == 0 {
                refuse(
                    scope,
                    format!("`per_block` was given an empty block of {rows} x {columns}"),
                );
                return self.__expand_clone_method(scope);
            }
            let (emitter, corner) = (Emitter::new(scope), self.corner(scope));
            let divided = |axis: usize| {
                let (start, block) = (corner[axis], [rows, columns][axis]);
                let number = emitter.floor_div(start, block, emitter.is_negative(start));
                if let Some(spacing) = start.spacing(scope).filter(|_| start.is_on_grid(scope)) {
                    number.note_non_negative(scope, spacing.per_block(scope, block));
                }
                number
            };
            self.replaced(scope, [0, 1].map(divided))
        })
    }
}

/// Returns `axis` if a view or an origin of `rank` axes has that batch axis. Otherwise it rejects
/// the kernel.
pub(super) fn batch_axis(scope: &Scope, owner: &str, axis: usize, rank: usize) -> Option<usize> {
    let count = rank - 2;
    if axis >= count {
        refuse(
            scope,
            format!(
                "the {owner} has no batch axis {axis}; it has {count} before its rows and columns, \
                 and they are numbered from 0"
            ),
        );
    }
    (axis < count).then_some(axis)
}

impl OriginExpand {
    /// From two or more `coordinates`.
    pub(in crate::algebra) fn new(scope: &Scope, coordinates: Vec<Index>) -> Self {
        OriginExpand {
            alignments: coordinates.iter().map(|it| it.alignment()).collect(),
            coordinates: Variable::new(scope, coordinates, None),
            added: 0,
            is_from_variable: false,
        }
    }

    pub(in crate::algebra) fn zero(scope: &Scope) -> Self {
        Self::new(scope, vec![0.into(); 2])
    }

    /// What `clone` does in a kernel: the new origin stays as it is when this one is assigned.
    #[doc(hidden)]
    pub fn __expand_clone_method(&self, scope: &Scope) -> Self {
        self.edited(scope, |_| {})
    }

    fn coordinates(&self, scope: &Scope) -> Vec<Index> {
        let mut coordinates = self.coordinates.read(scope);
        // Outside all the loops that assign it, every value that it can have is known.
        if self.coordinates.is_at_home(scope) {
            for (coordinate, &alignment) in coordinates.iter_mut().zip(&self.alignments) {
                *coordinate = coordinate.aligned_to(alignment);
            }
        }
        coordinates
    }

    fn edited(&self, scope: &Scope, edit: impl FnOnce(&mut Vec<Index>)) -> Self {
        let mut coordinates = self.coordinates(scope);
        edit(&mut coordinates);
        OriginExpand {
            added: self.added,
            is_from_variable: self.is_from_variable,
            ..Self::new(scope, coordinates)
        }
    }

    pub(in crate::algebra) fn corner(&self, scope: &Scope) -> [Index; 2] {
        *self
            .coordinates(scope)
            .last_chunk()
            .expect("an origin has a row and a column")
    }

    pub(in crate::algebra) fn replaced(&self, scope: &Scope, corner: [Index; 2]) -> Self {
        self.edited(scope, |coordinates| {
            let row = coordinates.len() - 2;
            coordinates[row..].copy_from_slice(&corner);
        })
    }

    /// Its coordinates before the row, for a view of `rank` axes.
    pub(super) fn batch_coordinates(&self, scope: &Scope, rank: usize) -> Vec<Index> {
        let own = self.alignments.len();
        let greatest = Notes::with(scope, |notes| notes.greatest_rank);
        if self.added > 0 && own > greatest {
            refuse(
                scope,
                format!(
                    "`in_batch` made an origin of {own} coordinates, but no view has more than \
                     {greatest} axes, so the number would be ignored; to choose the matrix \
                     yourself, use `with_batch`"
                ),
            );
        }
        let missing = vec![0.into(); rank.saturating_sub(own)];
        let coordinates = self.coordinates(scope);
        [&missing, &coordinates[own.saturating_sub(rank)..own - 2]].concat()
    }

    /// Assigns from inside a loop or a branch.
    fn overwrite(&mut self, scope: &Scope, new: Vec<Index>) -> Result<(), String> {
        let (own, given) = (self.alignments.len() - 2, new.len() - 2);
        if own != given {
            return Err(format!(
                "a loop or a branch assigns an origin with {given} batch coordinates to one with \
                 {own}; make one from the other, with `with` or `with_batch`"
            ));
        }
        if are_on_overlapping_grid(scope, &[self.coordinates.defined(), new.clone()].concat()) {
            return Err(
                "a loop or a branch changes an origin on a grid whose tiles overlap, so its \
                 windows could not tell which elements to store; step a window instead"
                    .to_owned(),
            );
        }
        for (alignment, coordinate) in self.alignments.iter_mut().zip(&new) {
            *alignment = coordinate.alignment().min(*alignment);
        }
        match self.coordinates.allow(scope, &self.alignments) {
            Ok(()) => {
                self.coordinates.write(scope, new);
                Ok(())
            }
            Err(Conflict::Shared) => Err(Conflict::shared("window origin")),
            Err(Conflict::AlreadyRead) => Err(
                "a loop uses an origin and then assigns it, but the origin did not come from a \
                 `let mut` binding; bind it with `let mut`, and then move it into the sequence or \
                 the call"
                    .to_owned(),
            ),
        }
    }
}

fn are_on_overlapping_grid(scope: &Scope, coordinates: &[Index]) -> bool {
    coordinates
        .iter()
        .any(|it| it.is_on_overlapping_grid(scope))
}

impl IntoMut for OriginExpand {
    fn into_mut(self, scope: &Scope) -> Self {
        let (this, coordinates) = (self.__expand_clone_method(scope), self.coordinates(scope));
        // No loop may change an origin on an overlapping grid, and its windows must be able to
        // trace its coordinates to the grid.
        if are_on_overlapping_grid(scope, &coordinates) {
            return this;
        }
        let unaligned = vec![1; coordinates.len()];
        OriginExpand {
            coordinates: Variable::new(scope, coordinates, Some(unaligned)),
            is_from_variable: true,
            ..this
        }
    }
}

impl Assign for OriginExpand {
    fn __expand_assign_method(&mut self, scope: &Scope, value: Self) {
        if self.coordinates.is_at_home(scope) {
            *self = value.into_mut(scope);
            return;
        }
        self.added = self.added.max(value.added);
        self.is_from_variable |= value.is_from_variable;
        let coordinates = value.coordinates(scope);
        drop(value);
        if let Err(reason) = self.overwrite(scope, coordinates) {
            refuse(scope, reason);
        }
    }
}

impl RuntimeAssign for OriginExpand {
    fn init_mut(&self, scope: &Scope) -> Self {
        Self::new(scope, vec![0.into(); self.alignments.len()])
    }
}
