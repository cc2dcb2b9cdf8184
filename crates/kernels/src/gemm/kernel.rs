//! The GEMM kernel: a pipelined main loop, and then the epilogue.

use cubecl::prelude::*;
use wavetile::{
    Axis, Epilogue, Grid, Lds, Origin, PendingCopy, Stage, Tile, View,
    isa::{await_copies, commit_copies},
};

use super::{Pipeline, SCALE_BLOCK};

/// Workgroups that run together cover this many rows of tiles, so that they share B in the cache.
const BAND: usize = 8;

/// The scales of A's 1x128 blocks and of B's 128x128 blocks.
#[derive(CubeLaunch, CubeType)]
pub(super) struct BlockScales {
    a: View,
    b: View,
}

#[derive(CubeLaunch, CubeType)]
pub(super) struct Operands {
    a: View,
    b: View,
    scales: ComptimeOption<BlockScales>,
}

/// If it is `persistent`, each workgroup takes several of the `tiles`, and the operands of the next
/// one arrive during the epilogue.
#[cube(launch, address_type = "dynamic")]
pub(super) fn gemm(
    operands: &Operands,
    lds: &Lds,
    epilogue: &mut Epilogue,
    grid: &Grid,
    tiles: usize,
    #[comptime] pipeline: Pipeline,
    #[comptime] persistent: bool,
) {
    let first = banded(operands, &grid.origin(), pipeline);
    prefetch(operands, lds, &first, pipeline);
    if persistent {
        let mut number = CUBE_POS_X as usize;
        while number < tiles {
            let origin = banded(operands, &grid.origin_of(number), pipeline);
            let sums = sum(operands, lds, &origin, pipeline);
            number += CUBE_COUNT_X as usize;
            sync_cube();
            if number < tiles {
                prefetch(
                    operands,
                    lds,
                    &banded(operands, &grid.origin_of(number), pipeline),
                    pipeline,
                );
            }
            epilogue.store(
                &sums,
                &origin,
                &lds.first(comptime!(pipeline.staging.bytes())),
            );
        }
    } else {
        epilogue.store(&sum(operands, lds, &first, pipeline), &first, lds);
    }
}

/// Renumbers the tiles of each whole band column by column.
#[cube]
fn banded(operands: &Operands, origin: &Origin, #[comptime] pipeline: Pipeline) -> Origin {
    let height = comptime!(pipeline.staging.a().shape()[0]);
    let width = comptime!(pipeline.staging.b().shape()[1]);
    let (row, column) = (origin.row() / height, origin.column() / width);
    let number = row % BAND * operands.b.length(Axis::Columns).div_ceil(width) + column;
    let top = row - row % BAND;
    let whole = top + BAND <= operands.a.length(Axis::Rows).div_ceil(height);
    origin.with(
        select(whole, top + number % BAND, row) * height,
        select(whole, number / BAND, column) * width,
    )
}

/// The LDS of `step`. The first stage is the last to be filled, so an epilogue can borrow it.
#[cube]
fn stage(lds: &Lds, step: usize, #[comptime] pipeline: Pipeline) -> Stage {
    lds.stage(
        comptime!(pipeline.staging),
        (step + 1) % comptime!(pipeline.stages),
    )
}

#[cube]
fn steps(operands: &Operands, #[comptime] pipeline: Pipeline) -> usize {
    operands
        .a
        .length(Axis::Columns)
        .div_ceil(comptime!(pipeline.staging.depth()))
}

/// Starts to bring the operands of `step` into LDS. Past the end of K they are zeros.
#[cube]
fn start_fetch(
    operands: &Operands,
    lds: &Lds,
    origin: &Origin,
    step: usize,
    #[comptime] pipeline: Pipeline,
) -> (PendingCopy, PendingCopy) {
    let (to, k) = (
        stage(lds, step, pipeline),
        step * comptime!(pipeline.staging.depth()),
    );
    let a = operands.a.window(
        comptime!(pipeline.staging.a()),
        &origin.with(origin.row(), k),
    );
    let b = operands.b.window(
        comptime!(pipeline.staging.b()),
        &origin.with(k, origin.column()),
    );
    (a.start_copy(&to.a()), b.start_copy(&to.b()))
}

/// Brings the operands of `step`, if K has such a step, as one group of copies.
#[cube]
fn fetch(
    operands: &Operands,
    lds: &Lds,
    origin: &Origin,
    step: usize,
    #[comptime] pipeline: Pipeline,
) {
    if step < steps(operands, pipeline) {
        let (a, b) = start_fetch(operands, lds, origin, step, pipeline);
        a.finish();
        b.finish();
    }
    commit_copies();
}

/// Fills all stages but one.
#[cube]
fn prefetch(operands: &Operands, lds: &Lds, origin: &Origin, #[comptime] pipeline: Pipeline) {
    for step in 0..comptime!(pipeline.stages - 1) {
        fetch(operands, lds, origin, step, pipeline);
    }
}

/// The main loop, after [`prefetch`].
#[cube]
fn sum(operands: &Operands, lds: &Lds, origin: &Origin, #[comptime] pipeline: Pipeline) -> Tile {
    let held = comptime!(pipeline.staging.product().accumulators());
    let mut sums = Tile::splat(held, 0.0);
    for step in 0..steps(operands, pipeline) {
        #[comptime]
        match &operands.scales {
            ComptimeOption::None => sums = add_step(&sums, operands, lds, origin, step, pipeline),
            ComptimeOption::Some(scales) => {
                let factors = step_scales(scales, origin, step, pipeline);
                let part = add_step(
                    &Tile::splat(held, 0.0),
                    operands,
                    lds,
                    origin,
                    step,
                    pipeline,
                );
                sums.accumulate(&part.zip(&factors, |x, s| x * s), |sum, x| sum + x);
            }
        }
    }
    await_copies(0usize);
    sums
}

/// Adds the product of `step` to `sums`, and meanwhile refills the stage of the step before.
#[cube]
fn add_step(
    sums: &Tile,
    operands: &Operands,
    lds: &Lds,
    origin: &Origin,
    step: usize,
    #[comptime] pipeline: Pipeline,
) -> Tile {
    let next = step + comptime!(pipeline.stages - 1);
    await_copies(comptime!(pipeline.stages - 2));
    let product = stage(lds, step, pipeline).start_product(sums);
    if comptime!(pipeline.staging.is_asynchronous()) {
        fetch(operands, lds, origin, next, pipeline);
        product.finish()
    } else {
        let (a, b) = start_fetch(operands, lds, origin, next, pipeline);
        commit_copies();
        let sums = product.finish();
        a.finish();
        b.finish();
        sums
    }
}

/// For each row, the product of the scales of A and of B in `step`.
#[cube]
fn step_scales(
    scales: &BlockScales,
    origin: &Origin,
    step: usize,
    #[comptime] pipeline: Pipeline,
) -> Tile {
    let rows = comptime!(
        pipeline
            .staging
            .product()
            .accumulators()
            .reduced(Axis::Columns)
    );
    let block = step / comptime!(SCALE_BLOCK / pipeline.staging.depth());
    let a = scales
        .a
        .window(rows, &origin.with(origin.row(), block))
        .load();
    let b_origin = origin.with(block, origin.column() / SCALE_BLOCK);
    let b = scales
        .b
        .window(comptime!(rows.reduced(Axis::Rows)), &b_origin)
        .load();
    a.zip(&b, |a, b| a * b).unmasked()
}
