//! Brings the operands of an elementwise operation to one distribution and one format.

use cubecl::prelude::*;
use pliron::value::Value;

use super::{
    contents::{Contents, Tile, TileExpand},
    number,
    place::Place,
};
use crate::{
    Distribution, Format, Overflow,
    algebra::{
        arch::build::refuse,
        emit::{emitter::Emitter, words},
        memory::edge::{Edge, Edges},
    },
};

/// An operand of tile arithmetic: a tile, a reference to one, or an `f32`, `i32` or `u32`.
pub trait TileOrScalar {}

impl TileOrScalar for Tile {}
impl TileOrScalar for &Tile {}

#[doc(hidden)]
pub struct TileOrScalarExpand(Term);

enum Term {
    Tile(Box<TileExpand>),
    /// A number that is known at compile time.
    Constant(f64, Format),
    /// Emits the bits of a number that is known only at run time.
    Scalar(Box<dyn Fn(&Scope) -> Value>, Format),
}

impl From<TileExpand> for TileOrScalarExpand {
    fn from(tile: TileExpand) -> Self {
        Self(Term::Tile(Box::new(tile)))
    }
}

impl From<&TileExpand> for TileOrScalarExpand {
    fn from(tile: &TileExpand) -> Self {
        tile.clone().into()
    }
}

macro_rules! scalars {
    ($($ty:ty => $format:ident,)*) => {$(
        impl TileOrScalar for $ty {}

        impl From<$ty> for TileOrScalarExpand {
            fn from(constant: $ty) -> Self {
                Self(Term::Constant(constant.into(), Format::$format))
            }
        }

        impl From<NativeExpand<$ty>> for TileOrScalarExpand {
            fn from(scalar: NativeExpand<$ty>) -> Self {
                let bits = move |scope: &Scope| {
                    u32::__expand_reinterpret(scope, scalar).read_value(scope)
                };
                Self(match scalar.constant() {
                    Some(constant) => Term::Constant(constant.as_f64(), Format::$format),
                    None => Term::Scalar(Box::new(bits), Format::$format),
                })
            }
        }
    )*};
}

scalars! {
    f32 => F32,
    i32 => I32,
    u32 => U32,
}

/// CubeCL gives a literal such as `-2.0` no type, so Rust infers f64.
impl From<NativeExpand<f64>> for TileOrScalarExpand {
    fn from(literal: NativeExpand<f64>) -> Self {
        let bits = move |scope: &Scope| {
            let float = f32::__expand_cast_from(scope, literal);
            u32::__expand_reinterpret(scope, float).read_value(scope)
        };
        Self(match literal.constant() {
            Some(constant) => Term::Constant(constant.as_f64(), Format::F32),
            None => Term::Scalar(Box::new(bits), Format::F32),
        })
    }
}

impl Term {
    /// Whether `format` holds the operand exactly. For an integer constant, only its value matters,
    /// and not its type.
    fn is_exact_in(&self, format: Format) -> bool {
        match *self {
            Term::Tile(ref tile) if tile.format == Format::I64 => format == Format::I32,
            Term::Tile(ref tile) => format.holds(tile.format),
            Term::Constant(number, own) if own.is_integer() => match format.integer_range() {
                Some((least, greatest)) => (least..=greatest).contains(&(number as i64)),
                None => f64::from(number as f32) == number,
            },
            Term::Constant(_, own) | Term::Scalar(_, own) => format == own,
        }
    }

    fn describe(&self) -> String {
        match self {
            Term::Tile(tile) => format!("a tile of {}", tile.format),
            Term::Constant(number, format) => format!("the {format} {number}"),
            Term::Scalar(_, format) => format!("a scalar of {format}"),
        }
    }
}

impl TileOrScalarExpand {
    /// The common format in which `terms` compute. The kernel is rejected if every format would
    /// round one of them.
    pub(super) fn common_format(scope: &Scope, terms: &[&Self]) -> Format {
        let is_exact = |format| terms.iter().all(|term| term.0.is_exact_in(format));
        number::first_exact(is_exact).unwrap_or_else(|| {
            let terms: Vec<_> = terms.iter().map(|term| term.0.describe()).collect();
            refuse(
                scope,
                format!(
                    "none of f32, i32 and u32 holds both {} exactly; give them one format, with \
                     `convert` for a tile or `as` for a scalar",
                    terms.join(" and ")
                ),
            );
            Format::F32
        })
    }

    /// The operand's elements, converted to `format` and broadcast to `distribution`. `format` is
    /// f32, i32 or u32.
    fn spread(&self, scope: &Scope, distribution: Distribution, format: Format) -> Contents {
        let word = match &self.0 {
            Term::Tile(tile) => {
                let converted = tile
                    .read(scope)
                    .converted(scope, format, Overflow::default());
                return converted.broadcast(scope, distribution);
            }
            Term::Constant(number, _) => Emitter::new(scope).word(match format {
                Format::F32 => (*number as f32).to_bits(),
                _ => *number as i64 as u32,
            }),
            Term::Scalar(bits, _) => bits(scope),
        };
        let words = vec![word; distribution.registers()];
        Contents::new(scope, distribution, format, words)
    }
}

/// The elements of several operands in one distribution, so that their registers correspond.
pub(super) struct Aligned<const N: usize> {
    pub distribution: Distribution,
    /// The intersection of the edges of all the operands.
    pub edges: Edges,
    pub places: [Place; 2],
    pub registers: Vec<[NativeExpand<u32>; N]>,
}

impl<const N: usize> Aligned<N> {
    /// Each term in its format. The first term is a tile.
    pub fn new(scope: &Scope, terms: [(&TileOrScalarExpand, Format); N]) -> Self {
        Self::placed_by(scope, terms, Place::folded)
    }

    /// Like [`new`](Self::new), but `join` computes the result's `Place` from those of two terms.
    pub fn placed_by(
        scope: &Scope,
        terms: [(&TileOrScalarExpand, Format); N],
        join: fn(Place, Place) -> Place,
    ) -> Self {
        let distributions = terms.iter().filter_map(|(term, _)| match &term.0 {
            Term::Tile(tile) => Some(tile.distribution),
            _ => None,
        });
        // If two distributions are incompatible, `broadcast` rejects the second.
        let distribution = distributions
            .reduce(|a, b| a.paired_with(&b).unwrap_or(a))
            .expect("the first term is a tile");
        let tiles = terms.map(|(term, format)| term.spread(scope, distribution, format));
        let emitter = Emitter::new(scope);
        let shared = |axis: usize| {
            let edges = tiles.iter().map(|tile| tile.edges[axis]);
            edges.fold(None, |a, b| Edge::intersection(&emitter, a, b))
        };
        let register = |number: usize| tiles.each_ref().map(|tile| tile.words[number].into());
        Aligned {
            distribution,
            edges: [0, 1].map(shared),
            places: [0, 1].map(|axis| {
                let places = tiles.iter().map(|tile| tile.places[axis]);
                places.fold(Place::Nowhere, join)
            }),
            registers: (0..distribution.registers()).map(register).collect(),
        }
    }

    /// The tile of `format` that has `function` of each register's elements.
    pub fn map(
        &self,
        scope: &Scope,
        format: Format,
        function: impl Fn([NativeExpand<u32>; N]) -> NativeExpand<u32>,
    ) -> Contents {
        let words = (self.registers.iter()).map(|&elements| function(elements).read_value(scope));
        Contents {
            distribution: self.distribution,
            format,
            words: words.collect(),
            edges: self.edges,
            places: self.places,
        }
    }
}

#[cube]
impl Tile {
    /// Repeats each value over its row, column or block of `distribution`. This tile's distribution
    /// must be a [`Distribution::per_block`] of `distribution`, so that no element changes lanes.
    pub fn broadcast(&self, #[comptime] distribution: Distribution) -> Tile {
        intrinsic!(|scope| self.read(scope).broadcast(scope, distribution).tile(scope))
    }
}

impl Contents {
    /// Converts to f32, and then broadcasts.
    pub(in crate::algebra) fn widened(&self, scope: &Scope, distribution: Distribution) -> Self {
        self.in_f32(scope).broadcast(scope, distribution)
    }

    pub(super) fn broadcast(&self, scope: &Scope, distribution: Distribution) -> Self {
        if distribution == self.distribution {
            return self.clone();
        }
        let Some(block) = self.distribution.block_in(&distribution) else {
            let remedy = match distribution.block_in(&self.distribution) {
                Some(_) => "it is the larger of the two, so `reduce` it first",
                None => {
                    "`redistribute` it to that distribution, or to its `reduced` or `per_block` form"
                }
            };
            refuse(
                scope,
                format!(
                    "a tile held as {} cannot be paired with one held as {distribution}; {remedy}",
                    self.distribution
                ),
            );
            return Contents::zeros(scope, distribution, self.format);
        };
        let emitter = Emitter::new(scope);
        let sources = distribution.block_registers(block, &self.distribution);
        let edges = [0, 1].map(|axis| {
            let length = self.distribution.shape()[axis].into();
            let repeated = |bound| emitter.mul(emitter.min(bound, length), block[axis].into());
            Some(self.edges[axis]?.map(repeated))
        });
        Contents {
            distribution,
            format: self.format,
            words: words::picked(scope, self.format, &self.words, sources),
            edges,
            places: [0, 1].map(|axis| match self.places[axis] {
                Place::At(..) if block[axis] > 1 => Place::Nowhere,
                place => place,
            }),
        }
    }
}
