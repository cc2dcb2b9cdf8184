//! Computations on tiles that would give wrong results if they compiled. Each must be an error.

use anyhow::{Context, Result};
use cubecl::prelude::*;
use wavetile::{
    Axis, Distribution, EpilogueSpec, Format, Grid, Indexed, Origin, Output, Plan, Product,
    Reduction, TensorView, Tile, View,
    quant::{Block, QuantizedTensor, Recipe, Scheme},
};

use wavetile_kernels::{Amax, Gemm, amax, dequantize, quantize};

use super::{matrix, setup};
use crate::{
    Case, Outcome,
    case::case,
    windows::harness::{launch_refused, refused, run},
};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(an_expression_that_would_lose_bits_or_mix_lanes_is_refused),
        case!(products_and_scales_refuse_integers),
        case!(a_loop_that_would_lose_bits_or_elements_is_refused),
    ]
}

const TILE: [usize; 2] = [8, 64];
const IN_F32: &str = "an operation that computes in f32";
const INEXACT: &str = "none of f32, i32 and u32 holds both";
const NARROWED: &str = "edges change from turn to turn";

#[cube(launch, address_type = "dynamic")]
fn expression(
    input: &View,
    output: &mut View,
    grid: &Grid,
    #[comptime] mistake: usize,
    #[comptime] held: Distribution,
) {
    let origin = grid.origin();
    let (ids, x) = (input.window(held, &origin).load(), Tile::splat(held, 1.0));
    let other = comptime!(Distribution::blocked(held.workgroup(), TILE, [2, 2]).expect("it fits"));
    let scheme =
        comptime!(Scheme::new(Format::E4m3, Block::Row, Recipe::DEFAULT).expect("it exists"));
    let result = match comptime!(mistake) {
        0 => ids.map(|id| id + 1.0),
        1 => x.zip(&ids, |x, id| x + id),
        2 => ids.sqrt(),
        3 => ids.quantize(scheme).scales().values().broadcast(held),
        4 => &ids * 0.5,
        5 => &x + &ids,
        6 => ids.convert(Format::U32).less(&ids),
        7 => ids.convert(Format::U32) + -1,
        8 => &x + 16_777_217,
        9 => &x / input.length(Axis::Columns) as u32,
        10 => x.greater(0.0).select(&ids, f32::NAN),
        11 => -ids.convert(Format::U32),
        12 => x.select(1.0, 2.0),
        13 => &x & x.greater(0.0).convert(Format::F32),
        14 => &x + Tile::splat(other, 1.0),
        15 => {
            x.reduce(Axis::Columns, Reduction::Sum)
                * Tile::splat(other, 1.0).reduce(Axis::Rows, Reduction::Sum)
        }
        16 => x.reduce(Axis::Columns, Reduction::Sum).fill(&x),
        17 => {
            x.reduce_indexed(Axis::Columns, Reduction::Sum, &origin)
                .values
        }
        _ => {
            Indexed {
                values: ids,
                indices: x,
            }
            .reduce(Axis::Columns, Reduction::Max)
            .values
        }
    };
    output.window(held, &origin).store(&result);
}

fn an_expression_that_would_lose_bits_or_mix_lanes_is_refused(client: &Client) -> Result<Outcome> {
    let source = matrix(client, Format::I32, TILE, |r, c| (r + c) as f64)?;
    let others = [
        "cannot be negated",
        "call it on a mask",
        "`&` and `|` take integers",
        "`redistribute` it",
        "`redistribute` it",
        "no larger than the tile",
        "a sum has no index",
        "indices are i32 or i64, not f32",
    ];
    let causes = [IN_F32; 4].into_iter().chain([INEXACT; 7]).chain(others);
    for (mistake, cause) in causes.enumerate() {
        let (launched, target) = run!(setup(client, TILE, &source, 1)?, expression(mistake));
        launch_refused(client, launched, target, cause)
            .with_context(|| format!("mistake {mistake}"))?;
    }
    Ok(Outcome::Passed)
}

#[cube(launch, address_type = "dynamic")]
fn looped(
    input: &View,
    output: &mut View,
    grid: &Grid,
    #[comptime] mistake: usize,
    #[comptime] held: Distribution,
) {
    let mut window = input.window(held, &grid.origin());
    let mut ids = window.load();
    let mut sums = Tile::splat(held, 0.0);
    let mut totals = Tile::splat(comptime!(held.reduced(Axis::Columns)), 0.0);
    let mut column = 0usize;
    for step in 0..window.steps(Axis::Columns) {
        let x = window.load_as(Format::F32);
        if comptime!(mistake == 0) {
            sums = &sums + x;
        } else if comptime!(mistake == 1) {
            ids = ids.max(input.window(held, &Origin::at(0usize, step * 64)).load());
        } else if comptime!(mistake == 2) {
            ids = &ids + input.window(held, &Origin::at(0usize, column)).load();
        } else if comptime!(mistake == 3) {
            let below = input.window(held, &Origin::at(step * 8, 0usize));
            totals = &totals
                + below
                    .load_as(Format::F32)
                    .reduce(Axis::Columns, Reduction::Sum);
        } else if comptime!(mistake == 4) {
            ids = x;
        } else if comptime!(mistake == 5) {
            ids.accumulate_by(&x, Reduction::Sum);
        } else if comptime!(mistake == 6) {
            sums.accumulate_by(&window.load(), Reduction::Sum);
        } else if comptime!(mistake == 7) {
            sums.accumulate_by(&x, Reduction::Sum);
            sums = x;
        } else {
            totals = x;
        }
        window.step(0, 1);
        column += 64;
    }
    output
        .first_window(held)
        .store(&(sums + totals + ids.convert(Format::F32)));
}

fn a_loop_that_would_lose_bits_or_elements_is_refused(client: &Client) -> Result<Outcome> {
    let source = matrix(client, Format::I32, [7, 150], |r, c| (r + c) as f64)?;
    let others = [
        INEXACT,
        IN_F32,
        IN_F32,
        "call `fill` or `unmasked`",
        "with `redistribute`",
    ];
    for (mistake, cause) in [NARROWED; 4].into_iter().chain(others).enumerate() {
        let (launched, target) = run!(setup(client, TILE, &source, 1)?, looped(mistake));
        launch_refused(client, launched, target, cause)
            .with_context(|| format!("mistake {mistake}"))?;
    }
    Ok(Outcome::Passed)
}

#[cube(launch, address_type = "dynamic")]
fn with_integers(
    input: &View,
    output: &mut View,
    grid: &Grid,
    start: usize,
    #[comptime] product: Option<Product>,
    #[comptime] held: Distribution,
) {
    let origin = grid.origin();
    if comptime!(product.is_some()) {
        let product = comptime!(product.expect("it was checked"));
        let mut sums = Tile::splat(comptime!(product.accumulators()), 0.0);
        let a = input.window(comptime!(product.a()), &origin).load();
        sums.multiply_accumulate(&a, &Tile::splat(comptime!(product.b()), 1.0), product);
        output.window(sums.distribution(), &origin).store(&sums);
    } else {
        let per_block = input
            .block_window(held, &Origin::at(0usize, start), Block::MX)
            .load();
        output
            .window(held, &origin)
            .store(&per_block.broadcast(held));
    }
}

fn products_and_scales_refuse_integers(client: &Client) -> Result<Outcome> {
    let (lengths, rounds) = ([64, 64], "would round a sum of integers");
    let scheme = Scheme::new(Format::E4m3, Block::Row, Recipe::DEFAULT)?;
    let floats = TensorView::empty(client, Format::F32, &lengths)?;
    let quantized = QuantizedTensor::empty(client, scheme, &lengths)?;
    for format in Format::INTEGERS {
        let (integers, named) = (TensorView::empty(client, format, &lengths)?, format.name());
        let epilogue = EpilogueSpec::new(Output::new(&floats));
        refused(
            Gemm::new(&integers, &integers).launch(client, &epilogue),
            rounds,
        )?;
        refused(
            Product::new(
                &Plan::new(client, lengths, 1)?,
                [1, 1],
                [Format::F16, format],
            ),
            rounds,
        )?;
        if format.bits() > 8 {
            refused(Scheme::new(format, Block::Row, Recipe::DEFAULT), named)?;
        }
        refused(quantize(client, &integers, &quantized), named)?;
        refused(dequantize(client, &quantized, &integers), named)?;
        let per_row = TensorView::empty(client, format, &[64, 1])?;
        refused(
            QuantizedTensor::new(quantized.codes(), &per_row, scheme),
            named,
        )?;
        refused(
            amax(client, &floats, Amax::Reset(&per_row), Block::Row),
            named,
        )?;
        refused(
            amax(
                client,
                &integers,
                Amax::Reset(quantized.scales()),
                Block::Row,
            ),
            named,
        )?;
    }
    let source = TensorView::empty(client, Format::I32, &lengths)?;
    let product = Product::new(&Plan::new(client, lengths, 2)?, [2, 1], [Format::Bf16; 2])?;
    for (product, cause) in [(Some(product), rounds), (None, "i32 has no NaN")] {
        let (launched, target) = run!(
            setup(client, lengths, &source, 1)?,
            with_integers(32, product)
        );
        launch_refused(client, launched, target, cause)?;
    }
    Ok(Outcome::Passed)
}
