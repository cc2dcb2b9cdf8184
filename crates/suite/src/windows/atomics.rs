//! Atomic additions through a window.

use anyhow::Result;
use cubecl::prelude::*;
use wavetile::{
    Axis, Distribution, Format, Grid, LdsLayout, Plan, Reduction, TensorView, Tile, View, launch,
};

use super::harness::{Setup, UNWRITTEN, counted, counting, expect, refused, result, run};
use crate::{Case, Outcome, case::case};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(quick atomic_sums_take_each_element_once),
        case!(atomic_sums_of_integers_are_exact_and_wrap),
        case!(a_reduced_tile_is_added_once_in_lds_and_in_global_memory),
        case!(an_atomic_sum_that_cannot_be_right_is_refused),
    ]
}

#[cube(launch, address_type = "dynamic")]
fn add_batch(input: &View, output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let origin = grid.origin();
    output
        .window(held, &origin)
        .store_add(&input.window(held, &origin).load());
}

/// Adds every matrix of `input` to `output`, in tiles of 8 x 32.
fn add(
    client: &Client,
    input: &TensorView,
    output: &TensorView,
    overlap: [usize; 2],
) -> Result<()> {
    let mut plan = Plan::new(client, [8, 32], 2)?.overlapping(overlap)?;
    let grid = plan.grid(input.descriptor().lengths())?;
    let (input, output) = (plan.input(input)?, plan.output(output)?);
    Ok(launch!(
        plan,
        add_batch(input, output, grid, plan.raked(4)?)
    )?)
}

fn atomic_sums_take_each_element_once(client: &Client) -> Result<Outcome> {
    let input = counted(client, &[3, 13, 70])?;
    for overlap in [[0, 0], [2, 8]] {
        // The input reaches beyond the output on both axes, where nothing may change.
        let whole = counted(client, &[13, 70])?;
        add(
            client,
            &input,
            &whole.slice(0, 0..11)?.slice(1, 0..67)?,
            overlap,
        )?;
        let element = |n: usize| match n / 70 < 11 && n % 70 < 67 {
            true => (4 * (n + 1) + 3 * 910) as f32,
            false => (n + 1) as f32,
        };
        expect(
            &whole.to_vec(client)?,
            &(0..910).map(element).collect::<Vec<_>>(),
        )?;
    }
    Ok(Outcome::Passed)
}

fn atomic_sums_of_integers_are_exact_and_wrap(client: &Client) -> Result<Outcome> {
    let terms = [i32::MAX, -5, (1 << 24) + 1, 2, -6, 1 << 24];
    let input = TensorView::from_slice(client, &terms, &[2, 1, 3])?;
    for format in [Format::I32, Format::U32] {
        let sums = TensorView::from_slice(client, &[0, 1, 2], &[3])?;
        add(
            client,
            &input.with_format(format)?,
            &sums.with_format(format)?,
            [0, 0],
        )?;
        let (found, expected) = (
            sums.to_vec::<i32>(client)?,
            [i32::MIN + 1, -10, (1 << 25) + 3],
        );
        anyhow::ensure!(found == expected, "{format}: {found:?}, not {expected:?}");
    }
    Ok(Outcome::Passed)
}

/// Adds twice the sum of each column to the output's first row.
#[cube(launch, address_type = "dynamic")]
fn add_column_sums(
    input: &View,
    output: &mut View,
    grid: &Grid,
    lds: &mut View,
    #[comptime] held: Distribution,
) {
    let (origin, row) = (grid.origin(), comptime!(held.reduced(Axis::Rows)));
    let sums = input
        .window(held, &origin)
        .load()
        .reduce(Axis::Rows, Reduction::Sum);
    let scratch = lds.first_window(row);
    scratch.store(&Tile::splat(row, 0.0));
    sync_cube();
    scratch.store_add(&sums);
    scratch.store_add(&sums);
    sync_cube();
    output
        .window(row, &origin.with(0usize, origin.column()))
        .store_add(&scratch.load());
}

fn a_reduced_tile_is_added_once_in_lds_and_in_global_memory(client: &Client) -> Result<Outcome> {
    let (input, values) = (counted(client, &[20, 40])?, counting(20 * 40));
    let mut setup = Setup::new(client, [8, 32], &input, &[20, 40])?;
    let lds = setup.plan.lds(&LdsLayout::plain(Format::F32, [1, 32])?)?;
    let mut expected = vec![UNWRITTEN; 20 * 40];
    for (n, value) in values.into_iter().enumerate() {
        expected[n % 40] += 2.0 * value;
    }
    expect(
        &result(client, run!(setup, add_column_sums(lds)))?,
        &expected,
    )?;
    Ok(Outcome::Passed)
}

fn an_atomic_sum_that_cannot_be_right_is_refused(client: &Client) -> Result<Outcome> {
    let input = counted(client, &[20, 40])?;
    let off_alignment = client.empty(4 * 800 + 2).offset_start(2);
    for (output, cause) in [
        (
            TensorView::empty(client, Format::Bf16, &[20, 40])?,
            "this one holds bf16",
        ),
        (
            TensorView::empty(client, Format::F16, &[20, 40])?,
            "this one holds f16",
        ),
        (
            TensorView::dense(&off_alignment, Format::F32, &[20, 40])?,
            "aligned to 4 bytes",
        ),
    ] {
        refused(add(client, &input, &output, [0, 0]), cause)?;
    }

    // If tiles overlapped, the rows that two tiles share would count twice in the column sums.
    let mut plan = Plan::new(client, [8, 32], 2)?.overlapping([2, 0])?;
    let (input, output) = (plan.input(&input)?, plan.output(&counted(client, &[40])?)?);
    let (grid, lds) = (
        plan.grid([20, 40])?,
        plan.lds(&LdsLayout::plain(Format::F32, [1, 32])?)?,
    );
    let launched = launch!(
        plan,
        add_column_sums(input, output, grid, lds, plan.raked(4)?)
    );
    refused(launched, "would add some elements twice")?;
    Ok(Outcome::Passed)
}
