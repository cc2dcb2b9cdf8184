//! A quantised tensor as a kernel sees it: its codes, its scales and its scheme.

use cubecl::prelude::*;

use crate::{
    Axis, Distribution, Format, Origin, Tile, View, ViewExpand,
    algebra::{
        arch::build::refuse,
        emit::{
            emitter::{Condition, Emitter},
            index::Index,
        },
    },
    quant::{Quantized, Scales, ScalesExpand, ScalesViewExpand, Scheme},
};

kernel_type! {
    /// A [`QuantizedTensor`](crate::quant::QuantizedTensor) in a kernel.
    ///
    /// It is a kernel parameter, which [`Plan::quantized_output`](crate::Plan::quantized_output),
    /// [`Plan::scaled_output`](crate::Plan::scaled_output) or
    /// [`Plan::quantized_input`](crate::Plan::quantized_input) supplies. It carries its scheme, so
    /// the kernel needs no other parameter for that.
    QuantizedView => QuantizedViewExpand {
        pub(in crate::algebra) codes: ViewExpand,
        pub(in crate::algebra) scales: ScalesViewExpand,
        /// The plan's tile.
        pub(in crate::algebra) tile: [usize; 2],
        /// Whether each such tile holds whole blocks. Only the host knows how long a row is.
        pub(in crate::algebra) holds_blocks: bool,
    }
}

impl IntoMut for QuantizedViewExpand {
    fn into_mut(self, _: &Scope) -> Self {
        self
    }
}

#[cube]
impl QuantizedView {
    /// Quantises `tile`, and stores its codes at `origin`.
    ///
    /// In a view from [`Plan::quantized_output`](crate::Plan::quantized_output), it computes and
    /// stores the scales too. The tile must then hold whole blocks, and the whole workgroup must
    /// reach this call if a block spans waves. In a view from
    /// [`Plan::scaled_output`](crate::Plan::scaled_output), it divides by the tensor's scales.
    pub fn store(&mut self, tile: &Tile, origin: &Origin) {
        let (held, scheme) = (tile.distribution(), self.scheme());
        let computes_scales = self.computes_scales();
        if comptime!(computes_scales) {
            let quantized = self.quantize(tile, origin);
            self.codes().window(held, origin).store(&quantized.codes());
            quantized.scales().store(self, origin);
        } else {
            let codes = tile.quantize_with(&self.load_scales(held, origin), scheme);
            self.codes().window(held, origin).store(&codes);
        }
    }

    /// [`Tile::quantize`] in this tensor's scheme, under any tensor scale of the matrix at `origin`.
    pub fn quantize(&self, tile: &Tile, origin: &Origin) -> Quantized {
        intrinsic!(|scope| {
            let tensor_scale = self
                .scales
                .load_tensor_scale(scope, tile.distribution, origin);
            tile.quantize(scope, self.scales.scheme, tensor_scale.as_ref())
        })
    }

    /// The tile of `distribution` at `origin`, dequantised to f32.
    pub fn load(&self, #[comptime] distribution: Distribution, origin: &Origin) -> Tile {
        let scales = self.load_scales(distribution, origin);
        let codes = self.codes().window(distribution, origin).load();
        codes.dequantize(&scales, Format::F32)
    }

    /// The scales of the tile of `distribution` at `origin`.
    pub fn load_scales(&self, #[comptime] distribution: Distribution, origin: &Origin) -> Scales {
        intrinsic!(|scope| self
            .scales
            .__expand_load_method(scope, distribution, origin))
    }

    /// [`View::slice`] of the codes, with the scales that go with them. The slice must start at the
    /// start of a block, and the expression must show that at compile time, as `n * 128` does.
    ///
    /// If a block spans the whole axis and the kernel computes the scales, `start` must be 0. If
    /// the kernel only reads the scales, such a slice may start anywhere.
    pub fn slice(&self, #[comptime] axis: Axis, start: usize, end: usize) -> QuantizedView {
        intrinsic!(|scope| {
            let mut view = self.clone();
            view.codes = self.codes.__expand_slice_method(scope, axis, start, end);
            let (emitter, start) = (Emitter::new(scope), Index::coordinate(scope, start));
            let Some(block) = self.scales.scheme.block().lengths()[axis.index()] else {
                if self.scales.scales.writable && start.known() != Some(0) {
                    refuse(
                        scope,
                        format!(
                            "all the {axis} share a scale, so a slice of them would overwrite the \
                             scale of the others; start it at 0, or use smaller blocks, or supply \
                             the scales"
                        ),
                    );
                }
                return view;
            };
            if emitter.is_multiple(start, block) != Condition::Always {
                refuse(
                    scope,
                    format!(
                        "a slice of the {axis} may start inside a block of {block} {axis} that \
                         share a scale; write its start as a product, such as `n * {block}`"
                    ),
                );
            }
            let length = Index::of(scope, view.codes.__expand_length_method(scope, axis));
            let first = emitter.div(start, block);
            let last = emitter.add(first, emitter.div(length.plus(block - 1), block));
            let [first, last] = [first, last].map(|it| it.give(scope));
            for view in [&mut view.scales.scales]
                .into_iter()
                .chain(&mut view.scales.zero_points)
            {
                *view = view.__expand_slice_method(scope, axis, first, last);
            }
            view
        })
    }

    /// The view of the codes.
    pub fn codes(&self) -> View {
        intrinsic!(|_| self.codes.clone())
    }

    /// The view of the scales, with one element for each block.
    pub fn scales(&self) -> View {
        intrinsic!(|_| self.scales.scales.clone())
    }

    /// The tensor's scheme.
    pub fn scheme(&self) -> comptime_type!(Scheme) {
        intrinsic!(|_| self.scales.scheme)
    }

    /// Whether the kernel writes the scales, and does not only read them.
    pub fn computes_scales(&self) -> comptime_type!(bool) {
        intrinsic!(|_| self.scales.scales.writable)
    }
}

impl QuantizedViewExpand {
    /// The reason, if any, why `scales` would not dequantise this tensor.
    pub(super) fn mismatch(&self, scales: &ScalesExpand) -> Option<String> {
        let (scheme, tile, block) = (self.scales.scheme, self.tile, self.scales.scheme.block());
        let parts = [scales.zero_points.is_some(), scales.stored.is_some()];
        if scales.block != block
            || scales.scheme.is_some_and(|used| used != scheme)
            || parts != [scheme.has_zero_points(), scheme.has_tensor_scale()]
        {
            let used = scales.scheme.map_or_else(
                || format!("the blocks `{}`", scales.block),
                |used| format!("{used:?}"),
            );
            return Some(format!(
                "scales for {used} are stored in a tensor of {scheme:?}; compute them with the \
                 view's own `scheme()`"
            ));
        }
        let shape = scales.measured?;
        let is_cut = |axis: usize| block.lengths()[axis].is_none() && shape[axis] < tile[axis];
        if !self.holds_blocks {
            Some(format!(
                "the plan's tile of {tile:?} does not hold whole blocks (`{block}`) of the output, \
                 so their scales cannot come from one tile; use a tile that holds them, or gather \
                 the amax with `accumulate_by` and then call `Tile::quantize_with`"
            ))
        } else if (0..2).any(is_cut) {
            Some(format!(
                "the scales come from a part of {shape:?} of the plan's tile of {tile:?}, but only \
                 the whole tile is sure to hold whole blocks (`{block}`); quantise the whole tile \
                 at once, or gather the amax of its parts with `accumulate_by`"
            ))
        } else {
            None
        }
    }
}
