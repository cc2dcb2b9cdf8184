//! Maps, zips, reductions and broadcasts, on small integers so that every sum is exact.

use anyhow::{Context, Result, ensure};
use cubecl::prelude::*;
use fastrand::Rng;
use wavetile::{
    Axis, Distribution, Format::F32, Grid, Origin, Plan, Reduction, TensorView, Tile, View, launch,
};

use super::harness::expect;
use crate::{Case, Outcome, case::case};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(quick the_largest_value_is_found_in_lane_40),
        case!(slow reductions_skip_masked_elements_also_after_a_map),
        case!(reductions_keep_nan),
        case!(a_running_sum_skips_a_ragged_last_step_and_broadcasts),
        case!(a_running_reduction_steps_to_the_edge_and_keeps_nan),
        case!(masked_elements_load_as_zero),
        case!(quick sixteen_waves_write_each_output_once),
    ]
}

/// A tile's shape, the block that each lane holds, and the waves.
type Spread = ([usize; 2], [usize; 2], usize);

/// Runs a kernel from one f32 matrix to another, with a workgroup for each tile of `covered`.
fn run(
    client: &Client,
    (tile, block, waves): Spread,
    (values, lengths): (&[f32], [usize; 2]),
    [covered, result]: [[usize; 2]; 2],
    launch: impl FnOnce(
        &Plan,
        [wavetile::ViewArg; 2],
        wavetile::GridArg,
        Distribution,
    ) -> Result<(), wavetile::Error>,
) -> Result<Vec<f32>> {
    let source = client.create_from_slice(f32::as_bytes(values));
    let target = client.create_from_slice(&vec![0xA5; 4 * result[0] * result[1]]);
    let mut plan = Plan::new(client, tile, waves)?;
    let input = plan.input(&TensorView::dense(&source, F32, &lengths)?)?;
    let output = plan.output(&TensorView::dense(&target, F32, &result)?)?;
    launch(
        &plan,
        [input, output],
        plan.grid(covered)?,
        plan.blocked(block)?,
    )?;
    Ok(f32::from_bytes(&client.read_one(target)?).to_vec())
}

fn integers([rows, columns]: [usize; 2]) -> Vec<f32> {
    let mut rng = Rng::with_seed(6);
    (0..rows * columns)
        .map(|_| rng.i32(-50..=50) as f32)
        .collect()
}

#[cube(launch, address_type = "dynamic")]
fn reduce_mapped(
    input: &View,
    output: &mut View,
    grid: &Grid,
    #[comptime] held: Distribution,
    #[comptime] block: (usize, usize),
    #[comptime] reduction: Reduction,
) {
    let (rows, columns) = comptime!(block);
    let origin = grid.origin();
    // Masked elements become 1000, which would show in every kind of reduction.
    let tile = input
        .window(held, &origin)
        .load()
        .map(|x| select(x == 0.0, 1000.0f32, x));
    let reduced = tile.reduce_blocks(rows, columns, reduction);
    output
        .window(reduced.distribution(), &origin.per_block(rows, columns))
        .store(&reduced);
}

fn check_reduction(
    client: &Client,
    spread: Spread,
    (values, lengths): (&[f32], [usize; 2]),
    block: [usize; 2],
    reduction: Reduction,
) -> Result<()> {
    let result = [0, 1].map(|axis| lengths[axis].div_ceil(block[axis]));
    let found = run(
        client,
        spread,
        (values, lengths),
        [lengths, result],
        |plan, [input, output], grid, held| {
            launch!(
                plan,
                reduce_mapped(input, output, grid, held, block.into(), reduction)
            )
        },
    )?;
    let mut members = vec![Vec::new(); result[0] * result[1]];
    for (at, &value) in values.iter().enumerate() {
        members[at / lengths[1] / block[0] * result[1] + at % lengths[1] / block[1]].push(value);
    }
    let expected: Vec<_> = members.iter().map(|it| reduced(it, reduction)).collect();
    expect(&found, &expected)
        .with_context(|| format!("{reduction:?} of {block:?} blocks, spread as {spread:?}"))
}

fn reduced(values: &[f32], reduction: Reduction) -> f32 {
    match reduction {
        _ if values.iter().any(|value| value.is_nan()) => f32::NAN,
        Reduction::Sum => values.iter().sum(),
        Reduction::Max => values.iter().copied().fold(f32::MIN, f32::max),
        Reduction::Min => values.iter().copied().fold(f32::MAX, f32::min),
        Reduction::AbsMax => values.iter().map(|value| value.abs()).fold(0.0, f32::max),
    }
}

const REDUCTIONS: [Reduction; 4] = [
    Reduction::Sum,
    Reduction::Max,
    Reduction::Min,
    Reduction::AbsMax,
];

fn the_largest_value_is_found_in_lane_40(client: &Client) -> Result<Outcome> {
    let mut values = [1.0; 64];
    values[40] = 9.0;
    check_reduction(
        client,
        ([1, 64], [1, 1], 2),
        (&values, [1, 64]),
        [1, 64],
        Reduction::Max,
    )?;
    Ok(Outcome::Passed)
}

fn reductions_skip_masked_elements_also_after_a_map(client: &Client) -> Result<Outcome> {
    let lengths = [53, 301];
    let values: Vec<_> = integers(lengths)
        .into_iter()
        .map(|value| value + 0.5)
        .collect();
    let layouts: [(Spread, &[[usize; 2]]); 4] = [
        (
            ([16, 256], [1, 4], 4),
            &[[1, 256], [16, 1], [1, 32], [8, 128], [16, 256]],
        ),
        (([48, 96], [1, 4], 3), &[[1, 96], [48, 1], [48, 96]]),
        (([8, 8], [2, 2], 2), &[[1, 8], [8, 1]]),
        (([2, 512], [1, 1], 8), &[[1, 512], [2, 128]]),
    ];
    for (spread, blocks) in layouts {
        for (&block, reduction) in blocks
            .iter()
            .flat_map(|block| REDUCTIONS.map(|kind| (block, kind)))
        {
            check_reduction(client, spread, (&values, lengths), block, reduction)?;
        }
    }
    Ok(Outcome::Passed)
}

fn reductions_keep_nan(client: &Client) -> Result<Outcome> {
    // Row r has its NaN in column r, so that one starts in each register, lane and wave.
    let values: Vec<_> = (0..257 * 256)
        .map(|at| if at / 256 == at % 256 { f32::NAN } else { 2.0 })
        .collect();
    for reduction in REDUCTIONS {
        check_reduction(
            client,
            ([1, 256], [1, 2], 2),
            (&values, [257, 256]),
            [1, 256],
            reduction,
        )?;
    }
    Ok(Outcome::Passed)
}

/// Subtracts from each element the sum of its row's elements, each plus one.
#[cube(launch, address_type = "dynamic")]
fn centre(input: &View, output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let width = comptime!(held.shape()[1]);
    let steps = input.length(Axis::Columns).div_ceil(width);
    let mut window = input.window(held, &grid.origin());
    let mut sums = Tile::splat(held, 0.0f32);
    for _ in 0..steps {
        sums.accumulate(&window.load().map(|x| x + 1.0), |sum, x| sum + x);
        window.step(0usize, 1usize);
    }
    let totals = sums.reduce(Axis::Columns, Reduction::Sum);
    for step in 0..steps {
        let origin = Origin::at(grid.origin().row(), step * width);
        let centred = input
            .window(held, &origin)
            .load()
            .zip(&totals, |x, total| x - total);
        output.window(held, &origin).store(&centred);
    }
}

fn a_running_sum_skips_a_ragged_last_step_and_broadcasts(client: &Client) -> Result<Outcome> {
    for lengths in [[21, 300], [21, 299]] {
        let values = integers(lengths);
        let centred = |row: &[f32]| {
            let total: f32 = row.iter().map(|value| value + 1.0).sum();
            row.iter().map(|value| value - total).collect::<Vec<_>>()
        };
        let shapes = [[lengths[0], 1], lengths];
        let found = run(
            client,
            ([8, 192], [1, 4], 2),
            (&values, lengths),
            shapes,
            |plan, [input, output], grid, held| launch!(plan, centre(input, output, grid, held)),
        )?;
        expect(
            &found,
            &values
                .chunks(lengths[1])
                .flat_map(centred)
                .collect::<Vec<_>>(),
        )?;
    }
    Ok(Outcome::Passed)
}

/// Reduces each row from column `start` on, and adds the number of steps that it took.
#[cube(launch, address_type = "dynamic")]
fn reduce_rest(
    input: &View,
    output: &mut View,
    grid: &Grid,
    start: usize,
    #[comptime] held: Distribution,
    #[comptime] reduction: Reduction,
) {
    let origin = grid.origin();
    let mut window = input.window(held, &origin).moved(0, start);
    let mut running = Tile::splat(held, 0.0);
    let steps = window.steps(Axis::Columns);
    for _ in 0..steps {
        running.accumulate_by(&window.load(), reduction);
        window.step(0, 1);
    }
    let result = running
        .reduce(Axis::Columns, reduction)
        .map(|x| x + steps as f32);
    output.window(result.distribution(), &origin).store(&result);
}

fn a_running_reduction_steps_to_the_edge_and_keeps_nan(client: &Client) -> Result<Outcome> {
    let lengths = [9, 301];
    let mut values = integers(lengths);
    // One row has a NaN in its first step, and another in its last. A third row has a large negative
    // value.
    (values[50], values[301 + 300], values[2 * 301 + 60]) = (f32::NAN, f32::NAN, -99.0);
    for reduction in REDUCTIONS {
        for (start, steps) in [(0, 4.0), (13, 3.0), (300, 1.0), (301, 0.0), (999, 0.0)] {
            let found = run(
                client,
                ([8, 96], [1, 4], 2),
                (&values, lengths),
                [[9, 1]; 2],
                |plan, [input, output], grid, held| {
                    launch!(
                        plan,
                        reduce_rest(input, output, grid, start, held, reduction)
                    )
                },
            )?;
            // The kernel starts from zero.
            let rest = |row: &[f32]| [&[0.0], &row[start.min(301)..]].concat();
            let rows = values
                .chunks(301)
                .map(|row| reduced(&rest(row), reduction) + steps);
            expect(&found, &rows.collect::<Vec<_>>())
                .with_context(|| format!("{reduction:?} from column {start}"))?;
        }
    }
    Ok(Outcome::Passed)
}

#[cube(launch, address_type = "dynamic")]
fn copy_shifted(
    input: &View,
    output: &mut View,
    grid: &Grid,
    shift: usize,
    #[comptime] held: Distribution,
) {
    let tile = input
        .window(held, &grid.origin())
        .moved(1usize, shift)
        .load();
    output.window(held, &grid.origin()).store(&tile);
}

fn masked_elements_load_as_zero(client: &Client) -> Result<Outcome> {
    for (lengths, shift) in [([9, 40], 0), ([9, 37], 3), ([9, 37], 100)] {
        let (values, padded) = (integers(lengths), [16, 64]);
        let found = run(
            client,
            ([8, 32], [1, 4], 2),
            (&values, lengths),
            [padded; 2],
            |plan, [input, output], grid, held| {
                launch!(plan, copy_shifted(input, output, grid, shift, held))
            },
        )?;
        let value = |at: usize| {
            let (row, column) = (at / 64 + 1, at % 64 + shift);
            if row < lengths[0] && column < lengths[1] {
                values[row * lengths[1] + column]
            } else {
                0.0
            }
        };
        expect(&found, &(0..16 * 64).map(value).collect::<Vec<_>>())?;
    }
    Ok(Outcome::Passed)
}

/// An element that two lanes both stored would be counted twice, or be reported by the checker.
#[cube(launch, address_type = "dynamic")]
fn add_position(input: &View, output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let position = Tile::from_fn(held, |row, column| f32::cast_from(row * 32 + column));
    let sum = input
        .window(held, &grid.origin())
        .load()
        .zip(&position, |x, at| x + at);
    output.window(held, &grid.origin()).store(&sum);
}

fn sixteen_waves_write_each_output_once(client: &Client) -> Result<Outcome> {
    let threads = 16 * client.properties().hardware.plane_size_max;
    for lengths in [[512, 32], [4, 32]] {
        let (values, mut launched) = (integers(lengths), 0);
        let found = run(
            client,
            (lengths, [1, 8], 16),
            (&values, lengths),
            [lengths; 2],
            |plan, [input, output], grid, held| {
                launched = plan.cube_dim().x;
                launch!(plan, add_position(input, output, grid, held))
            },
        )?;
        ensure!(
            launched == threads,
            "16 waves were launched as {launched} threads, not {threads}"
        );
        expect(
            &found,
            &values
                .iter()
                .zip(0_u16..)
                .map(|(x, at)| x + f32::from(at))
                .collect::<Vec<_>>(),
        )?;
    }
    Ok(Outcome::Passed)
}
