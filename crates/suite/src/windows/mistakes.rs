//! Likely mistakes in a kernel or in its launch. Each must either work or be an error.

use anyhow::{Result, ensure};
use cubecl::prelude::*;
use wavetile::{
    Axis, Distribution,
    Format::{self, F32},
    Grid, Lds, LdsLayout, Origin, Plan, Reduction, TensorView, View, launch,
    quant::Block,
};

use super::harness::{Setup, counting, expect, launch_refused, matrix, refused, result, run};
use crate::{Case, Outcome, case::case, launching::copy};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(quick a_tile_that_is_not_square_is_transposed_or_refused),
        case!(a_square_matrix_is_transposed_in_place),
        case!(a_refused_launch_fails_the_read_however_its_output_is_declared),
        case!(a_batch_number_is_used_or_refused),
        case!(empty_blocks_are_refused),
        case!(integers_for_each_row_must_be_known_to_be_a_column),
        case!(an_exact_alignment_suits_every_start_pitch_and_length),
        case!(a_launch_counts_the_lds_of_its_reductions),
        case!(a_refused_launch_leaves_its_inputs_for_the_next_try),
        case!(a_launch_needs_a_plan_with_a_client_and_one_grid),
    ]
}

fn transposed(values: &[f32], [rows, columns]: [usize; 2]) -> Vec<f32> {
    let element = |n: usize| values[n % rows * columns + n / rows];
    (0..values.len()).map(element).collect()
}

/// The transpose of the README, with a distribution of its own for the transposed side.
#[cube(launch, address_type = "dynamic")]
fn transpose(
    input: &View,
    output: &mut View,
    grid: &Grid,
    lds: &mut View,
    #[comptime] turned: Distribution,
    #[comptime] held: Distribution,
) {
    let origin = grid.origin();
    lds.first_window(held)
        .store(&input.window(held, &origin).load());
    sync_cube();
    let tile = lds.first_window(turned).load_transposed();
    output.window(turned, &origin.transposed()).store(&tile);
}

fn a_tile_that_is_not_square_is_transposed_or_refused(client: &Client) -> Result<Outcome> {
    let (lengths, values) = ([70, 90], counting(70 * 90));
    let (_, source) = matrix(client, F32, &lengths, &values)?;
    for (lds_shape, turned_shape, cause) in [
        ([32, 64], [64, 32], None),
        ([32, 64], [32, 64], Some("use a window of 64 x 32")),
        ([64, 64], [32, 64], Some("whose grid has tiles of 64 x 32")),
    ] {
        let (target, view) = matrix(client, F32, &[90, 70], &values)?;
        let mut plan = Plan::new(client, [32, 64], 4)?;
        let (input, output) = (plan.input(&source)?, plan.output(&view)?);
        let (grid, held) = (plan.grid(lengths)?, plan.blocked([4, 4])?);
        refused(
            plan.lds_tile(F32, &held, &held.transposed()),
            "cannot be read as 64 x 32",
        )?;
        let turned = Distribution::blocked(plan.workgroup(), turned_shape, [4, 4])?;
        let lds = match cause {
            None => plan.lds_tile(F32, &held, &turned.transposed())?,
            Some(_) => plan.lds(&LdsLayout::plain(F32, lds_shape)?)?,
        };
        let launched = launch!(plan, transpose(input, output, grid, lds, turned, held));
        match cause {
            None => expect(
                &result(client, (launched, target))?,
                &transposed(&values, lengths),
            )?,
            Some(cause) => launch_refused(client, launched, target, cause)?,
        }
    }
    Ok(Outcome::Passed)
}

/// Every load comes before the barrier, and every store after it.
#[cube(launch, address_type = "dynamic")]
fn transpose_in_registers(output: &mut View, input: &View, #[comptime] held: Distribution) {
    let tile = input.first_window(held).load_transposed();
    sync_cube();
    output.first_window(held).store(&tile);
}

fn a_square_matrix_is_transposed_in_place(client: &Client) -> Result<Outcome> {
    let values = counting(64 * 64);
    let (target, view) = matrix(client, F32, &[64, 64], &values)?;
    let mut plan = Plan::new(client, [64, 64], 4)?;
    let (input, output) = (plan.elementwise_input(&view)?, plan.output(&view)?);
    plan.grid([64, 64])?;
    let launched = launch!(plan, transpose_in_registers(output, input, plan.raked(4)?));
    expect(
        &result(client, (launched, target))?,
        &transposed(&values, [64, 64]),
    )?;
    Ok(Outcome::Passed)
}

#[cube(launch, address_type = "dynamic")]
fn copy_by_shared_references(input: &View, output: &View, #[comptime] held: Distribution) {
    output
        .first_window(held)
        .store(&input.first_window(held).load());
}

fn a_refused_launch_fails_the_read_however_its_output_is_declared(
    client: &Client,
) -> Result<Outcome> {
    let stores_to_input = "stores to an input";
    for (binds_output, swaps, waves, cause) in [
        (true, false, 2, "but launched with"),
        (true, true, 1, stores_to_input),
        (false, false, 1, stores_to_input),
    ] {
        let [(_, source), (target, view)] =
            [(); 2].map(|()| matrix(client, F32, &[8, 32], &counting(256)).expect("it fits"));
        let mut plan = Plan::new(client, [8, 32], 1)?;
        let mut views = match binds_output {
            true => [plan.input(&source)?, plan.output(&view)?],
            false => [plan.input(&source)?, plan.input(&view)?],
        };
        if swaps {
            views.reverse();
        }
        let ([input, output], size) = (views, CubeDim::new_1d(waves * plan.cube_dim().x));
        let (count, addresses, held) =
            (CubeCount::new_single(), plan.address_type(), plan.raked(4)?);
        copy_by_shared_references::launch(client, count, size, addresses, input, output, held);
        refused(client.read_one(target), cause)?;
    }
    Ok(Outcome::Passed)
}

#[cube(launch, address_type = "dynamic")]
fn copy_from_batch(input: &View, output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let origin = grid.origin().in_batch(1);
    output
        .window(held, &origin)
        .store(&input.window(held, &origin).load());
}

fn a_batch_number_is_used_or_refused(client: &Client) -> Result<Outcome> {
    let values = counting(2 * 256);
    let (_, batch) = matrix(client, F32, &[2, 8, 32], &values)?;
    let setup = Setup::new(client, [8, 32], &batch, &[8, 32])?;
    expect(
        &result(client, run!(setup, copy_from_batch()))?,
        &values[256..],
    )?;

    let (_, single) = matrix(client, F32, &[8, 32], &values[..256])?;
    for (source, lengths) in [(&batch, &[2, 8, 32][..]), (&single, &[8, 32])] {
        let setup = Setup::new(client, [8, 32], source, lengths)?;
        let (launched, target) = run!(setup, copy_from_batch());
        launch_refused(client, launched, target, "so the number would be ignored")?;
    }
    Ok(Outcome::Passed)
}

#[cube(launch, address_type = "dynamic")]
fn misuse(
    input: &View,
    output: &mut View,
    grid: &Grid,
    #[comptime] mistake: usize,
    #[comptime] held: Distribution,
) {
    let (origin, empty) = (grid.origin(), comptime!(Block::Of(0, 4)));
    let tile = if comptime!(mistake == 0) {
        input.window(held, &origin.per_block(0usize, 4usize)).load()
    } else if comptime!(mistake == 1) {
        input.block_window(held, &origin, empty).load()
    } else if comptime!(mistake == 2) {
        input.window(held, &origin).load().amax(empty)
    } else {
        input
            .window(held, &origin)
            .load()
            .reduce_blocks(4usize, 0usize, Reduction::Sum)
    };
    output.window(held, &Origin::at(0, 0)).store(&tile);
}

fn empty_blocks_are_refused(client: &Client) -> Result<Outcome> {
    let (_, dense) = matrix(client, F32, &[8, 64], &counting(512))?;
    let causes = ["empty block of 0 x 4", "0x4 is empty", "[0, 4]", "[4, 0]"];
    for (mistake, cause) in causes.into_iter().enumerate() {
        let setup = Setup::new(client, [8, 32], &dense, &[8, 32])?;
        let (launched, target) = run!(setup, misuse(mistake));
        launch_refused(client, launched, target, cause)?;
    }
    Ok(Outcome::Passed)
}

#[cube(launch, address_type = "dynamic")]
fn spread_rows(input: &View, output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let origin = grid.origin();
    let values = input.block_window(held, &origin, Block::Row).load();
    output.window(held, &origin).store(&values.broadcast(held));
}

/// A float view of the wrong shape gives NaN. Integers have no NaN, so the launch must fail instead.
fn integers_for_each_row_must_be_known_to_be_a_column(client: &Client) -> Result<Outcome> {
    for (lengths, is_told, is_right) in [
        ([3, 1], true, true),
        ([1, 3], true, false),
        ([1, 3], false, false),
    ] {
        let source = TensorView::from_slice(client, &[5_i32, 6, 7], &lengths)?;
        let target = TensorView::empty(client, Format::I32, &[3, 2])?;
        let mut plan = Plan::new(client, [8, 64], 1)?;
        let mut input = plan.input(&source)?;
        if is_told {
            input = input.per_block(Block::Row);
        }
        let (output, grid, held) = (plan.output(&target)?, plan.grid([3, 2])?, plan.raked(1)?);
        match launch!(plan, spread_rows(input, output, grid, held)) {
            Ok(()) => ensure!(is_right && target.to_vec::<i32>(client)? == [5, 5, 6, 6, 7, 7]),
            Err(error) => ensure!(
                !is_right && error.to_string().contains("per_block"),
                "{error}"
            ),
        }
    }
    Ok(Outcome::Passed)
}

fn an_exact_alignment_suits_every_start_pitch_and_length(client: &Client) -> Result<Outcome> {
    for [start, pitch, length] in [
        [0, 40, 40],
        [4, 48, 24],
        [8, 46, 20],
        [16, 48, 13],
        [1, 32, 8],
    ] {
        let bytes = Vec::from_iter((1..=5 * pitch).map(|it| it as u8));
        let whole = [&bytes, &vec![0; bytes.len()]]
            .map(|it| TensorView::from_slice(client, it, &[5, pitch]));
        let [source, target] = whole;
        let (target, columns) = (target?, start..start + length);
        let mut plan = Plan::new(client, [8, 64], 1)?;
        let input = plan
            .input(&source?.slice(1, columns.clone())?)?
            .with_exact_alignment();
        let output = plan
            .output(&target.slice(1, columns.clone())?)?
            .with_exact_alignment();
        launch!(
            plan,
            copy(input, output, plan.grid([5, length])?, plan.raked(8)?)
        )?;
        let copied = |(at, byte): (usize, u8)| {
            if columns.contains(&(at % pitch)) {
                byte
            } else {
                0
            }
        };
        let expected = Vec::from_iter(bytes.into_iter().enumerate().map(copied));
        ensure!(
            target.to_vec::<u8>(client)? == expected,
            "{columns:?} of rows of {pitch}"
        );
    }
    Ok(Outcome::Passed)
}

#[cube(launch, address_type = "dynamic")]
fn column_sums(
    input: &View,
    output: &mut View,
    grid: &Grid,
    _lds: &Lds,
    #[comptime] held: Distribution,
) {
    let origin = grid.origin();
    let sums = input
        .window(held, &origin)
        .load()
        .reduce(Axis::Rows, Reduction::Sum);
    output.window(sums.distribution(), &origin).store(&sums);
}

fn a_launch_counts_the_lds_of_its_reductions(client: &Client) -> Result<Outcome> {
    let (_, ones) = matrix(client, F32, &[16, 32], &[1.0; 512])?;
    // Each of the two waves writes its 32 column sums to LDS.
    let needed = 2 * 32 * size_of::<f32>();
    // The second refusal is of a kernel that is already in the cache.
    for left in [needed, needed - 16, needed - 16] {
        let mut setup = Setup::new(client, [16, 32], &ones, &[1, 32])?;
        let limit = setup.plan.target().lds_limit;
        let lds = setup.plan.lds_block(limit - left)?;
        let (launched, target) = run!(setup, column_sums(lds));
        match left == needed {
            true => expect(&result(client, (launched, target))?, &[16.0; 32])?,
            false => launch_refused(
                client,
                launched,
                target,
                &format!("= {} bytes of LDS", limit + 16),
            )?,
        }
    }
    Ok(Outcome::Passed)
}

fn a_launch_needs_a_plan_with_a_client_and_one_grid(client: &Client) -> Result<Outcome> {
    let (target, view) = matrix(client, F32, &[8, 32], &counting(256))?;
    let with_client = || Plan::new(client, [8, 32], 1);
    let mut no_grid = *with_client()?.target();
    no_grid.max_grid = [0; 3];
    refused(
        Plan::for_target(no_grid, [8, 32], 1)?.grid([8, 32]),
        "more than the 0",
    )?;
    for (mut plan, grids, cause) in [
        (
            Plan::for_target(*with_client()?.target(), [8, 32], 1)?,
            &[8][..],
            "no client",
        ),
        (with_client()?, &[], "no grid"),
        (with_client()?, &[8, 9], "grids of different sizes"),
    ] {
        for &rows in grids {
            plan.grid([rows, 32])?;
        }
        let (input, output) = (plan.elementwise_input(&view)?, plan.output(&view)?);
        refused(
            launch!(plan, transpose_in_registers(output, input, plan.raked(4)?)),
            cause,
        )?;
    }
    expect(&result(client, (Ok(()), target))?, &counting(256))?;
    Ok(Outcome::Passed)
}

/// A panic that prints nothing, so that it does not show in the report of a healthy device.
fn panic_quietly_if(panics: bool) {
    if panics {
        std::panic::resume_unwind(Box::new("the kernel's own assertion"));
    }
}

#[cube(launch, address_type = "dynamic")]
fn copy_or_panic(
    input: &View,
    output: &mut View,
    #[comptime] panics: bool,
    #[comptime] held: Distribution,
) {
    comptime!(panic_quietly_if(panics));
    output
        .first_window(held)
        .store(&input.first_window(held).load());
}

fn a_refused_launch_leaves_its_inputs_for_the_next_try(client: &Client) -> Result<Outcome> {
    let values = counting(256);
    let (_, source) = matrix(client, F32, &[8, 32], &values)?;
    let [it, other] =
        [(); 2].map(|()| Setup::new(client, [8, 32], &source, &[8, 32]).expect("it fits"));
    let (input, output, held) = (|| it.input.clone(), || it.output.clone(), it.held);

    let swapped = launch!(it.plan, copy_or_panic(output(), input(), false, held));
    launch_refused(client, swapped, it.target.clone(), "stores to an input")?;
    let foreign = launch!(it.plan, copy_or_panic(other.input, output(), false, held));
    launch_refused(
        client,
        foreign,
        it.target.clone(),
        "another plan made one of its arguments",
    )?;
    refused(
        launch!(it.plan, copy_or_panic(input(), output(), true, held)),
        "it panicked",
    )?;
    refused(
        client.read_one(it.target.clone()),
        "the kernel's own assertion",
    )?;

    let corrected = launch!(it.plan, copy_or_panic(input(), output(), false, held));
    expect(&result(client, (corrected, it.target))?, &values)?;
    Ok(Outcome::Passed)
}
