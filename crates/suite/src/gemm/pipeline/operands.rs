//! Operands of every format, memory order and length, with the tilings that use tensor copies on Hopper.

use anyhow::{Context, Result, ensure};
use cubecl::client::Client;
use wavetile::{
    EpilogueSpec,
    Format::{Bf16, E4m3, E4m3Fnuz, E5m2, E5m2Fnuz, F16, F32},
    MAX_RANK, Output, Schedule, TensorView,
};
use wavetile_kernels::{Gemm, Tuning};

use super::problem::{
    LAYER, Problem, SWAPPED, UPRIGHT, along_k, launch_in_workspace, split, tiling,
};
use crate::{
    Case, Outcome,
    case::case,
    device::integer_tolerance,
    gemm::tensor::{
        DENSE,
        Order::{Columns, Rows},
        Tensor, integer, product,
    },
    reference,
};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(pipeline_takes_16_bit_operands_in_every_order),
        case!(pipeline_takes_fp8_operands_in_every_order),
        case!(pipeline_widens_fp8_on_either_side_and_takes_f32),
        case!(pipeline_takes_tiny_and_empty_lengths),
        case!(pipeline_takes_batches_and_shared_operands),
        case!(pipeline_takes_as_many_batch_axes_as_a_tensor_can_have),
        case!(pipeline_takes_sliced_and_padded_views),
        case!(pipeline_takes_tile_widths_that_are_not_powers_of_two),
        case!(pipeline_applies_block_scales_in_both_layouts_and_in_parts),
        case!(nan_and_infinity_in_fp8_weights_reach_the_result),
    ]
}

/// No length is a multiple of a tile or a step, and every length is a multiple of an fp8 vector.
const RAGGED: [usize; 3] = [80, 80, 400];

fn pipeline_takes_16_bit_operands_in_every_order(client: &Client) -> Result<Outcome> {
    for (operands, cut, result) in [
        (LAYER, UPRIGHT, (Bf16, Rows(8))),
        ([(F16, Columns(0)), (F16, DENSE)], UPRIGHT, (F16, Rows(1))),
        ([(Bf16, DENSE); 2], SWAPPED, (Bf16, DENSE)),
        ([(F16, Columns(8)); 2], SWAPPED, (F32, Columns(0))),
    ] {
        let problem = Problem::new(client, [72, 72, 200], operands)?;
        problem.check_tuned(client, problem.tiling(client, cut)?.into(), result)?;
    }
    Ok(Outcome::Passed)
}

fn pipeline_takes_fp8_operands_in_every_order(client: &Client) -> Result<Outcome> {
    for (operands, cut) in [
        (along_k(E4m3, E5m2), UPRIGHT),
        ([(E5m2, Columns(0)), (E4m3, Columns(0))], UPRIGHT),
        ([(E4m3, DENSE); 2], SWAPPED),
        ([(E5m2, Columns(0)), (E5m2, DENSE)], UPRIGHT),
        (along_k(E4m3Fnuz, E5m2Fnuz), UPRIGHT),
    ] {
        Problem::new(client, RAGGED, operands)?.check(client, cut, Schedule::default())?;
    }
    Ok(Outcome::Passed)
}

fn pipeline_widens_fp8_on_either_side_and_takes_f32(client: &Client) -> Result<Outcome> {
    for (operands, cut) in [
        (along_k(Bf16, E4m3), SWAPPED),
        ([(F16, DENSE), (E4m3Fnuz, DENSE)], SWAPPED),
        (along_k(E5m2, Bf16), UPRIGHT),
        (along_k(F32, F32), SWAPPED),
    ] {
        Problem::new(client, [20, 80, 208], operands)?.check(client, cut, Schedule::default())?;
    }
    Ok(Outcome::Passed)
}

/// The padding keeps the lines aligned, so that a tensor copy ends inside a vector.
fn pipeline_takes_tiny_and_empty_lengths(client: &Client) -> Result<Outcome> {
    for shape @ [_, n, k] in [
        [1, 1, 1],
        [1, 68, 67],
        [65, 3, 5],
        [5, 4, 0],
        [0, 4, 8],
        [4, 0, 8],
    ] {
        let padding = 8 - k % 8;
        let operands = [(Bf16, Rows(padding)), (Bf16, Columns(padding))];
        let problem = Problem::new(client, shape, operands)?;
        for schedule in [split(1), split(2)] {
            let tuning = problem.tuning(client, UPRIGHT, schedule)?;
            problem.check_tuned(client, tuning, (F32, Rows(4 - n % 4)))?;
        }
    }
    Ok(Outcome::Passed)
}

fn pipeline_takes_batches_and_shared_operands(client: &Client) -> Result<Outcome> {
    for (batches, parts) in [
        ([&[2, 3][..], &[3]], 1),
        ([&[], &[2]], 2),
        ([&[2], &[2]], 2),
    ] {
        let problem = Problem::batched(client, batches, [20, 24, 136], LAYER)?;
        problem.check(client, UPRIGHT, split(parts))?;
    }
    // An operand can also be shared across the batch with a stride of 0.
    let mut problem = Problem::batched(client, [&[2], &[]], [20, 24, 136], LAYER)?;
    problem.gemm = Gemm::new(&problem.a.view, &problem.b.view.broadcast(0, 2)?);
    problem.check(client, UPRIGHT, split(1))?;
    Ok(Outcome::Passed)
}

/// With the most batch axes, there is no room for the extra axis that split-K needs.
fn pipeline_takes_as_many_batch_axes_as_a_tensor_can_have(client: &Client) -> Result<Outcome> {
    for axes in [MAX_RANK - 3, MAX_RANK - 2] {
        let batch = &[2, 1, 1, 1, 1, 1, 1][..axes];
        let problem = Problem::batched(client, [batch, &[]], [4, 8, 2048], LAYER)?;
        let (d, spec) = problem.result(client)?;
        launch_in_workspace(client, &problem.gemm, &spec)?;
        d.expect_integers(client, &problem.sums)?;
    }
    Ok(Outcome::Passed)
}

/// The elements around each slice are not zero, so a copy that reads past an edge changes the
/// result.
fn pipeline_takes_sliced_and_padded_views(client: &Client) -> Result<Outcome> {
    const SIDE: usize = 96;
    let a = Tensor::drawn(client, Bf16, &[SIDE; 2], DENSE, integer)?;
    let b = Tensor::drawn(client, Bf16, &[SIDE, SIDE + 8], Columns(0), integer)?;
    let [m, n, k] = [37, 44, 70];
    // The first start is aligned, the second is not, and the third has zeros before it along K.
    for (start, zeros) in [(8, 0), (3, 0), (8, 8)] {
        let along = start..start + k - zeros;
        let left = a.view.slice(0, 5..5 + m)?.slice(1, along.clone())?;
        let right = b.view.slice(0, along.clone())?.slice(1, 7..7 + n)?;
        let d = Tensor::output(client, F32, &[m, n], Rows(4))?;
        Gemm::new(&left.pad(1, zeros, 0)?, &right.pad(0, zeros, 0)?)
            .tiled(tiling(client, [Bf16; 2], UPRIGHT)?)
            .launch(client, &EpilogueSpec::new(Output::new(&d.view)))?;
        let sums = (0..m * n).map(|i| {
            let (row, column) = (5 + i / n, 7 + i % n);
            let term = |k| a.values[row * SIDE + k] * b.values[k * (SIDE + 8) + column];
            along.clone().map(term).sum()
        });
        d.expect_integers(client, &Vec::from_iter(sums))
            .with_context(|| format!("from {start}, after {zeros} zeros"))?;
    }
    Ok(Outcome::Passed)
}

fn pipeline_takes_tile_widths_that_are_not_powers_of_two(client: &Client) -> Result<Outcome> {
    for (operands, cut) in [
        ([(Bf16, DENSE); 2], ([64, 112], [4, 1])),
        ([(Bf16, DENSE); 2], ([64, 224], [4, 1])),
        (along_k(E4m3, E4m3), ([64, 224], [4, 1])),
        (LAYER, ([48, 64], [1, 4])),
    ] {
        let problem = Problem::new(client, [50, 240, 144], operands)?;
        problem.check_tuned(client, problem.tiling(client, cut)?.into(), (F16, DENSE))?;
    }
    Ok(Outcome::Passed)
}

/// K has more blocks than one load of scales covers on Hopper, and the last is partial.
fn pipeline_applies_block_scales_in_both_layouts_and_in_parts(client: &Client) -> Result<Outcome> {
    for (orders, cut, parts) in [
        ([DENSE, Columns(0)], UPRIGHT, 1),
        ([Columns(1), DENSE], UPRIGHT, 4),
        ([Columns(0); 2], SWAPPED, 2),
    ] {
        let problem = Problem::new(client, [20, 136, 1168], along_k(E4m3, E4m3))?;
        problem
            .block_scaled(client, orders)?
            .check(client, cut, split(parts))?;
    }
    Ok(Outcome::Passed)
}

fn nan_and_infinity_in_fp8_weights_reach_the_result(client: &Client) -> Result<Outcome> {
    let [m, n, k] = [3, 16, 144];
    // The format of A, that of B, B's code for 1, and its special codes.
    for (wide, format, one, specials) in [
        (Bf16, E4m3, 0x38, &[0x7f, 0xff][..]),
        (Bf16, E5m2, 0x3c, &[0x7c, 0xfc, 0x7e]),
        (E4m3, E5m2, 0x3c, &[0x7c, 0xfc, 0x7e]),
        (Bf16, E4m3Fnuz, 0x40, &[0x80]),
    ] {
        let a = Tensor::drawn(client, wide, &[m, k], DENSE, |rng| rng.u8(1..=4).into())?;
        let mut codes = vec![one; n * k];
        for (number, &code) in specials.iter().enumerate() {
            codes[(3 * number + 1) * k + 70 * number + 1] = code;
        }
        let b = TensorView::dense(&client.create_from_slice(&codes), format, &[n, k])?;
        let stored = reference::decode(&codes, format);
        let values = Vec::from_iter((0..k * n).map(|i| f64::from(stored[i % n * k + i / n])));
        let expected = product(&a.values, &values, 1, [m, n, k]);
        for repacks in [[false; 2], [true; 2]] {
            let tuning = Tuning {
                repacks,
                ..tiling(client, [wide, format], SWAPPED)?.into()
            };
            let d = Tensor::output(client, F32, &[m, n], DENSE)?;
            let gemm = Gemm::new(&a.view, &b.transpose()?).tuned(tuning);
            launch_in_workspace(client, &gemm, &EpilogueSpec::new(Output::new(&d.view)))?;
            for (found, sum) in d.read(client)?.into_iter().zip(&expected) {
                ensure!(
                    found == sum.value
                        || found.is_nan() && sum.value.is_nan()
                        || (found - sum.value).abs() <= integer_tolerance(client),
                    "{wide} times {format} gives {found}, not {}, under {tuning}",
                    sum.value
                );
            }
        }
    }
    Ok(Outcome::Passed)
}
