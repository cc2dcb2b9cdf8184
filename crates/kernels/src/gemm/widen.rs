//! Dequantises an operand into the workspace, to the values that the main loop would give it.

use cubecl::prelude::*;
use wavetile::{
    Assume, Axis, Distribution, Error, Format, Grid, Plan, TensorView, View, launch,
    quant::{QuantizedTensor, QuantizedView},
};

const TILE: [usize; 2] = [16, 512];
const WAVES: usize = 4;
/// The elements of one 16-byte store.
const VECTOR: usize = 8;

#[cube(launch, address_type = "dynamic")]
fn widen_rows(from: &QuantizedView, to: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let origin = grid.origin();
    to.window(held, &origin).store(&from.load(held, &origin));
}

/// Queues a kernel that writes the values of `from` to `to`.
///
/// [`dequantize`](crate::dequantize) would clip a weight that is too large for f16, and the product
/// would be finite and wrong. Here such a weight becomes infinite.
pub(super) fn widen(client: &Client, from: &QuantizedTensor, to: &TensorView) -> Result<(), Error> {
    if to.format() != Format::F16 {
        return crate::dequantize(client, from, to);
    }
    let (from, to) = match to.runs_along() {
        Axis::Columns => (from.clone(), to.clone()),
        Axis::Rows => (from.transpose()?, to.transpose()?),
    };
    let mut plan = Plan::new(client, TILE, WAVES)?;
    let (grid, held) = (plan.grid(to.descriptor().lengths())?, plan.raked(VECTOR)?);
    let from = plan.quantized_input(&from)?;
    let to = plan.output(&to)?.assuming(Assume::Vectors);
    launch!(plan, widen_rows(from, to, grid, held))
}
