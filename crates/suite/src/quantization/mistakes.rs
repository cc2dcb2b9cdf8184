//! Kernels that could pair codes with the wrong scales. Each must give the right result, an error
//! or NaN.

use anyhow::{Context, Result, ensure};
use cubecl::{prelude::*, server::Handle};
use wavetile::{
    Axis, Distribution,
    Format::{Bf16, E4m3, E5m2, F32, I32},
    Grid, Plan, Reduction, TensorView, View, launch,
    quant::{Block, QuantizedTensor, QuantizedView, Recipe, Scales, Scheme},
};

use crate::{
    Case, Outcome,
    case::case,
    windows::harness::{Setup, expect, launch_refused, matrix, refused, result, run},
};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(quick a_quantised_tile_must_hold_whole_blocks),
        case!(a_slice_computes_no_scale_that_it_shares_with_another),
        case!(a_quantised_tensor_is_checked_when_it_is_made),
        case!(the_steps_of_a_quantisation_must_agree_with_each_other),
        case!(scales_may_come_from_an_amax_that_is_found_in_two_steps),
        case!(a_window_of_scales_steps_together_with_its_tile),
        case!(scales_of_a_tile_that_cuts_its_blocks_are_refused_or_nan),
        case!(a_view_with_more_values_than_blocks_gives_nan),
    ]
}

/// Quantises each row in tiles of distribution `held`, which start `shift` columns off the grid.
#[cube(launch, address_type = "dynamic")]
fn quantize_in_parts(
    input: &View,
    output: &mut QuantizedView,
    grid: &Grid,
    #[comptime] held: Distribution,
    #[comptime] shift: usize,
) {
    let (origin, width) = (grid.origin(), comptime!(held.shape()[1]));
    for part in 0..comptime!(256 / width) {
        let origin = origin.with(origin.row(), part * width + shift);
        output.store(&input.window(held, &origin).load(), &origin);
    }
}

/// A source of 4 x 256 elements whose scales are all 2, an output, and the buffer of its scales.
fn tensors(client: &Client, scheme: Scheme) -> Result<(TensorView, QuantizedTensor, Handle)> {
    let (_, source) = matrix(client, F32, &[4, 256], &[896.0; 1024])?;
    let codes = TensorView::empty(client, E4m3, &[4, 256])?;
    let lengths = scheme.block().scale_lengths(&[4, 256]);
    let (target, scales) = matrix(client, F32, &lengths, &vec![0.0; lengths.iter().product()])?;
    Ok((
        source,
        QuantizedTensor::new(&codes, &scales, scheme)?,
        target,
    ))
}

fn a_quantised_tile_must_hold_whole_blocks(client: &Client) -> Result<Outcome> {
    let too_small = Some("tile of [4, 64] does not hold");
    for (block, planned, width, shift, cause) in [
        (Block::ROW_128, 256, 128, 0, None),
        (
            Block::ROW_128,
            256,
            128,
            8,
            Some("start it at a multiple of 128"),
        ),
        (
            Block::ROW_128,
            64,
            64,
            0,
            Some("does not hold a whole block"),
        ),
        (Block::Row, 256, 128, 0, Some("only the whole tile is sure")),
        (Block::Row, 64, 64, 0, too_small),
        (Block::Tensor, 64, 64, 0, too_small),
    ] {
        let (source, output, target) = tensors(client, Scheme::new(E4m3, block, Recipe::DEFAULT)?)?;
        let mut plan = Plan::new(client, [4, planned], 2)?;
        let (input, output) = (plan.input(&source)?, plan.quantized_output(&output)?);
        let (grid, held) = (
            plan.grid([4, 1])?,
            Distribution::raked(plan.workgroup(), [4, width], 4)?,
        );
        let launched = launch!(plan, quantize_in_parts(input, output, grid, held, shift));
        match cause {
            Some(cause) => launch_refused(client, launched, target, cause)?,
            None => expect(&result(client, (launched, target))?, &[2.0; 8])?,
        }
    }
    Ok(Outcome::Passed)
}

/// Quantises the columns from `start` on.
#[cube(launch, address_type = "dynamic")]
fn quantize_slice(
    input: &View,
    output: &mut QuantizedView,
    grid: &Grid,
    #[comptime] held: Distribution,
    #[comptime] start: usize,
) {
    let (origin, end) = (grid.origin(), input.length(Axis::Columns));
    let source = input.slice(Axis::Columns, start, end);
    let mut part = output.slice(Axis::Columns, start, end);
    part.store(&source.window(held, &origin).load(), &origin);
}

fn a_slice_computes_no_scale_that_it_shares_with_another(client: &Client) -> Result<Outcome> {
    for (block, start, scales) in [
        (Block::Row, 0, Some(&[2.0][..])),
        (Block::ROW_128, 128, Some(&[0.0, 2.0])),
        (Block::Row, 128, None),
        (Block::Tensor, 128, None),
    ] {
        let (source, output, target) = tensors(client, Scheme::new(E4m3, block, Recipe::DEFAULT)?)?;
        let mut plan = Plan::new(client, [4, 256], 2)?;
        let (input, output) = (plan.input(&source)?, plan.quantized_output(&output)?);
        let (grid, held) = (plan.grid([4, 256])?, plan.raked(4)?);
        let launched = launch!(plan, quantize_slice(input, output, grid, held, start));
        match scales {
            Some(scales) => expect(&result(client, (launched, target))?, &scales.repeat(4))?,
            None => launch_refused(client, launched, target, "overwrite the scale")?,
        }
    }
    Ok(Outcome::Passed)
}

fn a_quantised_tensor_is_checked_when_it_is_made(client: &Client) -> Result<Outcome> {
    let scheme = Scheme::new(E4m3, Block::ROW_128, Recipe::DEFAULT)?;
    let made = QuantizedTensor::empty(client, scheme, &[3, 300])?;
    let (codes, scales) = (made.codes(), made.scales());
    for (codes, scales, cause) in [
        (scales, codes, "codes has the format f32, but needs e4m3"),
        (
            &codes.with_format(E5m2)?,
            scales,
            "format e5m2, but needs e4m3",
        ),
        (
            codes,
            &scales.with_format(I32)?,
            "scales has the format i32",
        ),
        (codes, &scales.slice(1, 0..2)?, "[3, 2], but needs [3, 3]"),
        (&codes.transpose()?, scales, "[3, 3], but needs [300, 1]"),
    ] {
        refused(QuantizedTensor::new(codes, scales, scheme), cause)?;
    }
    let turned = made.transpose()?;
    ensure!(turned.scheme().block() == Block::Of(128, 1));
    QuantizedTensor::new(turned.codes(), turned.scales(), turned.scheme())?;

    // A kernel may read 16-bit scales. It may not compute them, because storing them would round them.
    let narrow = QuantizedTensor::new(codes, &scales.with_format(Bf16)?, scheme)?;
    Plan::new(client, [4, 128], 1)?.scaled_output(&narrow)?;
    let computed = Plan::new(client, [4, 128], 1)?.quantized_output(&narrow);
    refused(computed, "format bf16, but needs f32")?;
    Ok(Outcome::Passed)
}

/// The steps of `Tile::quantize`, one by one, each with its own block or scheme.
#[cube(launch, address_type = "dynamic")]
fn quantize_by_steps(
    input: &View,
    output: &mut QuantizedView,
    grid: &Grid,
    #[comptime] held: Distribution,
    #[comptime] steps: (Block, Scheme, Scheme),
) {
    let origin = grid.origin();
    let tile = input.window(held, &origin).load();
    let computed = Scales::from_amax(&tile.amax(comptime!(steps.0)), comptime!(steps.1));
    output
        .codes()
        .window(held, &origin)
        .store(&tile.quantize_with(&computed, comptime!(steps.2)));
    computed.store(output, &origin);
}

fn the_steps_of_a_quantisation_must_agree_with_each_other(client: &Client) -> Result<Outcome> {
    let row = Scheme::new(E4m3, Block::Row, Recipe::DEFAULT)?;
    let (blocks, other) = (
        row.with_block(Block::ROW_128)?,
        Scheme::new(E5m2, Block::Row, Recipe::DEFAULT)?,
    );
    let (aiter, own) = (
        Scheme::new(E4m3, Block::Row, Recipe::AITER)?,
        Some("own `scheme()`"),
    );
    for (planned, width, steps, cause) in [
        (row, 256, (Block::Row, row, row), None),
        (row, 256, (Block::Row, aiter, aiter), own),
        (row, 256, (Block::ROW_128, blocks, blocks), own),
        (
            row,
            256,
            (Block::Row, other, row),
            Some("computed for e5m2 quantise to e4m3"),
        ),
        (
            row,
            256,
            (Block::Row, other, other),
            Some("are stored in a view of e4m3"),
        ),
        (
            row,
            256,
            (Block::MX, row, row),
            Some("from an amax of the blocks `mx`"),
        ),
        (
            row,
            128,
            (Block::Row, row, row),
            Some("only the whole tile is sure"),
        ),
        (
            blocks,
            64,
            (Block::ROW_128, blocks, blocks),
            Some("does not hold a whole block"),
        ),
    ] {
        let (source, output, target) = tensors(client, planned)?;
        let mut plan = Plan::new(client, [4, 256], 2)?;
        let (input, output) = (plan.input(&source)?, plan.quantized_output(&output)?);
        let grid = plan.grid([4, 256])?;
        let held = Distribution::raked(plan.workgroup(), [4, width], 4)?;
        let launched = launch!(plan, quantize_by_steps(input, output, grid, held, steps));
        match cause {
            Some(cause) => launch_refused(client, launched, target, cause)?,
            None => expect(&result(client, (launched, target))?, &[2.0; 4])?,
        }
    }
    Ok(Outcome::Passed)
}

/// Writes the scale of each element's block of 128, from the amax of its four blocks of 32.
#[cube(launch, address_type = "dynamic")]
fn scales_in_two_steps(
    input: &View,
    output: &mut View,
    grid: &Grid,
    #[comptime] scheme: Scheme,
    #[comptime] by_reduction: bool,
    #[comptime] held: Distribution,
) {
    let origin = grid.origin();
    let tile = input.window(held, &origin).load();
    let partial = if comptime!(by_reduction) {
        tile.reduce_blocks(1usize, 32usize, Reduction::AbsMax)
    } else {
        tile.amax(Block::MX)
    };
    let scales = Scales::from_amax(&partial.amax(comptime!(Block::Of(1, 4))), scheme);
    output
        .window(held, &origin)
        .store(&scales.values().broadcast(held));
}

fn scales_may_come_from_an_amax_that_is_found_in_two_steps(client: &Client) -> Result<Outcome> {
    let scheme = Scheme::new(E4m3, Block::ROW_128, Recipe::DEFAULT)?;
    // Element n is -448 * n, so the scale of a block is the index of its last element.
    let values: Vec<_> = (0..1024).map(|n| -448.0 * n as f32).collect();
    let expected: Vec<_> = (0..1024).map(|n| (n | 127) as f32).collect();
    let (_, source) = matrix(client, F32, &[4, 256], &values)?;
    for by_reduction in [false, true] {
        let setup = Setup::new(client, [4, 256], &source, &[4, 256])?;
        let launched = run!(setup, scales_in_two_steps(scheme, by_reduction));
        expect(&result(client, launched)?, &expected)?;
    }
    Ok(Outcome::Passed)
}

/// Writes the scale of each element, stepping along the rows from column `start`.
#[cube(launch, address_type = "dynamic")]
fn spread_scales(
    scales: &View,
    output: &mut View,
    grid: &Grid,
    start: usize,
    #[comptime] block: Block,
    #[comptime] held: Distribution,
) {
    let origin = grid.origin();
    if origin.column() == 0 {
        let origin = origin.with(origin.row(), start);
        let mut source = scales.block_window(held, &origin, block);
        let mut target = output.window(held, &origin);
        for _ in 0..target.steps(Axis::Columns) {
            target.store(&source.load().broadcast(held));
            source.step(0, 1);
            target.step(0, 1);
        }
    }
}

/// Runs [`spread_scales`] on 4 x 200 elements, whose scales count from 1.
fn spread(client: &Client, block: Block, width: usize, start: i32) -> Result<Vec<f32>> {
    let lengths = block.scale_lengths(&[4, 200]);
    let values: Vec<_> = (1..=lengths.iter().product())
        .map(|n: usize| n as f32)
        .collect();
    let (_, scales) = matrix(client, F32, &lengths, &values)?;
    let setup = Setup::new(client, [4, width], &scales, &[4, 200])?;
    result(
        client,
        run!(setup, spread_scales(start.cast_unsigned() as usize, block)),
    )
}

fn a_window_of_scales_steps_together_with_its_tile(client: &Client) -> Result<Outcome> {
    for (block, length, width, start) in [
        (Block::MX, 32, 64, 0),
        (Block::MX, 32, 64, -32),
        (Block::Of(1, 96), 96, 48, -48),
        (Block::ROW_128, 128, 32, 0),
        (Block::Row, 200, 64, 0),
    ] {
        let across = 200_usize.div_ceil(length);
        let scale = |n: usize| (n / 200 * across + n % 200 / length + 1) as f32;
        let expected: Vec<_> = (0..800).map(scale).collect();
        expect(&spread(client, block, width, start)?, &expected)
            .with_context(|| format!("{block} from column {start}"))?;
    }
    Ok(Outcome::Passed)
}

fn a_view_with_more_values_than_blocks_gives_nan(client: &Client) -> Result<Outcome> {
    // The first tensor has one value for each row, but a tensor of rank 1 is treated as a single row.
    for (block, lengths) in [(Block::Row, &[4][..]), (Block::Column, &[4, 200])] {
        let (_, scales) = matrix(client, F32, lengths, &vec![1.0; lengths.iter().product()])?;
        for is_declared in [false, true] {
            let mut setup = Setup::new(client, [4, 64], &scales, &[4, 200])?;
            if is_declared {
                setup.input = setup.input.per_block(block);
            }
            let found = result(client, run!(setup, spread_scales(0, block)))?;
            expect(&found, &[f32::NAN; 800]).context(block)?;
        }
    }
    Ok(Outcome::Passed)
}

fn scales_of_a_tile_that_cuts_its_blocks_are_refused_or_nan(client: &Client) -> Result<Outcome> {
    for (block, width) in [
        (Block::MX, 64),
        (Block::Of(1, 48), 48),
        (Block::ROW_128, 32),
    ] {
        expect(&spread(client, block, width, -8)?, &[f32::NAN; 800]).context(block)?;
    }
    Ok(Outcome::Passed)
}
