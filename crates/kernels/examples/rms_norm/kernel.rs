//! The kernel and its launch.

use cubecl::prelude::*;
use wavetile::{
    Axis, Distribution, Error, Grid, Reduction, TensorView, View, launch,
    quant::{Block, QuantizedTensor, QuantizedView},
};

use super::rows::Tiling;

pub const EPSILON: f32 = 1e-5;

#[cube(launch, address_type = "dynamic")]
fn add_and_normalise(
    input: &View,
    residual: &View,
    weights: &View,
    new_residual: &mut View,
    output: &mut QuantizedView,
    grid: &Grid,
    #[comptime] held: Distribution,
) {
    let origin = grid.origin();
    let sum = input.window(held, &origin).load() + residual.window(held, &origin).load();
    let weights = weights.block_window(held, &origin, Block::Column).load();
    // Normalise the rounded sum, because that is what the next layer will read.
    let sum = sum.convert(new_residual.format());
    new_residual.window(held, &origin).store(&sum);

    let squares = (&sum * &sum).reduce(Axis::Columns, Reduction::Sum);
    let factor = (squares / input.length(Axis::Columns) as f32 + EPSILON).rsqrt();
    output.store(&(sum * factor * weights), &origin);
}

/// The tensors of one call. All but the weights have the same lengths.
pub struct Layer {
    pub input: TensorView,
    pub residual: TensorView,
    /// One weight for each column.
    pub weights: TensorView,
    /// Receives `input + residual`. It may be the same view as `residual`.
    pub new_residual: TensorView,
    /// Receives the RMSNorm of that sum.
    pub output: QuantizedTensor,
}

pub fn rms_norm(client: &Client, layer: &Layer, tiling: Tiling) -> Result<(), Error> {
    let (mut plan, held) = tiling.plan(client, layer.input.matrix_lengths()[1])?;
    let grid = plan.grid(layer.input.descriptor().lengths())?;
    let (input, weights) = (plan.input(&layer.input)?, plan.input(&layer.weights)?);
    let residual = plan.elementwise_input(&layer.residual)?;
    let new_residual = plan.output(&layer.new_residual)?;
    let output = plan.quantized_output(&layer.output)?;
    launch!(
        plan,
        add_and_normalise(input, residual, weights, new_residual, output, grid, held)
    )
}
