//! The operators, functions, comparisons and maps of float tiles.

use anyhow::{Result, ensure};
use cubecl::prelude::*;
use wavetile::{Axis, Distribution, Format, Grid, Origin, Reduction, Tile, View};

use super::{check, matrix, put, setup};
use crate::{
    Case, Outcome,
    case::case,
    windows::harness::{result, run},
};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(quick operators_take_tiles_and_scalars_and_broadcast_either_side),
        case!(functions_are_close_to_the_hosts_and_keep_nan),
        case!(comparisons_and_selection_treat_nan_as_ieee_does),
        case!(masks_count_rows_and_columns_from_the_start_of_the_tensor),
    ]
}

/// On this tile, lanes and waves are spread along both axes, and each lane holds several rows.
const TILE: [usize; 2] = [16, 64];
const LENGTHS: [usize; 2] = [15, 61];

/// Small negative integers, so that all results are exact and zero padding would wrongly win a
/// maximum.
fn x(row: usize, column: usize) -> f32 {
    match row < LENGTHS[0] && column < LENGTHS[1] {
        true => -1.0 - ((row * 31 + column * 7) % 23 + row) as f32,
        false => 0.0,
    }
}

fn row_max(row: usize) -> f32 {
    (0..LENGTHS[1])
        .map(|it| x(row, it))
        .fold(f32::MIN, f32::max)
}

fn column_sum(column: usize) -> f32 {
    (0..LENGTHS[0]).map(|it| x(it, column)).sum()
}

#[cube(launch, address_type = "dynamic")]
fn operators(
    input: &View,
    output: &mut View,
    grid: &Grid,
    step: f32,
    #[comptime] held: Distribution,
) {
    let x = input.window(held, &grid.origin()).load();
    let peaks = x.reduce(Axis::Columns, Reduction::Max);
    let sums = x.reduce(Axis::Rows, Reduction::Sum);
    let y = &x * 2.0;
    put(output, 0usize, &(&y + &x * &x - 1), held);
    put(
        output,
        1usize,
        &(&x - x.reduce(Axis::Columns, Reduction::Max)),
        held,
    );
    put(output, 2usize, &(&peaks - &x), held);
    put(output, 3usize, &(&peaks * &sums + &x), held);
    put(output, 4usize, &(-&x / -4.0 + step), held);
    put(output, 5usize, &sums.zip(&x, |sum, x| sum - x), held);
    put(output, 6usize, &x.max(&peaks - 3.0).min(-5.0).abs(), held);
    put(
        output,
        7usize,
        &(&x + 100.0).reduce(Axis::Columns, Reduction::Max),
        held,
    );
    put(
        output,
        8usize,
        &x.fill(step).reduce(Axis::Columns, Reduction::Sum),
        held,
    );
    put(output, 9usize, &(-y).fill(f32::NEG_INFINITY), held);
}

fn operators_take_tiles_and_scalars_and_broadcast_either_side(client: &Client) -> Result<Outcome> {
    let source = matrix(client, Format::Bf16, LENGTHS, |r, c| x(r, c).into())?;
    let found = result(
        client,
        run!(setup(client, TILE, &source, 10)?, operators(0.5)),
    )?;
    let is_inside = |column| column < LENGTHS[1];
    check(
        &found,
        TILE,
        LENGTHS[0],
        &[
            &|r, c| 2.0 * x(r, c) + x(r, c) * x(r, c) - 1.0,
            &|r, c| x(r, c) - row_max(r),
            &|r, c| row_max(r) - x(r, c),
            &|r, c| row_max(r) * column_sum(c) + x(r, c),
            &|r, c| x(r, c) / 4.0 + 0.5,
            &|r, c| column_sum(c) - x(r, c),
            &|r, c| x(r, c).max(row_max(r) - 3.0).min(-5.0).abs(),
            &|r, _| row_max(r) + 100.0,
            &|r, _| {
                (0..TILE[1])
                    .map(|c| if is_inside(c) { x(r, c) } else { 0.5 })
                    .sum()
            },
            &|r, c| {
                if is_inside(c) {
                    -2.0 * x(r, c)
                } else {
                    f32::NEG_INFINITY
                }
            },
        ],
    )?;
    Ok(Outcome::Passed)
}

const SMALL: [usize; 2] = [8, 8];
const SPECIAL: [f32; 8] = [
    f32::NAN,
    f32::NEG_INFINITY,
    -2.5,
    0.0,
    0.3,
    1.0,
    9.0,
    f32::INFINITY,
];

#[cube(launch, address_type = "dynamic")]
fn functions(input: &View, output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let x = input.window(held, &grid.origin()).load();
    put(output, 0usize, &x.exp(), held);
    put(output, 1usize, &x.exp2(), held);
    put(output, 2usize, &x.ln(), held);
    put(output, 3usize, &x.sqrt(), held);
    put(output, 4usize, &x.rsqrt(), held);
    put(output, 5usize, &x.recip(), held);
    put(output, 6usize, &x.tanh(), held);
    put(output, 7usize, &x.sin(), held);
    put(output, 8usize, &x.cos(), held);
    put(output, 9usize, &x.floor(), held);
    put(output, 10usize, &x.abs(), held);
}

fn functions_are_close_to_the_hosts_and_keep_nan(client: &Client) -> Result<Outcome> {
    let on_the_host: [fn(f64) -> f64; 11] = [
        f64::exp,
        f64::exp2,
        f64::ln,
        f64::sqrt,
        |x| x.sqrt().recip(),
        f64::recip,
        f64::tanh,
        f64::sin,
        f64::cos,
        f64::floor,
        f64::abs,
    ];
    let source = matrix(client, Format::F32, SMALL, |_, c| SPECIAL[c].into())?;
    let found = result(
        client,
        run!(setup(client, SMALL, &source, 11)?, functions()),
    )?;
    for (number, (found, function)) in found.chunks(64).zip(on_the_host).enumerate() {
        for (&found, &x) in found.iter().zip(SPECIAL.iter().cycle()) {
            let expected = function(x.into()) as f32;
            let is_close =
                expected.is_finite() && (found - expected).abs() <= expected.abs() / 65536.0;
            ensure!(
                is_close || found == expected || found.is_nan() && expected.is_nan(),
                "function {number} of {x} is {found}, not {expected}"
            );
        }
    }
    Ok(Outcome::Passed)
}

/// `a` has a special value in each column, and `b` has one in each row.
#[cube(launch, address_type = "dynamic")]
fn comparisons(input: &View, output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let window = input.window(held, &grid.origin());
    let (a, b) = (window.load(), window.load_transposed());
    put(output, 0usize, &a.less(&b), held);
    put(output, 1usize, &a.less_or_equal(&b), held);
    put(output, 2usize, &a.greater(&b), held);
    put(output, 3usize, &a.greater_or_equal(&b), held);
    put(output, 4usize, &a.equal(&b), held);
    put(output, 5usize, &a.not_equal(&b), held);
    put(output, 6usize, &a.max(&b), held);
    put(output, 7usize, &a.min(&b), held);
    let mask = a.greater(0.0) & b.less(1.0) | a.equal(&b);
    put(output, 8usize, &mask.select(&b, -7.0), held);
    put(
        output,
        9usize,
        &mask.reduce(Axis::Columns, Reduction::Sum),
        held,
    );
}

fn comparisons_and_selection_treat_nan_as_ieee_does(client: &Client) -> Result<Outcome> {
    let source = matrix(client, Format::F32, SMALL, |_, c| SPECIAL[c].into())?;
    let found = result(
        client,
        run!(setup(client, SMALL, &source, 10)?, comparisons()),
    )?;
    let test = |test: fn(&f32, &f32) -> bool| {
        move |r: usize, c: usize| f32::from(test(&SPECIAL[c], &SPECIAL[r]))
    };
    let extreme = |pick: fn(f32, f32) -> f32| {
        move |r: usize, c: usize| match (SPECIAL[c], SPECIAL[r]) {
            (a, b) if a.is_nan() || b.is_nan() => f32::NAN,
            (a, b) => pick(a, b),
        }
    };
    let mask = test(|&a, &b| a > 0.0 && b < 1.0 || a == b);
    check(
        &found,
        SMALL,
        SMALL[0],
        &[
            &test(f32::lt),
            &test(f32::le),
            &test(f32::gt),
            &test(f32::ge),
            &test(f32::eq),
            &test(f32::ne),
            &extreme(f32::max),
            &extreme(f32::min),
            &|r, c| if mask(r, c) == 1.0 { SPECIAL[r] } else { -7.0 },
            &|r, _| (0..SMALL[1]).map(|c| mask(r, c)).sum(),
        ],
    )?;
    Ok(Outcome::Passed)
}

/// A causal mask, written in three ways, for a tile that does not start on the diagonal.
#[cube(launch, address_type = "dynamic")]
fn causal(
    input: &View,
    output: &mut View,
    grid: &Grid,
    top: usize,
    #[comptime] held: Distribution,
) {
    let scores = input.window(held, &grid.origin()).load();
    let origin = Origin::at(top, 64usize);
    let mapped = scores.map_at(&origin, |x, row, column| select(column <= row, x, 5.0));
    put(output, 0usize, &mapped, held);
    let rows = Tile::coordinates(held, Axis::Rows, &origin);
    let columns = Tile::coordinates(held, Axis::Columns, &origin);
    put(
        output,
        1usize,
        &columns.less_or_equal(&rows).select(&scores, 5.0),
        held,
    );
    let rows = Tile::coordinates(comptime!(held.reduced(Axis::Columns)), Axis::Rows, &origin);
    let columns = Tile::coordinates(comptime!(held.reduced(Axis::Rows)), Axis::Columns, &origin);
    put(
        output,
        2usize,
        &rows.less(&columns).select(5.0, &scores),
        held,
    );
    put(output, 3usize, &(rows * 1000 + columns), held);
}

fn masks_count_rows_and_columns_from_the_start_of_the_tensor(client: &Client) -> Result<Outcome> {
    let source = matrix(client, Format::F16, LENGTHS, |r, c| x(r, c).into())?;
    let found = result(client, run!(setup(client, TILE, &source, 4)?, causal(83)))?;
    let masked = |r, c| if 64 + c <= 83 + r { x(r, c) } else { 5.0 };
    let coordinates = |r, c| ((83 + r) * 1000 + 64 + c) as f32;
    check(
        &found,
        TILE,
        TILE[0],
        &[&masked, &masked, &masked, &coordinates],
    )?;
    Ok(Outcome::Passed)
}
