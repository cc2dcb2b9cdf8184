//! Tiles and windows behave as Rust's values do, wherever a kernel keeps them.

use anyhow::{Context, Result};
use cubecl::prelude::*;
use wavetile::{
    Axis, Distribution,
    Format::{self, Bf16, E4m3, F16, F32},
    Grid, Reduction, Tile, View, Window,
};

use super::harness::{Setup, expect, launch_refused, matrix, result, run};
use crate::{Case, Outcome, case::case};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(quick a_clone_keeps_its_value_when_the_original_changes),
        case!(tiles_and_windows_change_inside_sequences_and_temporaries),
        case!(quick running_sums_of_narrow_tiles_are_kept_in_f32),
        case!(a_running_reduction_takes_in_the_edges_of_what_it_is_given),
        case!(accumulating_a_broadcast_or_computed_tile_counts_no_padding),
        case!(a_change_that_cannot_be_built_is_refused),
    ]
}

const TILE: [usize; 2] = [4, 32];
/// The tiles along a row of the input. The last is partial.
const TURNS: usize = 5;
const COLUMNS: usize = TURNS * TILE[1] - 3;

/// The element of the input in tile `turn`, at place `at` of that tile.
fn element(turn: usize, at: usize) -> f32 {
    let (row, column) = (at / TILE[1], turn * TILE[1] + at % TILE[1]);
    match column < COLUMNS {
        true => ((row * 31 + column * 7) % 23) as f32,
        false => 0.0,
    }
}

fn setup(client: &Client, format: Format) -> Result<Setup> {
    let value = |at: usize| {
        let (row, column) = (at / COLUMNS, at % COLUMNS);
        element(column / TILE[1], row * TILE[1] + column % TILE[1])
    };
    let values: Vec<_> = (0..TILE[0] * COLUMNS).map(value).collect();
    let (_, source) = matrix(client, format, &[TILE[0], COLUMNS], &values)?;
    Setup::new(client, TILE, &source, &TILE)
}

/// Runs a kernel, and compares each element of its tile with the value that plain Rust gives.
macro_rules! check {
    ($client:expr, $format:expr, $kernel:ident, $expected:expr) => {{
        let found = result($client, run!(setup($client, $format)?, $kernel()));
        let expected: Vec<f32> = (0..TILE[0] * TILE[1]).map($expected).collect();
        (found.and_then(|found| expect(&found, &expected))).context(stringify!($kernel))?
    }};
}

fn total(at: usize) -> f32 {
    (0..TURNS).map(|turn| element(turn, at)).sum()
}

#[cube(launch, address_type = "dynamic")]
fn clone_then_assign(input: &View, output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let mut m = Tile::splat(held, 1.0);
    let old = m.clone();
    m = m.map(|v| v + 5.0);
    let loaded = input.window(held, &grid.origin()).load();
    let both = old.zip(&m, |old, new| 100.0 * old + new);
    output
        .first_window(held)
        .store(&both.zip(&loaded, |a, b| a + b));
}

/// Sums how much a running maximum rises in each iteration, as an online softmax does.
#[cube(launch, address_type = "dynamic")]
fn clone_in_a_loop(input: &View, output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let mut window = input.window(held, &grid.origin());
    let mut peak = Tile::splat(held, 0.0);
    let mut rises = Tile::splat(held, 0.0);
    for _ in 0..window.steps(Axis::Columns) {
        let old = peak.clone();
        peak.accumulate_by(&window.load(), Reduction::Max);
        rises.accumulate(&peak.zip(&old, |new, old| new - old), |sum, x| sum + x * x);
        window.step(0, 1);
    }
    output.first_window(held).store(&rises);
}

#[cube(launch, address_type = "dynamic")]
fn clone_a_window(input: &View, output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let mut window = input.window(held, &grid.origin());
    let first = window.clone();
    let mut sums = Tile::splat(held, 0.0);
    for _ in 0..window.steps(Axis::Columns) {
        let here = window.clone();
        window.step(0, 1);
        sums.accumulate(&here.load(), |sum, x| sum + x);
    }
    let last = sums.zip(&first.load(), |sum, x| sum + 1000.0 * x);
    output.first_window(held).store(&last);
}

/// Loads the next tile before it uses the current one.
#[cube(launch, address_type = "dynamic")]
fn prefetch(input: &View, output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let mut window = input.window(held, &grid.origin());
    let mut next = window.load();
    let mut sums = Tile::splat(held, 0.0);
    for _ in 0..window.steps(Axis::Columns) {
        let present = next.clone();
        window.step(0, 1);
        next = window.load();
        sums.accumulate(&present.map(|x| x + 1.0), |sum, x| sum + x);
    }
    output.first_window(held).store(&sums);
}

#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
struct State {
    sums: Tile,
    window: Window,
}

#[cube]
impl State {
    fn advance(&mut self) {
        self.sums.accumulate(&self.window.load(), |sum, x| sum + x);
        self.window.step(0, 1);
    }
}

#[cube(launch, address_type = "dynamic")]
#[allow(unused_mut, reason = "`let mut` makes the clone a variable of its own")]
fn clone_a_struct(input: &View, output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let mut state = State {
        sums: Tile::splat(held, 3.0),
        window: input.window(held, &grid.origin()),
    };
    let before = state.clone();
    state.advance();
    let mut second = state.clone();
    for _ in 0..state.window.steps(Axis::Columns) {
        state.advance();
    }
    let earlier = before.sums.zip(&second.sums, |a, b| a + 100.0 * b);
    output
        .first_window(held)
        .store(&state.sums.zip(&earlier, |a, b| a + b));
}

fn a_clone_keeps_its_value_when_the_original_changes(client: &Client) -> Result<Outcome> {
    check!(client, F32, clone_then_assign, |at| 106.0 + element(0, at));
    check!(client, F32, clone_in_a_loop, |at| {
        let rise =
            |(peak, sum): (f32, f32), x: f32| (peak.max(x), sum + (x - peak).max(0.0).powi(2));
        (0..TURNS)
            .map(|turn| element(turn, at))
            .fold((0.0, 0.0), rise)
            .1
    });
    check!(client, F32, clone_a_window, |at| total(at)
        + 1000.0 * element(0, at));
    check!(client, Bf16, prefetch, |at| {
        total(at) + (COLUMNS - at % TILE[1]).div_ceil(TILE[1]) as f32
    });
    check!(client, F32, clone_a_struct, |at| {
        3.0 + total(at) + 3.0 + 100.0 * (3.0 + element(0, at))
    });
    Ok(Outcome::Passed)
}

/// The second tile sums the running totals in the first. The loop therefore reads the first tile
/// before it updates it.
#[cube(launch, address_type = "dynamic")]
fn tiles_in_a_sequence(
    input: &View,
    output: &mut View,
    grid: &Grid,
    #[comptime] held: Distribution,
) {
    let mut window = input.window(held, &grid.origin());
    let mut tiles = Sequence::<Tile>::new();
    tiles.push(Tile::splat(held, 0.0));
    tiles.push(Tile::splat(held, 0.0));
    for _ in 0..window.steps(Axis::Columns) {
        let so_far = tiles[0].clone();
        tiles
            .index_mut(1usize)
            .accumulate(&so_far, |sum, x| sum + x);
        tiles
            .index_mut(0usize)
            .accumulate(&window.load(), |sum, x| sum + x);
        window.step(0, 1);
    }
    output.first_window(held).store(&tiles[1]);
}

/// A ring buffer of one prefetched tile, and a window that is stored only in a `Sequence`.
#[cube(launch, address_type = "dynamic")]
fn a_ring_in_a_sequence(
    input: &View,
    output: &mut View,
    grid: &Grid,
    #[comptime] held: Distribution,
) {
    let mut windows = Sequence::<Window>::new();
    windows.push(input.window(held, &grid.origin()));
    let mut ring = Sequence::<Tile>::new();
    ring.push(windows[0].load());
    let mut sums = Tile::splat(held, 0.0);
    let mut left = windows[0].steps(Axis::Columns);
    while left > 0 {
        sums.accumulate(&ring[0], |sum, x| sum + x);
        windows.index_mut(0usize).step(0, 1);
        ring[0] = windows[0].load();
        left -= 1;
    }
    output.first_window(held).store(&sums);
}

#[cube]
fn add_rest(sums: &mut Tile, window: &mut Window) -> Tile {
    let mut left = window.steps(Axis::Columns);
    loop {
        left -= 1;
        if left == 0 {
            break;
        }
        window.step(0, 1);
        sums.accumulate(&window.load(), |sum, x| sum + x);
    }
    sums.clone()
}

#[cube(launch, address_type = "dynamic")]
fn temporaries(input: &View, output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let origin = grid.origin();
    let sums = add_rest(
        &mut input.window(held, &origin).load(),
        &mut input.window(held, &origin),
    );
    output.first_window(held).store(&sums);
}

/// The inner tile starts afresh in every iteration of the outer loop.
#[cube(launch, address_type = "dynamic")]
fn nested_loops(input: &View, output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let (origin, zero) = (grid.origin(), Tile::splat(held, 0.0));
    let mut all = zero.clone();
    for turn in 0..input.window(held, &origin).steps(Axis::Columns) {
        let mut inner = Sequence::<Tile>::new();
        inner.push(zero.clone());
        for earlier in 0..turn {
            if earlier % 2 == 0 {
                let window = input.window(held, &origin.with(0, earlier * TILE[1]));
                inner
                    .index_mut(0usize)
                    .accumulate(&window.load(), |sum, x| sum + x);
            }
        }
        all.accumulate(&inner[0], |sum, x| sum + x);
    }
    output.first_window(held).store(&all);
}

fn tiles_and_windows_change_inside_sequences_and_temporaries(client: &Client) -> Result<Outcome> {
    let earlier = |at, every| -> f32 {
        let turns = (0..TURNS).flat_map(|turn| (0..turn).step_by(every));
        turns.map(|turn| element(turn, at)).sum()
    };
    check!(client, F32, tiles_in_a_sequence, |at| earlier(at, 1));
    check!(client, F16, a_ring_in_a_sequence, total);
    check!(client, Bf16, temporaries, total);
    check!(client, F32, nested_loops, |at| earlier(at, 2));
    Ok(Outcome::Passed)
}

#[cube(launch, address_type = "dynamic")]
fn long_sum(
    input: &View,
    output: &mut View,
    grid: &Grid,
    #[comptime] by_closure: bool,
    #[comptime] held: Distribution,
) {
    let mut window = input.window(held, &grid.origin());
    let mut sums = window.load();
    for _ in 1usize..window.steps(Axis::Columns) {
        window.step(0, 1);
        if comptime!(by_closure) {
            sums.accumulate(&window.load(), |sum, x| sum + x);
        } else {
            sums.accumulate_by(&window.load(), Reduction::Sum);
        }
    }
    output.first_window(held).store(&sums);
}

fn running_sums_of_narrow_tiles_are_kept_in_f32(client: &Client) -> Result<Outcome> {
    let lengths = [TILE[0], 1000 * TILE[1]];
    for (format, by_closure) in [(Bf16, true), (Bf16, false), (E4m3, true)] {
        let (_, ones) = matrix(
            client,
            format,
            &lengths,
            &vec![1.0; lengths[0] * lengths[1]],
        )?;
        let setup = Setup::new(client, TILE, &ones, &TILE)?;
        let found = result(client, run!(setup, long_sum(by_closure)))?;
        expect(&found, &[1000.0; TILE[0] * TILE[1]]).context(format)?;
    }
    Ok(Outcome::Passed)
}

/// Starts from the partial last tile and steps backwards, to the greatest of negative values.
#[cube(launch, address_type = "dynamic")]
fn backwards(
    input: &View,
    output: &mut View,
    grid: &Grid,
    back: usize,
    #[comptime] held: Distribution,
) {
    let mut window = input.window(held, &grid.origin());
    let turns = window.steps(Axis::Columns);
    window.step(0, turns - 1);
    let mut peaks = window.load().map(|x| -x - 1.0);
    for _ in 1usize..turns {
        window.step(0, back);
        peaks.accumulate_by(&window.load().map(|x| -x - 1.0), Reduction::Max);
    }
    let sums = peaks.reduce(Axis::Columns, Reduction::Sum);
    output.first_window(held).store(&sums.broadcast(held));
}

fn a_running_reduction_takes_in_the_edges_of_what_it_is_given(client: &Client) -> Result<Outcome> {
    let found = result(
        client,
        run!(setup(client, F32)?, backwards(u32::MAX as usize)),
    )?;
    let peak = |at: usize| {
        let turns = 0..(COLUMNS - at % TILE[1]).div_ceil(TILE[1]);
        turns
            .map(|turn| -1.0 - element(turn, at))
            .fold(f32::MIN, f32::max)
    };
    let row_sum = |at: usize| (0..TILE[1]).map(|it| peak(at - at % TILE[1] + it)).sum();
    expect(&found, &(0..found.len()).map(row_sum).collect::<Vec<_>>())?;
    Ok(Outcome::Passed)
}

/// Sums the partial last tile of each row, after adding its row's sum and then 1 to each element.
#[cube(launch, address_type = "dynamic")]
fn update_in_place(input: &View, output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let mut tile = input
        .window(held, &grid.origin().with(0, (TURNS - 1) * TILE[1]))
        .load();
    let sums = tile.reduce(Axis::Columns, Reduction::Sum);
    tile.accumulate(&sums, |x, sum| x + sum);
    tile.accumulate_by(&Tile::splat(held, 1.0), Reduction::Sum);
    let sums = tile.reduce(Axis::Columns, Reduction::Sum);
    output.first_window(held).store(&sums.broadcast(held));
}

fn accumulating_a_broadcast_or_computed_tile_counts_no_padding(client: &Client) -> Result<Outcome> {
    let inside = (COLUMNS % TILE[1]) as f32;
    check!(client, F32, update_in_place, |at| {
        let first = at - at % TILE[1];
        let sum: f32 = (first..first + TILE[1])
            .map(|it| element(TURNS - 1, it))
            .sum();
        sum + inside * (sum + 1.0)
    });
    Ok(Outcome::Passed)
}

/// Each mistake would give a wrong result if it compiled.
#[cube(launch, address_type = "dynamic")]
fn mistaken(
    input: &View,
    output: &mut View,
    grid: &Grid,
    #[comptime] mistake: usize,
    #[comptime] held: Distribution,
) {
    let mut tiles = Sequence::<Tile>::new();
    tiles.push(input.window(held, &grid.origin()).load());
    let mut windows = Sequence::<Window>::new();
    windows.push(input.window(held, &grid.origin()));
    for _ in 0..input.length(Axis::Rows) {
        if comptime!(mistake == 0) {
            output.first_window(held).store(&tiles[0]);
            tiles
                .index_mut(0usize)
                .accumulate(&windows[0].load(), |sum, x| sum + x);
        } else if comptime!(mistake == 1) {
            let old = tiles.clone();
            tiles[0] = windows[0].load();
            output.first_window(held).store(&old[0]);
        } else if comptime!(mistake == 2) {
            output.first_window(held).store(&windows[0].load());
            windows.index_mut(0usize).step(0, 1);
        } else {
            let old = windows.clone();
            windows.index_mut(0usize).step(0, 1);
            output.first_window(held).store(&old[0].load());
        }
    }
}

fn a_change_that_cannot_be_built_is_refused(client: &Client) -> Result<Outcome> {
    let causes = [
        "make it f32 from the start",
        "clone each tile by itself",
        "did not come from a `let mut` binding",
        "clone each window by itself",
    ];
    for (mistake, cause) in causes.into_iter().enumerate() {
        let (launched, target) = run!(setup(client, Bf16)?, mistaken(mistake));
        launch_refused(client, launched, target, cause)?;
    }
    Ok(Outcome::Passed)
}
