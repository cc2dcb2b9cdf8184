//! Tiles: elements in registers, spread over a workgroup.

use cubecl::prelude::*;
use pliron::value::Value;

use super::{
    agreement,
    emitter::Emitter,
    index::Index,
    placement::Edges,
    words::{self, WORD},
};
use crate::{Distribution, Format, Overflow, format::convert_words};

kernel_type! {
    /// Rows and columns of elements in the registers of a workgroup.
    ///
    /// A tile remembers the edges of the view that it came from. Elements beyond them load as
    /// zero, and reductions skip them whatever a map has made of them since.
    Tile => TileExpand {
        pub(crate) distribution: Distribution,
        pub(crate) format: Format,
        /// The lane's elements in register order, packed little-endian. Mutable after `let mut`.
        pub(crate) words: Vec<Value>,
        pub(crate) edges: Edges,
    }
}

#[cube]
impl Tile {
    /// An f32 tile that holds `value` everywhere.
    pub fn splat(#[comptime] distribution: Distribution, value: f32) -> Tile {
        intrinsic!(|scope| {
            TileExpand::from_floats(scope, distribution, vec![value; distribution.registers()])
        })
    }

    /// An f32 tile from the values that this lane holds, in register order.
    pub fn from_registers(#[comptime] distribution: Distribution, values: &Sequence<f32>) -> Tile {
        intrinsic!(|scope| TileExpand::from_floats(
            scope,
            distribution,
            values.iter_cloned().collect()
        ))
    }

    /// A tile from this lane's elements in register order, packed little-endian into words.
    pub fn from_words(
        #[comptime] distribution: Distribution,
        #[comptime] format: Format,
        words: &Sequence<u32>,
    ) -> Tile {
        intrinsic!(|scope| TileExpand::new(
            scope,
            distribution,
            format,
            words::values(scope, words)
        ))
    }

    /// The values that this lane holds, in register order.
    pub fn registers(&self) -> Sequence<f32> {
        intrinsic!(|scope| {
            let values: Vec<_> = self
                .floats(scope)
                .iter()
                .map(|value| value.value(scope))
                .collect();
            words::sequence(scope, &values)
        })
    }

    /// This lane's elements in register order, packed little-endian into words.
    pub fn words(&self) -> Sequence<u32> {
        intrinsic!(|scope| words::sequence(scope, &words::read(scope, &self.words)))
    }

    /// Who holds which element.
    pub fn distribution(&self) -> comptime_type!(Distribution) {
        intrinsic!(|_| self.distribution)
    }

    /// The format of its elements.
    pub fn format(&self) -> comptime_type!(Format) {
        intrinsic!(|_| self.format)
    }

    /// Rounded once to `format`. Into fp8 it saturates.
    pub fn convert(&self, #[comptime] format: Format) -> Tile {
        intrinsic!(|scope| self.converted(scope, format, Overflow::default()))
    }

    /// Rounded once to `format`, with a choice of what overflows into fp8 become.
    pub fn convert_with(&self, #[comptime] format: Format, #[comptime] overflow: Overflow) -> Tile {
        intrinsic!(|scope| self.converted(scope, format, overflow))
    }

    /// The same registers with rows and columns swapped. It costs nothing.
    pub fn transposed(&self) -> Tile {
        intrinsic!(|scope| {
            let tile = self.read(scope);
            let (distribution, [rows, columns]) = (tile.distribution.transposed(), tile.edges);
            TileExpand {
                distribution,
                edges: [columns, rows],
                ..tile
            }
        })
    }

    /// The same elements, all of which now count in reductions.
    pub fn unmasked(&self) -> Tile {
        intrinsic!(|scope| TileExpand {
            edges: [None; 2],
            ..self.read(scope)
        })
    }
}

impl TileExpand {
    pub(crate) fn new(
        scope: &Scope,
        distribution: Distribution,
        format: Format,
        mut words: Vec<Value>,
    ) -> Self {
        agreement::check_workgroup(scope, distribution.workgroup());
        let needed = (distribution.registers() * format.bytes()).div_ceil(WORD);
        if words.len() != needed {
            scope.push_error(format!(
                "a lane holds {needed} words of {format} in {distribution}, but was given {}",
                words.len()
            ));
            words.resize(needed, Emitter::new(scope).word(0));
        }
        TileExpand {
            distribution,
            format,
            words,
            edges: [None; 2],
        }
    }

    pub(crate) fn from_floats(
        scope: &Scope,
        distribution: Distribution,
        values: Vec<NativeExpand<f32>>,
    ) -> Self {
        let word = |value| u32::__expand_reinterpret(scope, value).value(scope);
        Self::new(
            scope,
            distribution,
            Format::F32,
            values.into_iter().map(word).collect(),
        )
    }

    pub(crate) fn floats(&self, scope: &Scope) -> Vec<NativeExpand<f32>> {
        let words = self
            .converted(scope, Format::F32, Overflow::default())
            .words;
        words
            .into_iter()
            .map(|word| f32::__expand_reinterpret::<u32>(scope, word.into()))
            .collect()
    }

    /// Its present value, which a later assignment does not change.
    pub(crate) fn read(&self, scope: &Scope) -> Self {
        TileExpand {
            words: words::read(scope, &self.words),
            edges: self.edges.map(|edge| edge.map(|edge| edge.read(scope))),
            ..*self
        }
    }

    pub(crate) fn converted(&self, scope: &Scope, format: Format, overflow: Overflow) -> Self {
        let tile = self.read(scope);
        if format == self.format {
            return tile;
        }
        let (words, count) = (
            words::sequence(scope, &tile.words),
            self.distribution.registers(),
        );
        let words = convert_words::expand(scope, &words, count, self.format, format, overflow);
        TileExpand {
            format,
            words: words::values(scope, &words),
            ..tile
        }
    }
}

impl IntoMut for TileExpand {
    fn into_mut(self, scope: &Scope) -> Self {
        let (emitter, tile) = (Emitter::new(scope), self.read(scope));
        let cells = words::cells(scope, tile.words.len());
        words::assign(scope, &cells, &tile.words);
        let edges = tile
            .edges
            .map(|edge| Some(Index::mutable(scope, emitter.value(edge?), 1)));
        TileExpand {
            words: cells,
            edges,
            ..tile
        }
    }
}

impl Assign for TileExpand {
    fn __expand_assign_method(&mut self, scope: &Scope, value: Self) {
        if (value.distribution, value.format) != (self.distribution, self.format) {
            return scope.push_error(format!(
                "a tile of {} held as {} is assigned to one of {} held as {}",
                value.format, value.distribution, self.format, self.distribution
            ));
        }
        let (emitter, value) = (Emitter::new(scope), value.read(scope));
        words::assign(scope, &self.words, &value.words);
        for (axis, all) in self.distribution.shape().into_iter().enumerate() {
            match (self.edges[axis], value.edges[axis]) {
                (Some(cell), edge) => cell.assign(scope, emitter.value(edge.unwrap_or(all.into()))),
                (None, None) => {}
                (None, Some(_)) => scope.push_error(
                    "a tile with edges is assigned to one without; use `accumulate` to skip what \
                     is beyond them, or `unmasked` to count it",
                ),
            }
        }
    }
}
