//! The scales of a tile's blocks, and their reciprocals. They are separate types, so that they
//! cannot be confused.

use cubecl::prelude::*;

use super::arithmetic;
use crate::{
    Axis, Distribution, Error, Format, Origin, Tile, TileExpand, View, ViewExpand, Window,
    WindowExpand,
    algebra::{arch::build::refuse, tile::contents::History},
    quant::{Block, QuantizedView, Scheme},
};

kernel_type! {
    /// For each block of a tile, the `s` that dequantises it: `x = q * s`. With zero points it is
    /// `x = (q - z) * s`. In NVFP4, `s` includes the tensor scale.
    Scales => ScalesExpand {
        pub(super) values: TileExpand,
        /// The scales as a tensor stores them, if they differ from `values`.
        pub(super) stored: Option<Box<TileExpand>>,
        pub(super) zero_points: Option<Box<TileExpand>>,
        /// Whether a matrix product has multiplied `values` by 2^126.
        pub(super) are_rebiased: bool,
        pub(super) block: Block,
        /// The scheme that computed them, if one did.
        pub(super) scheme: Option<Scheme>,
        /// The shape of the tile that they come from, if they come from one tile alone.
        pub(super) measured: Option<[usize; 2]>,
    }
}

kernel_type! {
    /// For each block of a tile, the `r` that quantises it: `q = x * r`. Transformer Engine calls
    /// this the scale.
    InverseScales => InverseScalesExpand {
        pub(super) values: TileExpand,
    }
}

impl ScalesExpand {
    /// With `change` applied to the values and to any other tiles.
    pub(in crate::algebra) fn with_each_tile(
        &self,
        change: impl Fn(&TileExpand) -> TileExpand,
    ) -> Self {
        let other = |tile: &Option<Box<TileExpand>>| tile.as_deref().map(&change).map(Box::new);
        ScalesExpand {
            values: change(&self.values),
            stored: other(&self.stored),
            zero_points: other(&self.zero_points),
            ..*self
        }
    }

    fn tiles(&mut self) -> impl Iterator<Item = &mut TileExpand> {
        let others = self.stored.iter_mut().chain(&mut self.zero_points);
        [&mut self.values]
            .into_iter()
            .chain(others.map(|it| &mut **it))
    }

    /// Whether these are e8m0 scales, one for each `block`, even if the registers now hold them in
    /// another format.
    pub(in crate::algebra::tile) fn are_exponents_of(&self, block: Block) -> bool {
        let stored = self.scheme.map_or(self.values.format, Scheme::scale_format);
        (self.block, stored) == (block, Format::E8m0)
    }

    /// Whether the two differ only in their values.
    fn is_like(&self, other: &Self) -> bool {
        let kind = |it: &Self| {
            let parts = [it.stored.is_some(), it.zero_points.is_some()];
            (it.block, it.scheme, it.measured, parts)
        };
        kind(self) == kind(other)
    }

    /// The reason, if any, why these scales do not fit an operand of `shape` whose K is the axis
    /// `k`. Along the other axis there may be more scales than blocks, because two
    /// [joined](Scales::join) tiles each keep their own scales.
    pub(in crate::algebra::tile) fn misfit(&self, shape: [usize; 2], k: Axis) -> Option<String> {
        let (own, block) = (self.values.distribution.shape(), self.block.within(shape));
        let (along, across) = (k.index(), k.other().index());
        let fits = own[along] * block[along] == shape[along]
            && shape[across].is_multiple_of(own[across])
            && (own[across] * block[across]).is_multiple_of(shape[across]);
        (!fits).then(|| {
            format!(
                "{own:?} scales are not one for each block (`{}`) of an operand of {shape:?}; load \
                 them for the distribution of its codes",
                self.block
            )
        })
    }

    /// The scales of a slice of a tile of `shape`, which these scales must [fit](Self::misfit). The
    /// slice has `distribution`, and starts at `first` along `axis`.
    pub(in crate::algebra::tile) fn part(
        &self,
        scope: &Scope,
        shape: [usize; 2],
        (axis, first): (Axis, usize),
        distribution: Distribution,
    ) -> Result<Self, Error> {
        let whole = [0, 1].map(|it| shape[it] / self.values.distribution.shape()[it]);
        let own = Block::Of(whole[0], whole[1]).within(distribution.shape());
        let (held, along) = (distribution.per_block(own)?, axis.index());
        Ok(self.with_each_tile(|tile| {
            let tile = tile.__expand_unmasked_method(scope);
            let part =
                tile.__expand_slice_method(scope, axis, first / whole[along], held.shape()[along]);
            part.__expand_redistribute_method(scope, held)
        }))
    }

    /// What `clone` does in a kernel: the new scales keep their values when these change.
    #[doc(hidden)]
    pub fn __expand_clone_method(&self, scope: &Scope) -> Self {
        self.with_each_tile(|tile| tile.__expand_clone_method(scope))
    }
}

impl IntoMut for ScalesExpand {
    fn into_mut(self, scope: &Scope) -> Self {
        self.with_each_tile(|tile| tile.clone().into_mut(scope))
    }
}

/// So that a main loop can load the scales of its next step.
impl Assign for ScalesExpand {
    fn __expand_assign_method(&mut self, scope: &Scope, value: Self) {
        if !self.is_like(&value) {
            let reason =
                "scales are assigned others of another block or scheme; use a new variable";
            return refuse(scope, reason);
        }
        let ScalesExpand {
            values,
            stored,
            zero_points,
            ..
        } = value;
        let others = stored.into_iter().chain(zero_points).map(|it| *it);
        for (own, new) in self.tiles().zip([values].into_iter().chain(others)) {
            own.__expand_assign_method(scope, new);
        }
    }
}

impl RuntimeAssign for ScalesExpand {
    fn init_mut(&self, scope: &Scope) -> Self {
        self.with_each_tile(|tile| tile.init_mut(scope))
    }
}

impl IntoMut for InverseScalesExpand {
    fn into_mut(self, _: &Scope) -> Self {
        self
    }
}

#[cube]
impl View {
    /// A window on a view that has one element for each `block` of another tensor. The window
    /// covers the blocks of that tensor's tile of `distribution` at `origin`. If you step this
    /// window and that tensor's window by the same amount, they stay matched.
    ///
    /// The tile must line up with the blocks. If it can never line up, the kernel is rejected. If
    /// that depends on a runtime value, the window loads and stores NaN wherever the tile does not
    /// line up.
    ///
    /// With [`Block::Column`] it reads weights or biases that all rows share, from a view of one
    /// row. With [`Block::Row`] it reads a value for each row, from a view of one column. A view of
    /// floats that has more rows or columns than that gives NaN. A view of integers or of e2m1
    /// must be passed with [`per_block`](crate::ViewArg::per_block), so that its shape is checked
    /// as the kernel is built.
    pub fn block_window(
        &self,
        #[comptime] distribution: Distribution,
        origin: &Origin,
        #[comptime] block: Block,
    ) -> Window {
        intrinsic!(|scope| {
            let (tile, lengths) = (distribution.shape(), block_lengths(scope, block));
            let per_block = distribution.per_block(block.within(tile));
            let per_block = per_block.unwrap_or_else(|error| {
                refuse(scope, error);
                distribution
            });
            WindowExpand::in_blocks(scope, self, per_block, origin, tile, lengths)
        })
    }
}

/// The rows and columns of `block`. An empty one rejects the kernel.
pub(super) fn block_lengths(scope: &Scope, block: Block) -> [Option<usize>; 2] {
    match block.check() {
        Ok(()) => block.lengths(),
        Err(error) => {
            refuse(scope, error);
            [None; 2]
        }
    }
}

/// The shape of the single tile that an amax comes from, if that is known. The kernel is rejected
/// if the amax was taken over another block than `block`.
pub(super) fn measured(scope: &Scope, amax: History, block: Block) -> Option<[usize; 2]> {
    let History::Amax {
        block: own,
        shape,
        of_loaded,
    } = amax
    else {
        return None;
    };
    let is_cut = |axis: usize| block.lengths()[axis].is_some_and(|length| length > shape[axis]);
    if own.within(shape) != block.within(shape) {
        refuse(
            scope,
            format!(
                "scales for the blocks `{block}` are computed from an amax of the blocks `{own}`; \
                 pass the scheme's own block to `Tile::amax`, or use `reduce_blocks` if the tile \
                 holds partial maxima"
            ),
        );
    } else if of_loaded && (0..2).any(is_cut) {
        refuse(
            scope,
            format!(
                "a tile of {shape:?} does not hold a whole block of {block}; use one that does, or \
                 gather the amax of all its parts with `accumulate_by`, or use `reduce_blocks` if \
                 the tensor is no larger than the tile"
            ),
        );
    }
    of_loaded.then_some(shape)
}

#[cube]
impl Scales {
    /// The scales that `scheme` gives blocks whose greatest magnitudes are `amax`. A scheme with zero
    /// points or a tensor scale needs more than that, so use [`QuantizedView::quantize`] for it.
    pub fn from_amax(amax: &Tile, #[comptime] scheme: Scheme) -> Scales {
        intrinsic!(|scope| ScalesExpand::from_amax(scope, amax, scheme, None))
    }

    /// Makes scales from any `values`, one for each `block`.
    pub fn new(values: &Tile, #[comptime] block: Block) -> Scales {
        intrinsic!(|scope| ScalesExpand {
            values: values.__expand_clone_method(scope),
            stored: None,
            zero_points: None,
            are_rebiased: false,
            block,
            scheme: None,
            measured: None,
        })
    }

    /// Loads from `view` the scales of the tile of `distribution` at `origin`.
    pub fn load(
        view: &View,
        #[comptime] distribution: Distribution,
        origin: &Origin,
        #[comptime] block: Block,
    ) -> Scales {
        let values = view.block_window(distribution, origin, block).load();
        Scales::new(&values, block)
    }

    /// Stores the scales and any zero points in `target`, for the tile at `origin`.
    pub fn store(&self, target: &mut QuantizedView, origin: &Origin) {
        intrinsic!(|scope| {
            if let Some(reason) = target.mismatch(self) {
                return refuse(scope, reason);
            }
            let (held, block) = (self.values.distribution, block_lengths(scope, self.block));
            // A tile with one scale along an axis may be any part of that scale's block.
            let tile = self
                .measured
                .unwrap_or([0, 1].map(|axis| match held.shape()[axis] {
                    1 => 1,
                    scales => scales * block[axis].unwrap_or(1),
                }));
            let stored = self.stored.as_deref().unwrap_or(&self.values);
            let zero_points = target
                .scales
                .zero_points
                .iter()
                .zip(self.zero_points.as_deref());
            for (view, values) in [(&target.scales.scales, stored)]
                .into_iter()
                .chain(zero_points)
            {
                WindowExpand::in_blocks(scope, view, held, origin, tile, block)
                    .__expand_store_method(scope, values);
            }
        })
    }

    /// One value for each block.
    pub fn values(&self) -> Tile {
        intrinsic!(|scope| self.values.__expand_clone_method(scope))
    }

    /// The same with rows and columns swapped, for the transpose of the tile.
    pub fn transposed(&self) -> Scales {
        intrinsic!(|scope| ScalesExpand {
            block: self.block.transposed(),
            scheme: self.scheme.map(Scheme::transposed),
            measured: self.measured.map(|[rows, columns]| [columns, rows]),
            ..self.with_each_tile(|tile| tile.__expand_transposed_method(scope))
        })
    }

    /// Concatenates these scales and `other` along `axis`, for two tiles that were
    /// [joined](Tile::join). Both must come from the same tensor. The result has no edges.
    pub fn join(&self, other: &Scales, #[comptime] axis: Axis) -> Scales {
        intrinsic!(|scope| {
            if !self.is_like(other) {
                refuse(scope, "`join` needs scales of one block and scheme");
                return self.clone();
            }
            let (mut joined, mut other) = (self.clone(), other.clone());
            for (own, next) in joined.tiles().zip(other.tiles()) {
                let [first, second] = [&*own, next].map(|it| it.__expand_unmasked_method(scope));
                *own = first.__expand_join_method(scope, &second, axis);
            }
            joined
        })
    }

    /// `1 / s`, rounded once. Scales that have zero points have no inverse.
    pub fn inverse(&self) -> InverseScales {
        intrinsic!(|scope| {
            if self.zero_points.is_some() {
                refuse(
                    scope,
                    "inverse scales would lose the zero points; call `quantize_with`",
                );
            }
            let invert = |scope: &Scope, scale| match self.scheme {
                Some(it) => {
                    arithmetic::reciprocal::expand(scope, scale, it.recipe().gives_powers_of_two())
                }
                None => arithmetic::divide::expand(scope, 1.0.into(), scale),
            };
            InverseScalesExpand {
                values: self.values.__expand_map_method(scope, invert),
            }
        })
    }
}

#[cube]
impl InverseScales {
    /// Makes inverse scales from any `values`, one for each block.
    pub fn new(values: &Tile) -> InverseScales {
        intrinsic!(|scope| InverseScalesExpand {
            values: values.__expand_clone_method(scope)
        })
    }

    /// Loads from `view` the inverse scales of the tile of `distribution` at `origin`.
    pub fn load(
        view: &View,
        #[comptime] distribution: Distribution,
        origin: &Origin,
        #[comptime] block: Block,
    ) -> InverseScales {
        InverseScales::new(&view.block_window(distribution, origin, block).load())
    }

    /// One value for each block.
    pub fn values(&self) -> Tile {
        intrinsic!(|scope| self.values.__expand_clone_method(scope))
    }
}
