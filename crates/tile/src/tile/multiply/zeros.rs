//! Zeroes the elements beyond an operand's edges, so that they add nothing to the product.

use std::collections::{BTreeSet, HashMap, HashSet};

use cubecl::{
    ir::dialect::{bitwise::BitwiseAndOp, general::CopyOp},
    prelude::*,
};
use pliron::{operation::Operation, value::Value};

use crate::{
    Axis, Distribution, ViewExpand,
    algebra::{
        arch::build::{PerKernel, refuse},
        emit::{emitter::Emitter, variable::before, words::NIBBLES},
        memory::{edge::Edges, placement::Placement, space::Space},
        tile::contents::Contents,
    },
};

/// The words of each tile that a window has loaded, with its distribution and edges.
#[derive(Default)]
struct Loaded(HashMap<Vec<Value>, (Distribution, Edges)>);

impl PerKernel for Loaded {}

/// Identifies a view of LDS by its array and strides. The view's transpose, its slices and its
/// other pipeline stages have the same key.
type Key = (Value, BTreeSet<u64>);

fn key(scope: &Scope, view: &ViewExpand) -> Key {
    let strides = view.strided.parts().iter();
    let strides = strides.map(|part| part.stride.fingerprint(scope));
    (view.memory.array, strides.collect())
}

/// The views of LDS whose layouts are not marked as operands, but which products may read too.
#[derive(Default)]
struct Unmarked {
    operands: HashSet<Key>,
    /// The tiles stored to each view that no product has read so far. Each comes with the copy
    /// operations on its words, which can be patched later.
    stored: HashMap<Key, Vec<(Contents, Vec<Value>)>>,
    /// The destinations of `View::copy_from`, which writes no zeros.
    copied: HashSet<Key>,
}

impl PerKernel for Unmarked {}

/// Makes every store to `view` write zeros beyond its tile's edges. That includes the stores that
/// were emitted before this product.
pub(super) fn note_operand(scope: &Scope, view: &ViewExpand) {
    let key = key(scope, view);
    if Unmarked::with(scope, |views| views.copied.contains(&key)) {
        refuse(scope, COPIED_OPERAND);
    }
    let stored = Unmarked::with(scope, |views| {
        views.operands.insert(key.clone());
        views.stored.remove(&key)
    });
    for (tile, copies) in stored.into_iter().flatten() {
        let copy = |copy: Value| copy.defining_op().expect("a copy is an operation");
        let zeroed = tile.as_operand(&before(scope, copy(copies[0])));
        for (stand_in, word) in copies.into_iter().zip(zeroed.words) {
            Operation::replace_operand(copy(stand_in), scope.ctx(), 0, word);
        }
    }
}

const COPIED_OPERAND: &str = "`copy_from` fills an operand of a product, but it writes no zeros beyond the \
                              source's edges, so the product would add stale values; use a window's \
                              `store` or `start_copy`";

impl ViewExpand {
    /// Records that `View::copy_from` writes to this view, which must then not be an operand.
    pub(in crate::algebra::tile) fn note_copy(&self, scope: &Scope) {
        let Space::Lds { is_operand, .. } = self.memory.space else {
            return;
        };
        let key = key(scope, self);
        if is_operand || Unmarked::with(scope, |views| views.operands.contains(&key)) {
            refuse(scope, COPIED_OPERAND);
        }
        Unmarked::with(scope, |views| views.copied.insert(key));
    }
}

impl Contents {
    /// The tile as a store to `view` must write it. LDS does not record edges, so an operand in LDS
    /// needs zeros beyond them.
    pub fn stored_to(self, scope: &Scope, view: &ViewExpand) -> Self {
        let Space::Lds { is_operand, .. } = view.memory.space else {
            return self;
        };
        if self.edges == [None; 2] || self.is_as_loaded(scope) {
            return self;
        }
        let key = key(scope, view);
        if is_operand || Unmarked::with(scope, |views| views.operands.contains(&key)) {
            return self.as_operand(scope);
        }
        let copy = |&word| scope.register_with_result(&CopyOp::new(scope.ctx_mut(), word));
        let words: Vec<_> = self.words.iter().map(copy).collect();
        Unmarked::with(scope, |views| {
            let stored = views.stored.entry(key).or_default();
            stored.push((self.clone(), words.clone()));
        });
        Contents { words, ..self }
    }

    fn as_operand(&self, scope: &Scope) -> Self {
        self.check_unmixed(scope, &Axis::BOTH, "a store to a product's operand");
        self.clone().zeroed_beyond(scope, self.edges)
    }

    /// Records that a window has just loaded this tile, so it is zero beyond its edges.
    pub fn noted_as_loaded(self, scope: &Scope) -> Self {
        if self.edges != [None; 2] {
            let form = (self.distribution, self.edges);
            Loaded::with(scope, |loaded| loaded.0.insert(self.words.clone(), form));
        }
        self
    }

    /// Whether the tile is unchanged since a window loaded it, apart from a transpose.
    pub fn is_as_loaded(&self, scope: &Scope) -> bool {
        let forms = [self.clone(), self.clone().transposed()].map(|it| (it.distribution, it.edges));
        Loaded::with(scope, |loaded| {
            (loaded.0.get(&self.words)).is_some_and(|form| forms.contains(form))
        })
    }

    /// With zeros in place of the elements beyond `edges`.
    pub fn zeroed_beyond(mut self, scope: &Scope, edges: Edges) -> Self {
        if edges == [None; 2] {
            return self;
        }
        let (emitter, size) = (Emitter::new(scope), self.format.bits() / 4);
        let (placement, zero) = (Placement::new(&emitter, self.distribution), emitter.word(0));
        let last = self.distribution.registers() - 1;
        for (number, word) in self.words.iter_mut().enumerate() {
            let inside: [_; NIBBLES] = std::array::from_fn(|nibble| {
                placement.inside(
                    &emitter,
                    &edges,
                    last.min((number * NIBBLES + nibble) / size),
                )
            });
            // The elements of a word usually share one condition, and then one select is enough.
            let mut first = 0;
            for nibbles in inside.chunk_by(|a, b| a == b) {
                let bits = u32::MAX >> (4 * (NIBBLES - nibbles.len())) << (4 * first);
                let cleared = match !bits {
                    0 => zero,
                    kept => emitter.binary(BitwiseAndOp::new, *word, emitter.word(kept)),
                };
                *word = emitter.select(nibbles[0], *word, cleared);
                first += nibbles.len();
            }
        }
        self
    }
}
