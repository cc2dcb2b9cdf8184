//! The tile operations inside kernels such as users write.

use anyhow::Result;
use cubecl::{future::block_on, prelude::*};
use fastrand::Rng;
use wavetile::{
    Distribution, Error, Format, Grid, Plan, View, launch,
    quant::{Block, QuantizedArg, QuantizedTensor, QuantizedView, Recipe, Scheme},
};

use super::{
    reference,
    tensors::{Pair, Tensor, dense},
};
use crate::{Case, Outcome, case::case, reference::decode, windows::harness::refused};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(a_mapped_tile_quantises_whether_a_block_spans_lanes_or_waves),
        case!(one_kernel_requantises_under_computed_or_supplied_scales),
    ]
}

/// The map turns the zeros beyond the edges into the largest values of all.
#[cube(launch, address_type = "dynamic")]
fn headroom(input: &View, output: &mut QuantizedView, grid: &Grid, #[comptime] held: Distribution) {
    let origin = grid.origin();
    let tile = input.window(held, &origin).load().map(|x| 200.0 - x.abs());
    output.store(&tile, &origin);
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
        let output = plan.quantized_output(&pair.tensor)?;
        let (grid, held) = (plan.grid(lengths)?, plan.raked(vector)?);
        launch!(plan, headroom(input, output, grid, held))?;
        pair.expect(&mapped)?;
    }
    Ok(Outcome::Passed)
}

#[cube(launch, address_type = "dynamic")]
fn requantize(
    input: &QuantizedView,
    output: &mut QuantizedView,
    grid: &Grid,
    #[comptime] held: Distribution,
) {
    let origin = grid.origin();
    output.store(&input.load(held, &origin), &origin);
}

fn one_kernel_requantises_under_computed_or_supplied_scales(client: &Client) -> Result<Outcome> {
    let (lengths, rng) = ([9, 200], &mut Rng::with_seed(2));
    let scheme = |format, block| Scheme::new(format, block, Recipe::default_for(block));
    let (from, to) = (
        scheme(Format::E5m2, Block::MX)?,
        scheme(Format::E4m3, Block::Row)?,
    );
    let drawn: Vec<_> = (0..9 * 200).map(|_| 100.0 * rng.f32() - 50.0).collect();
    let (codes, scales) = reference::quantize(&drawn, &lengths, from);
    let spread = reference::spread(&scales, &lengths, Block::MX);
    let values = decode(
        &reference::dequantize(&codes, Format::E5m2, &spread, Format::F32),
        Format::F32,
    );
    let codes = Tensor::new(client, dense(Format::E5m2, &lengths), &codes)?;
    let source = Pair::of(
        codes,
        Tensor::of(client, dense(Format::E8m0, &[9, 7]), &scales)?,
        from,
    )?;

    type Bind = fn(&mut Plan, &QuantizedTensor) -> Result<QuantizedArg, Error>;
    let run = |tile, bind: Bind, target: &QuantizedTensor| {
        let mut plan = Plan::new(client, tile, 2)?;
        let (input, output) = (
            plan.quantized_input(&source.tensor)?,
            bind(&mut plan, target)?,
        );
        let (grid, held) = (plan.grid(lengths)?, plan.raked(4)?);
        launch!(plan, requantize(input, output, grid, held))
    };
    let computed = Pair::new(client, &lengths, to, dense)?;
    run([4, 256], Plan::quantized_output, &computed.tensor)?;
    computed.expect(&values)?;

    // With supplied scales, a tile need not hold a whole row.
    let supplied = Pair::of(
        Tensor::new(client, dense(Format::E4m3, &lengths), &[])?,
        Tensor::of(client, dense(Format::F32, &[9, 1]), &[0.3; 9])?,
        to,
    )?;
    run([4, 64], Plan::scaled_output, &supplied.tensor)?;
    supplied.scales.expect_values(&[0.3; 9])?;
    (supplied.codes).expect(&reference::quantize_with(&values, &lengths, &[0.3; 9], to))?;

    refused(
        run([4, 64], Plan::quantized_input, &supplied.tensor),
        "stores to an input",
    )?;
    // That launch had no output to mark as failed, so an emulator reports the error at the next sync.
    let _ = block_on(client.sync());
    refused(
        run([4, 256], Plan::quantized_output, &source.tensor),
        "overlaps",
    )?;
    Ok(Outcome::Passed)
}
