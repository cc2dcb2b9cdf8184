//! Kernels on the pipeline that store their tiles in unusual ways, or take LDS of their own.

use anyhow::{Context, Result};
use cubecl::prelude::*;
use wavetile::{
    Axis, Epilogue, EpilogueSpec, Format::F32, Lds, LdsLayout, Output, Pipeline, PipelineTile,
    Tile, launch,
};

use super::problem::{LAYER, Problem, UPRIGHT};
use crate::{
    Case, Outcome,
    case::case,
    gemm::tensor::{DENSE, Tensor, integer},
};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(a_kernel_on_the_pipeline_slices_its_epilogue_and_adds_a_function),
        case!(a_kernel_on_the_pipeline_stores_halves_in_a_branch_and_off_the_grid),
        case!(a_kernel_on_the_pipeline_adds_to_its_result_twice),
        case!(a_kernel_on_the_pipeline_gets_the_lds_that_it_reserves),
    ]
}

/// Three tiles along M and along N.
const SHAPE: [usize; 3] = [136, 136, 80];

#[cube]
fn sums_of(tile: &PipelineTile) -> Tile {
    let mut sums = Tile::splat(tile.accumulators(), 0.0);
    for step in tile.steps() {
        step.accumulate(&mut sums);
    }
    sums
}

/// Stores the product plus 1, but only in the rows and columns from `start` up to `end`.
#[cube(launch, address_type = "dynamic")]
fn sliced(pipeline: &Pipeline, epilogue: &mut Epilogue, start: usize, end: usize) {
    let mut part = epilogue
        .slice(Axis::Rows, start, end)
        .slice(Axis::Columns, start, end);
    for tile in pipeline.tiles() {
        part.store_with(&sums_of(&tile), &tile.origin(), &tile.lds(), |z| z + 1.0f32);
    }
}

fn a_kernel_on_the_pipeline_slices_its_epilogue_and_adds_a_function(
    client: &Client,
) -> Result<Outcome> {
    let ([m, n, _], range) = (SHAPE, 3..69);
    let problem = Problem::new(client, SHAPE, LAYER)?;
    let d = Tensor::drawn(client, F32, &[m, n], DENSE, integer)?;
    let (plan, pipeline, epilogue) = (problem.pipeline().tiled(problem.tiling(client, UPRIGHT)?))
        .plan(client, &EpilogueSpec::new(Output::new(&d.view)))?;
    launch!(plan, sliced(pipeline, epilogue, range.start, range.end))?;
    let expected = (0..m * n).map(
        |i| match range.contains(&(i / n)) && range.contains(&(i % n)) {
            true => problem.sums[i - range.start * (n + 1)] + 1.0,
            false => d.values[i],
        },
    );
    d.expect_integers(client, &Vec::from_iter(expected))?;
    Ok(Outcome::Passed)
}

/// Stores each tile shifted by `shift` rows and columns. In the second row of tiles, it stores only
/// the left half of each tile. The last waves then exit early.
#[cube(launch, address_type = "dynamic")]
fn in_halves(pipeline: &Pipeline, epilogue: &mut Epilogue, #[comptime] shift: usize) {
    for tile in pipeline.tiles() {
        let (sums, origin) = (sums_of(&tile), tile.origin());
        let (row, column) = (origin.row() + shift, origin.column() + shift);
        if origin.row() != 64 {
            let right = sums.slice(Axis::Columns, 32usize, 32usize);
            epilogue.store(&right, &origin.with(row, column + 32), &tile.lds());
        }
        let left = sums.slice(Axis::Columns, 0usize, 32usize);
        epilogue.store(&left, &origin.with(row, column), &tile.lds());
    }
    if UNIT_POS >= 64 {
        terminate!();
    }
}

fn a_kernel_on_the_pipeline_stores_halves_in_a_branch_and_off_the_grid(
    client: &Client,
) -> Result<Outcome> {
    let [m, n, _] = SHAPE;
    let problem = Problem::new(client, SHAPE, LAYER)?;
    let spec = problem.pipeline().tiled(problem.tiling(client, UPRIGHT)?);
    // Only the first shift is a whole vector, so only that one can use tensor copies.
    for shift in [4, 3] {
        let d = Tensor::drawn(client, F32, &[m, n], DENSE, integer)?;
        let (plan, pipeline, epilogue) =
            spec.plan(client, &EpilogueSpec::new(Output::new(&d.view)))?;
        launch!(plan, in_halves(pipeline, epilogue, shift))?;
        let expected = (0..m * n).map(|i| match [i / n, i % n].map(|it| it.checked_sub(shift)) {
            [Some(row), Some(column)] if row / 64 != 1 || column % 64 < 32 => {
                problem.sums[row * n + column]
            }
            _ => d.values[i],
        });
        d.expect_integers(client, &Vec::from_iter(expected))
            .context(shift)?;
    }
    Ok(Outcome::Passed)
}

#[cube(launch, address_type = "dynamic")]
fn twice(pipeline: &Pipeline, epilogue: &mut Epilogue) {
    for tile in pipeline.tiles() {
        let sums = sums_of(&tile);
        for _ in 0..2usize {
            epilogue.store(&sums, &tile.origin(), &tile.lds());
            sync_cube();
        }
    }
}

fn a_kernel_on_the_pipeline_adds_to_its_result_twice(client: &Client) -> Result<Outcome> {
    let problem = Problem::new(client, SHAPE, LAYER)?;
    let d = Tensor::drawn(client, F32, &SHAPE[..2], DENSE, integer)?;
    let (plan, pipeline, epilogue) = (problem.pipeline().tiled(problem.tiling(client, UPRIGHT)?))
        .plan(
        client,
        &EpilogueSpec::new(Output::new(&d.view)).beta(1.0, &d.view),
    )?;
    launch!(plan, twice(pipeline, epilogue))?;
    let expected = d
        .values
        .iter()
        .zip(&problem.sums)
        .map(|(d, sum)| d + 2.0 * sum);
    d.expect_integers(client, &Vec::from_iter(expected))?;
    Ok(Outcome::Passed)
}

/// Adds a row to every tile. The kernel keeps that row in LDS of its own.
#[cube(launch, address_type = "dynamic")]
fn with_a_table(
    pipeline: &Pipeline,
    epilogue: &mut Epilogue,
    lds: &Lds,
    #[comptime] layout: LdsLayout,
) {
    let held = pipeline.accumulators();
    let (table, row) = (lds.view(layout), comptime!(held.reduced(Axis::Rows)));
    table.first_window(row).store(&Tile::splat(row, 5.0));
    sync_cube();
    for tile in pipeline.tiles() {
        let sums = sums_of(&tile);
        let terms = table.first_window(row).load();
        epilogue.store(&(&sums + &terms), &tile.origin(), &tile.lds());
    }
}

/// On Hopper, the epilogue would use this LDS for its stores if the kernel did not reserve it.
fn a_kernel_on_the_pipeline_gets_the_lds_that_it_reserves(client: &Client) -> Result<Outcome> {
    const BYTES: usize = 12 << 10;
    let problem = Problem::new(client, SHAPE, LAYER)?;
    let (d, spec) = problem.result(client)?;
    let (mut plan, pipeline, epilogue) = problem.pipeline().reserving(BYTES).plan(client, &spec)?;
    let (lds, layout) = (
        plan.lds_block(BYTES)?,
        LdsLayout::plain(F32, [1, plan.tile()[1]])?,
    );
    launch!(plan, with_a_table(pipeline, epilogue, lds, layout))?;
    d.expect_integers(
        client,
        &Vec::from_iter(problem.sums.iter().map(|it| it + 5.0)),
    )?;
    Ok(Outcome::Passed)
}
