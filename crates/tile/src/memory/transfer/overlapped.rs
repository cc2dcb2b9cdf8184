//! Stores of tiles that overlap their neighbours. Each element is owned, and stored, by exactly one
//! tile.
//!
//! Normally a tile owns its first `step` rows and columns. In an unaligned row, the boundary
//! between two tiles moves forward to the next address that is a multiple of the overlap's size.
//! That way, no memory sector is written by two tiles:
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
    /// The owned bytes start at an address that is a multiple of `unit`, and there are `step` of
    /// them.
    unit: usize,
    step: usize,
    /// Whether this is the first tile of the row, which also owns the bytes before that address.
    pub is_first: Condition,
}

impl Share {
    /// Whether the tile owns the chunk that is `start` bytes into the tile's row, where `row` is
    /// the address of that row. For a chunk that begins before the row, `start` is negative and
    /// wraps around.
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
    /// The distance from this tile to the next, in elements.
    pub step: usize,
    /// The coordinate at which the tile starts. It is `None` unless the grid's first tile starts at
    /// 0.
    pub start: Option<Index>,
}

impl Transfer {
    /// Stores only the elements that the tile owns.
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

    /// Narrows the transfer's edges to the elements that the tile owns. If there is a [`Share`], it
    /// decides ownership along the row, so that axis is left unchanged.
    pub(super) fn keep_to_owned(&mut self, emitter: &Emitter<'_>, owned: [Option<Ownership>; 2]) {
        let shape = self.placement.distribution.shape();
        for (axis, owned) in owned.into_iter().enumerate() {
            let is_shared = self.share.is_some() && axis == self.axis.index();
            let owned = owned.filter(|it| it.step < shape[axis] && !is_shared);
            let owned = owned.map(|it| Edge::until(it.step.into()));
            self.edges[axis] = Edge::intersection(emitter, self.edges[axis], owned);
        }
    }

    /// The tile's share of each row. Returns `None` unless the store realigns its rows in
    /// registers, and each row of the tile is held by a single wave.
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
