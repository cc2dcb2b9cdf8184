//! The GEMM's schedules: persistent, in clusters, split along K, and with repacked operands.

use anyhow::{Context, Result, ensure};
use cubecl::client::Client;
use wavetile::{
    Activation, Axis, EpilogueSpec,
    Format::{Bf16, E4m3, F16, F32},
    Output, Schedule, Target,
    quant::{Block, QuantizedTensor, Recipe, Scheme},
};
use wavetile_kernels::{Gemm, Tuning};

use super::problem::{
    LAYER, Problem, SWAPPED, UPRIGHT, WIDE, along_k, bounded, launch_in_workspace, split, tiling,
};
use crate::{
    Case, Outcome,
    case::case,
    gemm::tensor::{
        DENSE,
        Order::{Columns, Rows},
        Tensor, expect_quantized, integer, product, signed,
    },
};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(a_persistent_gemm_takes_more_tiles_than_the_device_has_cus),
        case!(a_gemm_in_clusters_takes_an_odd_number_of_tiles),
        case!(a_gemm_stores_fp8_from_interleaved_columns),
        case!(a_gemm_takes_more_parts_than_it_has_steps),
        case!(a_split_gemm_applies_the_whole_epilogue),
        case!(a_split_gemm_gives_the_same_bits_on_every_run),
        case!(a_gemm_repacks_operands_whose_rows_are_off_alignment),
        case!(a_gemm_is_right_with_any_amount_of_workspace),
    ]
}

fn persistent(cluster: [usize; 2]) -> Schedule {
    Schedule {
        parts: 1,
        resident: Some(1),
        cluster,
    }
}

fn a_persistent_gemm_takes_more_tiles_than_the_device_has_cus(client: &Client) -> Result<Outcome> {
    let tiles = Target::of(client)?.compute_units.unwrap_or(0) + 3;
    let problem = Problem::batched(client, [&[tiles], &[]], [5, 8, 8], LAYER)?;
    problem.check(client, UPRIGHT, persistent([1, 1]))?;
    Ok(Outcome::Passed)
}

/// One workgroup of the last pair has a tile outside the result, and must still copy its share.
fn a_gemm_in_clusters_takes_an_odd_number_of_tiles(client: &Client) -> Result<Outcome> {
    for (cut, m) in [(UPRIGHT, 136), (SWAPPED, 40)] {
        let problem = Problem::new(client, [m, 136, 136], LAYER)?;
        for cluster in [[2, 1], [1, 2]] {
            problem.check(client, cut, persistent(cluster))?;
        }
    }
    Ok(Outcome::Passed)
}

/// On Hopper, tensor copies interleave the columns of B for an fp8 result, if N is a multiple of 64.
fn a_gemm_stores_fp8_from_interleaved_columns(client: &Client) -> Result<Outcome> {
    let shape @ [m, n, _] = [70, 192, 144];
    let scaled = Problem::new(client, shape, along_k(E4m3, E4m3))?;
    let bias = Tensor::drawn(client, Bf16, &[n], DENSE, |rng| rng.i8(..).into())?;
    let scheme = Scheme::new(E4m3, Block::ROW_128, Recipe::DEFAULT)?;
    for (problem, cluster) in [
        (Problem::new(client, shape, LAYER)?, [2, 1]),
        (scaled.block_scaled(client, [DENSE; 2])?, [1, 2]),
    ] {
        let codes = Tensor::output(client, E4m3, &[m, n], Rows(16))?;
        let scales = Tensor::output(client, F32, &[m, 2], DENSE)?;
        let (d, spec) = problem.result(client)?;
        let quantized = QuantizedTensor::new(&codes.view, &scales.view, scheme)?;
        let spec = spec
            .also(Output::quantized(&quantized))
            .bias(Axis::Columns, &bias.view);
        let tuning = problem.tuning(client, WIDE, persistent(cluster))?;
        problem.gemm.clone().tuned(tuning).launch(client, &spec)?;
        let values = Vec::from_iter((0..m * n).map(|i| problem.sums[i] + bias.values[i % n]));
        d.expect_integers(client, &values).context(tuning)?;
        expect_quantized(client, &codes, &scales, 128, &bounded(client, &values))
            .context(tuning)?;
    }
    Ok(Outcome::Passed)
}

fn a_gemm_takes_more_parts_than_it_has_steps(client: &Client) -> Result<Outcome> {
    let problem = Problem::new(client, [20, 24, 264], LAYER)?;
    // When five steps are split into four parts, the last part is empty.
    for parts in [2, 4, 5, 19] {
        problem.check(client, UPRIGHT, split(parts))?;
    }
    Ok(Outcome::Passed)
}

fn a_split_gemm_applies_the_whole_epilogue(client: &Client) -> Result<Outcome> {
    let [m, n, k] = [21, 136, 200];
    let problem = Problem::new(client, [m, n, k], LAYER)?;
    let drawn = |lengths: &[usize]| Tensor::drawn(client, F32, lengths, DENSE, integer);
    let output = |format, lengths: &[usize]| Tensor::output(client, format, lengths, DENSE);
    let (rows, bias, c) = (drawn(&[m])?, drawn(&[n])?, drawn(&[m, n])?);
    let (codes, scales) = (output(E4m3, &[m, n])?, output(F32, &[m, 2])?);
    let (transposed, amax) = (output(F16, &[n, m])?, output(F32, &[1])?);
    let scheme = Scheme::new(E4m3, Block::ROW_128, Recipe::DEFAULT)?;
    let quantized = QuantizedTensor::new(&codes.view, &scales.view, scheme)?;
    let spec = EpilogueSpec::new(Output::new(&c.view))
        .also(Output::quantized(&quantized))
        .also(Output::new(&transposed.view).transposed())
        .alpha(0.25)
        .scales(Axis::Rows, &rows.view)
        .beta(2.0, &c.view)
        .bias(Axis::Columns, &bias.view)
        .activation(Activation::Relu)
        .amax(&amax.view);
    let tuning = problem.tuning(client, UPRIGHT, split(3))?;
    launch_in_workspace(client, &problem.gemm.clone().tuned(tuning), &spec)?;

    let values = problem.sums.iter().enumerate().map(|(i, sum)| {
        (0.25 * rows.values[i / n] * sum + 2.0 * c.values[i] + bias.values[i % n]).max(0.0)
    });
    let values = Vec::from_iter(values);
    let turned = Vec::from_iter((0..m * n).map(|i| values[i % m * n + i / m]));
    c.expect_integers(client, &values).context("c")?;
    amax.expect_integers(client, &[values.iter().copied().fold(0.0, f64::max)])
        .context("the amax")?;
    transposed
        .expect_near(client, &bounded(client, &turned))
        .context("the transpose")?;
    expect_quantized(client, &codes, &scales, 128, &bounded(client, &values))?;
    Ok(Outcome::Passed)
}

fn a_split_gemm_gives_the_same_bits_on_every_run(client: &Client) -> Result<Outcome> {
    let [m, n, k] = [20, 24, 1032];
    let a = Tensor::drawn(client, Bf16, &[m, k], DENSE, signed)?;
    let b = Tensor::drawn(client, Bf16, &[k, n], Columns(0), signed)?;
    let gemm = Gemm::new(&a.view, &b.view).tuned(Tuning {
        schedule: split(6),
        ..tiling(client, [Bf16; 2], UPRIGHT)?.into()
    });
    let expected = product(&a.values, &b.values, 1, [m, n, k]);
    let run = || {
        let d = Tensor::output(client, F32, &[m, n], DENSE)?;
        launch_in_workspace(client, &gemm, &EpilogueSpec::new(Output::new(&d.view)))?;
        d.expect_near(client, &expected)?;
        d.read(client)
    };
    ensure!(run()? == run()?, "two runs differ");
    Ok(Outcome::Passed)
}

fn a_gemm_repacks_operands_whose_rows_are_off_alignment(client: &Client) -> Result<Outcome> {
    for (operands, repacks, parts) in [
        ([(Bf16, DENSE); 2], [true; 2], 1),
        ([(Bf16, Columns(0)), (Bf16, Columns(5))], [true, false], 2),
        ([(Bf16, Rows(5)), (E4m3, DENSE)], [false, true], 2),
    ] {
        let problem = Problem::batched(client, [&[2], &[]], [19, 67, 131], operands)?;
        let tuning = Tuning {
            repacks,
            ..problem.tuning(client, UPRIGHT, split(parts))?
        };
        problem.check_tuned(client, tuning, (F32, DENSE))?;
    }
    Ok(Outcome::Passed)
}

/// K is so long that every device would split it.
fn a_gemm_is_right_with_any_amount_of_workspace(client: &Client) -> Result<Outcome> {
    let problem = Problem::new(client, [4, 8, 8192], along_k(F16, F16))?;
    let wanted = (problem.gemm).workspace_bytes(client, &problem.result(client)?.1)?;
    ensure!(wanted > 0, "it does not split K");
    for bytes in [0, wanted - 1, wanted] {
        let workspace = Tensor::drawn(client, E4m3, &[bytes], DENSE, |_| f32::NAN)?;
        let (d, spec) = problem.result(client)?;
        let gemm = problem.gemm.clone().with_workspace(&workspace.view);
        gemm.launch(client, &spec)?;
        d.expect_integers(client, &problem.sums)?;
        let is_used = !workspace.read(client)?.iter().all(|it| it.is_nan());
        ensure!(is_used || bytes < wanted, "it left its workspace unused");
    }
    Ok(Outcome::Passed)
}
