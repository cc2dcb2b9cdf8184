//! Tiles of four-bit elements: moves between lanes, arithmetic, reductions and variables.

use anyhow::{Context, Result, ensure};
use cubecl::prelude::*;
use wavetile::{
    Axis, Distribution,
    Format::{self, E2m1, F32},
    Origin, Overflow, Plan, Reduction, Route, View, launch,
    quant::Block,
};

use super::{
    share,
    tensors::{Tensor, dense, drawn, odd_pitch, shifted},
};
use crate::{
    Case, Outcome,
    case::case,
    redistribution::check_moves_of,
    reference::{decode_exact, encode_exact},
    windows::harness::expect,
};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(a_four_bit_tile_reaches_any_distribution),
        case!(any_slices_of_a_four_bit_tile_join_again),
        case!(four_bit_tiles_compute_reduce_and_broadcast),
        case!(a_four_bit_tile_is_a_variable_in_a_loop),
    ]
}

fn a_four_bit_tile_reaches_any_distribution(client: &Client) -> Result<Outcome> {
    let routes = check_moves_of(client, &[E2m1], 0..8, false)?;
    for route in [Route::Registers, Route::Shuffles, Route::Lds] {
        ensure!(routes.contains(&route), "no pair took {route:?}");
    }
    Ok(Outcome::Passed)
}

fn any_slices_of_a_four_bit_tile_join_again(client: &Client) -> Result<Outcome> {
    check_moves_of(client, &[E2m1], share(client, 0..12)?, true)?;
    Ok(Outcome::Passed)
}

/// Each row has a weight `w` and a `least` element, and each column has a `total`.
#[cube(launch, address_type = "dynamic")]
fn compute(
    input: &View,
    weights: &View,
    wide: &mut View,
    narrow: &mut View,
    #[comptime] held: Distribution,
) {
    let x = input.first_window(held).load();
    let w = weights
        .block_window(held, &Origin::at(0, 0), Block::Row)
        .load();
    let least = x.reduce(Axis::Columns, Reduction::Min);
    let total = x.reduce(Axis::Rows, Reduction::Sum);
    wide.first_window(held).store(&(&x * &w - &least + total));
    let chosen = x.less(&w).select(w.broadcast(held), least + 1);
    narrow.first_window(held).store(&chosen);
}

fn four_bit_tiles_compute_reduce_and_broadcast(client: &Client) -> Result<Outcome> {
    let lengths @ [rows, columns] = [13, 11];
    for (format, run) in share(client, Format::PACKED.into_iter().zip([8, 1, 4]))? {
        let (source, x) = drawn(client, shifted(format, &lengths), 1)?;
        let (weights, w) = drawn(client, shifted(format, &[rows, 1]), 2)?;
        let wide = Tensor::new(client, dense(F32, &lengths), &[])?;
        let narrow = Tensor::new(client, odd_pitch(format, &lengths), &[])?;
        let mut plan = Plan::new(client, [16, 64], 2)?;
        let (input, weights) = (plan.input(&source.view)?, plan.input(&weights.view)?);
        let weights = weights.per_block(Block::Row);
        let outputs = (plan.output(&wide.view)?, plan.output(&narrow.view)?);
        plan.grid(lengths)?;
        launch!(
            plan,
            compute(input, weights, outputs.0, outputs.1, plan.raked(run)?)
        )?;

        let [x, w] = [x, w].map(|codes| decode_exact(&codes, format));
        let least = |row: usize| {
            x[row * columns..][..columns]
                .iter()
                .fold(f64::MAX, |a, b| b.min(a))
        };
        let (mut sums, mut chosen) = (Vec::new(), Vec::new());
        for (n, &value) in x.iter().enumerate() {
            let (weight, least) = (w[n / columns], least(n / columns));
            let total: f64 = x[n % columns..].iter().step_by(columns).sum();
            sums.push((value * weight - least + total) as f32);
            chosen.push(if value < weight { weight } else { least + 1.0 });
        }
        expect(&wide.values()?, &sums).context(format)?;
        narrow.expect(&encode_exact(&chosen, format, Overflow::Saturate))?;
    }
    Ok(Outcome::Passed)
}

/// Stores each tile of rows one step late, except that tile 2 is left out and tile 1 is repeated.
#[cube(launch, address_type = "dynamic")]
fn delay(input: &View, output: &mut View, #[comptime] held: Distribution) {
    let (mut source, mut target) = (input.first_window(held), output.first_window(held));
    let mut kept = source.load();
    for step in 0..target.steps(Axis::Rows) {
        target.store(&kept);
        if step != 2 {
            kept = source.load();
        }
        source.step(1, 0);
        target.step(1, 0);
    }
}

fn a_four_bit_tile_is_a_variable_in_a_loop(client: &Client) -> Result<Outcome> {
    let (lengths, size) = ([5 * 8, 45], 8 * 45);
    for (format, run) in share(client, Format::PACKED.into_iter().zip([3, 1, 6]))? {
        let (source, elements) = drawn(client, shifted(format, &lengths), 3)?;
        let target = Tensor::new(client, odd_pitch(format, &lengths), &[])?;
        let mut plan = Plan::new(client, [8, 48], 2)?;
        let (input, output) = (plan.input(&source.view)?, plan.output(&target.view)?);
        plan.grid([1, 1])?;
        launch!(plan, delay(input, output, plan.raked(run)?))?;
        target.expect(
            &[0, 0, 1, 1, 3]
                .map(|tile| &elements[tile * size..][..size])
                .concat(),
        )?;
    }
    Ok(Outcome::Passed)
}
