//! Tiles whose edge masks are easy to get wrong: sums of tiles from different origins, and results of
//! products.

use anyhow::{Context, Result};
use cubecl::prelude::*;
use wavetile::{
    Axis, Distribution, Format, Grid, Lds, LdsLayout, Origin, Product, Reduction, Tile, View,
};

use super::{check, matrix, put, setup};
use crate::{
    Case, Outcome,
    case::case,
    windows::harness::{launch_refused, result, run},
};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(totals_and_stencils_of_tiles_from_different_places_are_right),
        case!(skipping_elements_of_a_total_from_different_places_is_refused),
        case!(the_result_of_a_product_needs_edges_before_it_is_reduced),
        case!(a_computed_operand_in_any_lds_adds_nothing_beyond_its_edges),
    ]
}

const TILE: [usize; 2] = [4, 32];
const LENGTHS: [usize; 2] = [3, 45];

fn x(row: usize, column: usize) -> f32 {
    ((row * 31 + column * 7) % 5) as f32 - 6.0
}

#[cube]
fn row_sums(tile: &Tile) -> Tile {
    tile.reduce(Axis::Columns, Reduction::Sum)
}

#[cube(launch, address_type = "dynamic")]
fn different_places(input: &View, output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let mut window = input.window(held, &grid.origin());
    let (left, right) = (window.load(), window.moved(0, 32).load());
    put(
        output,
        0usize,
        &row_sums(&(left.fill(0.0) + right.fill(0.0))),
        held,
    );
    let next = window.moved(0, 30);
    let stencil = &left + next.load();
    put(output, 1usize, &stencil, held);
    put(output, 2usize, &row_sums(&next.mask(&stencil)), held);
    put(output, 3usize, &row_sums(&(&left * right)), held);

    // These all have the same origin, although it is written in different ways.
    let mut total = row_sums(&left);
    for step in 1usize..window.steps(Axis::Columns) {
        window.step(0, 1);
        let origin = grid.origin();
        let (a, b) = (
            input.window(
                held,
                &origin.with(origin.row(), origin.column() + step * 32),
            ),
            input.window(held, &grid.origin()).moved(0, 32 * step),
        );
        total = &total + row_sums(&(window.load() + window.load()))
            - row_sums(&(a.load().max(b.load())));
    }
    put(output, 4usize, &total, held);
}

fn totals_and_stencils_of_tiles_from_different_places_are_right(
    client: &Client,
) -> Result<Outcome> {
    let source = matrix(client, Format::F32, LENGTHS, |r, c| x(r, c).into())?;
    let found = result(
        client,
        run!(setup(client, TILE, &source, 5)?, different_places()),
    )?;
    let stencil = |r, c| {
        x(r, c)
            + if c + 30 < LENGTHS[1] {
                x(r, c + 30)
            } else {
                0.0
            }
    };
    let total = |r, _| (0..LENGTHS[1]).map(|c| x(r, c)).sum();
    check(
        &found,
        TILE,
        LENGTHS[0],
        &[
            &total,
            &stencil,
            &|r, _| (0..15).map(|c| stencil(r, c)).sum(),
            &|r, _| (0..13).map(|c| x(r, c) * x(r, c + 32)).sum(),
            &total,
        ],
    )?;
    Ok(Outcome::Passed)
}

#[cube(launch, address_type = "dynamic")]
fn mixed(
    input: &View,
    output: &mut View,
    grid: &Grid,
    #[comptime] mistake: usize,
    #[comptime] held: Distribution,
) {
    let origin = grid.origin();
    let mut window = input.window(held, &origin);
    let (left, right) = (window.load(), window.moved(0, 32).load());
    let mut sums = Tile::splat(held, 0.0);
    if comptime!(mistake == 0) {
        sums = &left + right;
    } else if comptime!(mistake == 1) {
        #[unroll]
        for _ in 0..2 {
            sums = sums.max(window.load());
            window.step(0, 1);
        }
    } else if comptime!(mistake == 2) {
        sums = left.zip(&window.moved(4, 0).load(), |a, b| a + b);
    } else if comptime!(mistake == 3) {
        sums = left.slice(Axis::Columns, 0usize, 16usize)
            + left.slice(Axis::Columns, 16usize, 16usize);
    } else if comptime!(mistake == 4) {
        sums = (&left * &left + &right * &right).fill(0.0);
    } else if comptime!(mistake == 5) {
        sums.accumulate_by(&(left + right), Reduction::Sum);
    } else if comptime!(mistake == 6) {
        if origin.row() == 0 {
            sums = left + right;
        }
    } else {
        for _ in 0..window.steps(Axis::Columns) / 2 {
            let first = window.load();
            window.step(0, 1);
            sums = &sums + row_sums(&(first + window.load())).unmasked();
            window.step(0, 1);
        }
    }
    let total = row_sums(&sums);
    output.first_window(total.distribution()).store(&total);
}

fn skipping_elements_of_a_total_from_different_places_is_refused(
    client: &Client,
) -> Result<Outcome> {
    let source = matrix(client, Format::F32, LENGTHS, |r, c| x(r, c).into())?;
    for mistake in 0..8 {
        let (launched, target) = run!(setup(client, TILE, &source, 1)?, mixed(mistake));
        launch_refused(client, launched, target, "combines tiles from different")
            .with_context(|| format!("mistake {mistake}"))?;
    }
    Ok(Outcome::Passed)
}

const SIDE: usize = 32;

/// The greatest sum in each row of `input` times its negated transpose. Only variant 0 is correct.
#[cube(launch, address_type = "dynamic")]
fn greatest_sums(
    input: &View,
    output: &mut View,
    grid: &Grid,
    #[comptime] product: Product,
    #[comptime] way: usize,
    #[comptime] _held: Distribution,
) {
    let (origin, held) = (grid.origin(), comptime!(product.accumulators()));
    let a = input.window(product.a(), &origin).load();
    let b = input.transposed().window(product.b(), &origin).load();
    let mut sums = Tile::splat(held, 0.0);
    for _ in 0..input.first_window(held).steps(Axis::Rows) {
        sums.multiply_accumulate(&-&a, &b, product);
    }
    let scores = match comptime!(way) {
        0 => input.transposed().window(held, &origin).mask(&sums),
        1 => sums * 2.0,
        2 => sums.fill(f32::NEG_INFINITY),
        3 => {
            let mut row_sums = Tile::splat(held, 0.0);
            row_sums.multiply_accumulate(&sums.exp(), &Tile::splat(product.b(), 1.0), product);
            row_sums.unmasked()
        }
        _ => Tile::splat(held, 0.0)
            .start_product(&a, &b, product)
            .finish(),
    };
    put(
        output,
        0usize,
        &scores.reduce(Axis::Columns, Reduction::Max),
        held,
    );
}

fn the_result_of_a_product_needs_edges_before_it_is_reduced(client: &Client) -> Result<Outcome> {
    let source = matrix(client, Format::F32, [20, 25], |r, c| x(r, c).into())?;
    let launch = |way| -> Result<_> {
        let setup = setup(client, [SIDE; 2], &source, 1)?;
        let product = Product::with_shape(&setup.plan, [SIDE; 3], [2, 1], [Format::F32; 2])?;
        Ok(run!(setup, greatest_sums(product, way)))
    };
    let sum = |r, c| -(0..25).map(|k| x(r, k) * x(c, k)).sum::<f32>();
    let greatest = |r, _| (0..20).map(|c| sum(r, c)).fold(f32::MIN, f32::max);
    check(&result(client, launch(0)?)?, [SIDE; 2], 20, &[&greatest])?;
    for way in 1..5 {
        let (launched, target) = launch(way)?;
        launch_refused(client, launched, target, "the result of a matrix product")
            .with_context(|| format!("way {way}"))?;
    }
    Ok(Outcome::Passed)
}

/// With y = `input` + 1, computes y times its transpose, and twice that. One store comes before the
/// product in the source, and one after it.
#[cube(launch, address_type = "dynamic")]
fn through_plain_lds(
    input: &View,
    output: &mut View,
    _grid: &Grid,
    #[comptime] product: Product,
    #[comptime] held: Distribution,
) {
    let layout = comptime!(LdsLayout::plain(Format::F32, [SIDE; 2]).expect("it is small"));
    let lds = Lds::new(comptime!(layout.bytes())).view(layout);
    let y = input.window(held, &Origin::at(0usize, 0usize)).load() + 1.0;
    let accumulators = comptime!(product.accumulators());
    let mut sums = Tile::splat(accumulators, 0.0);
    #[unroll]
    for turn in 0usize..2 {
        lds.first_window(held).store(&y);
        sync_cube();
        sums.multiply_accumulate(&lds, &lds.transposed(), product);
        sync_cube();
        put(output, turn, &sums, accumulators);
    }
}

fn a_computed_operand_in_any_lds_adds_nothing_beyond_its_edges(client: &Client) -> Result<Outcome> {
    let source = matrix(client, Format::F32, [SIDE, 25], |r, c| x(r, c).into())?;
    let setup = setup(client, [SIDE; 2], &source, 2)?;
    let product = Product::with_shape(&setup.plan, [SIDE; 3], [2, 1], [Format::F32; 2])?;
    let found = result(client, run!(setup, through_plain_lds(product)))?;
    let sum = |r, c| {
        (0..25)
            .map(|k| (x(r, k) + 1.0) * (x(c, k) + 1.0))
            .sum::<f32>()
    };
    check(&found, [SIDE; 2], SIDE, &[&sum, &|r, c| 2.0 * sum(r, c)])?;
    Ok(Outcome::Passed)
}
