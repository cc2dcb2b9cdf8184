//! Tiles that are redistributed, sliced and joined, between random distributions.

use anyhow::{Context, Result, ensure};
use cubecl::prelude::*;
use fastrand::Rng;
use wavetile::{
    Axis, Digit, Distribution, Format, Grid, Lds, Origin, Plan, Reduction, Route, TensorView, View,
    Workgroup, launch,
};

use crate::{
    Case, Outcome,
    case::case,
    reference::decode,
    windows::harness::{Setup, expect, launch_refused, matrix, result, run},
};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(quick a_tile_reaches_any_distribution),
        case!(any_slices_of_a_tile_join_again),
        case!(moved_tiles_keep_their_edges_in_a_loop),
        case!(a_tile_larger_than_lds_moves_in_passes),
        case!(reductions_and_moves_share_one_scratch_region),
        case!(scratch_works_after_an_early_exit),
        case!(moves_that_cannot_work_are_errors),
    ]
}

const FORMATS: [Format; 3] = [Format::F32, Format::Bf16, Format::E5m2];

/// The prime digits of a tile, each with its axis and step.
fn digits(shape: [usize; 2]) -> Vec<Digit> {
    let mut digits = Vec::new();
    for (axis, length) in Axis::BOTH.into_iter().zip(shape) {
        let bits = length.trailing_zeros();
        digits.extend((0..bits).map(|bit| Digit::along(axis, 2, 1 << bit)));
        digits.extend((length >> bits > 1).then(|| Digit::along(axis, length >> bits, 1 << bits)));
    }
    digits
}

/// A random distribution, and the digits of its wave bits followed by those of its lane bits. That
/// list starts with the digits in `like`.
fn drawn(
    rng: &mut Rng,
    group: Workgroup,
    shape: [usize; 2],
    like: &[Digit],
) -> (Distribution, Vec<Digit>) {
    let (mut free, mut thread) = (digits(shape), like.to_vec());
    free.retain(|digit| !like.contains(digit));
    rng.shuffle(&mut free);
    while thread.len() < group.threads().ilog2() as usize {
        let bit = free.iter().position(|digit| digit.size == 2);
        thread.push(match bit.filter(|_| rng.u8(..6) > 0) {
            Some(place) => free.remove(place),
            None => Digit::copies(2),
        });
    }
    let (waves, lanes) = thread.split_at(group.waves.ilog2() as usize);
    let distribution = Distribution::new(&free, lanes, waves).expect("each digit has one place");
    (distribution, thread)
}

/// Random values that every format holds exactly.
fn values(rng: &mut Rng, count: usize) -> Vec<f32> {
    let value = |_| f32::from(rng.i8(-7..8)) * 2_f32.powi(rng.i32(-10..10));
    (0..count).map(value).collect()
}

#[cube(launch, address_type = "dynamic")]
fn redistribute(input: &View, output: &mut View, #[comptime] pair: [Distribution; 2]) {
    let tile = input.first_window(comptime!(pair[0])).load();
    output
        .first_window(comptime!(pair[1]))
        .store(&tile.redistribute(comptime!(pair[1])));
}

/// The columns from `cut` on come first, and then those before it.
#[cube(launch, address_type = "dynamic")]
fn rotate(input: &View, output: &mut View, #[comptime] held: Distribution, #[comptime] cut: usize) {
    let tile = input.first_window(held).load().unmasked();
    let right = tile.slice(Axis::Columns, cut, comptime!(held.shape()[1] - cut));
    let joined = right.join(&tile.slice(Axis::Columns, 0usize, cut), Axis::Columns);
    output.first_window(joined.distribution()).store(&joined);
}

/// For each seed, redistributes a tile or rotates its columns. Returns the routes that were used.
pub fn check_random_moves(
    client: &Client,
    seeds: std::ops::Range<u64>,
    rotates: bool,
) -> Result<Vec<Route>> {
    check_moves_of(client, &FORMATS, seeds, rotates)
}

/// [`check_random_moves`] in these float formats.
pub(crate) fn check_moves_of(
    client: &Client,
    formats: &[Format],
    seeds: impl IntoIterator<Item = u64>,
    rotates: bool,
) -> Result<Vec<Route>> {
    let check = |seed| {
        let mut rng = Rng::with_seed(seed);
        let format = formats[rng.usize(..formats.len())];
        let shape @ [rows, columns] = [4 << rng.u8(..3), [16, 24, 32][rng.usize(..3)]];
        let mut plan = Plan::new(client, shape, 1 << rng.u8(..3))?;
        let group = plan.workgroup();
        let (from, thread) = drawn(&mut rng, group, shape, &[]);
        let kept = [
            0,
            group.waves.ilog2() as usize,
            thread.len() - 1,
            thread.len(),
        ][seed as usize % 4];
        let (to, _) = drawn(&mut rng, group, shape, &thread[..kept]);

        let mut expected = match format {
            Format::E2m1 => decode(
                &Vec::from_iter((0..rows * columns).map(|_| rng.u8(..16))),
                format,
            ),
            _ => values(&mut rng, rows * columns),
        };
        let target = TensorView::empty(client, format, &shape)?;
        let input = plan.input(&matrix(client, format, &shape, &expected)?.1)?;
        let (output, _) = (plan.output(&target)?, plan.grid(shape)?);
        let cut = [columns / 2, 8, 4, columns - 6][rng.usize(..4)];
        if rotates {
            expected
                .chunks_mut(columns)
                .for_each(|row| row.rotate_left(cut));
            launch!(plan, rotate(input, output, from, cut))?;
        } else {
            launch!(plan, redistribute(input, output, [from, to]))?;
        }
        expect(&target.to_vec(client)?, &expected).with_context(|| {
            format!("seed {seed}: {format} from {from} to {to}, or cut at {cut}")
        })?;
        Ok(from.route_to(&to)?)
    };
    seeds.into_iter().map(check).collect()
}

fn a_tile_reaches_any_distribution(client: &Client) -> Result<Outcome> {
    let routes = check_random_moves(client, 0..16, false)?;
    for route in [Route::Registers, Route::Shuffles, Route::Lds] {
        ensure!(routes.contains(&route), "no pair took {route:?}");
    }
    Ok(Outcome::Passed)
}

fn any_slices_of_a_tile_join_again(client: &Client) -> Result<Outcome> {
    check_random_moves(client, 0..6, true)?;
    Ok(Outcome::Passed)
}

/// Row `step` of the output has the least values of the columns of tile `step`, from row 2 on.
#[cube(launch, address_type = "dynamic")]
fn least_of_columns(input: &View, output: &mut View, _grid: &Grid, #[comptime] held: Distribution) {
    let other = comptime!(
        Distribution::raked(held.workgroup(), [32, 16], 1)
            .unwrap()
            .transposed()
    );
    for step in 0..output.length(Axis::Rows) {
        let tile = input
            .window(held, &Origin::at(step * 16, 0))
            .load()
            .redistribute(other);
        let (upper, lower) = (
            tile.slice(Axis::Rows, 2usize, 2usize),
            tile.slice(Axis::Rows, 4usize, 12usize),
        );
        let joined = upper.unmasked().join(&lower, Axis::Rows);
        let least = joined.reduce(Axis::Rows, Reduction::Min);
        output
            .window(least.distribution(), &Origin::at(step, 0))
            .store(&least);
    }
}

fn moved_tiles_keep_their_edges_in_a_loop(client: &Client) -> Result<Outcome> {
    // All are positive, so a zero from beyond the last row would be the least.
    let (rows, columns, mut rng) = (37, 30, Rng::with_seed(1));
    let values = Vec::from_iter((0..rows * columns).map(|_| 1.0 + rng.f32()));
    let (_, source) = matrix(client, Format::F32, &[rows, columns], &values)?;
    let setup = Setup::new(client, [16, 32], &source, &[3, columns])?;
    let least = |at: usize| {
        let rows = at / columns * 16 + 2..rows.min(at / columns * 16 + 16);
        rows.map(|row| values[row * columns + at % columns])
            .fold(f32::MAX, f32::min)
    };
    let expected = Vec::from_iter((0..3 * columns).map(least));
    expect(&result(client, run!(setup, least_of_columns()))?, &expected)?;
    Ok(Outcome::Passed)
}

/// The first redistribution borrows `lds`. The second has only the LDS that `lds` leaves free.
#[cube(launch, address_type = "dynamic")]
fn there_and_back(input: &View, output: &mut View, lds: &Lds, #[comptime] held: Distribution) {
    let tile = input.first_window(held).load();
    let moved = tile.redistribute_in(comptime!(held.transposed()), lds);
    output.first_window(held).store(&moved.redistribute(held));
}

fn a_tile_larger_than_lds_moves_in_passes(client: &Client) -> Result<Outcome> {
    let expected = values(&mut Rng::with_seed(2), 64 * 64);
    let source = TensorView::from_slice(client, &expected, &[64, 64])?;
    for lends_little in [true, false] {
        let mut setup = Setup::new(client, [64, 64], &source, &[64, 64])?;
        let (held, little) = (setup.plan.blocked([2, 2])?, 8192);
        let most = setup.plan.target().lds_limit - little;
        let lds = setup
            .plan
            .lds_block(if lends_little { little } else { most })?;
        let launched = launch!(
            setup.plan,
            there_and_back(setup.input, setup.output, lds, held)
        );
        expect(&result(client, (launched, setup.target))?, &expected)?;
    }
    Ok(Outcome::Passed)
}

/// Each element becomes the sum of its column, plus the greatest and the least element there.
#[cube(launch, address_type = "dynamic")]
fn share_scratch(input: &View, output: &mut View, _lds: &Lds, #[comptime] held: Distribution) {
    let tile = input
        .first_window(comptime!(held.transposed()))
        .load()
        .redistribute(held);
    let most = tile.reduce(Axis::Rows, Reduction::Max);
    let least = tile.reduce(Axis::Rows, Reduction::Min);
    let sums = tile.reduce(Axis::Rows, Reduction::Sum);
    let totals = sums.zip(&most, |a, b| a + b).zip(&least, |a, b| a + b);
    let moved = totals
        .broadcast(held)
        .redistribute(comptime!(held.transposed()));
    output.first_window(moved.distribution()).store(&moved);
}

/// The kernel's own LDS block leaves just enough LDS for one tile.
fn reductions_and_moves_share_one_scratch_region(client: &Client) -> Result<Outcome> {
    let mut rng = Rng::with_seed(3);
    let values = Vec::from_iter((0..32 * 32).map(|_| f32::from(rng.i8(..))));
    let source = TensorView::from_slice(client, &values, &[32, 32])?;
    let mut it = Setup::new(client, [32, 32], &source, &[32, 32])?;
    let lds = it
        .plan
        .lds_block(it.plan.target().lds_limit - 4 * 32 * 32)?;
    let launched = launch!(it.plan, share_scratch(it.input, it.output, lds, it.held));
    let total = |at: usize| {
        let column = || values[at % 32..].iter().copied().step_by(32);
        column().sum::<f32>()
            + column().fold(f32::MIN, f32::max)
            + column().fold(f32::MAX, f32::min)
    };
    expect(
        &result(client, (launched, it.target))?,
        &Vec::from_iter((0..32 * 32).map(total)),
    )?;
    Ok(Outcome::Passed)
}

/// Subtracts each column's least element in the first tile, and leaves the other tiles alone.
#[cube(launch, address_type = "dynamic")]
fn exit_early(input: &View, output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let origin = grid.origin();
    if origin.row() > 0 {
        terminate!();
    }
    let tile = input.window(held, &origin).load();
    let least = tile.reduce(Axis::Rows, Reduction::Min);
    let turned = tile.redistribute(comptime!(tile.distribution().transposed()));
    output
        .window(held, &origin)
        .store(&(turned.redistribute(held) - least));
}

fn scratch_works_after_an_early_exit(client: &Client) -> Result<Outcome> {
    let values = Vec::from_iter((0..64 * 32).map(|n| n as f32));
    let (_, source) = matrix(client, Format::F32, &[64, 32], &values)?;
    let setup = Setup::new(client, [32, 32], &source, &[64, 32])?;
    let found = result(client, run!(setup, exit_early()))?;
    let expected = Vec::from_iter((0..32 * 32).map(|n| (n / 32 * 32) as f32));
    expect(&found[..32 * 32], &expected)?;
    Ok(Outcome::Passed)
}

#[cube(launch, address_type = "dynamic")]
fn misuse(
    input: &View,
    output: &mut View,
    _grid: &Grid,
    #[comptime] way: usize,
    #[comptime] held: Distribution,
) {
    let tile = input.first_window(held).load();
    let tall = comptime!(Distribution::raked(held.workgroup(), [32, 16], 1).unwrap());
    let moved = match comptime!(way) {
        0 => tile.redistribute(tall),
        1 => tile.slice(Axis::Columns, 16usize, 32usize),
        2 => tile.slice(Axis::Rows, 0usize, 0usize),
        3 => tile.join(&tile, Axis::Columns),
        4 => tile.unmasked().join(&tile.convert(Format::F16), Axis::Rows),
        5 => tile.unmasked().join(&tile.transposed(), Axis::Rows),
        6 => tile.redistribute_in(comptime!(tall.transposed()), &Lds::new(16usize)),
        _ => tile.redistribute(comptime!(tall.transposed())),
    };
    output.first_window(held).store(&moved);
}

fn moves_that_cannot_work_are_errors(client: &Client) -> Result<Outcome> {
    let source = TensorView::from_slice(client, &[1.0_f32; 16 * 30], &[16, 30])?;
    let causes = [
        "cannot be redistributed as one of 32 x 16",
        "is a length, not an end",
        "is empty",
        "call `unmasked` on both tiles",
        "needs tiles of one format",
        "with equally many columns",
        "but 16 are available",
        "call `redistribute` on it first",
    ];
    for (way, cause) in causes.into_iter().enumerate() {
        let (launched, target) = run!(
            Setup::new(client, [16, 32], &source, &[16, 30])?,
            misuse(way)
        );
        launch_refused(client, launched, target, cause)?;
    }
    Ok(Outcome::Passed)
}
