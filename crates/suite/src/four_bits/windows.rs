//! Windows of a user's kernel on four-bit views, at origins in the middle of a byte.

use anyhow::{Context, Result};
use cubecl::prelude::*;
use wavetile::{
    Axis, Distribution,
    Format::{E2m1, F32, I4, U4},
    Grid, Origin, Plan, TensorView, Tile, View, launch,
};

use super::{
    share,
    tensors::{Layout, Tensor, aligned, column_major, dense, drawn, odd_pitch, shifted},
};
use crate::{
    Case, Outcome,
    case::case,
    instructions::harness::{Path, take},
    reference::decode_exact,
};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(four_bit_slices_start_and_end_at_any_nibble),
        case!(four_bit_windows_step_from_odd_origins_over_every_edge),
        case!(indexed_four_bit_rows_gather_and_scatter),
        case!(four_bit_elements_are_stored_by_atomics_on_whole_words),
        case!(overlapping_tiles_store_each_four_bit_element_once),
        case!(two_four_bit_outputs_of_one_launch_share_bytes),
        case!(four_bit_scalars_and_indices_load_from_either_nibble),
    ]
}

/// The layouts of an input and an output, a tile, and the elements that a lane holds consecutively.
const KERNELS: [(Layout, Layout, [usize; 2], usize); 7] = [
    (aligned, aligned, [4, 256], 8),
    (shifted, odd_pitch, [8, 512], 32),
    (odd_pitch, shifted, [4, 64], 1),
    (aligned, aligned, [8, 512], 32),
    (column_major, aligned, [8, 48], 3),
    (aligned, column_major, [8, 64], 4),
    (dense, dense, [2, 32], 2),
];

const LENGTHS: [usize; 2] = [11, 301];

#[cube(launch, address_type = "dynamic")]
fn copy_columns(
    input: &View,
    output: &mut View,
    grid: &Grid,
    from: usize,
    to: usize,
    count: usize,
    #[comptime] held: Distribution,
) {
    let origin = grid.origin();
    let tile = (input
        .slice(Axis::Columns, from, from + count)
        .window(held, &origin))
    .load();
    let part = output.slice(Axis::Columns, to, to + count);
    part.window(held, &origin).store(&tile);
}

fn four_bit_slices_start_and_end_at_any_nibble(client: &Client) -> Result<Outcome> {
    for (source, destination, tile, run) in share(client, KERNELS)? {
        let (source, elements) = drawn(client, source(U4, &LENGTHS), 1)?;
        for [from, to, count] in [
            [0, 0, 301],
            [1, 0, 299],
            [2, 7, 290],
            [33, 5, 1],
            [9, 64, 0],
        ] {
            let (target, mut expected) = drawn(client, destination(U4, &LENGTHS), 2)?;
            let mut plan = Plan::new(client, tile, 2)?;
            let (input, output) = (plan.input(&source.view)?, plan.output(&target.view)?);
            let (grid, held) = (plan.grid(LENGTHS)?, plan.raked(run)?);
            launch!(
                plan,
                copy_columns(input, output, grid, from, to, count, held)
            )?;
            for (row, source) in expected.chunks_mut(301).zip(elements.chunks(301)) {
                row[to..][..count].copy_from_slice(&source[from..][..count]);
            }
            (target.expect(&expected)).with_context(|| {
                format!("{count} columns from {from} to {to}, in runs of {run}")
            })?;
        }
    }
    Ok(Outcome::Passed)
}

/// Moves each element one row down and two columns to the left. Both windows start outside.
#[cube(launch, address_type = "dynamic")]
fn displace(input: &View, output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let origin = grid.origin();
    let mut source = input.window(held, &origin.with(origin.row() - 1, origin.column() - 1));
    let mut target = output.window(held, &origin.with(origin.row(), origin.column() - 3));
    for _ in 0..output.length(Axis::Columns) / comptime!(held.shape()[1]) + 2 {
        target.store(&source.load());
        source.step(0, 1);
        target.step(0, 1);
    }
}

fn four_bit_windows_step_from_odd_origins_over_every_edge(client: &Client) -> Result<Outcome> {
    for (source, destination, tile, run) in share(client, KERNELS)? {
        let (source, elements) = drawn(client, source(E2m1, &LENGTHS), 3)?;
        let target = Tensor::new(client, destination(E2m1, &LENGTHS), &[])?;
        let mut plan = Plan::new(client, tile, 2)?;
        let (input, output) = (plan.input(&source.view)?, plan.output(&target.view)?);
        let (grid, held) = (plan.grid([LENGTHS[0], 1])?, plan.raked(run)?);
        launch!(plan, displace(input, output, grid, held))?;
        let moved = |n: usize| {
            if n < 301 || n % 301 >= 299 {
                0
            } else {
                elements[n - 299]
            }
        };
        (target.expect(&Vec::from_iter((0..elements.len()).map(moved))))
            .with_context(|| format!("in runs of {run}"))?;
    }
    Ok(Outcome::Passed)
}

#[cube(launch, address_type = "dynamic")]
fn move_rows(
    input: &View,
    from: &View,
    to: &View,
    output: &mut View,
    grid: &Grid,
    #[comptime] held: Distribution,
) {
    let origin = grid.origin();
    let tile = input.indexed(from).window(held, &origin).load();
    output.indexed(to).window(held, &origin).store(&tile);
}

fn indexed_four_bit_rows_gather_and_scatter(client: &Client) -> Result<Outcome> {
    let (from, to) = ([10, 3, -1, 3, 0, 7, 11], [4, 5, 0, 10, -1, 3, 7]);
    let indices = |values: &[i32]| TensorView::from_slice(client, values, &[7]);
    for (source, destination, tile, run) in share(client, KERNELS)? {
        let (source, elements) = drawn(client, source(I4, &LENGTHS), 4)?;
        let (target, mut expected) = drawn(client, destination(I4, &LENGTHS), 5)?;
        let mut plan = Plan::new(client, tile, 2)?;
        let (input, output) = (plan.input(&source.view)?, plan.output(&target.view)?);
        let (rows, places) = (plan.input(&indices(&from)?)?, plan.input(&indices(&to)?)?);
        let (grid, held) = (plan.grid([7, 301])?, plan.raked(run)?);
        launch!(plan, move_rows(input, rows, places, output, grid, held))?;
        for (from, to) in from.into_iter().zip(to) {
            if let Some(row) = expected.chunks_mut(301).nth(to as usize) {
                row.copy_from_slice(elements.chunks(301).nth(from as usize).unwrap_or(&[0; 301]));
            }
        }
        (target.expect(&expected)).with_context(|| format!("in runs of {run}"))?;
    }
    Ok(Outcome::Passed)
}

#[cube(launch, address_type = "dynamic")]
fn load_scalars(
    input: &View,
    output: &mut View,
    #[comptime] held: Distribution,
    #[comptime] as_index: bool,
) {
    let tile = Tile::from_fn(held, |row, column| {
        let origin = Origin::at(row, column);
        if comptime!(as_index) {
            // A negative index has wrapped around, and adding 8 makes it non-negative again.
            (input.load_index(&origin) + 8) as f32 - 8.0
        } else {
            input.load_scalar(&origin)
        }
    });
    output.first_window(held).store(&tile);
}

fn four_bit_scalars_and_indices_load_from_either_nibble(client: &Client) -> Result<Outcome> {
    for (format, as_index) in share(
        client,
        [
            (E2m1, false),
            (I4, false),
            (U4, false),
            (I4, true),
            (U4, true),
        ],
    )? {
        let (source, elements) = drawn(client, shifted(format, &[7, 9]), 6)?;
        let target = Tensor::new(client, dense(F32, &[7, 9]), &[])?;
        let mut plan = Plan::new(client, [8, 16], 2)?;
        let (input, output) = (plan.input(&source.view)?, plan.output(&target.view)?);
        plan.grid([1, 1])?;
        launch!(plan, load_scalars(input, output, plan.raked(1)?, as_index))?;
        let values = decode_exact(&elements, format).into_iter();
        target.expect_values(&Vec::from_iter(values.map(|it| it as f32)))?;
    }
    Ok(Outcome::Passed)
}

#[cube(launch, address_type = "dynamic")]
fn copy(
    input: &View,
    output: &mut View,
    grid: &Grid,
    #[comptime] held: Distribution,
    #[comptime] path: Path,
) {
    take(path);
    let origin = grid.origin();
    output
        .window(held, &origin)
        .store(&input.window(held, &origin).load());
}

fn overlapping_tiles_store_each_four_bit_element_once(client: &Client) -> Result<Outcome> {
    let rows: [(Layout, _, _); 6] = [
        (shifted, [0, 64], 301),
        (dense, [1, 7], 302),
        (dense, [0, 64], 302),
        (aligned, [0, 32], 301),
        (odd_pitch, [1, 2], 301),
        (column_major, [1, 64], 301),
    ];
    for (layout, overlap, columns) in share(client, rows)? {
        let lengths = [12, columns];
        let (source, elements) = drawn(client, aligned(U4, &lengths), 7)?;
        let target = Tensor::new(client, layout(U4, &lengths), &[])?;
        let mut plan = Plan::new(client, [8, 256], 2)?.overlapping(overlap)?;
        let (input, output) = (plan.input(&source.view)?, plan.output(&target.view)?);
        launch!(
            plan,
            copy(
                input,
                output,
                plan.grid(lengths)?,
                plan.raked(16)?,
                Path::Device
            )
        )?;
        (target.expect(&elements)).with_context(|| format!("an overlap of {overlap:?}"))?;
    }
    Ok(Outcome::Passed)
}

/// The launch fills the first 7 columns with zeros, and the kernel stores the others.
fn two_four_bit_outputs_of_one_launch_share_bytes(client: &Client) -> Result<Outcome> {
    for layout in share(client, [dense, shifted, odd_pitch, aligned])? {
        let (source, elements) = drawn(client, dense(I4, &[5, 57]), 8)?;
        let target = Tensor::new(client, layout(I4, &[5, 64]), &[])?;
        let mut plan = Plan::new(client, [8, 64], 2)?;
        plan.zeroed_output(&target.view.slice(1, 0..7)?)?;
        let (input, output) = (
            plan.input(&source.view)?,
            plan.output(&target.view.slice(1, 7..64)?)?,
        );
        launch!(
            plan,
            copy(
                input,
                output,
                plan.grid([5, 57])?,
                plan.raked(4)?,
                Path::Device
            )
        )?;
        let rows = elements.chunks(57).map(|row| [&[0; 7], row].concat());
        target.expect(&Vec::from_iter(rows.flatten()))?;
    }
    Ok(Outcome::Passed)
}

/// An emulator usually accesses part of a word with a special operation. On the portable path it
/// runs the same code as a GPU, which accesses whole words. These buffers therefore end with guard
/// bytes.
fn four_bit_elements_are_stored_by_atomics_on_whole_words(client: &Client) -> Result<Outcome> {
    for (source, destination, tile, run) in share(client, KERNELS)? {
        let (source, elements) = drawn(client, source(I4, &LENGTHS).guarded(0, 16), 9)?;
        let target = Tensor::new(client, destination(I4, &LENGTHS).guarded(0, 16), &[])?;
        let mut plan = Plan::new(client, tile, 2)?;
        let (input, output) = (plan.input(&source.view)?, plan.output(&target.view)?);
        let (grid, held) = (plan.grid(LENGTHS)?, plan.raked(run)?);
        launch!(plan, copy(input, output, grid, held, Path::Portable))?;
        (target.expect(&elements)).with_context(|| format!("in runs of {run}"))?;
    }
    Ok(Outcome::Passed)
}
