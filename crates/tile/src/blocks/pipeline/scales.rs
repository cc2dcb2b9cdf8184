//! The scales of quantised operands. Their codes lie in LDS as they are, and each wave dequantises
//! its part in registers. A lane loads its scales from global memory, one step before it needs them.

use cubecl::prelude::*;

use super::{
    PipelineTile, PipelineTileExpand, Step, StepExpand,
    form::Design,
    pieces::{half_shape, outer_axis},
};
use crate::{
    Axis, Distribution, Error, Operand, PendingProduct, TensorView, Tile,
    isa::{Operation, has},
    quant::{Quantized, QuantizedExpand, Scales, ScalesExpand},
};

/// A quantised operand, or one half of a gated one.
#[derive(Clone, Copy, Debug, Hash)]
pub struct Scaled {
    /// The left operand (0) or the right one (1).
    pub side: usize,
    /// The distribution of the whole operand's codes.
    pub codes: Distribution,
    /// Where the same registers lie in LDS. That differs if the weights are reordered.
    pub stored: Distribution,
    /// The distribution for which its scales are loaded.
    pub loaded: Distribution,
}

impl Scaled {
    /// One for each of the `halves` of an operand whose product wants the distribution `wanted`.
    pub fn all(
        side: usize,
        wanted: Distribution,
        halves: usize,
        is_reordered: bool,
    ) -> Result<Vec<Self>, Error> {
        let (outer, k, shape) = (
            outer_axis(side),
            Operand::BOTH[side].k_axis(),
            wanted.shape(),
        );
        let (mut codes, mut stored) = (wanted, wanted);
        if is_reordered {
            let order = TensorView::reordering(shape, k)?;
            stored = along(
                k,
                Distribution::from_layout(&wanted.layout().then(&order)?)?,
            )?;
            codes = Distribution::from_layout(&stored.layout().then(&order.inverse()?)?)?;
        }
        let half = wanted.sliced(outer, half_shape(side, shape, halves)[outer.index()])?;
        // In the order of memory, no instruction has to wait for the scales until the next step.
        let loaded = along(k, half)?;
        Ok(vec![
            Scaled {
                side,
                codes,
                stored,
                loaded
            };
            halves
        ])
    }
}

/// `held` with its registers in the order of memory that is contiguous along `k`.
fn along(k: Axis, held: Distribution) -> Result<Distribution, Error> {
    let mut registers = held.register_digits();
    registers.sort_by_key(|digit| (digit.axis != Some(k), digit.step));
    Distribution::new(&registers, &held.lane_digits(), &held.wave_digits())
}

#[cube]
impl PipelineTile {
    /// Starts to load the scales of `step`, in the order of [`Design::scaled`].
    pub(super) fn load_scales(&self, step: usize) -> Sequence<Scales> {
        let shared = &self.pipeline.shared;
        let mut scales = Sequence::new();
        #[unroll]
        for number in 0..shared.scales.len() {
            let scaled = comptime!(shared.form.scaled[number]);
            let (left, right) = shared.corners(&self.origin, self.first + step);
            let origin = if comptime!(scaled.side == 0) {
                left
            } else {
                right
            };
            scales.push(shared.scales[number].load(comptime!(scaled.loaded), &origin));
        }
        scales
    }
}

/// The scales of the step that comes next.
pub(super) struct NextScales(Vec<ScalesExpand>);

impl NextScales {
    /// Those of the first step of `tile`.
    pub fn first(scope: &Scope, tile: &PipelineTileExpand) -> Self {
        let loaded = tile.__expand_load_scales_method(scope, 0_usize.into());
        let loaded = Vec::from_iter(
            loaded
                .iter_cloned()
                .map(|it| it.__expand_clone_method(scope)),
        );
        NextScales(loaded.into_iter().map(|it| it.into_mut(scope)).collect())
    }

    /// Gives those of step `number`, and starts to load those of the step after it.
    pub fn take(
        &mut self,
        scope: &Scope,
        tile: &PipelineTileExpand,
        number: NativeExpand<usize>,
    ) -> SequenceExpand<Scales> {
        let mut own = Sequence::__expand_new(scope);
        if self.0.is_empty() {
            return own;
        }
        let loaded = tile
            .__expand_load_scales_method(scope, number.__expand_add_method(scope, 1_usize.into()));
        for (kept, next) in self.0.iter_mut().zip(loaded.iter_cloned()) {
            own.__expand_push_method(scope, kept.__expand_clone_method(scope));
            kept.__expand_assign_method(scope, next);
        }
        own
    }
}

#[cube]
impl Step {
    /// Starts to add the product of its operands, times any `factors`, to `sums`. All are as the
    /// hardware computes them.
    #[allow(unused_variables, reason = "they are used as the kernel is expanded")]
    pub(super) fn start_product(
        &self,
        sums: &Tile,
        factors: ComptimeOption<Tile>,
    ) -> PendingProduct {
        intrinsic!(|scope| {
            let product = self.tile.pipeline.shared.form.product;
            let operand = |side: usize| match self.quantized(scope, side) {
                Some(quantized) => (&quantized).into(),
                None => [&self.left, &self.right][side].into(),
            };
            let (left, right) = (operand(0), operand(1));
            match &factors {
                ComptimeOptionExpand::Some(factors) => {
                    sums.__expand_start_scaled_product_method(scope, left, right, factors, product)
                }
                ComptimeOptionExpand::None => {
                    sums.__expand_start_product_method(scope, left, right, product)
                }
            }
        })
    }
}

impl StepExpand {
    /// The codes and the scales of the operand on `side`, if it is quantised.
    fn quantized(&self, scope: &Scope, side: usize) -> Option<QuantizedExpand> {
        let design: &Design = &self.tile.pipeline.shared.form;
        let own = design.scaled.iter().zip(self.scales.iter_cloned());
        let (scaled, scales) =
            own.filter(|it| it.0.side == side)
                .reduce(|(gate, first), (_, second)| {
                    (
                        gate,
                        first.__expand_join_method(scope, &second, outer_axis(side)),
                    )
                })?;
        let window =
            [&self.left, &self.right][side].__expand_first_window_method(scope, scaled.stored);
        // This tells the window that the whole wave is here, as `ldmatrix` needs.
        let matrices = Operation::LoadMatrices {
            count: 4,
            transposed: false,
        };
        if has::expand(scope, matrices) {
            sync_plane::expand(scope);
        }
        let stored = window.__expand_load_method(scope);
        let words = stored.__expand_words_method(scope);
        let codes = Tile::__expand_from_words(scope, scaled.codes, stored.format(), &words);
        Some(Quantized::__expand_new(scope, &codes, &scales))
    }
}
