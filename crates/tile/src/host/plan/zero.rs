//! Fills an output with zeros before the kernel that updates it atomically.

use std::cmp::Reverse;

use cubecl::prelude::*;

use super::{Assume, Plan};
use crate::{Distribution, Error, Grid, TensorView, Tile, View, launch};

const WAVES: usize = 4;

#[cube(launch, address_type = "dynamic")]
fn zero(output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    output
        .window(held, &grid.origin())
        .store(&Tile::splat(held, 0.0));
}

/// Queues the kernel that zeroes `tensor`. That kernel treats any tensor as one row, so that
/// different shapes share it.
pub(super) fn launch(client: &Client, owner: &Plan, tensor: &TensorView) -> Result<(), Error> {
    let descriptor = tensor.descriptor();
    let mut order: Vec<_> = (0..descriptor.rank()).collect();
    order.sort_by_key(|&axis| Reverse(descriptor.stride(axis)));
    let row = (1..order.len()).try_fold(descriptor.permute(&order)?, |it, _| it.merge(0))?;

    let run = tensor.format().per_vector();
    let mut plan = Plan::new(client, [1, WAVES * owner.target.wave_size * run], WAVES)?;
    let output = plan.output(&tensor.with_descriptor(row)?)?;
    let (output, grid) = (
        output.assuming(Assume::Alignment),
        plan.grid(row.lengths())?,
    );
    launch!(plan, zero(output, grid, plan.raked(run)?))
}
