//! Calls and launches that must fail with an error that gives the numbers, and leave the output
//! unchanged.

use anyhow::{Result, ensure};
use cubecl::prelude::*;
use wavetile::{
    Descriptor, Distribution, EpilogueSpec,
    Format::{Bf16, E4m3, F32},
    Output, Overflow, Plan, Target, TensorView, View, Workgroup,
};
use wavetile_kernels::{Gemm, GemmTiling, convert};

use super::harness::refused;
use crate::{Case, Outcome, case::case};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(quick a_launch_that_is_not_the_plans_fails_with_the_numbers),
        case!(bad_views_are_refused_before_anything_is_written),
        case!(a_gemm_with_no_lds_left_for_its_amax_is_refused),
        case!(a_reduction_across_waves_counts_its_lds),
        case!(lds_is_counted_in_all_against_the_devices_limit),
    ]
}

#[cube(launch, address_type = "dynamic")]
pub(super) fn copy_tile(input: &View, output: &mut View, #[comptime] held: Distribution) {
    output
        .first_window(held)
        .store(&input.first_window(held).load());
}

fn a_launch_that_is_not_the_plans_fails_with_the_numbers(client: &Client) -> Result<Outcome> {
    let wave = Target::of(client)?.wave_size;
    let other = Workgroup {
        wave_size: if wave == 32 { 64 } else { 32 },
        waves: 8,
    };
    let (threads, narrow) = (8 * wave, AddressType::U32);
    for (launched, addresses, workgroup, cause) in [
        (
            2 * threads,
            narrow,
            None,
            format!(
                "planned for {threads} threads (8 waves of {wave}), but launched with {}",
                2 * threads
            ),
        ),
        (
            threads,
            AddressType::U64,
            None,
            "planned for 32-bit addresses, but launched with 64-bit".into(),
        ),
        (
            threads,
            narrow,
            Some(other),
            format!(
                "planned for waves of {} lanes, but the device's have {wave}",
                other.wave_size
            ),
        ),
    ] {
        let [source, target] = [1, 2].map(|byte| client.create_from_slice(&[byte; 4096]));
        let mut plan = Plan::new(client, [64, 64], 8)?;
        let input = plan.input(&TensorView::dense(&source, E4m3, &[64, 64])?)?;
        let output = plan.output(&TensorView::dense(&target, E4m3, &[64, 64])?)?;
        let held = Distribution::raked(workgroup.unwrap_or(plan.workgroup()), plan.tile(), 8)?;
        copy_tile::launch(
            client,
            CubeCount::new_single(),
            CubeDim::new_1d(launched as u32),
            addresses,
            input,
            output,
            held,
        );
        refused(client.read_one(target), &cause)?;
    }
    Ok(Outcome::Passed)
}

fn bad_views_are_refused_before_anything_is_written(client: &Client) -> Result<Outcome> {
    let handle = client.create_from_slice(&[7; 128]);
    let (square, line) = (
        TensorView::dense(&handle, Bf16, &[8, 8])?,
        TensorView::dense(&handle, Bf16, &[64])?,
    );
    let apart = TensorView::dense(&client.create_from_slice(&[1; 128]), Bf16, &[8, 8])?;
    let convert = |source: &TensorView, destination: &TensorView| {
        convert(client, source, destination, Overflow::Saturate)
    };

    refused(
        TensorView::dense(&handle, Bf16, &[8, 9]),
        "needs 144 bytes, but its buffer has 128",
    )?;
    refused(
        TensorView::dense(&handle.clone().offset_start(1), Bf16, &[64]),
        "its buffer has 127",
    )?;
    refused(convert(&square.transpose()?, &square), "overlaps")?;
    refused(
        convert(&line.slice(0, 0..40)?, &line.slice(0, 24..64)?),
        "overlaps",
    )?;
    refused(convert(&line, &line.with_format(E4m3)?), "overlaps")?;
    refused(
        convert(
            &apart,
            &square.with_descriptor(Descriptor::new(&[8, 8], &[4, 1])?)?,
        ),
        "two elements in one place",
    )?;
    refused(
        convert(&apart, &line),
        "has the lengths [64], but needs [8, 8]",
    )?;
    ensure!(
        client.read_one(handle)?[..] == [7; 128],
        "a refused call wrote to its output"
    );
    Ok(Outcome::Passed)
}

fn lds_is_counted_in_all_against_the_devices_limit(client: &Client) -> Result<Outcome> {
    let mut plan = Plan::new(client, [1, 1], 1)?;
    let limit = wavetile::Target::of(client)?.lds_limit;
    plan.lds_block(49152)?;
    if limit < 81920 {
        refused(
            plan.lds_block(32768),
            &format!("49152 + 32768 = 81920 bytes of LDS are more than the device's {limit}"),
        )?;
    } else {
        plan.lds_block(32768)?;
        refused(
            plan.lds_block(limit - 81919),
            &format!("= {} bytes of LDS", limit + 1),
        )?;
    }
    Ok(Outcome::Passed)
}

fn a_reduction_across_waves_counts_its_lds(client: &Client) -> Result<Outcome> {
    let mut plan = Plan::new(client, [128, 128], 8)?;
    let (held, limit) = (plan.raked(4)?, plan.target().lds_limit);
    // A row lies in one wave, but each of the 8 waves has a part of all 128 columns.
    plan.reserve_reduction(&held, [1, 128])?;
    plan.reserve_reduction(&held, [128, 1])?;
    ensure!(
        plan.lds_bytes() == 8 * 128 * 4,
        "it counted {} bytes",
        plan.lds_bytes()
    );
    plan.lds_block(limit - plan.lds_bytes())?;
    // Reductions share their LDS, so only a larger one needs more.
    plan.reserve_reduction(&held, [128, 1])?;
    let held = wavetile::Distribution::raked(plan.workgroup(), [128, 256], 8)?;
    refused(
        plan.reserve_reduction(&held, [128, 1]),
        &format!("{} + 8192", limit - 4096),
    )?;
    Ok(Outcome::Passed)
}

fn a_gemm_with_no_lds_left_for_its_amax_is_refused(client: &Client) -> Result<Outcome> {
    // A stage holds 128 x 64 elements of each operand.
    let (limit, stage) = (Target::of(client)?.lds_limit, 2 * 128 * 64 * Bf16.bytes());
    if !limit.is_multiple_of(stage) {
        return Ok(Outcome::Skipped(format!(
            "stages cannot fill {limit} bytes of LDS"
        )));
    }
    let [operand, result, amax] =
        [0x3f, 7, 7].map(|byte| client.create_from_slice(&[byte; 1 << 15]));
    let operand = TensorView::dense(&operand, Bf16, &[128, 128])?;
    let spec = EpilogueSpec::new(Output::new(&TensorView::dense(&result, Bf16, &[128, 128])?));
    let spec = spec.amax(&TensorView::dense(&amax, F32, &[1])?);
    let tiling = GemmTiling {
        tile: [128, 128],
        waves: [2, 2],
        depth: 64,
        stages: limit / stage,
    };
    let gemm = Gemm::new(&operand, &operand.transpose()?).tiled(tiling);
    refused(gemm.launch(client, &spec), &format!("{limit} + 16 = "))?;
    for output in [result, amax] {
        ensure!(
            client.read_one(output)?[..] == [7; 1 << 15],
            "a refused call wrote to its output"
        );
    }
    Ok(Outcome::Passed)
}
