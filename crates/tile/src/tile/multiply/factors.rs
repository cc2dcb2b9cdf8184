//! The two operands of one multiplication, wherever they lie, and the instructions that multiply them.

use cubecl::prelude::*;
use pliron::value::Value;

use super::{
    matrix_multiply,
    product::{Product, refuse},
    scaled::MxFactors,
    zeros,
};
use crate::{
    Axis, Error, Operand, OriginExpand, Overflow, Route, Tile, TileExpand, View, ViewExpand,
    algebra::{
        emit::{
            emitter::{Condition, Emitter},
            wave, words,
        },
        memory::edge::{Cover, Edge, covers},
        tile::{contents::Contents, place::Place},
    },
    isa::GroupInstruction,
    quant::{Quantized, QuantizedExpand, ScalesExpand},
};

/// What a product multiplies: a [`Tile`] or a [`Quantized`] one in registers, or a [`View`] of a tile in LDS.
#[diagnostic::on_unimplemented(
    note = "an operand is a `Tile` or a `View` of LDS; call `load` on a `Window`"
)]
pub trait TileOrView {}

impl TileOrView for Tile {}
impl TileOrView for Quantized {}
impl TileOrView for View {}

/// The expanded form of a [`TileOrView`]. `#[cube]` converts each argument with `into`.
#[doc(hidden)]
#[derive(Clone)]
pub enum Source {
    /// With scales, the tile holds codes.
    Registers(Box<TileExpand>, Option<Box<ScalesExpand>>),
    Lds(Box<ViewExpand>),
}

impl From<&TileExpand> for Source {
    fn from(tile: &TileExpand) -> Self {
        Source::Registers(Box::new(tile.clone()), None)
    }
}

impl From<&mut TileExpand> for Source {
    fn from(tile: &mut TileExpand) -> Self {
        Source::Registers(Box::new(tile.clone()), None)
    }
}

impl From<&QuantizedExpand> for Source {
    fn from(tile: &QuantizedExpand) -> Self {
        Source::Registers(tile.codes.clone().into(), Some(tile.scales.clone().into()))
    }
}

impl From<&ViewExpand> for Source {
    fn from(view: &ViewExpand) -> Self {
        Source::Lds(Box::new(view.clone()))
    }
}

impl From<&mut ViewExpand> for Source {
    fn from(view: &mut ViewExpand) -> Self {
        Source::Lds(Box::new(view.clone()))
    }
}

impl Source {
    /// A snapshot of the operand, which later assignments do not change.
    pub(super) fn read(self, scope: &Scope) -> Self {
        match self {
            Source::Registers(tile, scales) => {
                Source::Registers(tile.read(scope).tile(scope).into(), scales)
            }
            view => view,
        }
    }

    /// The operand's rows and columns. For a view that the kernel has sliced, these are the largest
    /// possible lengths.
    fn shape(&self, scope: &Scope, operand: Operand) -> Result<[usize; 2], Error> {
        match self {
            Source::Registers(tile, _) => Ok(tile.distribution.shape()),
            Source::Lds(view) => {
                let lengths = view.matrix_lengths(&Emitter::new(scope));
                let shape = lengths.map(|length| length.facts().max);
                if view.memory.lds_place().is_none() || shape.contains(&usize::MAX) {
                    return refuse(format!(
                        "operand {operand:?} is a view of global memory, or one with runtime \
                         lengths; load a tile from it through a window, and multiply that"
                    ));
                }
                Ok(shape)
            }
        }
    }

    /// Whether part of `axis` may lie outside a tensor. LDS does not record edges, so this is
    /// always true for an operand in LDS.
    pub(super) fn may_hang_over(&self, scope: &Scope, axis: usize) -> bool {
        match self {
            Source::Registers(tile, _) => {
                let tile = tile.read(scope);
                tile.edges[axis].is_some() || tile.places[axis] == Place::Lost
            }
            Source::Lds(_) => true,
        }
    }

    pub(super) fn view(&self) -> Option<&ViewExpand> {
        match self {
            Source::Registers(..) => None,
            Source::Lds(view) => Some(view),
        }
    }
}

/// Rejects the kernel unless the product can tell where K ends. It is enough that one operand has
/// an edge along K, or lies in LDS with zeros beyond the end of K.
fn check_depths(scope: &Scope, sources: &[Source; 2]) {
    let tiles = Operand::BOTH.map(|operand| match &sources[operand.index()] {
        Source::Registers(tile, _) => Some((tile.read(scope), operand.k_axis())),
        Source::Lds(_) => None,
    });
    let is_ended = tiles.iter().any(|it| {
        (it.as_ref()).is_none_or(|(tile, k)| matches!(tile.places[k.index()], Place::At(..)))
    });
    for (tile, k) in tiles.into_iter().flatten() {
        tile.check_unmixed(scope, &[k], "a product");
        if !is_ended && tile.edges[k.index()].is_none() {
            tile.check_found(scope, &[k], "a product");
        }
    }
}

/// A and B, checked against their product. Those in registers have the product's distribution.
#[derive(Clone)]
pub(super) struct Factors {
    /// The product of one slice of K.
    pub slice: Product,
    pub depth: usize,
    pub sources: [Source; 2],
    /// Whether each operand is still zero beyond its edges, as it was when a window loaded it.
    are_as_loaded: [bool; 2],
    /// If A's scales were divided by a factor for each row, the factors by which the product's rows
    /// must be multiplied.
    pub row_scales: Option<TileExpand>,
    /// The operands that replace `sources`, if the matrix instruction applies their scales.
    mx: Option<MxFactors>,
}

impl Factors {
    /// With `may_rescale`, it may have [`row_scales`](Self::row_scales).
    pub fn new(
        scope: &Scope,
        product: &Product,
        mut sources: [Source; 2],
        may_rescale: bool,
    ) -> Result<Self, Error> {
        let tiling = product.tiling;
        let [a, b] = Operand::BOTH.map(|operand| {
            tiling.depth_of(operand, sources[operand.index()].shape(scope, operand)?)
        });
        let (depth, b_depth) = (a?, b?);
        if depth != b_depth {
            return refuse(format!(
                "A has {depth} columns and B has {b_depth} rows, but both are K; take their \
                 distributions from one `Product`, or `slice` the longer"
            ));
        }
        let format = |side: usize| match &sources[side] {
            Source::Registers(tile, None) => tile.format,
            Source::Registers(..) => tiling.instruction.formats[side],
            Source::Lds(view) => view.format,
        };
        tiling.instruction.check_widening([0, 1].map(format))?;
        let slice = tiling.slice_of(depth)?;
        check_depths(scope, &sources);
        let mut has_end = false;
        for (source, k) in sources.iter().zip(Operand::BOTH.map(Operand::k_axis)) {
            if let Source::Registers(tile, scales) = source {
                has_end |= source.may_hang_over(scope, k.index());
                let misfit = |it: &ScalesExpand| it.misfit(tile.distribution.shape(), k);
                scales.as_deref().and_then(misfit).map_or(Ok(()), refuse)?;
            }
        }
        let (mut are_as_loaded, mut row_scales) = ([true; 2], None);
        let mx = MxFactors::new(scope, tiling, &sources, depth)?;
        for operand in Operand::BOTH.into_iter().filter(|_| mx.is_none()) {
            let (tile, scales) = match &mut sources[operand.index()] {
                Source::Registers(tile, scales) => (tile, scales),
                Source::Lds(view) => {
                    zeros::note_operand(scope, view);
                    continue;
                }
            };
            are_as_loaded[operand.index()] =
                scales.is_none() && tile.read(scope).is_as_loaded(scope);
            let (wanted, format) = (
                tiling.product(depth)?.operand(operand),
                slice.format(operand),
            );
            // Narrow elements cost less to move between lanes, and more to pick out of their words.
            let changes_lanes = tile.distribution.route_to(&wanted)? > Route::Registers;
            if let Some(scales) = scales {
                let k = operand.k_axis();
                // A scale beyond the end of K may have any value, and could then decide the power
                // of two that its row is divided by.
                if may_rescale && operand == Operand::A && !has_end {
                    row_scales = scales.rebias(scope, tile, format);
                }
                let prepared = scales.clone().prepared(scope, tile.format, format, k);
                **scales = prepared.part(scope, wanted.shape(), (k, 0), wanted)?;
                // Each slice must hold whole blocks, or lie within one.
                scales.part(
                    scope,
                    wanted.shape(),
                    (operand.k_axis(), 0),
                    slice.operand(operand),
                )?;
            } else if changes_lanes == (format.bytes() < tile.format.bytes()) {
                **tile = tile.__expand_convert_method(scope, format);
            }
            **tile = tile.__expand_redistribute_method(scope, wanted);
        }
        Ok(Factors {
            slice,
            depth,
            sources,
            are_as_loaded,
            row_scales,
            mx,
        })
    }

    /// The operands that are in LDS.
    pub fn views(&self) -> impl Iterator<Item = &ViewExpand> {
        self.sources.iter().filter_map(Source::view)
    }

    /// Whether A must be loaded or dequantised before the instruction can use it.
    pub fn has_work_on_a(&self) -> bool {
        !matches!(self.sources[0], Source::Registers(_, None))
    }

    /// The `wgmma` instruction that reads B directly from LDS, if there is one.
    pub fn group(&self, scope: &Scope) -> Option<GroupInstruction> {
        let [a, b] = (self.sources.each_ref()).map(|source| source.view()?.operand_layout(scope));
        self.slice.tiling.group_for(a.as_ref(), &b?)
    }

    /// Adds the product to `sums`, one slice of K and one instruction at a time.
    pub fn add_to(&self, scope: &Scope, sums: &mut [Value]) {
        if let Some(mx) = &self.mx {
            return mx.add_to(scope, sums);
        }
        for first in (0..self.depth).step_by(self.slice.depth()) {
            let tiles = Operand::BOTH.map(|operand| self.slice_from(scope, operand, first));
            let [a_edge, b_edge] =
                Operand::BOTH.map(|it| tiles[it.index()].edges[it.k_axis().index()]);
            let words =
                Operand::BOTH.map(|it| self.words(scope, it, &tiles[it.index()], [a_edge, b_edge]));
            self.add_slice(scope, &words, sums);
        }
    }

    /// The words of one slice of an operand, as the instruction takes them. A and B end at `ends`.
    pub fn words(
        &self,
        scope: &Scope,
        operand: Operand,
        slice: &Contents,
        ends: [Option<Edge>; 2],
    ) -> Vec<Value> {
        let (emitter, side) = (Emitter::new(scope), operand.index());
        let tile = slice.converted(scope, self.slice.format(operand), Overflow::default());
        let zeroed = |inner: &Emitter<'_>| {
            let mut edges = [None; 2];
            edges[operand.k_axis().index()] = Edge::intersection(inner, ends[0], ends[1]);
            tile.clone().zeroed_beyond(inner.scope, edges).words
        };
        // Even zero times infinity is NaN, so both operands must be zero beyond K. A computed tile
        // may hold anything there, and a loaded one holds data if the other operand ends first.
        let is_ready = match self.sources[side] {
            Source::Lds(_) => Condition::Always,
            _ if !self.are_as_loaded[side] => Condition::Never,
            _ if ends[0] == ends[1] => Condition::Always,
            _ => {
                let whole = [0, self.slice.depth() - 1].map(Into::into);
                covers(&emitter, ends[1 - side], Cover::All, whole)
            }
        };
        emitter.choose(is_ready, tile.words.len(), |_| tile.words.clone(), zeroed)
    }

    /// The slice of an operand that begins at `first` of K.
    pub fn slice_from(&self, scope: &Scope, operand: Operand, first: usize) -> Contents {
        wave::note_whole(scope);
        let k = operand.k_axis();
        let tile = match &self.sources[operand.index()] {
            Source::Registers(tile, scales) => {
                let part = match self.depth == self.slice.depth() {
                    true => *tile.clone(),
                    false => tile.__expand_slice_method(scope, k, first, self.slice.depth()),
                };
                let Some(scales) = scales else {
                    return part.read(scope);
                };
                let scales = scales.part(
                    scope,
                    tile.distribution.shape(),
                    (k, first),
                    part.distribution,
                );
                let scales = scales.expect("`new` has checked the blocks");
                return part.times(scope, &scales, self.slice.format(operand));
            }
            Source::Lds(view) => {
                let corner = Axis::BOTH.map(|axis| if axis == k { first } else { 0 }.into());
                let origin = OriginExpand::new(scope, corner.into());
                let window =
                    view.__expand_window_method(scope, self.slice.operand(operand), &origin);
                window.__expand_load_method(scope)
            }
        };
        tile.read(scope)
    }

    fn add_slice(&self, scope: &Scope, words: &[Vec<Value>; 2], sums: &mut [Value]) {
        let tiling = self.slice.tiling;
        let instruction = tiling.issued().for_depth(self.slice.depth());
        let [rows, columns] = tiling.repeats();
        let (depth, count) = (
            self.slice.depth() / instruction.shape[2],
            instruction.accumulators(),
        );
        // The words of one instruction, by its repeat along M or N and along K.
        let part = |side: usize, repeat: usize, k: usize| {
            let length = words[side].len() / [rows, columns][side] / depth;
            words::sequence(
                scope,
                &words[side][(repeat * depth + k) * length..][..length],
            )
        };
        for k in 0..depth {
            for row in 0..rows {
                for step in 0..columns {
                    // Serpentine order, so that every instruction shares an operand with the
                    // previous one.
                    let column = if row % 2 == 0 {
                        step
                    } else {
                        columns - 1 - step
                    };
                    let mut operands = [part(0, row, k), part(1, column, k)];
                    if tiling.swapped {
                        operands.reverse();
                    }
                    let own = &mut sums[(row * columns + column) * count..][..count];
                    let ([a, b], before) = (&operands, words::sequence(scope, own));
                    let after = matrix_multiply::expand(scope, instruction, a, b, &before);
                    own.copy_from_slice(&words::values(scope, &after));
                }
            }
        }
    }
}
