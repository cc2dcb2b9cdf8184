//! Seeded expert layers, each under one of the tunings that the ready kernel offers for it.

use std::ops::Range;

use anyhow::{Context, Result};
use cubecl::client::Client;
use fastrand::Rng;
use wavetile::{
    Activation, Axis, EpilogueSpec,
    Format::{self, Bf16, E4m3, F16, F32, U8},
    Output, TensorView,
};
use wavetile_kernels::Gemm;

use super::experts::{Experts, Routing, TOKENS, UNTOUCHED, gated, scaled};
use crate::gemm::tensor::{
    DENSE,
    Order::{Columns, Rows},
    Tensor, positive, signed,
};

const FORMATS: [[Format; 2]; 6] = [
    [Bf16; 2],
    [Bf16; 2],
    [F16; 2],
    [E4m3; 2],
    [Bf16, E4m3],
    [E4m3, Bf16],
];
const ALPHA: f32 = 1.0 / 64.0;

/// Checks a grouped GEMM of random sizes, formats, strides, epilogue and tuning for each seed.
pub fn check_random_groups(client: &Client, seeds: Range<u64>) -> Result<()> {
    seeds.into_iter().try_for_each(|seed| {
        check(client, &mut Rng::with_seed(seed)).with_context(|| format!("seed {seed}"))
    })
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn routing(rng: &mut Rng) -> Routing {
    let mut offsets = vec![rng.i32(0..3)];
    for _ in 0..rng.usize(1..6) {
        offsets.push(offsets[offsets.len() - 1] + pick(rng, &[0, 0, 1, 7, 16, 64, 65, 141]));
    }
    Routing::new(
        offsets[offsets.len() - 1] as usize + rng.usize(1..4),
        &offsets,
    )
}

fn check(client: &Client, rng: &mut Rng) -> Result<()> {
    let (formats, halves) = (pick(rng, &FORMATS), rng.usize(1..=2));
    let is_scaled = formats[1] == E4m3 && rng.bool();
    // With a single group of all the rows, the plain GEMM can run the problem too.
    let is_plain = !is_scaled && rng.usize(..5) == 0;
    let routing = if is_plain {
        Routing::new(141, &[0, 141])
    } else {
        routing(rng)
    };
    let n = match is_scaled && halves == 2 {
        true => pick(rng, &[128, 256]),
        false => pick(rng, &[21, 64, 144, 272]),
    };
    let (k, rows, groups) = (
        pick(rng, &[0, 16, 131, 272, 272, 640]),
        routing.rows,
        routing.groups(),
    );
    let a = (
        formats[0],
        pick(rng, &[DENSE, DENSE, DENSE, Rows(1), Columns(0)]),
    );
    let b = (
        formats[1],
        pick(rng, &[Columns(0), Columns(0), DENSE, DENSE, Columns(3)]),
    );
    let mut experts = Experts::new(
        client,
        routing,
        !is_plain && rng.bool(),
        [halves * n, k],
        [a, b],
    )?;
    if is_scaled {
        experts = experts.block_scaled(client)?;
    }

    let (scatters, order) = (rng.usize(..3) == 0, pick(rng, &[DENSE, DENSE, Columns(0)]));
    let (format, lengths) = if scatters {
        (F32, [TOKENS, n])
    } else {
        (pick(rng, &[Bf16, F32]), [rows, n])
    };
    let d = Tensor::drawn(client, format, &lengths, order, |_| UNTOUCHED)?;
    let bias = Tensor::drawn(client, F32, &[groups, 1, halves * n], DENSE, signed)?;
    let weights = Tensor::drawn(client, F32, &[rows], DENSE, positive)?;
    let output = match scatters {
        true => Output::scatter_add(&d.view, &experts.tokens),
        false => Output::new(&d.view),
    };
    let of_columns = if is_plain {
        bias.view.merge(0)?
    } else {
        bias.view.clone()
    };
    let mut spec = EpilogueSpec::new(output)
        .alpha(ALPHA)
        .bias(Axis::Columns, &of_columns)
        .weighted(&weights.view);
    if halves == 2 {
        spec = spec.gated(Activation::Silu);
    }

    let workspace = TensorView::empty(client, U8, &[4 << 20])?;
    let (tuning, launched) = if is_plain {
        let gemm = Gemm::new(&experts.a.view, &experts.b.view.merge(0)?).with_workspace(&workspace);
        let tuning = pick(rng, &gemm.candidates(client, &spec)?);
        (tuning, gemm.tuned(tuning).launch(client, &spec))
    } else {
        let gemm = experts.gemm.clone().with_workspace(&workspace);
        let mut tuning = pick(rng, &gemm.candidates(client, &spec)?);
        // The candidates without producer waves are never persistent, so make some of them persistent
        // here.
        tuning.schedule.resident = tuning.schedule.resident.or(rng.bool().then_some(1));
        (tuning, gemm.tuned(tuning).launch(client, &spec))
    };
    let element = |group: usize, row: usize, column: usize| {
        let z = |column| {
            scaled(experts.sum(group, row, column), ALPHA.into())
                .plus(bias.values[group * halves * n + column])
        };
        let result = if halves == 2 {
            gated(Activation::Silu, [column, n], z)
        } else {
            z(column)
        };
        scaled(result, weights.values[row])
    };
    let expected = match scatters {
        true => experts.scattered(n, UNTOUCHED, element),
        false => experts.expected(n, element),
    };
    let checked = launched
        .map_err(Into::into)
        .and_then(|()| d.expect_near(client, &expected));
    checked.with_context(|| {
        format!(
            "{} times {} to {} under {tuning}",
            experts.a.view, experts.b.view, d.view
        )
    })
}
