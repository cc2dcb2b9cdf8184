//! Parts of a view that the kernel selects: slices, and coordinates on the batch axes.

use anyhow::Result;
use cubecl::prelude::*;
use wavetile::{Axis, Distribution, Grid, Origin, Plan, View, launch};

use super::harness::{UNWRITTEN, counted, expect, refused, unwritten};
use crate::{Case, Outcome, case::case};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(quick a_slice_loads_and_stores_only_its_range),
        case!(batch_coordinates_are_read_replaced_and_picked),
        case!(a_batch_axis_that_does_not_exist_is_refused),
    ]
}

/// Rows 2..7, by way of two slices, and the columns from `start` to `end`.
#[cube]
fn part(view: &View, start: i32, end: i32) -> View {
    view.slice(Axis::Rows, 1usize, 7usize)
        .transposed()
        .slice(Axis::Rows, start as usize, end as usize)
        .transposed()
        .slice(Axis::Rows, 1usize, 100usize)
}

/// Loads a slice into `loaded`, and stores the input's first elements to a slice of `stored`.
#[cube(launch, address_type = "dynamic")]
fn load_and_store_slice(
    input: &View,
    loaded: &mut View,
    stored: &mut View,
    start: i32,
    end: i32,
    #[comptime] held: Distribution,
) {
    let before = Origin::at(-1i32 as usize, -2i32 as usize);
    let tile = part(input, start, end).window(held, &before).load();
    loaded.first_window(held).store(&tile);
    let tile = input.first_window(held).load();
    part(&*stored, start, end)
        .window(held, &before)
        .store(&tile);
}

fn a_slice_loads_and_stores_only_its_range(client: &Client) -> Result<Outcome> {
    let ranges = [
        (0, 40),
        (5, 22),
        (8, 1000),
        (39, i32::MAX),
        (40, 41),
        (20, 10),
        (-3, 10),
        (3, -1),
        (i32::MAX, i32::MAX),
        (1 << 30, 5),
        (i32::MIN, -1),
    ];
    let wide = counted(client, &[8, 5, 12])?.slice(2, 0..8)?;
    for input in [counted(client, &[8, 40])?, wide.merge(1)?] {
        let values = input.to_vec::<f32>(client)?;
        for (start, end) in ranges {
            let (loaded, stored) = (unwritten(client, &[8, 64])?, unwritten(client, &[8, 40])?);
            let mut plan = Plan::new(client, [8, 64], 2)?;
            let views = (
                plan.input(&input)?,
                plan.output(&loaded)?,
                plan.output(&stored)?,
            );
            plan.grid([8, 64])?;
            let held = plan.raked(4)?;
            launch!(
                plan,
                load_and_store_slice(views.0, views.1, views.2, start, end, held)
            )?;

            let (mut to_load, mut to_store) = (vec![0.0; 8 * 64], vec![UNWRITTEN; 8 * 40]);
            let columns = (start..end.min(40)).filter(|_| start >= 0);
            for (across, column) in (2..).zip(columns.map(|it| it as usize)) {
                for (down, row) in (1..).zip(2..7) {
                    to_load[down * 64 + across] = values[row * 40 + column];
                    to_store[row * 40 + column] = match across < 40 {
                        true => values[down * 40 + across],
                        false => 0.0,
                    };
                }
            }
            expect(&loaded.to_vec(client)?, &to_load)?;
            expect(&stored.to_vec(client)?, &to_store)?;
        }
    }
    Ok(Outcome::Passed)
}

/// Gives each query head the key head of its group, taken from the sequence `shift` places later in
/// the batch. It does this in two ways, and stores the second result to that later sequence.
#[cube(launch, address_type = "dynamic")]
fn spread_heads(
    keys: &View,
    by_origin: &mut View,
    by_view: &mut View,
    grid: &Grid,
    shift: i32,
    #[comptime] held: Distribution,
) {
    let origin = grid.origin();
    let axes = keys.batch_axes();
    let group = by_origin.batch_length(1usize) / keys.batch_length(comptime!(axes - 1));
    let (sequence, head) = (
        origin.batch(0usize) + shift as usize,
        origin.batch(1usize) / group,
    );
    let source = origin.with_batch(0usize, sequence).with_batch(1usize, head);
    by_origin
        .window(held, &origin)
        .store(&keys.window(held, &source).load());

    let matrix = keys.pick(1usize, head).pick(0usize, origin.batch(0usize));
    by_view
        .pick(0usize, sequence)
        .window(held, &origin)
        .store(&matrix.window(held, &origin).load());
}

fn batch_coordinates_are_read_replaced_and_picked(client: &Client) -> Result<Outcome> {
    let (lengths, area) = ([3, 4, 5, 36], 5 * 36);
    let keys = counted(client, &[3, 2, 5, 36])?;
    for shift in [0, 1, -1, i32::MIN, 1 << 30] {
        let outputs = [unwritten(client, &lengths)?, unwritten(client, &lengths)?];
        let mut plan = Plan::new(client, [8, 32], 2)?;
        let (input, grid) = (plan.input(&keys)?, plan.grid(lengths)?);
        let (by_origin, by_view) = (plan.output(&outputs[0])?, plan.output(&outputs[1])?);
        launch!(
            plan,
            spread_heads(input, by_origin, by_view, grid, shift, plan.raked(4)?)
        )?;

        let shift = i64::from(shift);
        for (output, shift, missing) in
            [(&outputs[0], shift, 0.0), (&outputs[1], -shift, UNWRITTEN)]
        {
            let element = |n: i64| match n / (4 * area) + shift {
                sequence @ 0..3 => ((sequence * 2 + n / area % 4 / 2) * area + n % area + 1) as f32,
                _ => missing,
            };
            let expected: Vec<_> = (0..12 * area).map(element).collect();
            expect(&output.to_vec(client)?, &expected)?;
        }
    }
    Ok(Outcome::Passed)
}

#[cube(launch, address_type = "dynamic")]
fn name_a_batch_axis(
    view: &mut View,
    grid: &Grid,
    #[comptime] mistake: usize,
    #[comptime] held: Distribution,
) {
    let origin = grid.origin();
    let number = if comptime!(mistake == 0) {
        origin.batch(1usize)
    } else if comptime!(mistake == 1) {
        origin.with_batch(2usize, 0usize).row()
    } else if comptime!(mistake == 2) {
        view.batch_length(1usize)
    } else {
        view.pick(0usize, 1usize)
            .pick(0usize, 1usize)
            .length(Axis::Rows)
    };
    let window = view.window(held, &origin.with(number, 0usize));
    window.store(&window.load());
}

fn a_batch_axis_that_does_not_exist_is_refused(client: &Client) -> Result<Outcome> {
    let causes = [
        "the origin has no batch axis 1; it has 1 before",
        "the origin has no batch axis 2",
        "the view has no batch axis 1",
        "the view has no batch axis 0; it has 0 before",
    ];
    for (mistake, cause) in causes.into_iter().enumerate() {
        let tensor = unwritten(client, &[2, 8, 32])?;
        let mut plan = Plan::new(client, [8, 32], 2)?;
        let (view, grid) = (plan.output(&tensor)?, plan.grid([2, 8, 32])?);
        let launched = launch!(plan, name_a_batch_axis(view, grid, mistake, plan.raked(4)?));
        refused(launched, cause)?;
    }
    Ok(Outcome::Passed)
}
