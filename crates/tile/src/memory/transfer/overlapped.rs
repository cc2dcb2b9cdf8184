//! Stores of tiles that overlap their neighbours, in which each element has one owner.
//!
//! A tile owns its first `step` rows and columns. But along a row that is off alignment, the
//! boundary moves on to the next multiple of the overlap in memory, so no sector has two writers:
//!
//! ```text
//! tile 0     |. 0 0 0 0 0 0 0 0 0 0 . |
//! tile 1                     |. . . 1 1 1 1 1 1 1 1 . |
//! sectors  |       |       |       |       |       |       |
//! ```

use pliron::value::Value;

use super::Transfer;
use crate::algebra::{
    emit::{
        emitter::{Condition, Emitter},
        index::Index,
    },
    memory::edge::Edge,
};

/// The bytes of a row that a tile owns.
#[derive(Clone, Copy)]
pub(super) struct Share {
    /// They begin at a multiple of `unit` in memory, and there are `step` of them.
    unit: usize,
    step: usize,
    /// The first tile owns what comes before that too.
    pub is_first: Condition,
}

impl Share {
    /// Whether it has the chunk that lies `start` bytes into a tile's row, which is at `row`.
    /// A chunk that begins before the row has a start that wraps.
    pub fn has(self, emitter: &Emitter<'_>, row: Index, start: Index) -> Condition {
        let skipped = emitter.and(emitter.sub(0.into(), row), self.unit - 1);
        let first = emitter.select_index(self.is_first, 0.into(), skipped);
        let count = emitter.sub(skipped.plus(self.step), first);
        emitter.less(emitter.sub(start, first), count)
    }
}

/// What a tile of an overlapping grid owns along one axis.
#[derive(Clone, Copy)]
pub(in crate::algebra) struct Ownership {
    /// The elements from this tile to the next.
    pub step: usize,
    /// The tile's coordinate, if the grid's first tile lies at 0.
    pub start: Option<Index>,
}

impl Transfer {
    /// Stores what the tile owns.
    pub fn store_owned(
        mut self,
        emitter: &Emitter<'_>,
        owned: [Option<Ownership>; 2],
        tile: &[Value],
    ) {
        if let Some(pairs) = self.pairs.take()
            && let Some(owned) = pairs.owned(emitter, owned)
        {
            return pairs.store(emitter, owned, tile);
        }
        let along = owned[self.axis.index()].filter(|_| !self.view.format.is_packed());
        self.share = along.and_then(|it| self.share_of_row(emitter, it));
        self.keep_to_owned(emitter, owned);
        self.store(emitter, tile);
    }

    /// Moves its edges in to what the tile owns, except along a row that has a [`Share`].
    pub(super) fn keep_to_owned(&mut self, emitter: &Emitter<'_>, owned: [Option<Ownership>; 2]) {
        let shape = self.placement.distribution.shape();
        for (axis, owned) in owned.into_iter().enumerate() {
            let is_shared = self.share.is_some() && axis == self.axis.index();
            let owned = owned.filter(|it| it.step < shape[axis] && !is_shared);
            let owned = owned.map(|it| Edge::until(it.step.into()));
            self.edges[axis] = Edge::intersection(emitter, self.edges[axis], owned);
        }
    }

    /// There is one if the store realigns, and one wave holds each row of the tile.
    fn share_of_row(&self, emitter: &Emitter<'_>, owned: Ownership) -> Option<Share> {
        let (start, step) = (owned.start?, owned.step * self.size);
        let length = self.placement.distribution.shape()[self.axis.index()] * self.size;
        let (unit, lanes) = (length.checked_sub(step)?, self.realigning_lanes()?.0.size);
        let suits = unit.is_power_of_two() && unit >= self.widest && step.is_multiple_of(unit);
        (suits && lanes * self.run_bytes() == length).then(|| Share {
            unit,
            step,
            is_first: emitter.less(start, 1.into()),
        })
    }
}
