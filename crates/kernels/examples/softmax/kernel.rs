//! The kernel and its launch.

use std::f32::consts::LOG2_E;

use cubecl::prelude::*;
use wavetile::{Axis, Distribution, Error, Grid, Reduction, TensorView, View, launch};

use super::rows::Tiling;

#[cube(launch, address_type = "dynamic")]
fn softmax_rows(input: &View, output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let origin = grid.origin();
    let x = input.window(held, &origin).load().fill(f32::NEG_INFINITY);
    let weights = ((&x - x.reduce(Axis::Columns, Reduction::Max)) * LOG2_E).exp2();
    let total = weights.reduce(Axis::Columns, Reduction::Sum);
    output
        .window(held, &origin)
        .store(&(weights * total.recip()));
}

/// Writes the softmax of each row of `input` to `output`, which has the same lengths.
pub fn softmax(
    client: &Client,
    input: &TensorView,
    output: &TensorView,
    tiling: Tiling,
) -> Result<(), Error> {
    let (mut plan, held) = tiling.plan(client, input.matrix_lengths()[1])?;
    let grid = plan.grid(input.descriptor().lengths())?;
    let (input, output) = (plan.input(input)?, plan.output(output)?);
    launch!(plan, softmax_rows(input, output, grid, held))
}
