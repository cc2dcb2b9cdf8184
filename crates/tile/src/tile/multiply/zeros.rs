//! Keeps what lies beyond an operand's edges out of its product.

use std::collections::HashMap;

use cubecl::{ir::dialect::bitwise::BitwiseAndOp, prelude::*};
use pliron::value::Value;

use crate::{
    Distribution,
    algebra::{
        arch::build::PerKernel,
        emit::{emitter::Emitter, words::WORD},
        memory::{edge::Edges, placement::Placement},
        tile::contents::Contents,
    },
};

/// The words of each tile that a window has loaded, with its distribution and edges.
#[derive(Default)]
struct Loaded(HashMap<Vec<Value>, (Distribution, Edges)>);

impl PerKernel for Loaded {}

impl Contents {
    /// Notes that it is zero beyond its edges, as a window loads it.
    pub fn noted_as_loaded(self, scope: &Scope) -> Self {
        if self.edges != [None; 2] {
            let form = (self.distribution, self.edges);
            Loaded::with(scope, |loaded| loaded.0.insert(self.words.clone(), form));
        }
        self
    }

    /// Whether it is just as a window loaded it, or the transpose of that.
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
        let (emitter, size) = (Emitter::new(scope), self.format.bytes());
        let (placement, zero) = (Placement::new(&emitter, self.distribution), emitter.word(0));
        let last = self.distribution.registers() - 1;
        for (number, word) in self.words.iter_mut().enumerate() {
            let inside: [_; WORD] = std::array::from_fn(|byte| {
                placement.inside(&emitter, &edges, last.min((number * WORD + byte) / size))
            });
            // The elements of a word mostly share one condition, and then one selection does.
            let mut first = 0;
            for bytes in inside.chunk_by(|a, b| a == b) {
                let bits = u32::MAX >> (8 * (WORD - bytes.len())) << (8 * first);
                let cleared = match !bits {
                    0 => zero,
                    kept => emitter.binary(BitwiseAndOp::new, *word, emitter.word(kept)),
                };
                *word = emitter.select(bytes[0], *word, cleared);
                first += bytes.len();
            }
        }
        self
    }
}
