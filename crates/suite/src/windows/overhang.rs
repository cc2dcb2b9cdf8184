//! Windows that extend past any of a view's four edges: loads, stores, reductions and LDS.

use anyhow::{Context, Result};
use cubecl::prelude::*;
use fastrand::Rng;
use wavetile::{
    Axis, Distribution, Epilogue, EpilogueSpec,
    Format::{self, Bf16, E4m3, F32},
    Grid, Lds, LdsLayout, Output, Overflow, Plan, Reduction, Tile, View, launch,
};

use super::{
    harness::{Setup, expect, matrix, result, run},
    strided::Strided,
};
use crate::{Case, Outcome, case::case, reference};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(quick a_window_before_the_first_row_or_column_loads_zeros_and_then_data),
        case!(windows_load_and_store_across_every_edge_in_any_layout),
        case!(reductions_skip_what_lies_before_the_view),
        case!(an_epilogue_stores_every_strip_of_a_tile_that_starts_before_the_view),
        case!(a_view_that_ends_before_it_starts_is_empty),
        case!(a_window_steps_in_from_before_the_view),
    ]
}

/// Element (`row`, `column`) of a matrix, if it has one there.
fn at(values: &[f32], [rows, columns]: [usize; 2], [row, column]: [isize; 2]) -> Option<f32> {
    let (row, column) = (usize::try_from(row).ok()?, usize::try_from(column).ok()?);
    (row < rows && column < columns).then(|| values[row * columns + column])
}

/// `element` of each index of a matrix, in row-major order.
fn tabulate([rows, columns]: [usize; 2], element: impl Fn([isize; 2]) -> f32) -> Vec<f32> {
    let index = |n: usize| [n / columns, n % columns].map(usize::cast_signed);
    (0..rows * columns).map(index).map(element).collect()
}

/// No element is zero.
fn numbered(lengths: [usize; 2]) -> Vec<f32> {
    tabulate(lengths, |[row, column]| {
        ((row * 37 + column) % 97 + 1) as f32
    })
}

/// Sums each element's four neighbours: two from global memory, and two from a tile in LDS.
#[cube(launch, address_type = "dynamic")]
fn neighbours(input: &View, output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let origin = grid.origin();
    let above = input.window(held, &origin.with(origin.row() - 1, origin.column()));
    let left = input.window(held, &origin.with(origin.row(), origin.column() - 1));
    let mut sums = Tile::splat(held, 0.0);
    sums.accumulate(&above.load().unmasked(), |sum, x| sum + x);
    sums.accumulate(&left.load().unmasked(), |sum, x| sum + 100.0 * x);

    let layout = comptime!(LdsLayout::plain(F32, held.shape()).unwrap());
    let staged = Lds::new(comptime!(layout.bytes()))
        .view(layout)
        .first_window(held);
    staged.store(&input.window(held, &origin).load());
    sync_cube();
    let back = comptime!(usize::MAX);
    sums.accumulate(&staged.moved(back, back).load(), |sum, x| sum + 10000.0 * x);
    output.window(held, &origin).store(&sums);
}

fn a_window_before_the_first_row_or_column_loads_zeros_and_then_data(
    client: &Client,
) -> Result<Outcome> {
    let tile = [8, 32];
    for (format, lengths) in [(F32, [16, 64]), (Bf16, [19, 75])] {
        let values = numbered(lengths);
        let (_, source) = matrix(client, format, &lengths, &values)?;
        let setup = Setup::new(client, tile, &source, &lengths)?;
        let expected = tabulate(lengths, |[row, column]| {
            let value = |index| at(&values, lengths, index).unwrap_or(0.0);
            let in_tile = row % 8 > 0 && column % 32 > 0;
            let diagonal = if in_tile {
                value([row - 1, column - 1])
            } else {
                0.0
            };
            value([row - 1, column]) + 100.0 * value([row, column - 1]) + 10000.0 * diagonal
        });
        expect(&result(client, run!(setup, neighbours()))?, &expected).context(format)?;
    }
    Ok(Outcome::Passed)
}

/// Loads at one offset from its tile, and stores at another. Each is a multiple of `unit`.
#[cube(launch, address_type = "dynamic")]
fn shift(
    input: &View,
    output: &mut View,
    grid: &Grid,
    from_row: i32,
    from_column: i32,
    to_row: i32,
    to_column: i32,
    #[comptime] unit: usize,
    #[comptime] held: Distribution,
) {
    let origin = grid.origin();
    let source = input.window(held, &origin);
    let tile = source
        .moved(from_row as usize * unit, from_column as usize * unit)
        .load();
    let (row, column) = (
        origin.row() + to_row as usize * unit,
        origin.column() + to_column as usize * unit,
    );
    output.window(held, &origin.with(row, column)).store(&tile);
}

/// Whether a matrix is column-major, and whether its lines are aligned.
fn layout(rng: &mut Rng, format: Format, class: (bool, bool)) -> Strided {
    let (is_column_major, is_aligned) = class;
    let mut lengths = [rng.usize(2..70), rng.usize(2..70)];
    let order = if is_column_major { [1, 0] } else { [0, 1] };
    let line = &mut lengths[order[1]];
    *line |= 1;
    let padding = if is_aligned {
        line.next_multiple_of(16) - *line
    } else {
        0
    };
    Strided::nested(format, &lengths, &order, padding).guarded(if is_aligned { 32 } else { 12 }, 20)
}

fn windows_load_and_store_across_every_edge_in_any_layout(client: &Client) -> Result<Outcome> {
    let mut rng = Rng::with_seed(11);
    // Together these cover every kind of load and store: whole vectors, single elements, and rows
    // that are realigned in registers.
    for (format, tile, block, unit, class) in [
        (E4m3, [8, 64], [1, 16], 1, (false, false)),
        (Bf16, [8, 64], [1, 16], 1, (false, true)),
        (Bf16, [16, 32], [1, 8], 8, (false, true)),
        (Bf16, [16, 32], [1, 8], 4, (false, true)),
        (Bf16, [32, 8], [8, 1], 1, (true, false)),
        (F32, [12, 24], [1, 4], 1, (false, false)),
        (F32, [8, 8], [2, 2], 1, (true, true)),
    ] {
        for turn in 0..24 {
            let [from, to] = [(); 2].map(|()| layout(&mut rng, format, class));
            let reach = if turn % 8 == 0 {
                1 << 26
            } else {
                40 / unit as i32
            };
            let [from_by, to_by] = [(); 2].map(|()| [(); 2].map(|()| rng.i32(-reach..=reach / 2)));
            let to_by = if turn == 0 { [-1, -1] } else { to_by };
            let elements = from.random(&mut rng);
            let (source, (handle, view)) =
                (from.upload(client, &elements)?.1, to.upload(client, &[])?);
            let covered = [96, 192];

            let mut plan = Plan::new(client, tile, 2)?;
            let (input, output) = (plan.input(&source)?, plan.output(&view)?);
            let (grid, held) = (plan.grid(covered)?, plan.blocked(block)?);
            launch!(
                plan,
                shift(
                    input, output, grid, from_by[0], from_by[1], to_by[0], to_by[1], unit, held
                )
            )?;

            let values = reference::decode(&elements, format);
            let mut expected = to.elements(&to.buffer(&[]));
            for (n, element) in expected.chunks_mut(format.bytes()).enumerate() {
                let index = [n / to.lengths[1], n % to.lengths[1]].map(usize::cast_signed);
                let place = [0, 1].map(|it| index[it] - to_by[it] as isize * unit as isize);
                if (0..2).all(|it| (0..covered[it].cast_signed()).contains(&place[it])) {
                    let index = [0, 1].map(|it| place[it] + from_by[it] as isize * unit as isize);
                    let value = at(&values, [from.lengths[0], from.lengths[1]], index);
                    let value = [value.unwrap_or(0.0)];
                    element.copy_from_slice(&reference::encode(&value, format, Overflow::Saturate));
                }
            }
            (to.expect(client, handle, &expected)).with_context(|| {
                format!(
                    "{tile:?} in {block:?}, by {unit} x {from_by:?} and {to_by:?}, from {from:?}"
                )
            })?;
        }
    }
    Ok(Outcome::Passed)
}

/// Gives each element the least of its 4 x 8 block, and of its whole tile, in a shifted window.
#[cube(launch, address_type = "dynamic")]
fn least(
    input: &View,
    output: &mut View,
    grid: &Grid,
    rows: i32,
    columns: i32,
    #[comptime] held: Distribution,
) {
    let origin = grid.origin();
    let tile = input
        .window(held, &origin)
        .moved(rows as usize, columns as usize)
        .load();
    let blocks = tile.reduce_blocks(4usize, 8usize, Reduction::Min);
    // Blocks that lie wholly outside the view must stay masked, and not count as 1.
    let ones = blocks.map(|_| 1.0f32).broadcast(held).transposed();
    let count = ones
        .reduce(Axis::Rows, Reduction::Sum)
        .reduce(Axis::Columns, Reduction::Sum);
    let both = blocks
        .broadcast(held)
        .zip(&count.transposed(), |x, n| min(x, 500.0) + 1000.0 * n);
    output.window(held, &origin).store(&both);
}

fn reductions_skip_what_lies_before_the_view(client: &Client) -> Result<Outcome> {
    let (tile, lengths) = ([16, 32], [9, 21]);
    let values = numbered(lengths);
    let (_, source) = matrix(client, Bf16, &lengths, &values)?;
    for by in [[-1, 0], [0, -1], [-5, -9], [-3, 4], [-16, -31], [-99, 0]] {
        let in_block = |[row, column]: [isize; 2]| {
            let corner = [
                row / 4 * 4 + by[0] as isize,
                column / 8 * 8 + by[1] as isize,
            ];
            let members = (0..32).map(|n| [corner[0] + n / 8, corner[1] + n % 8]);
            members
                .filter_map(|index| at(&values, lengths, index))
                .reduce(f32::min)
        };
        let count: f32 = tabulate(tile, |index| in_block(index).map_or(0.0, |_| 1.0))
            .iter()
            .sum();
        let expected = tabulate(tile, |index| {
            in_block(index).unwrap_or(500.0) + 1000.0 * count
        });
        let setup = Setup::new(client, tile, &source, &tile)?;
        let found = result(client, run!(setup, least(by[0], by[1])))?;
        expect(&found, &expected).with_context(|| format!("moved by {by:?}"))?;
    }
    Ok(Outcome::Passed)
}

/// Each row's least element. The window starts `back` columns before the view, and steps along the row.
#[cube(launch, address_type = "dynamic")]
fn least_of_row(
    input: &View,
    output: &mut View,
    grid: &Grid,
    back: usize,
    #[comptime] held: Distribution,
) {
    let origin = grid.origin();
    let mut window = input.window(held, &origin.with(origin.row(), origin.column() - back));
    let mut least = window.load();
    let steps = window.steps(Axis::Columns);
    for _ in 1..steps {
        window.step(0, 1);
        least.accumulate_by(&window.load(), Reduction::Min);
    }
    let least = least
        .reduce(Axis::Columns, Reduction::Min)
        .map(|x| x + 1000.0 * steps as f32);
    output.window(least.distribution(), &origin).store(&least);
}

fn a_window_steps_in_from_before_the_view(client: &Client) -> Result<Outcome> {
    let lengths = [11, 64];
    let values = numbered(lengths);
    let (_, source) = matrix(client, F32, &lengths, &values)?;
    for (back, steps) in [(0, 2.0), (1, 3.0), (32, 3.0), (70, 5.0)] {
        let setup = Setup::new(client, [8, 32], &source, &[11, 1])?;
        let least = |row: &[f32]| row.iter().copied().fold(f32::MAX, f32::min) + 1000.0 * steps;
        let expected: Vec<_> = values.chunks(64).map(least).collect();
        let found = result(client, run!(setup, least_of_row(back)))?;
        expect(&found, &expected).with_context(|| format!("from column -{back}"))?;
    }
    Ok(Outcome::Passed)
}

#[cube(launch, address_type = "dynamic")]
fn store_shifted(
    input: &View,
    lds: &Lds,
    epilogue: &mut Epilogue,
    grid: &Grid,
    #[comptime] held: Distribution,
) {
    let origin = grid.origin();
    let origin = origin.with(origin.row() - 70, origin.column() - 1);
    epilogue.store(&input.window(held, &origin).load(), &origin, lds);
}

fn an_epilogue_stores_every_strip_of_a_tile_that_starts_before_the_view(
    client: &Client,
) -> Result<Outcome> {
    let lengths = [130, 64];
    let values = numbered(lengths);
    let (_, source) = matrix(client, F32, &lengths, &values)?;
    let (target, view) = matrix(client, F32, &lengths, &vec![0.0; values.len()])?;
    let mut plan = Plan::new(client, [128, 64], 4)?;
    let (input, lds) = (plan.input(&source)?, plan.lds_block(16384)?);
    let epilogue = plan.epilogue(&EpilogueSpec::new(Output::new(&view)))?;
    let (grid, held) = (plan.grid([200, 65])?, plan.raked(4)?);
    let launched = launch!(plan, store_shifted(input, lds, epilogue, grid, held));
    expect(&result(client, (launched, target))?, &values)?;
    Ok(Outcome::Passed)
}

#[cube(launch, address_type = "dynamic")]
fn copy_until(
    input: &View,
    output: &mut View,
    grid: &Grid,
    end: usize,
    #[comptime] held: Distribution,
) {
    let tile = input
        .until(Axis::Columns, end - 5)
        .window(held, &grid.origin())
        .load();
    output.window(held, &grid.origin()).store(&tile);
}

fn a_view_that_ends_before_it_starts_is_empty(client: &Client) -> Result<Outcome> {
    let lengths = [8, 32];
    let values = numbered(lengths);
    let (_, source) = matrix(client, F32, &lengths, &values)?;
    for end in [3, 5, 12] {
        let kept = |index: [isize; 2]| at(&values, lengths, index).filter(|_| index[1] < end - 5);
        let expected = tabulate(lengths, |index| kept(index).unwrap_or(0.0));
        let setup = Setup::new(client, lengths, &source, &lengths)?;
        expect(
            &result(client, run!(setup, copy_until(end.cast_unsigned())))?,
            &expected,
        )?;
    }
    Ok(Outcome::Passed)
}
