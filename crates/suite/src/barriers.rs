//! A reduction that reuses its LDS in a loop, and so needs every one of its barriers.

use anyhow::{Result, ensure};
use cubecl::prelude::*;
use wavetile::{
    Axis, Distribution, Format::F32, Origin, Plan, Reduction, TensorView, View, launch,
};

use crate::{Case, Outcome, case::case};

const SIDE: usize = 32;
const STEPS: usize = 16;

pub(crate) fn cases() -> Vec<Case> {
    vec![case!(quick a_reduction_across_waves_repeats_in_a_loop)]
}

/// Row `step` of the output is the column sums of tile `step` of the input.
#[cube(launch, address_type = "dynamic")]
fn sum_each_tile(input: &View, output: &mut View, #[comptime] held: Distribution) {
    for step in 0..output.length(Axis::Rows) {
        let tile = input.window(held, &Origin::at(step * SIDE, 0)).load();
        let sums = tile.reduce(Axis::Rows, Reduction::Sum);
        output
            .window(sums.distribution(), &Origin::at(step, 0))
            .store(&sums);
    }
}

fn a_reduction_across_waves_repeats_in_a_loop(client: &Client) -> Result<Outcome> {
    let mut rng = fastrand::Rng::with_seed(4);
    let values = Vec::from_iter((0..STEPS * SIDE * SIDE).map(|_| f32::from(rng.i8(..))));
    let source = client.create_from_slice(f32::as_bytes(&values));
    let target = client.empty(4 * STEPS * SIDE);
    let mut plan = Plan::new(client, [SIDE; 2], 4)?;
    let input = plan.input(&TensorView::dense(&source, F32, &[STEPS * SIDE, SIDE])?)?;
    let output = plan.output(&TensorView::dense(&target, F32, &[STEPS, SIDE])?)?;
    plan.grid([1, 1])?;
    launch!(plan, sum_each_tile(input, output, plan.raked(4)?))?;

    for (at, &found) in f32::from_bytes(&client.read_one(target)?)
        .iter()
        .enumerate()
    {
        let tile = &values[at / SIDE * SIDE * SIDE..][..SIDE * SIDE];
        let expected: f32 = tile[at % SIDE..].iter().step_by(SIDE).sum();
        ensure!(found == expected, "sum {at} is {found}, not {expected}");
    }
    Ok(Outcome::Passed)
}
