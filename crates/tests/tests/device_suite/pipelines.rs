//! The GEMM and the pipeline on emulators with other settings: no tensor copies, or few CUs.

use anyhow::{Result, ensure};
use cubecl::prelude::*;
use libtest_mimic::{Arguments, Trial};
use wavetile::{
    Arch::{Gfx942, Gfx950, Gfx1201, Sm90},
    Barriers,
    Format::{self, Bf16, E4m3, E5m2, F16},
    Lds, Plan, launch, produce,
};
use wavetile_emu::Emulator;
use wavetile_suite::{check_candidates, check_random_groups, gemm_cases};

/// There are few enough CUs that persistent grids loop, and enough that small products use split-K.
const COMPUTE_UNITS: usize = 6;

type Set = fn(Emulator) -> Emulator;

pub fn trials(arguments: &Arguments) -> Vec<Trial> {
    let mut trials = crate::trials![a_kernel_learns_of_its_producers_from_its_lds_alone];
    // The first stands for CubeCL's LLVM back end. On the second, each workgroup takes many tiles.
    let settings: [(&str, Set); 2] = [
        ("without_tensor_copies", |it| it.tensor_copies(false)),
        ("with_two_cus", |it| it.compute_units(2)),
    ];
    for (setting, set) in settings {
        trials.extend(gemm_cases().into_iter().map(|case| {
            let name = format!("emu:sm_90::{setting}::{}", case.name);
            Trial::ignorable_test(name, move || {
                crate::run(&set(Emulator::new(Sm90)).client(), case)
            })
        }));
    }
    let classes = [
        ([Bf16, Bf16], false),
        ([E4m3, E5m2], false),
        ([E4m3, E4m3], true),
        ([Bf16, E4m3], false),
        ([E5m2, F16], false),
    ];
    for (device, arch, has_copies, seeds) in [
        ("emu:sm_90", Sm90, true, 0..12),
        ("emu:sm_90::without_tensor_copies", Sm90, false, 12..15),
        ("emu:gfx942", Gfx942, false, 15..18),
        ("emu:gfx950", Gfx950, false, 18..21),
        ("emu:gfx1201", Gfx1201, false, 21..24),
    ] {
        trials.push(Trial::test(
            format!("{device}::random_grouped_gemms_match_f64"),
            move || {
                let emulator = Emulator::new(arch).tensor_copies(has_copies);
                let client = emulator.compute_units(COMPUTE_UNITS).client();
                Ok(check_random_groups(&client, seeds).map_err(|error| format!("{error:#}"))?)
            },
        ));
        for (seed, (formats @ [a, b], has_scales)) in classes.into_iter().enumerate() {
            let suffix = if has_scales { "_with_block_scales" } else { "" };
            let name = format!("{device}::every_candidate_is_exact_on_{a}_times_{b}{suffix}");
            let trial = Trial::test(name, move || {
                let emulator = Emulator::new(arch).tensor_copies(has_copies);
                let client = emulator.compute_units(COMPUTE_UNITS).client();
                let checked = candidates(&client, formats, has_scales, has_copies, seed as u64);
                Ok(checked.map_err(|error| format!("{error:#}"))?)
            });
            trials.push(crate::slow::only_on_request(trial, arguments));
        }
    }
    trials
}

fn candidates(
    client: &Client,
    formats: [Format; 2],
    has_scales: bool,
    has_copies: bool,
    seed: u64,
) -> Result<()> {
    let checked = check_candidates(client, formats, has_scales, seed)?;
    let schedules = || checked.iter().map(|it| it.schedule);
    ensure!(schedules().any(|it| it.parts > 1), "none splits K");
    let has_clusters = schedules().any(|it| it.cluster != [1, 1]);
    ensure!(has_clusters == has_copies, "clusters: {has_clusters}");
    Ok(())
}

/// After the producer has arrived, each consumer writes the number of consumers.
#[cube(launch, address_type = "dynamic")]
fn count_consumers(_lds: &Lds, counts: &mut [u32]) {
    let barriers = Barriers::new(1usize, 1usize);
    produce(|| barriers.arrive(0));
    barriers.wait(0, 0);
    counts[ABSOLUTE_POS] = CUBE_DIM;
}

fn a_kernel_learns_of_its_producers_from_its_lds_alone() -> Result<()> {
    let client = Emulator::new(Sm90).client();
    let mut plan = Plan::new(&client, [1, 1], 4)?;
    plan.lds_block(16)?;
    let late = plan.with_producers(1, [1, 1]);
    ensure!(late.is_err_and(|it| it.to_string().contains("before making any argument")));

    let mut plan = Plan::new(&client, [1, 1], 4)?.with_producers(1, [1, 1])?;
    let (lds, buffer) = (plan.lds_block(16)?, client.empty(4 * 256));
    plan.grid([2, 1])?;
    // SAFETY: the buffer holds that many words.
    let counts = unsafe { BufferArg::from_raw_parts(buffer.clone(), 256) };
    launch!(plan, count_consumers(lds, counts))?;
    ensure!(u32::from_bytes(&client.read_one(buffer)?) == [128; 256]);
    Ok(())
}
