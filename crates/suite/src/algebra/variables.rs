//! Tiles that `if` and `match` choose, and tiles that loops carry.

use anyhow::{Context, Result, ensure};
use cubecl::prelude::*;
use wavetile::{Axis, Distribution, Format, Grid, Operand, Origin, Product, Reduction, Tile, View};

use super::{check, matrix, put, setup};
use crate::{
    Case, Outcome,
    case::case,
    windows::harness::{result, run},
};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(quick if_and_match_choose_tiles_with_their_formats_and_edges),
        case!(an_online_softmax_starts_from_splat),
        case!(an_online_softmax_rescales_the_sums_of_a_product),
        case!(a_loop_gives_edges_to_a_tile_that_it_has_used_without),
    ]
}

const TILE: [usize; 2] = [4, 32];
const ROWS: usize = 3;

fn x(row: usize, column: usize) -> f32 {
    -1.0 - ((row * 31 + column * 7) % 23) as f32 - (5 - column / 32) as f32
}

#[derive(CubeType, CubeTypeMut)]
struct Pair {
    tile: Tile,
    number: f32,
}

#[cube(launch, address_type = "dynamic")]
fn choices(
    input: &View,
    output: &mut View,
    grid: &Grid,
    choice: u32,
    #[comptime] held: Distribution,
) {
    let x = input.window(held, &grid.origin()).load();
    let third = Tile::splat(held, 1.0 / 3.0);
    let chosen = if choice == 0 {
        x.clone()
    } else {
        third.clone()
    };
    put(
        output,
        0usize,
        &chosen.reduce(Axis::Columns, Reduction::Max),
        held,
    );
    let matched = match choice {
        0 => &x * 2.0,
        1 => x.clone(),
        _ => third.clone(),
    };
    put(
        output,
        1usize,
        &matched.reduce(Axis::Columns, Reduction::Max),
        held,
    );
    let (first, second) = if choice == 1 {
        (third.clone(), x.clone())
    } else {
        (x.clone(), third.clone())
    };
    put(
        output,
        2usize,
        &(first - second).reduce(Axis::Columns, Reduction::Min),
        held,
    );
    let mut pair = if choice == 2 {
        Pair {
            tile: third,
            number: 1.0,
        }
    } else {
        Pair {
            tile: &x + 0.5,
            number: 2.0,
        }
    };
    for _ in 0..choice {
        pair = Pair {
            tile: &pair.tile * pair.number,
            number: pair.number + 1.0,
        };
    }
    put(
        output,
        3usize,
        &pair.tile.reduce(Axis::Columns, Reduction::Max),
        held,
    );
}

fn if_and_match_choose_tiles_with_their_formats_and_edges(client: &Client) -> Result<Outcome> {
    let source = matrix(client, Format::Bf16, [ROWS, 29], |r, c| x(r, c).into())?;
    let high = |r| (0..29).map(|c| x(r, c)).fold(f32::MIN, f32::max);
    let low = |r| (0..29).map(|c| x(r, c)).fold(f32::MAX, f32::min);
    let third = 1.0 / 3.0;
    for choice in 0..3 {
        let found = result(
            client,
            run!(setup(client, TILE, &source, 4)?, choices(choice as u32)),
        )?;
        check(
            &found,
            TILE,
            ROWS,
            &[
                &|r, _| [high(r), third, third][choice],
                &|r, _| [2.0 * high(r), high(r), third][choice],
                &|r, _| [low(r) - third, third - high(r), low(r) - third][choice],
                &|r, _| [high(r) + 0.5, 2.0 * high(r) + 1.0, 2.0 * third][choice],
            ],
        )
        .with_context(|| format!("choice {choice}"))?;
    }
    Ok(Outcome::Passed)
}

/// The loop's last iteration lies wholly beyond the end of the row.
#[cube(launch, address_type = "dynamic")]
fn online_softmax(input: &View, output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let per_row = comptime!(held.reduced(Axis::Columns));
    let mut window = input.window(held, &grid.origin());
    let mut peak = Tile::splat(per_row, f32::NEG_INFINITY);
    let mut total = Tile::splat(per_row, 0.0);
    let mut sums = Tile::splat(held, 0.0);
    for _ in 0..window.steps(Axis::Columns) + 1 {
        let (tile, old) = (window.load(), peak.clone());
        peak = peak.max(tile.reduce(Axis::Columns, Reduction::Max));
        let weights = (&tile - &peak).exp();
        total = &total * (old - &peak).exp() + weights.reduce(Axis::Columns, Reduction::Sum);
        sums = &sums + (tile + 1.0).fill(0.0);
        window.step(0, 1);
    }
    put(output, 0usize, &peak, held);
    // The row beyond the tensor holds -inf, and must not count.
    put(
        output,
        1usize,
        &peak.reduce(Axis::Rows, Reduction::Sum),
        held,
    );
    // `join` would refuse this tile if the loop had given it an edge mask.
    let sums = sums
        .join(&sums, Axis::Columns)
        .slice(Axis::Columns, 0usize, TILE[1]);
    put(
        output,
        2usize,
        &sums
            .redistribute(held)
            .reduce(Axis::Columns, Reduction::Sum),
        held,
    );
    put(output, 3usize, &total, held);
}

fn an_online_softmax_starts_from_splat(client: &Client) -> Result<Outcome> {
    let columns = 5 * TILE[1] - 3;
    let source = matrix(client, Format::F16, [ROWS, columns], |r, c| x(r, c).into())?;
    let found = result(
        client,
        run!(setup(client, TILE, &source, 4)?, online_softmax()),
    )?;
    let row = |r| (0..columns).map(move |c| x(r, c));
    let peak = |r| row(r).fold(f32::MIN, f32::max);
    let (exact, totals) = found.split_at(3 * TILE[0] * TILE[1]);
    check(
        exact,
        TILE,
        ROWS,
        &[
            &|r, _| peak(r),
            &|_, _| (0..ROWS).map(peak).sum(),
            &|r, _| row(r).map(|x| x + 1.0).sum(),
        ],
    )?;
    for r in 0..ROWS {
        let expected: f64 = row(r).map(|x| f64::from(x - peak(r)).exp()).sum();
        let total = f64::from(totals[r * TILE[1]]);
        ensure!(
            (total / expected - 1.0).abs() < 1e-5,
            "the sum of row {r} is {total}, not {expected}"
        );
    }
    Ok(Outcome::Passed)
}

const SIDE: usize = 64;

/// The first rows of the input are the queries, and all of its rows are both keys and values.
#[cube(launch, address_type = "dynamic")]
fn attend(
    input: &View,
    output: &mut View,
    grid: &Grid,
    #[comptime] first: Product,
    #[comptime] second: Product,
    #[comptime] _held: Distribution,
) {
    let (held, of_sums) = (
        comptime!(first.accumulators()),
        comptime!(second.accumulators()),
    );
    let queries = input.window(comptime!(first.a()), &grid.origin()).load();
    let mut keys = input
        .transposed()
        .window(comptime!(first.b()), &grid.origin());
    let mut peak = Tile::splat(comptime!(held.reduced(Axis::Columns)), f32::NEG_INFINITY);
    let mut total = Tile::splat(comptime!(held.reduced(Axis::Columns)), 0.0);
    let mut sums = Tile::splat(of_sums, 0.0);
    for step in 0..keys.steps(Axis::Columns) {
        let mut scores = Tile::splat(held, 0.0);
        scores.multiply_accumulate(&queries, &keys.load(), first);
        let scores = input
            .transposed()
            .window(held, &Origin::at(0usize, step * SIDE))
            .mask(&scores);
        let greater = peak.max(scores.reduce(Axis::Columns, Reduction::Max));
        let (weights, decay) = ((scores - &greater).exp(), (&peak - &greater).exp());
        total = &total * &decay + weights.reduce(Axis::Columns, Reduction::Sum);
        sums = &sums * decay;
        let values = input.window(comptime!(second.b()), &Origin::at(step * SIDE, 0usize));
        sums.multiply_accumulate(&weights, &values.load(), second);
        peak = greater;
        keys.step(0, 1);
    }
    output.first_window(of_sums).store(&(sums / total));
}

fn an_online_softmax_rescales_the_sums_of_a_product(client: &Client) -> Result<Outcome> {
    let keys = 2 * SIDE + 5;
    let x = |r: usize, c: usize| ((r * 29 + c * 13 + r * c) % 17 + r / SIDE) as f64 / 16.0 - 0.5;
    let source = matrix(client, Format::F16, [keys, SIDE], x)?;
    let setup = setup(client, [SIDE; 2], &source, 1)?;
    let product = Product::new(&setup.plan, [2, 1], [Format::F16; 2])?.with_depth(SIDE)?;
    let [first, second] = product.chain(&product, Operand::A)?;
    let found = result(client, run!(setup, attend(first, second)))?;
    for (query, found) in found.chunks(SIDE).enumerate() {
        let weight = |key| {
            (0..SIDE)
                .map(|c| x(query, c) * x(key, c))
                .sum::<f64>()
                .exp()
        };
        let weights: Vec<_> = (0..keys).map(weight).collect();
        for (c, &found) in found.iter().enumerate() {
            let sum: f64 = (0..keys).map(|key| weights[key] * x(key, c)).sum();
            let expected = sum / weights.iter().sum::<f64>();
            // The weights are rounded to f16 for the second product.
            let error = (f64::from(found) - expected).abs();
            ensure!(error < 1e-3, "({query}, {c}) is {found}, not {expected}");
        }
    }
    Ok(Outcome::Passed)
}

/// Each iteration reduces the previous iteration's tile. The last such tile is partial.
#[cube(launch, address_type = "dynamic")]
fn one_turn_late(input: &View, output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let mut window = input.window(held, &grid.origin());
    let mut previous = Tile::splat(held, 2.0);
    let (ones, factors) = (
        Tile::splat(held, 1.0),
        window.load().less(0.0).select(-2.0, 9.0),
    );
    let mut decayed = Tile::splat(held, 0.0);
    let mut total = Tile::splat(comptime!(held.reduced(Axis::Columns)), 0.0);
    for _ in 0..window.steps(Axis::Columns) + 1 {
        total = &total + previous.reduce(Axis::Columns, Reduction::Sum).unmasked();
        decayed.accumulate_by(&ones, Reduction::Sum);
        decayed = &decayed * &factors;
        previous = window.load_as(Format::F32);
        previous = &previous * 2.0 + window.load() + 1.0;
        window.step(0, 1);
    }
    put(output, 0usize, &total, held);
    put(
        output,
        1usize,
        &decayed.reduce(Axis::Rows, Reduction::Max),
        held,
    );
}

fn a_loop_gives_edges_to_a_tile_that_it_has_used_without(client: &Client) -> Result<Outcome> {
    let columns = 3 * TILE[1] - 3;
    let source = matrix(client, Format::Bf16, [ROWS, columns], |r, c| x(r, c).into())?;
    let found = result(
        client,
        run!(setup(client, TILE, &source, 2)?, one_turn_late()),
    )?;
    let total = |r, _| 64.0 + (0..columns).map(|c| 3.0 * x(r, c) + 1.0).sum::<f32>();
    let decayed = (0..4).fold(0.0, |sum, _| (sum + 1.0) * -2.0);
    check(&found, TILE, ROWS, &[&total, &|_, _| decayed])?;
    Ok(Outcome::Passed)
}
