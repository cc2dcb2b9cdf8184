//! Tile operations that treat each element alone: map, zip, accumulate and broadcast.

use cubecl::{prelude::*, unexpanded};

use super::{
    emitter::Emitter,
    placement::Placement,
    tile::{Tile, TileExpand},
    words,
};
use crate::Distribution;

type Float = NativeExpand<f32>;
type Coordinate = NativeExpand<usize>;

#[allow(unused_variables, reason = "only the expanded forms run")]
impl Tile {
    /// The f32 tile whose element at each row and column of the tile is `element(row, column)`.
    pub fn from_fn(distribution: Distribution, element: impl Fn(usize, usize) -> f32) -> Tile {
        unexpanded!()
    }

    /// `function` of each element, in f32.
    pub fn map(&self, function: impl Fn(f32) -> f32) -> Tile {
        unexpanded!()
    }

    /// `function` of each element and its partner in `other`, in f32. `other` may have one value
    /// for each row, column or block, and is then broadcast. An element is beyond the result's
    /// edges if it is beyond those of either tile.
    pub fn zip(&self, other: &Tile, function: impl Fn(f32, f32) -> f32) -> Tile {
        unexpanded!()
    }

    /// Replaces each element by `function` of it and its partner in `other`, except where the
    /// partner is beyond the edges of `other`. It is the running sum of a loop; for a maximum that
    /// keeps NaN, see [`Tile::accumulate_by`].
    pub fn accumulate(&mut self, other: &Tile, function: impl Fn(f32, f32) -> f32) {
        unexpanded!()
    }

    #[doc(hidden)]
    pub fn __expand_from_fn(
        scope: &Scope,
        distribution: Distribution,
        element: impl Fn(&Scope, Coordinate, Coordinate) -> Float,
    ) -> TileExpand {
        let emitter = Emitter::new(scope);
        let placement = Placement::new(&emitter, distribution);
        let values = (0..distribution.registers()).map(|register| {
            let [row, column] = placement
                .position(register)
                .map(|index| emitter.expand(index));
            element(scope, row, column)
        });
        TileExpand::from_floats(scope, distribution, values.collect())
    }
}

#[cube]
impl Tile {
    /// Repeats each value over its row, column or block of `distribution`. The tile must be held
    /// as [`Distribution::per_block`] of it, so no element changes lanes.
    pub fn broadcast(&self, #[comptime] distribution: Distribution) -> Tile {
        intrinsic!(|scope| self.broadcast(scope, distribution))
    }
}

#[doc(hidden)]
impl TileExpand {
    pub fn __expand_map_method(
        &self,
        scope: &Scope,
        function: impl Fn(&Scope, Float) -> Float,
    ) -> Self {
        let values = self
            .floats(scope)
            .into_iter()
            .map(|value| function(scope, value));
        let edges = self.read(scope).edges;
        TileExpand {
            edges,
            ..Self::from_floats(scope, self.distribution, values.collect())
        }
    }

    pub fn __expand_zip_method(
        &self,
        scope: &Scope,
        other: &Self,
        function: impl Fn(&Scope, Float, Float) -> Float,
    ) -> Self {
        let (emitter, this) = (Emitter::new(scope), self.read(scope));
        let other = other.widened(scope, self.distribution);
        let pairs = this.floats(scope).into_iter().zip(other.floats(scope));
        let values = pairs.map(|(a, b)| function(scope, a, b)).collect();
        let edges = [0, 1].map(|axis| match (this.edges[axis], other.edges[axis]) {
            (Some(a), Some(b)) => Some(emitter.min(a, b)),
            (a, b) => a.or(b),
        });
        TileExpand {
            edges,
            ..Self::from_floats(scope, self.distribution, values)
        }
    }

    pub fn __expand_accumulate_method(
        &mut self,
        scope: &Scope,
        other: &Self,
        function: impl Fn(&Scope, Float, Float) -> Float,
    ) {
        let emitter = Emitter::new(scope);
        let placement = Placement::new(&emitter, self.distribution);
        let other = other.widened(scope, self.distribution);
        let pairs = self.floats(scope).into_iter().zip(other.floats(scope));
        let values = pairs.enumerate().map(|(register, (kept, partner))| {
            let inside = placement.inside(&emitter, &other.edges, register);
            let combined = function(scope, kept, partner).read_value(scope);
            emitter.select(inside, combined, kept.value(scope)).into()
        });
        let tile = Self::from_floats(scope, self.distribution, values.collect());
        words::assign(
            scope,
            &self.words,
            &tile.__expand_convert_method(scope, self.format).words,
        );
    }
}

impl TileExpand {
    /// In f32, converted before it is repeated.
    fn widened(&self, scope: &Scope, distribution: Distribution) -> Self {
        self.__expand_convert_method(scope, crate::Format::F32)
            .broadcast(scope, distribution)
    }

    fn broadcast(&self, scope: &Scope, distribution: Distribution) -> Self {
        let (emitter, tile) = (Emitter::new(scope), self.read(scope));
        let block = [0, 1].map(|axis| distribution.shape()[axis] / self.distribution.shape()[axis]);
        if distribution.per_block(block) != Ok(self.distribution) {
            scope.push_error(format!(
                "a tile held as {} cannot be paired with one held as {distribution}; load it with \
                 that distribution, or with its `reduced` or `per_block` form",
                self.distribution
            ));
            return Tile::__expand_splat(scope, distribution, 0.0.into());
        }
        let size = self.format.bytes();
        let sources = distribution.block_registers(block, &self.distribution);
        let numbers = sources
            .into_iter()
            .flat_map(|register| register * size..(register + 1) * size);
        let bytes: Vec<_> = numbers
            .map(|number| words::byte(&tile.words, number))
            .collect();
        let edges = [0, 1].map(|axis| {
            let inside = emitter.min(tile.edges[axis]?, self.distribution.shape()[axis].into());
            Some(emitter.mul(inside, block[axis].into()))
        });
        TileExpand {
            distribution,
            format: self.format,
            words: words::pack(scope, &bytes),
            edges,
        }
    }
}
