//! Each form of the GEMM's main loop, on a problem that needs its barriers and waits.

use anyhow::Result;
use cubecl::client::Client;
use wavetile::Format::Bf16;
use wavetile_kernels::GemmTiling;

use super::{
    products::exact,
    tensor::{DENSE, Order::Columns},
};
use crate::{Case, Outcome, case::case};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(gemm_refills_two_stages),
        case!(gemm_refills_three_stages),
        case!(gemm_holds_all_of_k_in_its_stages),
        case!(gemm_is_exact_on_the_tile_of_large_problems),
    ]
}

/// On Hopper it takes `cp.async` and `wgmma`. B's rows make the epilogue reuse the stages' LDS.
fn in_steps(client: &Client, stages: usize, steps: usize) -> Result<Outcome> {
    let tiling = GemmTiling {
        tile: [64, 64],
        waves: [4, 1],
        depth: 64,
        stages,
    };
    let shape = [64, 64, steps * tiling.depth];
    exact(client, &[], shape, [(Bf16, DENSE); 2], Some(tiling))?;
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
    let tiling = GemmTiling {
        tile: [128, 128],
        waves: [2, 2],
        depth: 32,
        stages: 2,
    };
    let operands = [(Bf16, DENSE), (Bf16, Columns(0))];
    exact(client, &[], [130, 136, 72], operands, Some(tiling))?;
    Ok(Outcome::Passed)
}
