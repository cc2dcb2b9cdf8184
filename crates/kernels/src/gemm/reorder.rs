//! Copies 4-bit weights into the order that a GEMM reads fastest.

use cubecl::prelude::*;
use wavetile::{
    Assume, Axis, Descriptor, Distribution, Error, Grid, Plan, TensorView, Tile, View, launch,
    quant::QuantizedTensor,
};

const TILE: [usize; 2] = [16, 512];
const WAVES: usize = 4;

/// In the distribution `held`, a lane has whole reordering groups. `moved` says where the same
/// registers belong after the reordering.
#[cube(launch, address_type = "dynamic")]
fn reorder(
    from: &View,
    to: &mut View,
    grid: &Grid,
    #[comptime] held: Distribution,
    #[comptime] moved: Distribution,
) {
    let origin = grid.origin();
    let tile = from.window(held, &origin).load();
    to.window(held, &origin)
        .store(&Tile::from_words(moved, tile.format(), &tile.words()));
}

/// Copies the 4-bit `weights`, of `[.., N, K]`, into the order that a GEMM on NVIDIA converts to 16
/// bits with the fewest instructions. The copy shares the scales of `weights`. K must be a multiple
/// of 32.
///
/// This allocates the new codes, so call it once, as you load a model. The result has the same
/// values, and every call accepts it. But only a [`Gemm`](crate::Gemm) and a
/// [pipeline](wavetile::PipelineSpec::quantized) read it quickly. On AMD the plain order is the
/// fastest, so there this returns `weights` unchanged.
pub fn reorder_weights(
    client: &Client,
    weights: &QuantizedTensor,
) -> Result<QuantizedTensor, Error> {
    let (codes, mut plan) = (weights.codes(), Plan::new(client, TILE, WAVES)?);
    if codes.as_stored(Axis::Columns).is_some() {
        return Ok(weights.clone());
    }
    let lengths = Vec::from_iter(codes.descriptor().lengths());
    // Check first, so that every device refuses the same weights.
    codes
        .with_descriptor(Descriptor::dense(&lengths)?)?
        .reordered()?;
    if plan
        .target()
        .instruction_set()
        .is_none_or(|arch| arch.is_amd())
    {
        return Ok(weights.clone());
    }
    let stored = TensorView::empty(client, codes.format(), &lengths)?;
    let held = plan.raked(TensorView::REORDERED_GROUP)?;
    let moved = Distribution::from_layout(
        &held
            .layout()
            .then(&TensorView::reordering(TILE, Axis::Columns)?)?,
    )?;
    let (from, to) = (plan.input(codes)?, plan.output(&stored)?);
    let [from, to] = [from, to].map(|it| it.assuming(Assume::Vectors));
    let grid = plan.grid(lengths)?;
    launch!(plan, reorder(from, to, grid, held, moved))?;
    let (zero_points, tensor_scale) = (weights.zero_points(), weights.tensor_scale());
    QuantizedTensor::from_parts(
        &stored.reordered()?,
        weights.scales(),
        zero_points,
        tensor_scale,
        weights.scheme(),
    )
}
