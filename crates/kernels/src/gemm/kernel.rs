//! The GEMM kernel: a pipelined main loop, and then the epilogue.

use cubecl::prelude::*;
use wavetile::{
    Axis, Epilogue, Grid, Lds, Origin, PendingCopy, Stage, Tile, View,
    isa::{await_copies, commit_copies},
};

use super::{Pipeline, SCALE_BLOCK};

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

#[cube(launch, address_type = "dynamic")]
pub(super) fn gemm(
    operands: &Operands,
    lds: &Lds,
    epilogue: &mut Epilogue,
    grid: &Grid,
    #[comptime] pipeline: Pipeline,
) {
    let held = comptime!(pipeline.staging.product().accumulators());
    let origin = grid.origin();
    for step in 0..comptime!(pipeline.stages - usize::from(!pipeline.holds_all)) {
        fetch(operands, lds, &origin, step, pipeline);
    }
    if comptime!(pipeline.staging.is_asynchronous()) {
        // With no operands in registers, there is room for the epilogue's scales.
        let mut pending = epilogue.start(held, &origin);
        let sums = sum(&pending.initial_sums(), operands, lds, &origin, pipeline);
        pending.finish(&sums, lds);
    } else {
        let sums = sum(&Tile::splat(held, 0.0), operands, lds, &origin, pipeline);
        epilogue.store(&sums, &origin, lds);
    }
}

/// The LDS of `step`.
#[cube]
fn stage(lds: &Lds, step: usize, #[comptime] pipeline: Pipeline) -> Stage {
    lds.stage(
        comptime!(*pipeline.staging),
        step % comptime!(pipeline.stages),
    )
}

/// At least one, so that the main loop needs no way round it.
#[cube]
fn steps(operands: &Operands, #[comptime] pipeline: Pipeline) -> usize {
    let depth = comptime!(pipeline.staging.depth());
    max(operands.a.length(Axis::Columns).div_ceil(depth), 1)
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

/// The main loop, once its first steps are being fetched.
#[cube]
fn sum(
    initial: &Tile,
    operands: &Operands,
    lds: &Lds,
    origin: &Origin,
    #[comptime] pipeline: Pipeline,
) -> Tile {
    let held = comptime!(pipeline.staging.product().accumulators());
    let mut sums = initial.unmasked();
    if comptime!(pipeline.holds_all || pipeline.awaits_early()) {
        await_copies(comptime!(if pipeline.holds_all {
            0
        } else {
            pipeline.stages - 2
        }));
        stage(lds, 0, pipeline).sync();
    }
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
    if comptime!(pipeline.holds_all) {
        stage(lds, step, pipeline).start_product(sums).finish()
    } else if comptime!(pipeline.awaits_early()) {
        let product = stage(lds, step, pipeline).start_product(sums);
        if step + 1 < steps(operands, pipeline) {
            await_copies(comptime!(pipeline.stages - 3));
            stage(lds, step + 1, pipeline).sync();
            fetch(operands, lds, origin, next, pipeline);
        }
        product.finish()
    } else {
        await_copies(comptime!(pipeline.stages - 2));
        stage(lds, step, pipeline).sync();
        let product = stage(lds, step, pipeline).start_product(sums);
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
