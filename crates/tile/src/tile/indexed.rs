//! Tiles of coordinates, and reductions that return an index, such as argmax.

#![allow(missing_docs, reason = "`CubeType` adds a struct with no docs")]

use cubecl::prelude::*;

use super::{
    broadcast::{Aligned, TileOrScalarExpand},
    contents::{Contents, Tile, TileExpand},
    number::{self, Arithmetic, Comparison},
    place::Place,
    reduce::Reduction,
};
use crate::{
    Axis, Distribution, Format, Origin, OriginExpand,
    algebra::{
        arch::build::refuse,
        emit::{
            emitter::{Condition, Emitter},
            index::Index,
        },
        memory::placement::Placement,
    },
};

/// The index of an element that cannot win: -1, which is the greatest u32.
const NONE: u32 = u32::MAX;

/// Values, each with an index that says where it came from.
///
/// An element never wins a reduction if its index is negative, or if it is beyond the edges of
/// either tile. Of equal values, the one with the lowest index wins. NaN beats every number, for the
/// maximum and for the minimum, as in PyTorch's `argmax` and `argmin`.
#[derive(CubeType, CubeTypeMut, Clone)]
#[expand(derive(Clone))]
pub struct Indexed {
    /// The values, in any format.
    pub values: Tile,
    /// Their indices, as i32 or i64. They may be broadcast.
    pub indices: Tile,
}

#[cube]
impl Tile {
    /// An i32 tile that holds each element's row for `Axis::Rows`, or its column for
    /// `Axis::Columns`. `origin` is the tile's position in the tensor, and the coordinates count
    /// from the start of the tensor.
    pub fn coordinates(
        #[comptime] distribution: Distribution,
        #[comptime] axis: Axis,
        origin: &Origin,
    ) -> Tile {
        intrinsic!(|scope| {
            let emitter = Emitter::new(scope);
            let positions = tensor_positions(&emitter, distribution, origin).into_iter();
            let words = positions.map(|position| emitter.as_word(position[axis.index()]));
            Contents::new(scope, distribution, Format::I32, words.collect()).tile(scope)
        })
    }

    /// Like [`reduce`](Self::reduce), but also returns the coordinate along `axis` of each winning
    /// element, as argmax does. `origin` is the tile's position in the tensor, and the coordinates
    /// count from the start of the tensor. See [`Indexed::reduce`].
    pub fn reduce_indexed(
        &self,
        #[comptime] axis: Axis,
        #[comptime] reduction: Reduction,
        origin: &Origin,
    ) -> Indexed {
        let candidates = Indexed {
            values: self.clone(),
            indices: Tile::coordinates(self.distribution(), axis, origin),
        };
        candidates.reduce(axis, reduction)
    }
}

/// The row and column in the tensor of each register, for a tile that lies at `origin`.
pub(super) fn tensor_positions(
    emitter: &Emitter<'_>,
    distribution: Distribution,
    origin: &OriginExpand,
) -> Vec<[Index; 2]> {
    let (scope, placement) = (emitter.scope, Placement::new(emitter, distribution));
    let corner = [
        origin.__expand_row_method(scope),
        origin.__expand_column_method(scope),
    ];
    let corner = corner.map(|start| Index::of(scope, start));
    let position = |register| {
        let within = placement.position(register);
        [0, 1].map(|axis| emitter.add(corner[axis], within[axis]))
    };
    (0..distribution.registers()).map(position).collect()
}

#[cube]
impl Indexed {
    /// The `Max`, `Min` or `AbsMax` along `axis`, with its index. If no element can win, the index
    /// is -1.
    ///
    /// It costs two calls of [`Tile::reduce`]. As for those, the whole workgroup must reach it if
    /// the axis spans waves.
    pub fn reduce(&self, #[comptime] axis: Axis, #[comptime] reduction: Reduction) -> Indexed {
        intrinsic!(|scope| {
            let [values, indices] = self.candidates(scope, reduction).map(|it| it.tile(scope));
            let best = values.__expand_reduce_method(scope, axis, reduction);
            let format = best.format;
            let terms = [&values, &indices, &best].map(|tile| (tile.into(), tile.format));
            let winners = Aligned::new(scope, terms.each_ref().map(|(term, it)| (term, *it))).map(
                scope,
                Format::U32,
                |[value, index, best]| index_if_best::expand(scope, value, index, best, format),
            );
            let first = (winners.tile(scope)).__expand_reduce_method(scope, axis, Reduction::Min);
            IndexedExpand {
                values: best,
                indices: signed(scope, first.read(scope)),
            }
        })
    }

    /// Compares each element with the matching element of `other`, and keeps the winner. `other`
    /// must have the same distribution. Use this to merge the results of the tiles of a long row,
    /// in any order. The result has no edges: an element that is beyond the edges of both operands
    /// gets the index -1.
    pub fn combine(&self, other: &Indexed, #[comptime] reduction: Reduction) -> Indexed {
        intrinsic!(|scope| {
            let [a, b] = [self, other].map(|it| it.candidates(scope, reduction));
            for tile in [&a[0], &b[0]] {
                tile.check_unmixed(scope, &Axis::BOTH, "`combine`");
            }
            let (format, own) = (a[0].format, a[0].distribution);
            if (b[0].format, b[0].distribution) != (format, own) {
                refuse(
                    scope,
                    format!(
                        "`combine` is given {} held as {} for {format} held as {own}; `convert` or \
                         `redistribute` one of them",
                        b[0].format, b[0].distribution
                    ),
                );
                return self.clone();
            }
            let winner = |register: usize| {
                let [x, i, y, j] = [&a[0], &a[1], &b[0], &b[1]].map(|it| it.words[register].into());
                let (value, index) = winner::expand(scope, x, i, y, j, reduction, format);
                (value.read_value(scope), index.read_value(scope))
            };
            let (values, indices) = (0..own.registers()).map(winner).unzip();
            let tile = |words| Contents::new(scope, own, format, words);
            IndexedExpand {
                values: tile(values).tile(scope),
                indices: signed(scope, tile(indices)),
            }
        })
    }
}

impl IndexedExpand {
    /// The values, and the indices as u32. An element that cannot win gets the reduction's identity
    /// and the index [`NONE`].
    fn candidates(&self, scope: &Scope, reduction: Reduction) -> [Contents; 2] {
        if reduction == Reduction::Sum {
            refuse(scope, "a sum has no index; use `Max`, `Min` or `AbsMax`");
        }
        if !matches!(self.indices.format, Format::I32 | Format::I64) {
            let format = self.indices.format;
            refuse(
                scope,
                format!("indices are i32 or i64, not {format}; `convert` them"),
            );
        }
        let format = number::computed(self.values.format);
        let values: TileOrScalarExpand = match reduction {
            Reduction::AbsMax => self.values.__expand_abs_method(scope).into(),
            _ => (&self.values).into(),
        };
        let terms = [(&values, format), (&(&self.indices).into(), Format::I32)];
        let (emitter, pairs) = (
            Emitter::new(scope),
            Aligned::placed_by(scope, terms, Place::shared),
        );
        let placement = Placement::new(&emitter, pairs.distribution);
        let candidate = |(register, &[value, index]): (usize, &[NativeExpand<u32>; 2])| {
            let is_listed = Condition::When(is_index::expand(scope, index).read_value(scope));
            let counts = emitter.both(
                placement.inside(&emitter, &pairs.edges, register),
                is_listed,
            );
            let or = |bits: NativeExpand<u32>, other| {
                emitter.select(counts, bits.value(scope), emitter.word(other))
            };
            (or(value, reduction.identity(format)), or(index, NONE))
        };
        let (values, indices) = pairs.registers.iter().enumerate().map(candidate).unzip();
        [(values, format), (indices, Format::U32)].map(|(words, format)| Contents {
            edges: pairs.edges,
            places: pairs.places,
            ..Contents::new(scope, pairs.distribution, format, words)
        })
    }
}

fn signed(scope: &Scope, indices: Contents) -> TileExpand {
    let format = Format::I32;
    Contents { format, ..indices }.tile(scope)
}

#[cube]
fn is_index(bits: u32) -> bool {
    i32::reinterpret(bits) >= 0
}

/// A NaN among the values always wins, since the reductions propagate NaN.
#[cube]
fn index_if_best(value: u32, index: u32, best: u32, #[comptime] format: Format) -> u32 {
    let is_best = number::compare(value, best, Comparison::Equal, format);
    let is_nan = number::compare(value, value, Comparison::NotEqual, format);
    select(is_best || is_nan, index, NONE)
}

#[cube]
fn winner(
    x: u32,
    i: u32,
    y: u32,
    j: u32,
    #[comptime] reduction: Reduction,
    #[comptime] format: Format,
) -> (u32, u32) {
    let how = comptime!(match reduction {
        Reduction::Min => Arithmetic::Min,
        _ => Arithmetic::Max,
    });
    let best = number::arithmetic(x, y, how, format);
    let (i, j) = (
        index_if_best(x, i, best, format),
        index_if_best(y, j, best, format),
    );
    (best, min(i, j))
}
