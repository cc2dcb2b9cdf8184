//! Windows: a tile-shaped part of a view, which loads, stores and moves.

use cubecl::prelude::*;

use super::{
    agreement,
    emitter::Emitter,
    index::Index,
    origin::OriginExpand,
    tile::{Tile, TileExpand},
    transfer::Transfer,
    view::ViewExpand,
};
use crate::{Axis, Distribution, Format, Overflow};

kernel_type! {
    /// A tile-shaped part of a [`View`](crate::View), spread over the workgroup by a
    /// [`Distribution`].
    ///
    /// A window may hang over the view's edges, or lie wholly outside: it touches no memory there.
    /// It picks the widest safe access by itself. All lanes of a wave must reach a store together,
    /// since they pass bytes to each other where rows are not aligned.
    Window => WindowExpand {
        pub(super) view: ViewExpand,
        pub(super) distribution: Distribution,
        origin: OriginExpand,
    }
}

#[cube]
impl Window {
    /// Its elements, in the view's format. Those outside the view are zero, and reductions skip
    /// them.
    pub fn load(&self) -> Tile {
        intrinsic!(|scope| self.load(scope, self.distribution))
    }

    /// Its elements, converted to `format`.
    pub fn load_as(&self, #[comptime] format: Format) -> Tile {
        intrinsic!(|scope| {
            self.load(scope, self.distribution)
                .converted(scope, format, Overflow::default())
        })
    }

    /// The tile whose element (row, column) lies at (column, row) from the window's origin.
    pub fn load_transposed(&self) -> Tile {
        intrinsic!(|scope| {
            self.load(scope, self.distribution.transposed())
                .__expand_transposed_method(scope)
        })
    }

    /// Stores a tile of the window's distribution, converted to the view's format.
    pub fn store(&self, tile: &Tile) {
        intrinsic!(|scope| self.store(scope, tile))
    }

    /// Raises each element of an f32 view to the magnitude of the tile's, atomically, so that many
    /// workgroups can share one amax. NaN is the greatest. The view must hold no negative number.
    pub fn store_max(&self, tile: &Tile) {
        intrinsic!(|scope| {
            if let Some(tile) = self.storable(scope, tile) {
                let emitter = Emitter::new(scope);
                self.transfer(&emitter).store_max(&emitter, &tile.words);
            }
        })
    }

    /// Moves down and across by whole tiles.
    pub fn step(&mut self, down: usize, across: usize) {
        intrinsic!(|scope| {
            let (emitter, shape) = (Emitter::new(scope), self.distribution.shape());
            for (axis, tiles) in [down, across].into_iter().enumerate() {
                let cell = self.origin.corner()[axis];
                let distance = emitter.mul(Index::of(scope, tiles), shape[axis].into());
                cell.assign(
                    scope,
                    emitter.value(emitter.add(cell.read(scope), distance)),
                );
            }
        })
    }

    /// How many tiles cover the view along `axis` from here on, this one and a ragged last one
    /// included. It is the length of a loop that [steps](Self::step) to the edge.
    pub fn steps(&self, #[comptime] axis: Axis) -> usize {
        intrinsic!(|scope| {
            let (emitter, tile) = (Emitter::new(scope), self.distribution.shape()[axis.index()]);
            let length = Index::of(scope, self.view.__expand_length_method(scope, axis));
            let start = self.origin.corner()[axis.index()].read(scope);
            let left = emitter.saturating_sub(length, start);
            emitter.expand(emitter.div(left.plus(tile - 1), tile))
        })
    }

    /// The window that lies `rows` and `columns` elements further on.
    pub fn moved(&self, rows: usize, columns: usize) -> Window {
        intrinsic!(|scope| {
            let (emitter, corner) = (Emitter::new(scope), self.origin.corner());
            let by = [rows, columns].map(|number| Index::of(scope, number));
            let corner = [0, 1].map(|axis| emitter.add(corner[axis].read(scope), by[axis]));
            // Along an axis that it moves on, it is not one of a grid's overlapping tiles.
            let steps =
                [0, 1].map(|axis| self.origin.steps[axis].filter(|_| by[axis].known() == Some(0)));
            WindowExpand {
                origin: OriginExpand {
                    steps,
                    ..self.origin.replaced(corner)
                },
                ..self.clone()
            }
        })
    }

    /// Gives `tile` this window's edges, so that reductions skip what lies outside the view. A
    /// tile needs this after a trip through LDS, or if it was computed and not loaded.
    pub fn mask(&self, tile: &Tile) -> Tile {
        intrinsic!(|scope| {
            let (emitter, shape) = (Emitter::new(scope), tile.distribution.shape());
            let edges = self.view.edges(&emitter, &self.index(scope), shape);
            TileExpand {
                edges,
                ..tile.read(scope)
            }
        })
    }
}

impl WindowExpand {
    pub(crate) fn new(
        scope: &Scope,
        view: &ViewExpand,
        distribution: Distribution,
        origin: &OriginExpand,
    ) -> Self {
        agreement::check_workgroup(scope, distribution.workgroup());
        let origin = origin.of_rank(view.strided.rank());
        WindowExpand {
            view: view.clone(),
            distribution,
            origin,
        }
    }

    fn index(&self, scope: &Scope) -> Vec<Index> {
        self.origin
            .coordinates
            .iter()
            .map(|coordinate| coordinate.read(scope))
            .collect()
    }

    pub(super) fn transfer(&self, emitter: &Emitter<'_>) -> Transfer {
        Transfer::new(
            emitter,
            &self.view,
            &self.index(emitter.scope),
            self.distribution,
        )
    }

    fn load(&self, scope: &Scope, distribution: Distribution) -> TileExpand {
        let emitter = Emitter::new(scope);
        let index = self.index(scope);
        let (words, edges) =
            match Transfer::load_matrices(&emitter, &self.view, &index, distribution) {
                Some(words) => (words, [None; 2]),
                None => {
                    let transfer = Transfer::new(&emitter, &self.view, &index, distribution);
                    (transfer.load(&emitter), transfer.edges)
                }
            };
        TileExpand {
            distribution,
            format: self.view.format,
            words,
            edges,
        }
    }

    fn store(&self, scope: &Scope, tile: &TileExpand) {
        if let Some(tile) = self.storable(scope, tile) {
            let emitter = Emitter::new(scope);
            self.transfer(&emitter)
                .store_owned(&emitter, &self.origin, &tile.words);
        }
    }

    /// The tile in the view's format, unless it cannot be stored here.
    fn storable(&self, scope: &Scope, tile: &TileExpand) -> Option<TileExpand> {
        if !self.view.writable {
            scope.push_error("a kernel stores to an input; bind it with `Plan::output`");
            return None;
        }
        if tile.distribution != self.distribution {
            scope.push_error(format!(
                "a tile held as {} is stored through a window of {}; pass it through LDS first",
                tile.distribution, self.distribution
            ));
            return None;
        }
        Some(tile.converted(scope, self.view.format, Overflow::default()))
    }
}

/// Steps are whole tiles, so what is known of the alignment holds wherever the window goes.
impl IntoMut for WindowExpand {
    fn into_mut(self, scope: &Scope) -> Self {
        let (emitter, shape) = (Emitter::new(scope), self.distribution.shape());
        let corner = [0, 1].map(|axis| {
            let start = self.origin.corner()[axis].read(scope);
            let alignment = start.alignment().min(1 << shape[axis].trailing_zeros());
            Index::mutable(scope, emitter.value(start), alignment)
        });
        WindowExpand {
            origin: OriginExpand {
                steps: self.origin.steps,
                ..self.origin.replaced(corner)
            },
            ..self
        }
    }
}
