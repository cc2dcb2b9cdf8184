//! Grids whose tiles overlap: every element is still stored, and by one workgroup.

use anyhow::{Context, Result, ensure};
use cubecl::prelude::*;
use fastrand::Rng;
use wavetile::{Axis, Distribution, Format, Grid, Origin, Plan, View, launch};

use super::{harness::launch_refused, strided::Strided};
use crate::{Case, Outcome, case::case, reference};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(slow overlapping_tiles_store_each_element_once),
        case!(windows_that_step_or_move_on_an_overlapping_grid_store_each_element_once),
        case!(windows_that_would_step_apart_on_an_overlapping_grid_are_refused),
        case!(overlapping_tiles_part_at_whole_sectors),
    ]
}

#[cube(launch, address_type = "dynamic")]
fn copy(input: &View, output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let origin = grid.origin();
    let tile = input.window(held, &origin).load();
    // A movable window, and a window made from it, own the same elements as the original window.
    let mut window = output.window(held, &origin);
    window.step(0, 0);
    window.moved(0, 0).store(&tile);
}

/// The emulator's checker fails a launch in which two workgroups write one byte.
fn overlapping_tiles_store_each_element_once(client: &Client) -> Result<Outcome> {
    let mut rng = Rng::with_seed(5);
    for (format, tile, overlap, vector) in [
        (Format::E4m3, [8, 128], [0, 32], 16),
        (Format::E4m3, [8, 256], [3, 64], 32),
        (Format::E4m3, [4, 64], [0, 16], 8),
        (Format::Bf16, [8, 128], [0, 16], 8),
        (Format::F32, [8, 32], [1, 8], 4),
        // Here ownership changes at the tiles' boundaries, because the overlap is not a sector or a
        // row spans waves.
        (Format::Bf16, [8, 128], [2, 5], 8),
        (Format::E4m3, [2, 2048], [1, 32], 16),
    ] {
        let step = tile[1] - overlap[1];
        for columns in [3, step, step + 1, 2 * step - 1, 2 * step + 9, 4 * tile[1]] {
            let lengths = [rng.usize(17..40), columns];
            let from = Strided::nested(format, &lengths, &[0, 1], 0);
            let to = Strided::nested(format, &lengths, &[0, 1], rng.usize(..2));
            let (to, elements) = (to.guarded(rng.usize(..3) * 4, 40), from.random(&mut rng));
            let (source, (handle, view)) =
                (from.upload(client, &elements)?.1, to.upload(client, &[])?);
            let mut plan = Plan::new(client, tile, 2)?.overlapping(overlap)?;
            let (input, output) = (plan.elementwise_input(&source)?, plan.output(&view)?);
            let (grid, held) = (plan.grid(lengths)?, plan.raked(vector)?);
            launch!(plan, copy(input, output, grid, held))?;
            (to.expect(client, handle, &elements))
                .with_context(|| format!("{tile:?} by {overlap:?}"))?;
            ensure!(
                plan.output(&source).is_err(),
                "overlapping tiles ran in place"
            );
        }
    }
    ensure!(Plan::new(client, [8, 32], 1)?.overlapping([0, 32]).is_err());
    Ok(Outcome::Passed)
}

#[cube(launch, address_type = "dynamic")]
fn sign(output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let origin = grid.origin();
    let tile = wavetile::Tile::splat(held, f32::cast_from(origin.column() / 48));
    output.window(held, &origin).store(&tile);
}

fn overlapping_tiles_part_at_whole_sectors(client: &Client) -> Result<Outcome> {
    let lengths @ [rows, columns] = [16, 203];
    let (handle, view) = Strided::nested(Format::F16, &lengths, &[0, 1], 0).upload(client, &[])?;
    let mut plan = Plan::new(client, [8, 64], 1)?.overlapping([0, 16])?;
    let (output, grid, held) = (plan.output(&view)?, plan.grid(lengths)?, plan.raked(8)?);
    launch!(plan, sign(output, grid, held))?;
    // A sector of 16 elements is stored by the tile in which it begins.
    let owner = |n: usize| ((n / 16 * 16).saturating_sub(n / columns * columns) / 48) as f32;
    let expected: Vec<_> = (0..rows * columns).map(owner).collect();
    ensure!(reference::decode(&client.read_one(handle)?, Format::F16) == expected);
    Ok(Outcome::Passed)
}

/// Each of `across` workgroups copies every `across`-th tile of its rows, starting `back` columns
/// before its own tile.
#[cube(launch, address_type = "dynamic")]
fn copy_by_steps(
    input: &View,
    output: &mut View,
    grid: &Grid,
    across: usize,
    back: usize,
    #[comptime] is_shifted: bool,
    #[comptime] held: Distribution,
) {
    let origin = grid.origin();
    let column = if comptime!(is_shifted) {
        origin.column() - back
    } else {
        origin.column()
    };
    let origin = Origin::at(origin.row(), column);
    let mut source = input.window(held, &origin);
    let mut target = output.window(held, &origin);
    for _ in 0..source.steps(Axis::Columns).div_ceil(across) {
        target.store(&source.load());
        source.step(0, across);
        target.step(0, across);
    }
}

fn windows_that_step_or_move_on_an_overlapping_grid_store_each_element_once(
    client: &Client,
) -> Result<Outcome> {
    let mut rng = Rng::with_seed(8);
    for (overlap, across, back) in [
        ([0, 8], 1, 0),
        ([0, 8], 2, 0),
        ([3, 16], 3, 0),
        ([3, 16], 2, 5),
    ] {
        for lengths in [[21, 256], [21, 301]] {
            let layout = Strided::nested(Format::Bf16, &lengths, &[0, 1], 0).guarded(32, 32);
            let elements = layout.random(&mut rng);
            let (source, (handle, view)) = (
                layout.upload(client, &elements)?.1,
                layout.upload(client, &[])?,
            );
            let mut plan = Plan::new(client, [8, 64], 2)?.overlapping(overlap)?;
            let (input, output) = (plan.input(&source)?, plan.output(&view)?);
            let grid = plan.grid([lengths[0], across * plan.step()[1]])?;
            launch!(
                plan,
                copy_by_steps(input, output, grid, across, back, back > 0, plan.raked(8)?)
            )?;
            (layout.expect(client, handle, &elements))
                .with_context(|| format!("by {overlap:?}, {across} across, {back} back"))?;
        }
    }
    Ok(Outcome::Passed)
}

#[cube(launch, address_type = "dynamic")]
fn step_apart(input: &View, output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let origin = grid.origin();
    let mut source = input.window(held, &origin.with(origin.row(), 0));
    let mut target = output.window(held, &origin);
    source.step(0, 1);
    target.step(0, 1);
    target.store(&source.load());
}

fn windows_that_would_step_apart_on_an_overlapping_grid_are_refused(
    client: &Client,
) -> Result<Outcome> {
    let layout = Strided::nested(Format::Bf16, &[8, 256], &[0, 1], 0);
    let (source, (handle, view)) = (layout.upload(client, &[])?.1, layout.upload(client, &[])?);
    let mut plan = Plan::new(client, [8, 64], 2)?.overlapping([0, 8])?;
    let (input, output, grid) = (
        plan.input(&source)?,
        plan.output(&view)?,
        plan.grid([8, 256])?,
    );
    let launched = launch!(plan, step_apart(input, output, grid, plan.raked(8)?));
    launch_refused(
        client,
        launched,
        handle,
        "steps by 56 columns and another by 64",
    )?;
    Ok(Outcome::Passed)
}
