//! Each form of the GEMM's main loop, on a problem that needs its barriers and waits.

use anyhow::{Result, ensure};
use cubecl::client::Client;
use wavetile::{Format::Bf16, Target, Tiling};

use super::{
    products::exact,
    tensor::{
        DENSE,
        Order::{Columns, Rows},
    },
};
use crate::{Case, Outcome, case::case};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(gemm_refills_a_single_stage),
        case!(gemm_refills_two_stages),
        case!(gemm_refills_three_stages),
        case!(gemm_holds_all_of_k_in_its_stages),
        case!(gemm_takes_a_ragged_step_after_whole_ones),
        case!(gemm_is_exact_on_the_tile_of_large_problems),
    ]
}

const SMALL: Tiling = Tiling {
    tile: [64, 64],
    waves: [4, 1],
    depth: 64,
    stages: 2,
};

/// On Hopper this uses `cp.async` and `wgmma`. B is row-major, which makes the epilogue reuse the LDS
/// of the pipeline stages.
fn in_steps(client: &Client, stages: usize, steps: usize) -> Result<Outcome> {
    let tiling = Tiling { stages, ..SMALL };
    let shape = [64, 64, steps * tiling.depth];
    exact(client, &[], shape, [(Bf16, DENSE); 2], Some(tiling))?;
    Ok(Outcome::Passed)
}

fn gemm_refills_a_single_stage(client: &Client) -> Result<Outcome> {
    if Tiling::least_stages(&Target::of(client)?) > 1 {
        let refusal = in_steps(client, 1, 3).err().map(|it| format!("{it:#}"));
        ensure!(refusal.is_some_and(|it| it.contains("at least 2 stages")));
        let reason = "this device copies straight to LDS, which needs two stages";
        return Ok(Outcome::Skipped(reason.into()));
    }
    in_steps(client, 1, 3)
}

/// K ends inside a vector, first with aligned rows and then with misaligned rows.
fn gemm_takes_a_ragged_step_after_whole_ones(client: &Client) -> Result<Outcome> {
    let tiling = Tiling {
        stages: Tiling::least_stages(&Target::of(client)?),
        ..SMALL
    };
    for padding in [5, 0] {
        let operands = [(Bf16, Rows(padding)), (Bf16, Columns(padding))];
        exact(client, &[], [70, 64, 203], operands, Some(tiling))?;
    }
    Ok(Outcome::Passed)
}

fn gemm_refills_two_stages(client: &Client) -> Result<Outcome> {
    in_steps(client, 2, 4)
}

fn gemm_refills_three_stages(client: &Client) -> Result<Outcome> {
    in_steps(client, 3, 5)
}

fn gemm_holds_all_of_k_in_its_stages(client: &Client) -> Result<Outcome> {
    in_steps(client, 2, 2)
}

/// A device chooses this tile only for a problem that is too large to emulate.
fn gemm_is_exact_on_the_tile_of_large_problems(client: &Client) -> Result<Outcome> {
    let tiling = Tiling::new(&Target::of(client)?, [Bf16; 2]);
    let operands = [(Bf16, DENSE), (Bf16, Columns(0))];
    exact(client, &[], [260, 136, 200], operands, Some(tiling))?;
    Ok(Outcome::Passed)
}
