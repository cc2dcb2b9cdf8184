//! Kernels of a user's own on the pipeline.

use anyhow::{Context, Result, ensure};
use cubecl::prelude::*;
use wavetile::{
    Axis, Distribution, Epilogue, EpilogueSpec,
    Format::{Bf16, E4m3, F32},
    Output, Pipeline, Product, Reduction, Tile, Tiling, launch,
};
use wavetile_kernels::sum_parts;

use super::problem::{LAYER, Problem, SWAPPED, UPRIGHT, WIDE, along_k, split};
use crate::{
    Case, Outcome,
    case::case,
    gemm::tensor::{DENSE, Tensor},
};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(a_kernel_on_the_pipeline_needs_no_tiling_of_its_own),
        case!(a_kernel_on_the_pipeline_splits_k_and_sums_the_parts),
        case!(a_kernel_on_the_pipeline_may_skip_steps_and_list_it_last),
        case!(a_kernel_on_the_pipeline_reduces_and_redistributes_its_operands),
        case!(a_kernel_on_the_pipeline_multiplies_a_from_registers),
        case!(a_kernel_on_the_pipeline_counts_only_its_own_threads),
    ]
}

/// Two tiles along M and along N, and three steps of bf16 along K.
const SHAPE: [usize; 3] = [72, 80, 144];

#[cube]
fn multiply_all(pipeline: &Pipeline, epilogue: &mut Epilogue) {
    for tile in pipeline.tiles() {
        let mut sums = Tile::splat(tile.accumulators(), 0.0);
        for step in tile.steps() {
            step.accumulate(&mut sums);
        }
        epilogue.store(&sums, &tile.origin(), &tile.lds());
    }
}

#[cube(launch, address_type = "dynamic")]
pub(crate) fn plain(pipeline: &Pipeline, epilogue: &mut Epilogue) {
    multiply_all(pipeline, epilogue);
}

fn a_kernel_on_the_pipeline_needs_no_tiling_of_its_own(client: &Client) -> Result<Outcome> {
    for [a, b] in [[Bf16; 2], [E4m3; 2], [Bf16, E4m3], [E4m3, Bf16], [F32; 2]] {
        let problem = Problem::new(client, SHAPE, along_k(a, b))?;
        let (d, spec) = problem.result(client)?;
        let (plan, pipeline, epilogue) = problem.pipeline().plan(client, &spec)?;
        launch!(plan, plain(pipeline, epilogue))?;
        d.expect_integers(client, &problem.sums)
            .with_context(|| format!("{a} times {b}"))?;
    }
    Ok(Outcome::Passed)
}

fn a_kernel_on_the_pipeline_splits_k_and_sums_the_parts(client: &Client) -> Result<Outcome> {
    let problem = Problem::new(client, SHAPE, LAYER)?;
    let parts = Tensor::output(client, F32, &[2, SHAPE[0], SHAPE[1]], DENSE)?;
    let (plan, pipeline, epilogue) = (problem.pipeline().scheduled(split(2)))
        .tiled(problem.tiling(client, UPRIGHT)?)
        .plan(client, &EpilogueSpec::new(Output::new(&parts.view)))?;
    launch!(plan, plain(pipeline, epilogue))?;
    let (d, spec) = problem.result(client)?;
    sum_parts(client, &parts.view, &spec)?;
    d.expect_integers(client, &problem.sums)?;
    Ok(Outcome::Passed)
}

/// Multiplies only the steps from `first` on.
#[cube(launch, address_type = "dynamic")]
fn skipping(epilogue: &mut Epilogue, first: usize, pipeline: &Pipeline, #[comptime] unrolls: bool) {
    #[unroll(unrolls)]
    for tile in pipeline.tiles() {
        let mut sums = Tile::splat(tile.accumulators(), 0.0);
        #[unroll(unrolls)]
        for step in tile.steps() {
            if step.start() >= first {
                step.accumulate(&mut sums);
            }
        }
        epilogue.store(&sums, &tile.origin(), &tile.lds());
    }
}

fn a_kernel_on_the_pipeline_may_skip_steps_and_list_it_last(client: &Client) -> Result<Outcome> {
    let ([m, n, k], first) = ([20, 24, 328], 128);
    let problem = Problem::new(client, [m, n, k], LAYER)?;
    let (d, spec) = problem.result(client)?;
    // With three stages, Hopper's copies through windows wait for each step during the previous
    // step's MMA.
    let tiling = Tiling {
        stages: 3,
        ..problem.tiling(client, UPRIGHT)?
    };
    let (plan, pipeline, epilogue) = problem.pipeline().tiled(tiling).plan(client, &spec)?;
    launch!(plan, skipping(epilogue, first, pipeline, true))?;
    let (a, b) = (&problem.a.values, &problem.b.values);
    let sum = |i: usize| {
        (first..k)
            .map(|j| a[i / n * k + j] * b[j * n + i % n])
            .sum()
    };
    d.expect_integers(client, &Vec::from_iter((0..m * n).map(sum)))?;
    Ok(Outcome::Passed)
}

/// Adds the sum of its row of A and that of its column of B to each element of the product.
#[cube(launch, address_type = "dynamic")]
fn with_sums(pipeline: &Pipeline, epilogue: &mut Epilogue, #[comptime] readers: [Distribution; 2]) {
    let held = pipeline.accumulators();
    for tile in pipeline.tiles() {
        let mut sums = Tile::splat(held, 0.0);
        for step in tile.steps() {
            let a = step.a().first_window(comptime!(readers[0])).load();
            step.accumulate(&mut sums);
            sync_cube();
            let b = step.b().first_window(comptime!(readers[1])).load();
            let rows = a.reduce(Axis::Columns, Reduction::Sum);
            let columns = b.reduce(Axis::Rows, Reduction::Sum);
            sums = &sums + &rows.redistribute(comptime!(held.reduced(Axis::Columns)));
            sums = &sums + &columns.redistribute(comptime!(held.reduced(Axis::Rows)));
        }
        epilogue.store(&sums, &tile.origin(), &tile.lds());
    }
}

fn a_kernel_on_the_pipeline_reduces_and_redistributes_its_operands(
    client: &Client,
) -> Result<Outcome> {
    let [m, n, k] = [40, 192, 272];
    // With an fp8 output, Hopper holds B with its columns interleaved.
    for (operands, cut, stages, format) in [
        (LAYER, UPRIGHT, 3, Bf16),
        (along_k(Bf16, E4m3), SWAPPED, 3, Bf16),
        (LAYER, WIDE, 2, E4m3),
    ] {
        let problem = Problem::new(client, [m, n, k], operands)?;
        let (d, spec) = problem.result(client)?;
        let spec = spec.also(Output::new(
            &Tensor::output(client, format, &[m, n], DENSE)?.view,
        ));
        let tiling @ Tiling { tile, depth, .. } = Tiling {
            stages,
            ..problem.tiling(client, cut)?
        };
        let (plan, pipeline, epilogue) = problem.pipeline().tiled(tiling).plan(client, &spec)?;
        let raked = |shape| Distribution::raked(plan.workgroup(), shape, 4);
        let readers = [raked([tile[0], depth])?, raked([depth, tile[1]])?];
        launch!(plan, with_sums(pipeline, epilogue, readers))?;
        let (a, b) = (&problem.a.values, &problem.b.values);
        let expected = problem.sums.iter().enumerate().map(|(i, sum)| {
            sum + (0..k)
                .map(|j| a[i / n * k + j] + b[j * n + i % n])
                .sum::<f64>()
        });
        d.expect_integers(client, &Vec::from_iter(expected))
            .with_context(|| format!("{tiling:?}"))?;
    }
    Ok(Outcome::Passed)
}

/// Adds the product once as it is, and once with each row scaled by 2.
#[cube(launch, address_type = "dynamic")]
fn from_registers(pipeline: &Pipeline, epilogue: &mut Epilogue, #[comptime] product: Product) {
    let held = comptime!(product.accumulators());
    let twos = Tile::splat(comptime!(held.reduced(Axis::Columns)), 2.0);
    for tile in pipeline.tiles() {
        let mut sums = Tile::splat(held, 0.0);
        for step in tile.steps() {
            let a = step.a().first_window(comptime!(product.a())).load();
            sums = sums.start_product(&a, &step.b(), product).finish();
            sums = sums
                .start_scaled_product(&a, &step.b(), &twos, product)
                .finish();
        }
        epilogue.store(&sums, &tile.origin(), &tile.lds());
    }
}

fn a_kernel_on_the_pipeline_multiplies_a_from_registers(client: &Client) -> Result<Outcome> {
    for format in [Bf16, E4m3] {
        let problem = Problem::new(client, SHAPE, along_k(format, format))?;
        let (d, spec) = problem.result(client)?;
        let tiling = problem.tiling(client, ([64, 48], [4, 1]))?;
        let (plan, pipeline, epilogue) = problem.pipeline().tiled(tiling).plan(client, &spec)?;
        let product = Product::with_shape(&plan, [64, 48, tiling.depth], [4, 1], [format; 2])?;
        launch!(plan, from_registers(pipeline, epilogue, product))?;
        d.expect_integers(
            client,
            &Vec::from_iter(problem.sums.iter().map(|it| 3.0 * it)),
        )
        .context(format)?;
    }
    Ok(Outcome::Passed)
}

/// All the threads count each of `visits` twice, in the two usual loops over a buffer.
#[cube(launch, address_type = "dynamic")]
fn counting(pipeline: &Pipeline, epilogue: &mut Epilogue, visits: &mut [u32]) {
    for i in range_stepped(
        ABSOLUTE_POS,
        visits.len(),
        (CUBE_COUNT_X * CUBE_DIM) as usize,
    ) {
        visits[i] += 1;
    }
    multiply_all(pipeline, epilogue);
    for i in range_stepped(
        ABSOLUTE_POS_X,
        visits.len() as u32,
        CUBE_COUNT_X * CUBE_DIM_X,
    ) {
        visits[i as usize] += 1;
    }
}

fn a_kernel_on_the_pipeline_counts_only_its_own_threads(client: &Client) -> Result<Outcome> {
    const COUNT: usize = 3000;
    let problem = Problem::new(client, SHAPE, LAYER)?;
    let (d, spec) = problem.result(client)?;
    let (plan, pipeline, epilogue) = problem
        .pipeline()
        .tiled(problem.tiling(client, UPRIGHT)?)
        .plan(client, &spec)?;
    let buffer = client.create_from_slice(&[0; 4 * COUNT]);
    // SAFETY: the buffer holds that many words.
    let visits = unsafe { BufferArg::from_raw_parts(buffer.clone(), COUNT) };
    launch!(plan, counting(pipeline, epilogue, visits))?;
    for (number, &found) in u32::from_bytes(&client.read_one(buffer)?)
        .iter()
        .enumerate()
    {
        ensure!(found == 2, "element {number} had {found} visits, not 2");
    }
    d.expect_integers(client, &problem.sums)?;
    Ok(Outcome::Passed)
}
