//! Origins and windows as values: assigned in loops, chosen by `if`, and kept in structs.

use anyhow::Result;
use cubecl::prelude::*;
use wavetile::{Distribution, Grid, Origin, Plan, Tile, View, Window, launch};

use super::harness::{Setup, counted, expect, refused, result, run, unwritten};
use crate::{Case, Outcome, case::case};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(quick an_origin_moves_by_any_distance_in_a_loop),
        case!(origins_and_windows_are_chosen_by_if),
        case!(origins_and_windows_change_in_a_struct),
        case!(an_origin_or_a_window_that_cannot_change_is_refused),
    ]
}

const LENGTHS: [usize; 3] = [3, 24, 96];

/// The sum of the tiles of 8 x 32 that start at each of `origins`, in a counting tensor.
fn sum_of_tiles(origins: &[[i64; 3]]) -> Vec<f32> {
    let element = |n: i64| {
        let term = |&[batch, row, column]: &[i64; 3]| match [batch, row + n / 32, column + n % 32] {
            [b @ 0..3, r @ 0..24, c @ 0..96] => ((b * 24 + r) * 96 + c + 1) as f32,
            _ => 0.0,
        };
        origins.iter().map(term).sum()
    };
    (0..8 * 32).map(element).collect()
}

fn setup(client: &Client) -> Result<Setup> {
    Setup::new(client, [8, 32], &counted(client, &LENGTHS)?, &[1, 8, 32])
}

#[cube]
fn add(sum: &mut Tile, window: &Window) {
    sum.accumulate(&window.load(), |a, b| a + b);
}

#[cube(launch, address_type = "dynamic")]
fn walk(
    input: &View,
    output: &mut View,
    grid: &Grid,
    distance: i32,
    #[comptime] held: Distribution,
) {
    let (mut origin, mut sum) = (grid.origin(), Tile::splat(held, 0.0));
    let first = origin.clone();
    for turn in 0..3usize {
        let before = origin.clone();
        origin = origin
            .with(origin.row() + 1, origin.column() + distance as usize)
            .with_batch(0usize, turn);
        add(&mut sum, &input.window(held, &before));
    }
    add(&mut sum, &input.window(held, &origin));
    // The store's origin is also a variable. Its column reaches `distance` in magnitude by the end of
    // the loop.
    let mut target = first.with(0usize, 0usize);
    for _ in 0..distance.abs() {
        output.window(held, &target).store(&sum);
        target = target.with(target.row() + 8, target.column() + 1);
    }
}

fn an_origin_moves_by_any_distance_in_a_loop(client: &Client) -> Result<Outcome> {
    for distance in [32, 4, 1, -3] {
        let step = i64::from(distance);
        let origins = [[0, 0, 0], [0, 1, step], [1, 2, 2 * step], [2, 3, 3 * step]];
        let found = result(client, run!(setup(client)?, walk(distance)))?;
        expect(&found, &sum_of_tiles(&origins))?;
    }
    Ok(Outcome::Passed)
}

#[cube(launch, address_type = "dynamic")]
fn choose(input: &View, output: &mut View, grid: &Grid, way: u32, #[comptime] held: Distribution) {
    let (origin, mut sum) = (grid.origin(), Tile::splat(held, 0.0));
    let chosen = if way == 0 {
        origin.with(8usize, 32usize)
    } else if way == 1 {
        origin.with_batch(0usize, 2usize)
    } else {
        origin.with(origin.row() - 1, origin.column() - 3)
    };
    let window = if way == 0 {
        input.window(held, &origin.with(20usize, 65usize))
    } else {
        input.window(held, &origin.with_batch(0usize, way as usize))
    };
    let mut changed = origin.with(16usize, 64usize);
    if way == 1 {
        changed = origin.with(0usize, 2usize);
    }
    for _ in 0..min(way + 1, 1) {
        add(&mut sum, &input.window(held, &chosen));
    }
    add(&mut sum, &window);
    add(&mut sum, &input.window(held, &changed));
    output.window(held, &origin).store(&sum);
}

fn origins_and_windows_are_chosen_by_if(client: &Client) -> Result<Outcome> {
    for (way, origins) in (0..).zip([
        [[0, 8, 32], [0, 20, 65], [0, 16, 64]],
        [[2, 0, 0], [1, 0, 0], [0, 0, 2]],
        [[0, -1, -3], [2, 0, 0], [0, 16, 64]],
    ]) {
        let found = result(client, run!(setup(client)?, choose(way)))?;
        expect(&found, &sum_of_tiles(&origins))?;
    }
    Ok(Outcome::Passed)
}

#[derive(CubeType, CubeTypeMut)]
struct Cursor {
    origin: Origin,
    window: Window,
}

#[cube(launch, address_type = "dynamic")]
fn follow(
    input: &View,
    output: &mut View,
    grid: &Grid,
    turns: u32,
    #[comptime] held: Distribution,
) {
    let (origin, mut sum) = (grid.origin(), Tile::splat(held, 0.0));
    let mut cursor = Cursor {
        origin: origin.clone(),
        window: input.window(held, &origin),
    };
    for turn in 0..turns as usize {
        add(&mut sum, &cursor.window);
        add(&mut sum, &input.window(held, &cursor.origin));
        cursor = Cursor {
            origin: cursor.origin.with(cursor.origin.row() + 5, 7usize),
            window: input
                .pick(0usize, turn + 1)
                .window(held, &origin.with(turn * 8, 0usize)),
        };
        cursor.window.step(0usize, 1usize);
    }
    output.window(held, &origin).store(&sum);
}

fn origins_and_windows_change_in_a_struct(client: &Client) -> Result<Outcome> {
    let windows = [[0, 0, 0], [1, 0, 32], [2, 8, 32], [3, 16, 32]];
    let origins = [[0, 0, 0], [0, 5, 7], [0, 10, 7], [0, 15, 7]];
    let found = result(client, run!(setup(client)?, follow(4)))?;
    expect(&found, &sum_of_tiles(&[windows, origins].concat()))?;
    Ok(Outcome::Passed)
}

#[cube(launch, address_type = "dynamic")]
fn misassign(
    input: &View,
    output: &mut View,
    grid: &Grid,
    #[comptime] mistake: usize,
    #[comptime] held: Distribution,
) {
    let (mut origin, mut sum) = (grid.origin(), Tile::splat(held, 0.0));
    let mut window = input.window(held, &origin);
    let mut kept = Sequence::<Origin>::new();
    kept.push(grid.origin());
    for _ in 0..CUBE_COUNT_X {
        add(&mut sum, &window);
        add(&mut sum, &input.window(held, kept.index(0usize)));
        if comptime!(mistake == 0) {
            origin = Origin::at(8usize, 0usize);
        } else if comptime!(mistake == 1) {
            *kept.index_mut(0usize) = origin.with(1usize, 1usize);
        } else if comptime!(mistake == 2) {
            window = output.window(held, &grid.origin());
        } else if comptime!(mistake == 3) {
            window = window.moved(0usize, 1usize);
        } else if comptime!(mistake == 4) {
            origin = origin.with(origin.row(), origin.column() + 24);
        } else {
            window = input.window(held, &origin.with(0usize, 0usize));
        }
    }
    output.window(held, &origin).store(&sum);
}

fn an_origin_or_a_window_that_cannot_change_is_refused(client: &Client) -> Result<Outcome> {
    let causes = [
        (0, "an origin with 0 batch coordinates to one with 1"),
        (0, "did not come from a `let mut` binding"),
        (0, "a window of another view"),
        (0, "less aligned"),
        (8, "an origin on a grid whose tiles overlap"),
        (8, "lies otherwise on a grid whose tiles overlap"),
    ];
    for (mistake, (overlap, cause)) in causes.into_iter().enumerate() {
        let mut plan = Plan::new(client, [8, 32], 2)?.overlapping([0, overlap])?;
        let input = plan.input(&counted(client, &LENGTHS)?)?;
        let (output, grid) = (
            plan.output(&unwritten(client, &LENGTHS)?)?,
            plan.grid(LENGTHS)?,
        );
        let launched = launch!(
            plan,
            misassign(input, output, grid, mistake, plan.raked(4)?)
        );
        refused(launched, cause)?;
    }
    Ok(Outcome::Passed)
}
