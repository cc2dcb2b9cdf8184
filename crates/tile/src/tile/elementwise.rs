//! Elementwise tile operations: map, zip and accumulate.

use cubecl::{prelude::*, unexpanded};

use super::{
    broadcast::Aligned,
    contents::{Contents, Tile, TileExpand, check_exact_in_f32},
    indexed::tensor_positions,
    place::Place,
};
use crate::{
    Axis, Distribution, Format, Origin, OriginExpand,
    algebra::{emit::emitter::Emitter, memory::placement::Placement},
};

type Float = NativeExpand<f32>;
type Coordinate = NativeExpand<usize>;

#[allow(unused_variables, reason = "only the expanded forms run")]
impl Tile {
    /// An f32 tile whose elements are `element(row, column)`. The row and the column count from the
    /// tile's own corner. For the tensor's coordinates, use [`Tile::map_at`].
    pub fn from_fn(distribution: Distribution, element: impl Fn(usize, usize) -> f32) -> Tile {
        unexpanded!()
    }

    /// `function` of each element, in f32.
    pub fn map(&self, function: impl Fn(f32) -> f32) -> Tile {
        unexpanded!()
    }

    /// Applies `function(element, row, column)` to each element, in f32. `origin` is the tile's
    /// position in the tensor. The row and the column count from the start of the tensor, as a
    /// causal mask needs.
    pub fn map_at(&self, origin: &Origin, function: impl Fn(f32, usize, usize) -> f32) -> Tile {
        unexpanded!()
    }

    /// Applies `function` to each element and the matching element of `other`, in f32. Either tile
    /// may have one value for each row, column or block, and is then broadcast. An element is
    /// beyond the result's edges if it is beyond those of either tile.
    pub fn zip(&self, other: &Tile, function: impl Fn(f32, f32) -> f32) -> Tile {
        unexpanded!()
    }

    /// Replaces each element `x` by `function(x, y)`, where `y` is the matching element of `other`.
    /// It leaves `x` unchanged if `y` is beyond the edges of `other`. Use it for a running sum in a
    /// loop. For a maximum that propagates NaN, see [`Tile::accumulate_by`].
    ///
    /// The tile becomes f32, whatever its format was. If `other` is not broadcast and its edges
    /// reach further, the tile's edges grow to match, and the newly included elements start from
    /// zero.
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
        Contents::from_floats(scope, distribution, values.collect()).tile(scope)
    }
}

#[doc(hidden)]
impl TileExpand {
    pub fn __expand_map_method(
        &self,
        scope: &Scope,
        function: impl Fn(&Scope, Float) -> Float,
    ) -> Self {
        let this = self.read(scope);
        let values = this.floats(scope).into_iter();
        let values = values.map(|value| function(scope, value)).collect();
        this.with_floats(scope, values)
            .tile(scope)
            .known_as(self.history)
    }

    pub fn __expand_zip_method(
        &self,
        scope: &Scope,
        other: &Self,
        function: impl Fn(&Scope, Float, Float) -> Float,
    ) -> Self {
        for tile in [self, other] {
            check_exact_in_f32(scope, tile.format);
        }
        let terms = [(&self.into(), Format::F32), (&other.into(), Format::F32)];
        let apply = |pair: [NativeExpand<u32>; 2]| {
            let [a, b] = pair.map(|bits| f32::__expand_reinterpret(scope, bits));
            u32::__expand_reinterpret(scope, function(scope, a, b))
        };
        Aligned::new(scope, terms)
            .map(scope, Format::F32, apply)
            .tile(scope)
    }

    pub fn __expand_map_at_method(
        &self,
        scope: &Scope,
        origin: &OriginExpand,
        function: impl Fn(&Scope, Float, Coordinate, Coordinate) -> Float,
    ) -> Self {
        let (emitter, this) = (Emitter::new(scope), self.read(scope));
        let positions = tensor_positions(&emitter, self.distribution, origin);
        let values = this
            .floats(scope)
            .into_iter()
            .zip(positions)
            .map(|(value, position)| {
                let [row, column] = position.map(|index| emitter.expand(index));
                function(scope, value, row, column)
            });
        this.with_floats(scope, values.collect())
            .tile(scope)
            .known_as(self.history)
    }

    pub fn __expand_accumulate_method(
        &mut self,
        scope: &Scope,
        other: &Self,
        function: impl Fn(&Scope, Float, Float) -> Float,
    ) {
        self.accumulate(scope, other, 0.0, function);
    }
}

impl TileExpand {
    /// Like [`Tile::accumulate`], but an element that the growing edges newly include begins as
    /// `start`.
    pub(super) fn accumulate(
        &mut self,
        scope: &Scope,
        other: &Self,
        start: f32,
        function: impl Fn(&Scope, Float, Float) -> Float,
    ) {
        let Some(this) = self.read_to_update(scope) else {
            return;
        };
        let emitter = Emitter::new(scope);
        let placement = Placement::new(&emitter, self.distribution);
        let lengths = other.distribution.shape();
        let other = other.read(scope).widened(scope, self.distribution);
        for tile in [&this, &other] {
            tile.check_unmixed(scope, &Axis::BOTH, "`accumulate`");
        }
        let places = [0, 1].map(|axis| match (this.places[axis], other.places[axis]) {
            (Place::Nowhere, Place::Lost) => Place::Lost,
            (own, _) => own,
        });
        let edges = [0, 1].map(|axis| {
            let (own, length) = (this.edges[axis]?, self.distribution.shape()[axis]);
            // If `other` is broadcast or has no edge, it says nothing about where the tensor ends.
            let added = other.edges[axis].filter(|_| lengths[axis] == length);
            Some(added.map_or(own, |added| own.hull(&emitter, added, length)))
        });
        let start = Float::from(start).value(scope);
        let pairs = this.floats(scope).into_iter().zip(other.floats(scope));
        let values = pairs.enumerate().map(|(register, (kept, partner))| {
            let [was_inside, is_inside, has_partner] = [this.edges, edges, other.edges]
                .map(|it| placement.inside(&emitter, &it, register));
            let kept = kept.value(scope);
            let kept = emitter.select(was_inside, kept, emitter.select(is_inside, start, kept));
            let combined = function(scope, kept.into(), partner).read_value(scope);
            emitter.select(has_partner, combined, kept).into()
        });
        let updated = this.with_floats(scope, values.collect());
        self.assign(
            scope,
            &Contents {
                edges,
                places,
                ..updated
            },
        );
    }
}
