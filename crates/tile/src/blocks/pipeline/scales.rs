//! The scales of quantised operands. Their codes lie in LDS as they are, and each wave dequantises
//! its part in registers. A lane loads its scales from global memory, one step before it needs them.

use cubecl::prelude::*;

use super::{
    PipelineTile, PipelineTileExpand, Step, StepExpand,
    form::Design,
    pieces::{half_shape, outer_axis},
};
use crate::{
    Axis, Digit, Distribution, Error, Operand, PendingProduct, TensorView, Tile,
    isa::{Operation, has},
    quant::{Quantized, QuantizedExpand, Scales, ScalesExpand},
};

/// All that a pipeline's design needs to know of a quantised operand.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Coded {
    /// The elements of a block along K, unless one spans it.
    pub block: Option<usize>,
    /// Whether its codes are [reordered](TensorView::reordered).
    pub is_reordered: bool,
}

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
    /// For one of the `halves` of an operand that is stored as `coded`, and whose product wants the
    /// distribution `wanted`.
    pub fn new(
        side: usize,
        wanted: Distribution,
        halves: usize,
        coded: Coded,
    ) -> Result<Self, Error> {
        let (outer, k, shape) = (
            outer_axis(side),
            Operand::BOTH[side].k_axis(),
            wanted.shape(),
        );
        let (mut codes, mut stored) = (wanted, wanted);
        if coded.is_reordered {
            let order = TensorView::reordering(shape, k)?;
            stored =
                Distribution::from_layout(&wanted.layout().then(&order)?)?.with_registers_along(k);
            codes = Distribution::from_layout(&stored.layout().then(&order.inverse()?)?)?;
        }
        let half = wanted.sliced(outer, half_shape(side, shape, halves)[outer.index()])?;
        // In the order of memory, no instruction has to wait for the scales until the next step.
        let loaded = shared_out(half, k, coded.block)
            .unwrap_or(half)
            .with_registers_along(k);
        Ok(Scaled {
            side,
            codes,
            stored,
            loaded,
        })
    }
}

/// On NVIDIA, four neighbouring lanes hold parts of the same blocks of `held`. If a step has enough
/// blocks, each of them loads and converts the scales of a quarter of `k`, and the product shuffles those.
fn shared_out(held: Distribution, k: Axis, block: Option<usize>) -> Option<Distribution> {
    const LANES: usize = 4;
    let (mut lanes, quarter) = (held.lane_digits(), held.shape()[k.index()] / LANES);
    let has_words = quarter.is_multiple_of(size_of::<u32>() * block?);
    (has_words && lanes.first() == Some(&Digit::along(k, LANES, 2))).then_some(())?;
    lanes[0] = Digit::along(k, LANES, quarter);
    let mut registers = held.register_digits();
    registers.retain(|digit| digit.axis != Some(k));
    registers.push(Digit::along(k, quarter, 1));
    Distribution::new(&registers, &lanes, &held.wave_digits()).ok()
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
