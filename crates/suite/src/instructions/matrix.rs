//! Matrix instructions, with operands in the layouts that the library's table gives. On a GPU this
//! checks the table.

use anyhow::{Context, ensure};
use cubecl::prelude::*;
use wavetile::{
    Distribution, Format, Overflow, Target,
    isa::{self, MatrixInstruction},
};

use super::harness::{results, single, upload};
use crate::{Case, Outcome, case::case, device::integer_tolerance, reference};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(quick every_matrix_instruction_multiplies_small_integers_exactly),
        case!(a_wrong_layout_gives_sums_beyond_the_tolerance),
        case!(the_portable_matrix_multiply_takes_any_formats),
    ]
}

fn for_each_instruction(
    client: &Client,
    test: impl Fn(MatrixInstruction) -> anyhow::Result<()>,
) -> anyhow::Result<Outcome> {
    let target = Target::of(client)?;
    let all = target.arch.into_iter().flat_map(MatrixInstruction::all);
    let usable: Vec<_> = all
        .filter(|instruction| instruction.runs_on(&target))
        .collect();
    if usable.is_empty() {
        return Ok(Outcome::Skipped(
            "wavetile knows no matrix instruction of this device".into(),
        ));
    }
    usable.into_iter().try_for_each(test)?;
    Ok(Outcome::Passed)
}

fn every_matrix_instruction_multiplies_small_integers_exactly(
    client: &Client,
) -> anyhow::Result<Outcome> {
    for_each_instruction(client, |instruction| check(client, instruction, None))
}

/// Uses the smallest mistake that a layout can have: two elements of one matrix are swapped.
fn a_wrong_layout_gives_sums_beyond_the_tolerance(client: &Client) -> anyhow::Result<Outcome> {
    for_each_instruction(client, |instruction| {
        for matrix in [Matrix::A, Matrix::B, Matrix::Sums] {
            let error = check(client, instruction, Some(matrix))
                .err()
                .with_context(|| {
                    format!("{instruction} passed with a wrong layout of {matrix:?}")
                })?;
            ensure!(error.to_string().contains("in register"), error);
        }
        Ok(())
    })
}

fn the_portable_matrix_multiply_takes_any_formats(client: &Client) -> anyhow::Result<Outcome> {
    let target = Target::of(client)?;
    for formats in [
        [Format::Bf16; 2],
        [Format::F32, Format::E4m3Fnuz],
        [Format::E5m2, Format::F16],
    ] {
        check(client, MatrixInstruction::portable(&target, formats), None)?;
    }
    Ok(Outcome::Passed)
}

#[cube]
fn of_lane<T: CubePrimitive>(all: &[T], #[comptime] count: usize) -> Sequence<T> {
    let mut held = Sequence::new();
    #[unroll]
    for i in 0..count {
        held.push(all[ABSOLUTE_POS * count + i]);
    }
    held
}

#[cube(launch)]
fn multiply(
    a: &[u32],
    b: &[u32],
    c: &[f32],
    output: &mut [f32],
    #[comptime] instruction: MatrixInstruction,
) {
    let count = comptime!(instruction.accumulators());
    let a = of_lane(a, comptime!(instruction.operand_words()[0]));
    let b = of_lane(b, comptime!(instruction.operand_words()[1]));
    let sums = isa::matrix_multiply(instruction, &a, &b, &of_lane(c, count));
    #[unroll]
    for i in 0..count {
        output[ABSOLUTE_POS * count + i] = sums[i];
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Matrix {
    A,
    B,
    Sums,
}

/// The elements of a row-major `matrix`, lane by lane. If `is_wrong`, the first element is swapped
/// with the first one that has a different value.
fn distribute(layout: Distribution, matrix: &[f32], is_wrong: bool) -> Vec<f32> {
    let mut matrix = matrix.to_vec();
    if is_wrong && let Some(other) = matrix.iter().position(|&value| value != matrix[0]) {
        matrix.swap(0, other);
    }
    let (registers, columns) = (layout.registers(), layout.shape()[1]);
    let positions = (0..layout.workgroup().wave_size * registers)
        .map(|i| layout.position(0, i / registers, i % registers));
    positions
        .map(|[row, column]| matrix[row * columns + column])
        .collect()
}

/// If `wrong` names a matrix, that matrix's layout has a deliberate mistake.
fn check(
    client: &Client,
    instruction: MatrixInstruction,
    wrong: Option<Matrix>,
) -> anyhow::Result<()> {
    let [m, n, k] = instruction.shape;
    let mut random = fastrand::Rng::with_seed(3);
    // Integers up to 8 are exact in all seven formats.
    let mut matrix = |count| {
        (0..count)
            .map(|_| f32::from(random.i8(-8..=8)))
            .collect::<Vec<_>>()
    };
    let (a, b, c) = (matrix(m * k), matrix(k * n), matrix(m * n));
    let operand = |which, layout, matrix: &[f32], format| {
        let values = distribute(layout, matrix, wrong == Some(which));
        upload(
            client,
            &reference::encode(&values, format, Overflow::Saturate),
        )
    };
    let found: Vec<f32> = results(client, m * n, |output| {
        multiply::launch(
            client,
            single(),
            CubeDim::new_1d(instruction.wave_size as u32),
            operand(
                Matrix::A,
                instruction.a_layout(),
                &a,
                instruction.formats[0],
            ),
            operand(
                Matrix::B,
                instruction.b_layout(),
                &b,
                instruction.formats[1],
            ),
            operand(
                Matrix::Sums,
                instruction.accumulator_layout(),
                &c,
                Format::F32,
            ),
            output,
            instruction,
        );
    })?;
    let sum = |at: usize| {
        c[at]
            + (0..k)
                .map(|i| a[at / n * k + i] * b[i * n + at % n])
                .sum::<f32>()
    };
    let sums = Vec::from_iter((0..m * n).map(sum));
    let expected = distribute(instruction.accumulator_layout(), &sums, false);
    let tolerance = instruction.arch.map_or(0.0, |_| integer_tolerance(client));
    for (i, (found, expected)) in found.into_iter().zip(expected).enumerate() {
        let (lane, register) = (
            i / instruction.accumulators(),
            i % instruction.accumulators(),
        );
        ensure!(
            f64::from(found - expected).abs() <= tolerance,
            "{instruction}: lane {lane} has {found} in register {register}, not {expected}"
        );
    }
    Ok(())
}
