//! Reductions that also give the index of the maximum or minimum.

use anyhow::{Context, Result};
use cubecl::prelude::*;
use wavetile::{Axis, Distribution, Format, Grid, Indexed, Origin, Reduction, Tile, View};

use super::{check, matrix, put, setup};
use crate::{
    Case, Outcome,
    case::case,
    windows::harness::{result, run},
};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(quick a_reduction_gives_the_lowest_index_of_its_winner),
        case!(the_winners_of_a_long_row_are_combined_in_any_order),
    ]
}

/// A row spans both waves on either wave size.
const TILE: [usize; 2] = [8, 512];

/// The input has many ties, a row of -inf, a row of +inf, and a row with two NaNs. Its finite values
/// are all less than the padding.
fn x(row: usize, column: usize) -> f32 {
    match (row, column % 701) {
        (1, _) => f32::NEG_INFINITY,
        (2, _) => f32::INFINITY,
        (3, 300 | 450) => f32::NAN,
        (4, 498) => -0.5,
        _ => -1.0 - ((row * 131 + column * 37 + 5) % 251) as f32,
    }
}

/// PyTorch's rule, as a plain scan: NaN wins, and otherwise only a strictly better value replaces
/// the best so far.
fn scan(candidates: impl Iterator<Item = (usize, f32)>, how: Reduction) -> (f32, f32) {
    let sign = if how == Reduction::Min { -1.0 } else { 1.0 };
    let mut best: Option<(usize, f32)> = None;
    for (index, value) in candidates {
        let value = if how == Reduction::AbsMax {
            value.abs()
        } else {
            value
        };
        let beats = |old: f32| !old.is_nan() && (value.is_nan() || sign * value > sign * old);
        if best.is_none_or(|(_, old)| beats(old)) {
            best = Some((index, value));
        }
    }
    best.map_or((sign * f32::NEG_INFINITY, -1.0), |(index, value)| {
        (value, index as f32)
    })
}

#[cube(launch, address_type = "dynamic")]
fn winners(input: &View, output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let x = input.window(held, &grid.origin()).load();
    let origin = Origin::at(100usize, 2048usize);
    let greatest = x.reduce_indexed(Axis::Columns, Reduction::Max, &origin);
    put(output, 0usize, &greatest.values, held);
    put(output, 1usize, &greatest.indices, held);
    put(
        output,
        2usize,
        &x.reduce_indexed(Axis::Columns, Reduction::Min, &origin)
            .indices,
        held,
    );
    put(
        output,
        3usize,
        &x.reduce_indexed(Axis::Rows, Reduction::AbsMax, &origin)
            .indices,
        held,
    );
    // The indices count backwards, and those from column 400 on are negative.
    let candidates = Indexed {
        values: x.convert(Format::I32),
        indices: -Tile::coordinates(held, Axis::Columns, &grid.origin()) + 399,
    };
    put(
        output,
        4usize,
        &candidates.reduce(Axis::Columns, Reduction::Max).indices,
        held,
    );
}

fn a_reduction_gives_the_lowest_index_of_its_winner(client: &Client) -> Result<Outcome> {
    let [rows, columns] = [7, 499];
    let source = matrix(client, Format::Bf16, [rows, columns], |r, c| x(r, c).into())?;
    let found = result(client, run!(setup(client, TILE, &source, 5)?, winners()))?;
    let inside = move |r| (0..columns).filter(move |_| r < rows);
    let along = |r, how| scan(inside(r).map(|c| (2048 + c, x(r, c))), how);
    let down = |c| {
        (0..rows)
            .filter(move |_| c < columns)
            .map(move |r| (100 + r, x(r, c)))
    };
    let integer = |r, c| x(r, c).round_ties_even() as i32 as f32;
    let backwards = |r| inside(r).take(400).map(move |i| (i, integer(r, 399 - i)));
    let of_rows: Vec<_> = (0..TILE[0])
        .map(|r| {
            [
                along(r, Reduction::Max),
                along(r, Reduction::Min),
                scan(backwards(r), Reduction::Max),
            ]
        })
        .collect();
    check(
        &found,
        TILE,
        TILE[0],
        &[
            &|r, _| of_rows[r][0].0,
            &|r, _| of_rows[r][0].1,
            &|r, _| of_rows[r][1].1,
            &|_, c| scan(down(c), Reduction::AbsMax).1,
            &|r, _| of_rows[r][2].1,
        ],
    )?;
    Ok(Outcome::Passed)
}

/// The loop starts beyond the end of the row, and goes backwards.
#[cube(launch, address_type = "dynamic")]
fn long_row(input: &View, output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let steps = input.window(held, &grid.origin()).steps(Axis::Columns);
    let beyond = Origin::at(0usize, steps * TILE[1]);
    let empty = input.window(held, &beyond).load();
    let mut best = empty.reduce_indexed(Axis::Columns, Reduction::Max, &beyond);
    put(output, 0usize, &best.indices, held);
    for step in 0..steps {
        let origin = Origin::at(0usize, (steps - 1 - step) * TILE[1]);
        let tile = input.window(held, &origin).load();
        best = best.combine(
            &tile.reduce_indexed(Axis::Columns, Reduction::Max, &origin),
            Reduction::Max,
        );
    }
    put(output, 1usize, &best.values, held);
    put(output, 2usize, &best.indices, held);
}

fn the_winners_of_a_long_row_are_combined_in_any_order(client: &Client) -> Result<Outcome> {
    for columns in [1, 1499] {
        let source = matrix(client, Format::F32, [7, columns], |r, c| x(r, c).into())?;
        let found = result(client, run!(setup(client, TILE, &source, 3)?, long_row()))?;
        let row = |r| {
            (0..columns)
                .filter(move |_| r < 7)
                .map(move |c| (c, x(r, c)))
        };
        let best: Vec<_> = (0..TILE[0]).map(|r| scan(row(r), Reduction::Max)).collect();
        check(
            &found,
            TILE,
            TILE[0],
            &[&|_, _| -1.0, &|r, _| best[r].0, &|r, _| best[r].1],
        )
        .with_context(|| format!("{columns} columns"))?;
    }
    Ok(Outcome::Passed)
}
