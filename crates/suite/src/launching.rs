//! What `launch!` does besides starting a kernel: zeroed outputs, bands, and CubeCL's own errors.

use anyhow::{Result, ensure};
use cubecl::prelude::*;
use wavetile::{
    Assume, Descriptor, Distribution,
    Format::{self, F32},
    Grid, Plan, Target, TensorView, Tile, View, launch,
};

use crate::{
    Case, Outcome,
    case::case,
    windows::harness::{expect, refused},
};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(a_zeroed_output_is_cleared_by_each_launch_and_by_nothing_else),
        case!(a_zeroed_output_is_no_input_and_needs_the_launch_macro),
        case!(outputs_of_every_width_are_zeroed_at_any_alignment),
        case!(bands_cover_each_tile_once_and_run_down_first),
        case!(a_grid_that_is_too_long_for_one_axis_runs_each_tile_once),
        case!(a_launch_counts_the_lds_of_a_generic_kernel_s_own_arrays),
        case!(a_kernel_that_assumes_less_of_its_views_gives_the_same_result),
    ]
}

#[cube(launch, address_type = "dynamic")]
fn raise(output: &mut View, grid: &Grid, value: f32, #[comptime] held: Distribution) {
    output
        .window(held, &grid.origin())
        .store_max(&Tile::splat(held, value));
}

fn a_zeroed_output_is_cleared_by_each_launch_and_by_nothing_else(
    client: &Client,
) -> Result<Outcome> {
    let whole = TensorView::from_slice(client, &[9.0_f32; 12], &[3, 4])?;
    let part = whole.slice(1, 1..3)?.transpose()?;
    let holds = |value| expect(&whole.to_vec(client)?, &[9.0, value, value, 9.0].repeat(3));
    let planned = || {
        let mut plan = Plan::new(client, [2, 4], 1)?;
        anyhow::Ok((plan.zeroed_output(&part)?, plan.raked(1)?, plan))
    };

    let (output, held, plan) = planned()?;
    let grid = plan.grid([2, 3])?;
    plan.grid([20, 3])?;
    refused(
        launch!(plan, raise(output, grid, 5.0, held)),
        "different sizes",
    )?;
    holds(9.0)?;

    let (output, held, plan) = planned()?;
    for value in [5.0, 2.0] {
        launch!(plan, raise(output.clone(), plan.grid([2, 3])?, value, held))?;
        holds(value)?;
    }

    // A grid of no tiles starts no kernel, but the amax of no elements is 0.
    let (output, held, plan) = planned()?;
    launch!(plan, raise(output, plan.grid([0, 3])?, 5.0, held))?;
    holds(0.0)?;
    Ok(Outcome::Passed)
}

fn a_zeroed_output_is_no_input_and_needs_the_launch_macro(client: &Client) -> Result<Outcome> {
    let tensor = TensorView::from_slice(client, &[9.0_f32; 8], &[2, 4])?;
    let plan = || Plan::new(client, [2, 4], 1);
    let (mut first, mut second, mut plan) = (plan()?, plan()?, plan()?);
    first.elementwise_input(&tensor)?;
    refused(first.zeroed_output(&tensor), "overlaps")?;
    second.zeroed_output(&tensor)?;
    refused(second.elementwise_input(&tensor), "overlaps")?;

    let (output, grid, held) = (
        plan.zeroed_output(&tensor)?,
        plan.grid([2, 4])?,
        plan.raked(1)?,
    );
    let (count, size, addresses) = (grid.cube_count(), plan.cube_dim(), plan.address_type());
    raise::launch(client, count, size, addresses, output, grid, 5.0, held);
    refused(
        tensor.to_vec::<f32>(client),
        "start the kernel with `launch!`",
    )?;
    Ok(Outcome::Passed)
}

fn outputs_of_every_width_are_zeroed_at_any_alignment(client: &Client) -> Result<Outcome> {
    for (format, start) in [
        (Format::U8, 3),
        (Format::Bf16, 2),
        (Format::I32, 0),
        (Format::I64, 8),
    ] {
        let (buffer, length) = (client.create_from_slice(&[0xff; 200]), 21 * format.bytes());
        let tensor =
            TensorView::dense(&buffer.clone().offset_start(start as u64), format, &[3, 7])?;
        let mut plan = Plan::new(client, [1, 1], 1)?;
        let (output, grid) = (plan.zeroed_output(&tensor)?, plan.grid([0])?);
        launch!(plan, number_tiles(output, grid, plan.raked(1)?))?;
        let mut expected = [0xff; 200];
        expected[start..][..length].fill(0);
        ensure!(client.read_one(buffer)?[..] == expected, "{format}");
    }
    Ok(Outcome::Passed)
}

#[cube(launch, address_type = "dynamic")]
fn number_tiles(output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    output
        .window(held, &grid.origin())
        .store(&Tile::splat(held, CUBE_POS as f32));
}

fn bands_cover_each_tile_once_and_run_down_first(client: &Client) -> Result<Outcome> {
    let cases: [(&[usize], usize, &[u8]); 4] = [
        (&[5, 2], 2, &[0, 2, 1, 3, 4, 6, 5, 7, 8, 9]),
        (&[5, 2], 4, &[0, 3, 1, 4, 2, 5, 6, 8, 7, 9]),
        (&[2, 3], 16, &[0, 2, 4, 1, 3, 5]),
        (&[2, 3, 2], 2, &[0, 2, 1, 3, 4, 5, 6, 8, 7, 9, 10, 11]),
    ];
    for (lengths, height, order) in cases {
        let tensor = TensorView::empty(client, F32, lengths)?;
        let mut plan = Plan::new(client, [1, 1], 1)?;
        let output = plan.output(&tensor)?.assuming(Assume::Nothing);
        let grid = plan.grid_in_bands(lengths.iter().copied(), height)?;
        let is_exact =
            matches!(grid.cube_count(), CubeCount::Static(x, 1, 1) if x as usize == order.len());
        ensure!(is_exact, "{lengths:?} has workgroups to spare");
        launch!(plan, number_tiles(output, grid, plan.raked(1)?))?;
        // The workgroups of the first chiplet come first, then those of the second, and so on.
        let (mut workgroups, chiplets) = (
            Vec::from_iter(0..order.len()),
            Target::of(client)?.chiplets(),
        );
        workgroups.sort_by_key(|workgroup| workgroup % chiplets);
        let expected = order
            .iter()
            .map(|&place| workgroups[usize::from(place)] as f32);
        expect(&tensor.to_vec(client)?, &Vec::from_iter(expected))?;
    }
    Ok(Outcome::Passed)
}

/// Adds 1 to the element of its tile in `each`, and to the first element of `all`.
#[cube(launch, address_type = "dynamic")]
fn count_tiles(grid: &Grid, each: &mut View, all: &mut View, #[comptime] held: Distribution) {
    let one = Tile::splat(held, 1.0);
    each.window(held, &grid.origin()).store_add(&one);
    all.first_window(held).store_add(&one);
}

fn a_grid_that_is_too_long_for_one_axis_runs_each_tile_once(client: &Client) -> Result<Outcome> {
    let mut target = Target::of(client)?;
    target.max_grid[0] = 4;
    for is_banded in [false, true] {
        let each = TensorView::from_slice(client, &[0.0_f32; 15], &[5, 3])?;
        let all = TensorView::from_slice(client, &[0.0_f32], &[1])?;
        let mut plan = Plan::for_target(target, [1, 1], 1)?;
        let (first, second, held) = (plan.output(&each)?, plan.output(&all)?, plan.raked(1)?);
        let grid = match is_banded {
            true => plan.grid_in_bands([5, 3], 3)?,
            false => plan.grid([5, 3])?,
        };
        let (count, size, addresses) = (grid.cube_count(), plan.cube_dim(), plan.address_type());
        ensure!(matches!(count, CubeCount::Static(4, 4, 1)), "{count:?}");
        count_tiles::launch(client, count, size, addresses, grid, first, second, held);
        expect(&each.to_vec(client)?, &[1.0; 15])?;
        expect(&all.to_vec(client)?, &[15.0])?;
    }
    Ok(Outcome::Passed)
}

/// Passes a tile through `lds`, and adds a 3 that passes through an array of its own.
#[cube(launch, address_type = "dynamic")]
fn with_own_array<F: Float>(
    lds: &mut View,
    output: &mut View,
    #[comptime] length: usize,
    #[comptime] held: Distribution,
) {
    let mut own = Shared::<[F]>::new_slice(length);
    own[UNIT_POS as usize] = F::from_int(3);
    lds.first_window(held).store(&Tile::splat(held, 4.0));
    sync_cube();
    let three = f32::cast_from(own[0]);
    let tile = lds.first_window(held).load().map(|x| x + three);
    output.first_window(held).store(&tile);
}

fn a_launch_counts_the_lds_of_a_generic_kernel_s_own_arrays(client: &Client) -> Result<Outcome> {
    let tensor = TensorView::empty(client, F32, &[8, 32])?;
    let mut plan = Plan::new(client, [8, 32], 1)?;
    let (held, limit) = (plan.raked(4)?, plan.target().lds_limit);
    if limit < client.properties().hardware.max_shared_memory_size {
        let reason =
            "the GPU runs as an older chip, but CubeCL holds its own arrays to the real limit";
        return Ok(Outcome::Skipped(reason.into()));
    }
    let (lds, output) = (plan.lds_tile(F32, &held, &held)?, plan.output(&tensor)?);
    plan.grid([8, 32])?;
    let run = |bytes: usize| {
        launch!(
            plan,
            with_own_array::<f32>(lds.clone(), output.clone(), bytes / 4, held)
        )
    };
    // The array alone would fit. The second refusal is of a kernel that has been seen before.
    for _ in 0..2 {
        refused(
            run(limit - 512),
            &format!("takes {} bytes of LDS", limit + 512),
        )?;
    }
    run(1024)?;
    expect(&tensor.to_vec(client)?, &[7.0; 256])?;
    Ok(Outcome::Passed)
}

#[cube(launch, address_type = "dynamic")]
pub(crate) fn copy(input: &View, output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let origin = grid.origin();
    output
        .window(held, &origin)
        .store(&input.window(held, &origin).load());
}

fn a_kernel_that_assumes_less_of_its_views_gives_the_same_result(
    client: &Client,
) -> Result<Outcome> {
    let values: Vec<_> = (0..256_u16).map(f32::from).collect();
    let source = TensorView::from_slice(client, &values, &[8, 32])?;
    let fixed = source.with_descriptor(Descriptor::dense_static(&[8, 32])?)?;
    for assume in [
        Assume::Vectors,
        Assume::Alignment,
        Assume::Contiguity,
        Assume::Nothing,
    ] {
        let target = TensorView::empty(client, F32, &[8, 32])?;
        let mut plan = Plan::new(client, [8, 32], 1)?;
        let [input, output] =
            [plan.input(&fixed)?, plan.output(&target)?].map(|it| it.assuming(assume));
        launch!(
            plan,
            copy(input, output, plan.grid([8, 32])?, plan.raked(4)?)
        )?;
        expect(&target.to_vec(client)?, &values)?;
    }
    Ok(Outcome::Passed)
}
