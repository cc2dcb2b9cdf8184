//! Matrix instructions, fed through their tabled layouts. On a GPU this proves the table.

use anyhow::ensure;
use cubecl::prelude::*;
use wavetile::{
    Distribution, Format, Overflow, Target,
    isa::{self, MatrixInstruction},
};

use super::harness::{results, single, upload};
use crate::{Case, Outcome, case::case, reference};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(quick every_matrix_instruction_multiplies_small_integers_exactly),
        case!(the_portable_matrix_multiply_takes_any_formats),
    ]
}

fn every_matrix_instruction_multiplies_small_integers_exactly(
    client: &Client,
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
    usable
        .into_iter()
        .try_for_each(|instruction| check(client, instruction))?;
    Ok(Outcome::Passed)
}

fn the_portable_matrix_multiply_takes_any_formats(client: &Client) -> anyhow::Result<Outcome> {
    let target = Target::of(client)?;
    for formats in [
        [Format::Bf16; 2],
        [Format::F32, Format::E4m3Fnuz],
        [Format::E5m2, Format::F16],
    ] {
        check(client, MatrixInstruction::portable(&target, formats))?;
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

/// The elements of `matrix`, lane by lane.
fn distribute(layout: Distribution, matrix: impl Fn(usize, usize) -> f32) -> Vec<f32> {
    let registers = layout.registers();
    let positions = (0..layout.workgroup().wave_size * registers)
        .map(|i| layout.position(0, i / registers, i % registers));
    positions.map(|[row, column]| matrix(row, column)).collect()
}

fn check(client: &Client, instruction: MatrixInstruction) -> anyhow::Result<()> {
    let [m, n, k] = instruction.shape;
    let mut random = fastrand::Rng::with_seed(3);
    // Integers up to 8 are exact in all seven formats.
    let mut matrix = |count| {
        (0..count)
            .map(|_| f32::from(random.i8(-8..=8)))
            .collect::<Vec<_>>()
    };
    let (a, b, c) = (matrix(m * k), matrix(k * n), matrix(m * n));
    let operand = |layout, matrix: &[f32], columns: usize, format| {
        let values = distribute(layout, |row, column| matrix[row * columns + column]);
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
            operand(instruction.a_layout(), &a, k, instruction.formats[0]),
            operand(instruction.b_layout(), &b, n, instruction.formats[1]),
            operand(instruction.accumulator_layout(), &c, n, Format::F32),
            output,
            instruction,
        );
    })?;
    let expected = distribute(instruction.accumulator_layout(), |row, column| {
        c[row * n + column]
            + (0..k)
                .map(|i| a[row * k + i] * b[i * n + column])
                .sum::<f32>()
    });
    for (i, (found, expected)) in found.into_iter().zip(expected).enumerate() {
        let (lane, register) = (
            i / instruction.accumulators(),
            i % instruction.accumulators(),
        );
        ensure!(
            found == expected,
            "{instruction}: lane {lane} has {found} in register {register}, not {expected}"
        );
    }
    Ok(())
}
