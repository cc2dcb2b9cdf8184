//! The GEMM's candidate tunings on small random problems. They compile too many kernels to be a case
//! of the suite.

use std::collections::HashSet;

use anyhow::Result;
use cubecl::client::Client;
use fastrand::Rng;
use wavetile::{EpilogueSpec, Format, Output, TensorView};
use wavetile_kernels::Tuning;

use super::problem::Problem;
use crate::gemm::tensor::{
    Order::{self, Columns, Rows},
    Tensor,
};

/// The search ends after this many problems in a row with no new candidate.
const PATIENCE: usize = 12;

/// Checks one candidate on each of a series of random problems, with A and B in `formats`. It stops
/// when no new tiling or schedule has appeared for a while, and returns the tunings that it checked.
pub fn check_candidates(
    client: &Client,
    formats: [Format; 2],
    has_block_scales: bool,
    seed: u64,
) -> Result<Vec<Tuning>> {
    let mut rng = Rng::with_seed(seed);
    let workspace = TensorView::empty(client, Format::U8, &[1 << 24])?;
    let (mut tilings, mut schedules) = (HashSet::new(), HashSet::new());
    let (mut checked, mut idle) = (Vec::new(), 0);
    while idle < PATIENCE {
        let shape @ [m, n, k] = [300, 300, 600].map(|most| {
            let most = most >> rng.u32(0..3);
            rng.usize(1..=most)
                .next_multiple_of([1, 1, 16, 64][rng.usize(..4)])
        });
        let operands = [(0, [m, k]), (1, [k, n])]
            .map(|(side, matrix)| (formats[side], order(&mut rng, matrix)));
        let batches = [(); 2].map(|()| [&[2][..], &[], &[], &[], &[], &[]][rng.usize(..6)]);
        let mut problem = Problem::batched(client, batches, shape, operands)?;
        if has_block_scales {
            let orders = [(); 2].map(|()| [Rows(0), Columns(0)][rng.usize(..2)]);
            problem = problem.block_scaled(client, orders)?;
        }
        let format = [Format::F32, Format::Bf16, Format::E4m3][rng.usize(..3)];
        let result = (format, order(&mut rng, [m, n]));
        let d = Tensor::output(client, format, &problem.lengths, result.1)?;
        let gemm = problem.gemm.clone().with_workspace(&workspace);
        let mut candidates = gemm.candidates(client, &EpilogueSpec::new(Output::new(&d.view)))?;
        rng.shuffle(&mut candidates);

        let kind = |it: &Tuning| (it.schedule.cluster, it.schedule.parts > 1, it.repacks);
        let news = |it: &Tuning| {
            usize::from(!tilings.contains(&it.tiling)) + usize::from(!schedules.contains(&kind(it)))
        };
        idle += 1;
        if let Some(tuning) = candidates
            .into_iter()
            .filter(|it| news(it) > 0)
            .max_by_key(news)
        {
            problem.check_tuned(client, tuning, result)?;
            tilings.insert(tuning.tiling);
            schedules.insert(kind(&tuning));
            checked.push(tuning);
            idle = 0;
        }
    }
    Ok(checked)
}

/// Row-major or column-major at random, usually with padding that aligns the rows or columns.
fn order(rng: &mut Rng, [rows, columns]: [usize; 2]) -> Order {
    let alignment = [1, 16, 16, 16, 128][rng.usize(..5)];
    let padding = |length: usize| length.next_multiple_of(alignment) - length;
    match rng.bool() {
        true => Rows(padding(columns)),
        false => Columns(padding(rows)),
    }
}
