//! Exchanges between lanes, and the reductions that are made of them.

use anyhow::{Result, ensure};
use cubecl::prelude::*;
use wavetile::{
    Axis, Digit, Distribution, Family, Format, Plan, Reduction, Target, TensorView, View, isa,
    launch,
};

use super::harness::{random_words, results, single, upload};
use crate::{Case, Outcome, case::case};

const THREADS: usize = 128;

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(quick an_exchange_of_lanes_gives_the_partners_word_for_every_mask),
        case!(an_exchange_of_lanes_needs_only_the_partner_to_be_active),
        case!(quick a_reduction_across_any_lanes_has_the_bits_of_a_pairwise_one),
    ]
}

/// Exchanges by every mask. If `is_sparse`, only the first lane and its partner take part in each.
#[cube(launch)]
fn exchange(
    input: &[u32],
    output: &mut [u32],
    #[comptime] lanes: usize,
    #[comptime] is_sparse: bool,
) {
    #[unroll]
    for mask in 0..lanes {
        let mut word = input[ABSOLUTE_POS];
        if comptime!(!is_sparse) || UNIT_POS_PLANE == 0 || UNIT_POS_PLANE == mask as u32 {
            word = isa::exchange_lanes(word, mask);
        }
        output[mask * THREADS + ABSOLUTE_POS] = word;
    }
}

fn check_exchanges(client: &Client, is_sparse: bool) -> Result<Outcome> {
    let (lanes, input) = (Target::of(client)?.wave_size, random_words(THREADS));
    let found: Vec<u32> = results(client, lanes * THREADS, |output| {
        let (size, input) = (CubeDim::new_1d(THREADS as u32), upload(client, &input));
        exchange::launch(client, single(), size, input, output, lanes, is_sparse);
    })?;
    for (index, found) in found.into_iter().enumerate() {
        let (mask, thread) = (index / THREADS, index % THREADS);
        let takes_part = !is_sparse || [0, mask].contains(&(thread % lanes));
        let expected = input[if takes_part { thread ^ mask } else { thread }];
        ensure!(
            found == expected,
            "with the mask {mask}, thread {thread} got {found:#x}, not {expected:#x}"
        );
    }
    Ok(Outcome::Passed)
}

fn an_exchange_of_lanes_gives_the_partners_word_for_every_mask(client: &Client) -> Result<Outcome> {
    check_exchanges(client, false)
}

fn an_exchange_of_lanes_needs_only_the_partner_to_be_active(client: &Client) -> Result<Outcome> {
    if !Target::of(client)?.family().is_some_and(Family::is_amd) {
        let reason = "only AMD's waves are sure to run the lanes of a branch together";
        return Ok(Outcome::Skipped(reason.into()));
    }
    check_exchanges(client, true)
}

const REDUCTIONS: [Reduction; 2] = [Reduction::Sum, Reduction::Max];

/// Each lane holds one element of a matrix, and stores the result that it has for its row or column.
#[cube(launch, address_type = "dynamic")]
fn reduce(input: &View, output: &mut View, #[comptime] held: Distribution) {
    let tile = input.first_window(held).load();
    #[unroll]
    for form in 0..4usize {
        let reduced = tile.reduce(
            comptime!(Axis::BOTH[form / 2]),
            comptime!(REDUCTIONS[form % 2]),
        );
        let origin = wavetile::Origin::at(comptime!(form * held.shape()[0]), 0);
        output.window(held, &origin).store(&reduced.broadcast(held));
    }
}

/// Combines neighbours first, then neighbouring pairs, and so on. The maximum of two zeros is the
/// second one. With `orders_zeros` it is +0 if either is, as in NVIDIA's instruction.
fn pairwise(values: &[f32], reduction: Reduction, orders_zeros: bool) -> f32 {
    if let [only] = values {
        return *only;
    }
    let (low, high) = values.split_at(values.len() / 2);
    match [low, high].map(|half| pairwise(half, reduction, orders_zeros)) {
        [low, high] if reduction == Reduction::Sum => low + high,
        [low, high] if low > high || orders_zeros && low.total_cmp(&high).is_gt() => low,
        [_, high] => high,
    }
}

fn a_reduction_across_any_lanes_has_the_bits_of_a_pairwise_one(client: &Client) -> Result<Outcome> {
    let target = Target::of(client)?;
    let (lanes, is_nvidia) = (
        target.wave_size,
        target.family().is_some_and(|it| !it.is_amd()),
    );
    let mut random = fastrand::Rng::with_seed(7);
    for columns in [lanes, lanes / 2, 8, 2] {
        let rows = lanes / columns;
        // The sums round differently in any other order. The maxima are zeros of either sign.
        let value = |_| [0.0, -0.0, -random.f32(), -1e3 * random.f32()][random.usize(..4)];
        let values = Vec::from_iter((0..lanes).map(value));
        let held = Distribution::new(
            &[],
            &[Digit::columns(columns, 1), Digit::rows(rows, 1)],
            &[],
        )?;
        let input = TensorView::from_slice(client, &values, &[rows, columns])?;
        let results = TensorView::empty(client, Format::F32, &[4 * rows, columns])?;
        let mut plan = Plan::new(client, [4 * rows, columns], 1)?;
        let (input, output) = (plan.input(&input)?, plan.output(&results)?);
        plan.grid([1, 1])?;
        launch!(plan, reduce(input, output, held))?;
        for (index, found) in results.to_vec::<f32>(client)?.into_iter().enumerate() {
            let (form, lane) = (index / lanes, index % lanes);
            let (axis, reduction) = (Axis::BOTH[form / 2], REDUCTIONS[form % 2]);
            let (first, step, count) = match axis {
                Axis::Rows => (lane % columns, columns, rows),
                Axis::Columns => (lane - lane % columns, 1, columns),
            };
            let members = Vec::from_iter((0..count).map(|i| values[first + i * step]));
            let expected = pairwise(&members, reduction, is_nvidia);
            // The sign of a zero is guaranteed only in the first lane, which is the lane that stores
            // the result.
            ensure!(
                found == expected && (lane != first || found.to_bits() == expected.to_bits()),
                "{reduction:?} of {count} {axis}: lane {lane} has {found:?}, not {expected:?}"
            );
        }
    }
    Ok(Outcome::Passed)
}
