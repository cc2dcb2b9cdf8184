//! Tracks where a tile's edges come from, to decide whether an operation may rely on them.
//!
//! The sum of two tiles from different positions of a tensor has the intersection of their edges.
//! That is right for a stencil, but in a running total it excludes valid elements. Only the
//! kernel's author knows which is meant, so an operation that would skip those elements is an
//! error.

use cubecl::prelude::*;
use pliron::value::Value;

use super::contents::Contents;
use crate::{
    Axis, ViewExpand,
    algebra::{
        arch::build::refuse,
        emit::{emitter::Emitter, index::Index},
        memory::edge::Edges,
    },
};

/// What is known at compile time about a tile's edge along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::algebra) enum Place {
    /// The tile has no edge, or its edge does not belong to a single position.
    Nowhere,
    /// The tile comes from a matrix product, so it may extend past the tensor without having an
    /// edge.
    Lost,
    /// The tile starts on this axis of a view, at the coordinate that has this fingerprint.
    At(ViewAxis, u64),
    /// The tile combines tiles from different positions on one axis of a view.
    Mixed,
}

/// A view's memory, and the fingerprint of the length of one of its axes.
type ViewAxis = (Value, u64);

impl Place {
    /// The places of the rows and the columns of a tile at `index` of `view`, along the axes on
    /// which it has `edges`.
    pub fn of(
        emitter: &Emitter<'_>,
        view: &ViewExpand,
        index: &[Index],
        edges: Edges,
    ) -> [Place; 2] {
        [0, 1].map(|side| {
            // A whole tile in LDS says nothing of where it lies in a tensor.
            if edges[side].is_none() && view.memory.lds_place().is_some() {
                return Place::Nowhere;
            }
            let axis = index.len() - 2 + side;
            let length = view.length(emitter, axis).fingerprint(emitter.scope);
            let start = index[axis].fingerprint(emitter.scope);
            Place::At((view.memory.array, length), start)
        })
    }

    /// The place of the slice that starts `distance` further on.
    pub fn moved(self, distance: usize) -> Self {
        match self {
            Place::At(axis, start) => Place::At(axis, start.wrapping_add(distance as u64)),
            other => other,
        }
    }

    /// The place of a result in which an element counts only if it counts in both operands, such as
    /// `a * b`.
    pub fn shared(self, other: Self) -> Self {
        match (self, other) {
            (_, Place::Mixed) | (Place::Nowhere, _) | (Place::Lost, Place::At(..)) => other,
            _ => self,
        }
    }

    /// The place of a result that may be a running total of its operands, such as `a + b`.
    pub fn folded(self, other: Self) -> Self {
        match (self, other) {
            (Place::At(a, i), Place::At(b, j)) if a == b && i != j => Place::Mixed,
            _ => self.shared(other),
        }
    }

    /// The place of a tile that may be either of the two.
    pub fn either(self, other: Self) -> Self {
        match (self, other) {
            (Place::Mixed, _) | (_, Place::Mixed) => Place::Mixed,
            (Place::Lost, _) | (_, Place::Lost) => Place::Lost,
            _ => other.shared(self),
        }
    }
}

impl Contents {
    /// Rejects the kernel if `operation` would skip elements along `axes` that were valid in some
    /// of this tile's operands.
    pub fn check_unmixed(&self, scope: &Scope, axes: &[Axis], operation: &str) {
        let is_mixed = |axis: &&Axis| {
            self.places[axis.index()] == Place::Mixed && self.edges[axis.index()].is_some()
        };
        if let Some(axis) = axes.iter().find(is_mixed) {
            refuse(
                scope,
                format!(
                    "{operation} is given a tile that combines tiles from different {axis} of one \
                     tensor, so a ragged one would hide good elements of the others; for a total, \
                     `fill` each of them first, as in `left.fill(0.0) + right.fill(0.0)`, and for a \
                     stencil, choose the result's edges with `Window::mask`"
                ),
            );
        }
    }

    /// Rejects the kernel unless `operation` can tell which of this tile's `axes` lie in the
    /// tensor.
    pub fn check_edges(&self, scope: &Scope, axes: &[Axis], operation: &str) {
        self.check_unmixed(scope, &Axis::BOTH, operation);
        self.check_found(scope, axes, operation);
    }

    /// Rejects the kernel if `operation` needs edges along `axes` that a product has not passed on.
    pub fn check_found(&self, scope: &Scope, axes: &[Axis], operation: &str) {
        let is_lost = |axis: &&Axis| self.places[axis.index()] == Place::Lost;
        if let Some(axis) = axes.iter().find(is_lost) {
            refuse(
                scope,
                format!(
                    "{operation} is given the result of a matrix product, which does not know which \
                     of its {axis} lie inside the tensor; give it edges with `Window::mask`, or \
                     call `unmasked` on it if every element counts"
                ),
            );
        }
    }
}
