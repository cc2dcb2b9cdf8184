//! The scales of quantised operands. The codes are copied to LDS unchanged, and each wave dequantises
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

/// The properties of a quantised operand that a pipeline's design depends on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Coded {
    /// The length of a scale block along K, or `None` if one block spans all of K.
    pub block: Option<usize>,
    /// Whether its codes are [reordered](TensorView::reordered).
    pub is_reordered: bool,
}

/// The distributions of a quantised operand, or of one half (gate or up) of a gated operand.
#[derive(Clone, Copy, Debug, Hash)]
pub struct Scaled {
    /// The left operand (0) or the right one (1).
    pub side: usize,
    /// The distribution of the whole operand's codes.
    pub codes: Distribution,
    /// The distribution that loads those codes from LDS into the same registers. It differs from
    /// `codes` only if the weights are reordered.
    pub stored: Distribution,
    /// The distribution of the elements whose scales each lane loads.
    pub loaded: Distribution,
}

impl Scaled {
    /// The distributions for one half of an operand. `halves` is 2 for a gated operand, and
    /// otherwise 1. `coded` says how the operand is stored, and `wanted` is the distribution that the
    /// product needs.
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
        // The registers follow the scales' order in memory. No instruction then has to rearrange the
        // scales, so nothing waits for their load until the next step.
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

/// A distribution in which four neighbouring lanes divide the loading of scales among them.
///
/// On NVIDIA, four neighbouring lanes hold parts of the same scale blocks of `held`. If a step has
/// enough blocks, each lane loads and converts the scales for a quarter of axis `k`. The product then
/// shares the scales by shuffles. In any other case, this returns `None`.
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

/// The prefetched scales of the next step.
pub(super) struct NextScales(Vec<ScalesExpand>);

impl NextScales {
    /// Starts to load the scales of the first step of `tile`.
    pub fn first(scope: &Scope, tile: &PipelineTileExpand) -> Self {
        let loaded = tile.__expand_load_scales_method(scope, 0_usize.into());
        let loaded = Vec::from_iter(
            loaded
                .iter_cloned()
                .map(|it| it.__expand_clone_method(scope)),
        );
        NextScales(loaded.into_iter().map(|it| it.into_mut(scope)).collect())
    }

    /// Returns the scales of step `number`, and starts to load those of the next step.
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
    /// Starts to add the product of the step's operands, times any `factors`, to `sums`. If the
    /// hardware computes the transpose of the result, `sums` and `factors` must be transposed too.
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
        // `ldmatrix` needs every lane of the wave. `sync_plane` tells the window that all lanes are
        // active.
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
