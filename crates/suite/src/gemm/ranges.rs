//! An epilogue whose row range and output matrix are chosen on the device.

use anyhow::Result;
use cubecl::prelude::*;
use wavetile::{
    Axis, Distribution, Epilogue, EpilogueSpec, Format, Lds, Origin, Output, Plan, Product,
    TensorView, View, launch,
    quant::{Block, QuantizedTensor, Recipe, Scheme},
};

use crate::{
    Case, Outcome,
    case::case,
    windows::harness::{UNWRITTEN, expect, refused},
};

const LENGTHS: [usize; 3] = [2, 50, 64];
const TILE: [usize; 2] = [32, 64];
/// The matrix, the first row and the end of each group. Only the first three have any rows.
const GROUPS: [[i32; 3]; 6] = [
    [0, 3, 5],
    [1, 5, 41],
    [0, 45, 99],
    [0, 9, 9],
    [-1, 10, 20],
    [1, -4, 3],
];

pub(super) fn cases() -> Vec<Case> {
    vec![case!(
        epilogue_keeps_to_ranges_and_matrices_that_the_device_chooses
    )]
}

/// Each group's accumulators are the first rows of `sums`.
#[cube(launch, address_type = "dynamic")]
fn store_groups(
    sums: &View,
    groups: &View,
    lds: &Lds,
    epilogue: &mut Epilogue,
    #[comptime] held: Distribution,
) {
    for group in 0..groups.length(Axis::Rows) {
        let matrix = groups.load_index(&Origin::at(group, 0));
        let start = groups.load_index(&Origin::at(group, 1));
        let mut own = epilogue.slice(Axis::Rows, start, groups.load_index(&Origin::at(group, 2)));
        for step in 0..sums.first_window(held).steps(Axis::Rows) {
            let origin = Origin::at(step * comptime!(TILE[0]), 0);
            own.store(
                &sums.window(held, &origin).load(),
                &origin.in_batch(matrix),
                lds,
            );
        }
    }
}

fn epilogue_keeps_to_ranges_and_matrices_that_the_device_chooses(
    client: &Client,
) -> Result<Outcome> {
    let [_, rows, columns] = LENGTHS;
    let tensor = |lengths: &[usize], value: &dyn Fn(usize) -> f32| {
        let values = Vec::from_iter((0..lengths.iter().product()).map(value));
        TensorView::from_slice(client, &values, lengths)
    };
    // The sums grow from row to row, so a sum from beyond a group's end would raise the amax.
    let sums = tensor(&[64, columns], &|at| at as f32)?;
    let (c, amax) = (
        tensor(&LENGTHS, &|at| (at % 7) as f32)?,
        tensor(&[1], &|_| UNWRITTEN)?,
    );
    let (d, bias) = (
        tensor(&LENGTHS, &|_| UNWRITTEN)?,
        tensor(&[rows], &|row| row as f32)?,
    );
    let groups = TensorView::from_slice(client, GROUPS.as_flattened(), &[GROUPS.len(), 3])?;
    let run = |block: Block| {
        let scheme = Scheme::new(Format::E4m3, block, Recipe::DEFAULT)?;
        let scales = tensor(&block.scale_lengths(&LENGTHS), &|_| UNWRITTEN)?;
        let codes = TensorView::empty(client, Format::E4m3, &LENGTHS)?;
        let spec = EpilogueSpec::new(Output::new(&d))
            .also(Output::quantized(&QuantizedTensor::new(
                &codes, &scales, scheme,
            )?))
            .beta(2.0, &c)
            .bias(Axis::Rows, &bias)
            .amax(&amax);
        let mut plan = Plan::new(client, TILE, 4)?;
        let held = Product::new(&plan, [2, 2], [Format::F16; 2])?.accumulators();
        let (sums, groups, lds) = (
            plan.input(&sums)?,
            plan.input(&groups)?,
            plan.lds_block(8192)?,
        );
        let (epilogue, _) = (plan.epilogue(&spec)?, plan.grid([1, 1])?);
        launch!(plan, store_groups(sums, groups, lds, epilogue, held))?;
        scales.to_vec::<f32>(client)
    };
    let scales = run(Block::Of(1, 64))?;

    let mut expected = vec![UNWRITTEN; LENGTHS.iter().product()];
    for [matrix, start, end] in GROUPS[..3]
        .iter()
        .map(|it| it.map(|number| number as usize))
    {
        for at in start * columns..end.min(rows) * columns {
            let whole = matrix * rows * columns + at;
            expected[whole] = (at - start * columns + 2 * (whole % 7) + at / columns) as f32;
        }
    }
    let greatest = |values: &[f32]| values.iter().copied().fold(UNWRITTEN, f32::max);
    let scale = |row| {
        if greatest(row) < 0.0 {
            UNWRITTEN
        } else {
            greatest(row) / 448.0
        }
    };
    expect(&d.to_vec(client)?, &expected)?;
    expect(
        &scales,
        &Vec::from_iter(expected.chunks(columns).map(scale)),
    )?;
    expect(&amax.to_vec(client)?, &[greatest(&expected)])?;
    refused(run(Block::Of(2, 64)), "may start inside a block of 2 rows")?;
    Ok(Outcome::Passed)
}
