//! Tiles: elements in registers, spread over a workgroup.

use std::collections::HashSet;

use cubecl::prelude::*;
use pliron::value::Value;

use super::{convert_words, place::Place, variable::TileVariable};
use crate::{
    Distribution, Format, Overflow,
    algebra::{
        arch::{
            agreement,
            build::{PerKernel, refuse},
        },
        emit::{emitter::Emitter, words},
        memory::edge::Edges,
    },
    quant::Block,
};

kernel_type! {
    /// Rows and columns of elements in the registers of a workgroup.
    ///
    /// A tile remembers the edges of the view that it came from. Elements beyond them load as zero,
    /// and reductions skip them even if arithmetic has changed them since.
    ///
    /// A tile is a value: a clone keeps its elements when the original changes.
    ///
    /// The operators `+`, `-`, `*` and `/` take a tile or a reference to one on the left, and a
    /// [`TileOrScalar`](crate::TileOrScalar) on the right. `&` and `|` take the same operands, but
    /// only integers. The smaller of two tiles is broadcast. An element is beyond the result's
    /// edges if it is beyond the edges of either operand. Floats compute in f32, and integers in
    /// i32 or u32.
    Tile => TileExpand {
        pub(in crate::algebra) distribution: Distribution,
        pub(in crate::algebra) format: Format,
        pub(super) variable: TileVariable,
        pub(in crate::algebra) history: History,
    }
}

/// Where a tile's values come from, as far as the checks on quantisation need to know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::algebra) enum History {
    Unknown,
    /// Each value stands for one element of one window.
    Loaded,
    /// Quantised codes, which mean something only in their own format.
    Codes,
    /// Each value stands for several elements, so its own blocks are not those of a tensor.
    Reduced,
    /// The amax of each `block` of a tile of `shape`. It also records whether that tile was
    /// `Loaded`.
    Amax {
        block: Block,
        shape: [usize; 2],
        of_loaded: bool,
    },
}

/// What a tile holds at one point of a kernel.
#[derive(Clone)]
pub(in crate::algebra) struct Contents {
    pub distribution: Distribution,
    pub format: Format,
    /// The lane's elements in register order, packed little-endian.
    pub words: Vec<Value>,
    pub edges: Edges,
    pub places: [Place; 2],
}

/// The words of the tiles that were made of constant zeros.
#[derive(Default)]
struct Zeros(HashSet<Value>);

impl PerKernel for Zeros {}

#[cube]
impl Tile {
    /// An f32 tile that holds `value` everywhere.
    pub fn splat(#[comptime] distribution: Distribution, value: f32) -> Tile {
        intrinsic!(|scope| {
            let values = vec![value; distribution.registers()];
            let tile = Contents::from_floats(scope, distribution, values);
            if value.constant().is_some_and(|it| it.as_f64() == 0.0) {
                Zeros::with(scope, |zeros| zeros.0.extend(&tile.words));
            }
            tile.tile(scope)
        })
    }

    /// An f32 tile from the values that this lane holds, in register order.
    pub fn from_registers(#[comptime] distribution: Distribution, values: &Sequence<f32>) -> Tile {
        intrinsic!(|scope| {
            Contents::from_floats(scope, distribution, values.iter_cloned().collect()).tile(scope)
        })
    }

    /// A tile from this lane's elements in register order, packed little-endian into words.
    pub fn from_words(
        #[comptime] distribution: Distribution,
        #[comptime] format: Format,
        words: &Sequence<u32>,
    ) -> Tile {
        intrinsic!(|scope| {
            Contents::new(scope, distribution, format, words::values(scope, words)).tile(scope)
        })
    }

    /// The values that this lane holds, in register order.
    pub fn registers(&self) -> Sequence<f32> {
        intrinsic!(|scope| {
            let floats = self.read(scope).floats(scope);
            let values: Vec<_> = floats.iter().map(|value| value.value(scope)).collect();
            words::sequence(scope, &values)
        })
    }

    /// This lane's elements in register order, packed little-endian into words.
    pub fn words(&self) -> Sequence<u32> {
        intrinsic!(|scope| words::sequence(scope, &self.read(scope).words))
    }

    /// The distribution, which says which lane holds which element.
    pub fn distribution(&self) -> comptime_type!(Distribution) {
        intrinsic!(|_| self.distribution)
    }

    /// The format of its elements.
    pub fn format(&self) -> comptime_type!(Format) {
        intrinsic!(|_| self.format)
    }

    /// Converts to `format`, with one rounding. A conversion to fp8 or to an integer format
    /// saturates.
    pub fn convert(&self, #[comptime] format: Format) -> Tile {
        intrinsic!(|scope| self.__expand_convert_with_method(scope, format, Overflow::default()))
    }

    /// Converts to `format`, with one rounding. `overflow` says what happens to a value that is too
    /// large for an fp8 format.
    pub fn convert_with(&self, #[comptime] format: Format, #[comptime] overflow: Overflow) -> Tile {
        intrinsic!(|scope| self
            .read(scope)
            .converted(scope, format, overflow)
            .tile(scope))
    }

    /// The same registers with rows and columns swapped. It costs nothing.
    pub fn transposed(&self) -> Tile {
        intrinsic!(|scope| self.read(scope).transposed().tile(scope))
    }

    /// The same elements with no edges, so that all of them count in reductions.
    pub fn unmasked(&self) -> Tile {
        intrinsic!(|scope| Contents {
            edges: [None; 2],
            places: [Place::Nowhere; 2],
            ..self.read(scope)
        }
        .tile(scope)
        .known_as(self.history))
    }
}

impl TileExpand {
    /// What `tile.distribution()` calls inside `comptime!`.
    #[doc(hidden)]
    pub fn distribution(&self) -> Distribution {
        self.distribution
    }

    /// What `tile.format()` calls inside `comptime!`.
    #[doc(hidden)]
    pub fn format(&self) -> Format {
        self.format
    }

    pub(in crate::algebra) fn known_as(self, history: History) -> Self {
        TileExpand { history, ..self }
    }

    /// What `clone` does in a kernel: the new tile keeps its elements when this one changes.
    #[doc(hidden)]
    pub fn __expand_clone_method(&self, scope: &Scope) -> Self {
        self.read(scope).tile(scope).known_as(self.history)
    }
}

/// Rejects the kernel if f32 cannot hold every value of `format`.
pub(super) fn check_exact_in_f32(scope: &Scope, format: Format) {
    if !Format::F32.holds(format) {
        refuse(
            scope,
            format!(
                "a tile of {format} is used in an operation that computes in f32, which would round \
                 values above 2^24; use the operators, `max`, `min` and `reduce`, which compute in \
                 integers, or call `convert(Format::F32)` first"
            ),
        );
    }
}

impl Contents {
    /// Whether it is known to hold only zeros.
    pub fn is_zero(&self, scope: &Scope) -> bool {
        Zeros::with(scope, |zeros| {
            self.words.iter().all(|it| zeros.0.contains(it))
        })
    }

    pub fn new(
        scope: &Scope,
        distribution: Distribution,
        format: Format,
        mut words: Vec<Value>,
    ) -> Self {
        agreement::check_workgroup(scope, distribution.workgroup());
        let needed = words::count(format, distribution.registers());
        if words.len() != needed {
            refuse(
                scope,
                format!(
                    "a lane holds {needed} words of {format} in {distribution}, but was given {}",
                    words.len()
                ),
            );
            words.resize(needed, Emitter::new(scope).word(0));
        }
        Contents {
            distribution,
            format,
            words,
            edges: [None; 2],
            places: [Place::Nowhere; 2],
        }
    }

    pub fn from_floats(
        scope: &Scope,
        distribution: Distribution,
        values: Vec<NativeExpand<f32>>,
    ) -> Self {
        let word = |value| u32::__expand_reinterpret(scope, value).value(scope);
        let words = values.into_iter().map(word).collect();
        Self::new(scope, distribution, Format::F32, words)
    }

    /// Other f32 `values`, with the same distribution and edges.
    pub fn with_floats(&self, scope: &Scope, values: Vec<NativeExpand<f32>>) -> Self {
        Contents {
            edges: self.edges,
            places: self.places,
            ..Self::from_floats(scope, self.distribution, values)
        }
    }

    pub fn zeros(scope: &Scope, distribution: Distribution, format: Format) -> Self {
        let count = words::count(format, distribution.registers());
        let words = vec![Emitter::new(scope).word(0); count];
        Self::new(scope, distribution, format, words)
    }

    /// Converts to f32 for an operation that computes in f32. The kernel is rejected if that could
    /// round an element.
    pub fn in_f32(&self, scope: &Scope) -> Self {
        check_exact_in_f32(scope, self.format);
        self.converted(scope, Format::F32, Overflow::default())
    }

    pub fn floats(&self, scope: &Scope) -> Vec<NativeExpand<f32>> {
        let floats = self.in_f32(scope);
        let float = |word: Value| f32::__expand_reinterpret::<u32>(scope, word.into());
        floats.words.into_iter().map(float).collect()
    }

    pub fn converted(&self, scope: &Scope, format: Format, overflow: Overflow) -> Self {
        if format == self.format {
            return self.clone();
        }
        let words = words::sequence(scope, &self.words);
        let count = self.distribution.registers();
        let words = convert_words::expand(scope, &words, count, self.format, format, overflow);
        Contents {
            format,
            words: words::values(scope, &words),
            ..*self
        }
    }

    pub fn transposed(self) -> Self {
        Contents {
            distribution: self.distribution.transposed(),
            edges: [self.edges[1], self.edges[0]],
            places: [self.places[1], self.places[0]],
            ..self
        }
    }
}
