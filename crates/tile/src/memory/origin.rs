//! Origins: where a window starts.

use cubecl::prelude::*;

use super::notes::Notes;
use crate::algebra::{
    arch::build::{PerKernel, refuse},
    arch::kernel_type,
    emit::{emitter::Emitter, index::Index},
};

kernel_type! {
    /// The index of a window's first element. [`Grid::origin`](crate::Grid::origin) gives the one
    /// that belongs to the running workgroup.
    ///
    /// It counts from the last axis: a view with more axes starts the others at 0, and a view with
    /// fewer is shared by the whole batch. The row and the column may be negative, as in
    /// `origin.row() - 1` on the first tile.
    Origin => OriginExpand {
        /// Two or more, ending with the row and the column.
        coordinates: Vec<Index>,
        /// How many of the first coordinates `in_batch` added.
        added: usize,
    }
}

impl IntoMut for OriginExpand {
    fn into_mut(self, _: &Scope) -> Self {
        self
    }
}

#[cube]
impl Origin {
    /// At a row and a column. Write a column such as `step * 64` as that product, and the window
    /// knows its alignment.
    pub fn at(row: usize, column: usize) -> Origin {
        intrinsic!(|scope| OriginExpand::zero().__expand_with_method(scope, row, column))
    }

    /// At another row and column of the same batch.
    pub fn with(&self, row: usize, column: usize) -> Origin {
        intrinsic!(|scope| self.replaced([row, column].map(|number| Index::of(scope, number))))
    }

    /// In matrix `number` of a batch: with one more coordinate in front. Some view of the kernel
    /// must have that axis. A grid over a batch has its own batch coordinates already.
    pub fn in_batch(&self, number: usize) -> Origin {
        intrinsic!(|scope| {
            let mut origin = self.clone();
            origin.coordinates.insert(0, Index::of(scope, number));
            origin.added += 1;
            origin
        })
    }

    /// Its row.
    pub fn row(&self) -> usize {
        intrinsic!(|scope| Emitter::new(scope).expand(self.corner()[0]))
    }

    /// Its column.
    pub fn column(&self) -> usize {
        intrinsic!(|scope| Emitter::new(scope).expand(self.corner()[1]))
    }

    /// With the row and the column swapped.
    pub fn transposed(&self) -> Origin {
        intrinsic!(|_| self.replaced([self.corner()[1], self.corner()[0]]))
    }

    /// The same place in a tensor that has one element for each block of `rows` by `columns`.
    pub fn per_block(&self, #[comptime] rows: usize, #[comptime] columns: usize) -> Origin {
        intrinsic!(|scope| {
            if rows == 0 || columns == 0 {
                refuse(
                    scope,
                    format!("`per_block` was given an empty block of {rows} x {columns}"),
                );
                return self.clone();
            }
            let emitter = Emitter::new(scope);
            let divided = |axis: usize| {
                let (start, block) = (self.corner()[axis], [rows, columns][axis]);
                let number = emitter.floor_div(start, block, emitter.is_negative(start));
                if let Some(spacing) = start.spacing(scope).filter(|_| start.is_on_grid(scope)) {
                    number.note_non_negative(scope, spacing.per_block(scope, block));
                }
                number
            };
            self.replaced([0, 1].map(divided))
        })
    }
}

impl OriginExpand {
    /// From two or more `coordinates`.
    pub(crate) fn new(coordinates: Vec<Index>) -> Self {
        OriginExpand {
            coordinates,
            added: 0,
        }
    }

    pub(crate) fn zero() -> Self {
        Self::new(vec![0.into(); 2])
    }

    pub(crate) fn corner(&self) -> [Index; 2] {
        *self
            .coordinates
            .last_chunk()
            .expect("an origin has a row and a column")
    }

    pub(crate) fn replaced(&self, corner: [Index; 2]) -> Self {
        let batch = &self.coordinates[..self.coordinates.len() - 2];
        OriginExpand {
            coordinates: [batch, &corner].concat(),
            ..*self
        }
    }

    /// Its coordinates before the row, for a view of `rank` axes.
    pub(crate) fn batch(&self, scope: &Scope, rank: usize) -> Vec<Index> {
        let own = self.coordinates.len();
        let greatest = Notes::with(scope, |notes| notes.greatest_rank);
        if self.added > 0 && own > greatest {
            refuse(
                scope,
                format!(
                    "`in_batch` made an origin of {own} coordinates, but no view has more than \
                     {greatest} axes, so the number would be ignored; to choose the matrix \
                     yourself, start from `Origin::at(origin.row(), origin.column())`"
                ),
            );
        }
        let missing = vec![0.into(); rank.saturating_sub(own)];
        [
            &missing,
            &self.coordinates[own.saturating_sub(rank)..own - 2],
        ]
        .concat()
    }
}
