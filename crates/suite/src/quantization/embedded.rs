//! The tile operations inside kernels such as users write.

use anyhow::{Result, ensure};
use cubecl::prelude::*;
use fastrand::Rng;
use wavetile::{
    Distribution, Format, Grid, Plan, View,
    quant::{Block, Recipe, Scheme},
};

use super::tensors::{Pair, Tensor, dense};
use crate::{Case, Outcome, case::case, reference::decode};

pub(super) fn cases() -> Vec<Case> {
    vec![case!(
        a_mapped_tile_quantises_whether_a_block_spans_lanes_or_waves
    )]
}

/// The map turns the zeros beyond the edges into the largest values of all.
#[cube(launch, address_type = "dynamic")]
fn headroom(
    input: &View,
    elements: &mut View,
    scales: &mut View,
    grid: &Grid,
    #[comptime] held: Distribution,
    #[comptime] scheme: Scheme,
) {
    let origin = grid.origin();
    let tile = input.window(held, &origin).load().map(|x| 200.0 - x.abs());
    tile.quantize(scheme).store(elements, scales, &origin);
}

fn a_mapped_tile_quantises_whether_a_block_spans_lanes_or_waves(
    client: &Client,
) -> Result<Outcome> {
    let lengths = [37, 301];
    let layout = dense(Format::Bf16, &lengths);
    let bytes = layout.random(&mut Rng::with_seed(1));
    let mapped: Vec<_> = decode(&bytes, Format::Bf16)
        .iter()
        .map(|x| 200.0 - x.abs())
        .collect();
    let source = Tensor::new(client, layout, &bytes)?;
    for (block, tile, vector) in [
        (Block::MX, [8, 128], 4),
        (Block::MX, [8, 1024], 32),
        (Block::ROW_128, [4, 256], 1),
        (Block::Row, [2, 384], 1),
        (Block::Of(16, 48), [32, 96], 3),
    ] {
        let scheme = Scheme::new(Format::E4m3, block, Recipe::named("default", block)?)?;
        let pair = Pair::new(client, &lengths, scheme, dense)?;
        let mut plan = Plan::new(client, tile, 4)?;
        let input = plan.input(&source.view)?;
        let [elements, scales] =
            plan.quantized_output(scheme, &pair.elements.view, &pair.scales.view)?;
        let (grid, held) = (plan.grid(lengths)?, plan.raked(vector)?);
        let (count, size, addresses) = (grid.cube_count(), plan.cube_dim(), plan.address_type());
        headroom::launch(
            client, count, size, addresses, input, elements, scales, grid, held, scheme,
        );
        pair.expect(&mapped, scheme)?;

        let mut small = Plan::new(client, [1, 16], 1)?;
        let refused = small.quantized_output(scheme, &pair.elements.view, &pair.scales.view);
        ensure!(
            refused.is_err(),
            "a tile of 1 by 16 was taken for whole blocks of {block}"
        );
    }
    Ok(Outcome::Passed)
}
