//! Origins: where a window starts.

use cubecl::prelude::*;

use super::{emitter::Emitter, index::Index};

kernel_type! {
    /// The index of a window's first element. [`Grid::origin`](crate::Grid::origin) gives the one
    /// that belongs to the running workgroup.
    ///
    /// It counts from the last axis: a view with more axes starts the others at 0, and a view with
    /// fewer is shared by the whole batch.
    Origin => OriginExpand {
        /// Two or more, ending with the row and the column.
        pub(crate) coordinates: Vec<Index>,
        /// The rows and the columns to the next tile, where a grid's tiles overlap.
        pub(crate) steps: [Option<usize>; 2],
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

    /// In matrix `number` of a batch: with one more coordinate in front.
    pub fn in_batch(&self, number: usize) -> Origin {
        intrinsic!(|scope| {
            let mut origin = self.clone();
            origin.coordinates.insert(0, Index::of(scope, number));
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
        intrinsic!(|_| OriginExpand {
            steps: [self.steps[1], self.steps[0]],
            ..self.replaced([self.corner()[1], self.corner()[0]])
        })
    }

    /// The same place in a tensor that has one element for each block of `rows` by `columns`.
    pub fn per_block(&self, #[comptime] rows: usize, #[comptime] columns: usize) -> Origin {
        intrinsic!(|scope| {
            let (emitter, [row, column]) = (Emitter::new(scope), self.corner());
            self.replaced([emitter.div(row, rows), emitter.div(column, columns)])
        })
    }
}

impl OriginExpand {
    pub(crate) fn zero() -> Self {
        OriginExpand {
            coordinates: vec![0.into(); 2],
            steps: [None; 2],
        }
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
            steps: [None; 2],
        }
    }

    /// With exactly `rank` coordinates.
    pub(crate) fn of_rank(&self, rank: usize) -> Self {
        let padded = self
            .coordinates
            .iter()
            .rev()
            .copied()
            .chain(std::iter::repeat(0.into()));
        let mut coordinates: Vec<_> = padded.take(rank).collect();
        coordinates.reverse();
        OriginExpand {
            coordinates,
            steps: self.steps,
        }
    }
}
