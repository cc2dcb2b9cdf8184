//! Runs the suite on an emulator of each family and on each GPU, and its
//! instruction cases on the other chips. A test is named `DEVICE::CASE`. It also has the tests that
//! need both an emulator's settings and the library's kernels.
//!
//! A plain `cargo test` runs the suite only on the GPUs and on [`DEFAULT_CHIPS`].

mod attention;
mod barriers;
mod chiplets;
mod chips;
mod direct_loads;
mod indexed;
mod permutations;
mod pipelines;
mod races;
#[path = "../support/slow.rs"]
mod slow;
mod transforms;

use cubecl::{client::Client, future::block_on};
use libtest_mimic::{Arguments, Completion, Failed, Trial};
use wavetile::Arch;
use wavetile_suite::{
    Case, Device, Outcome, cases, instruction_cases, redistribution::check_random_moves,
};

/// Trials that are named after their functions, each of which returns an `anyhow::Result<()>`.
macro_rules! trials {
    ($($test:ident),* $(,)?) => {
        vec![$(libtest_mimic::Trial::test(concat!("emu::", stringify!($test)), || {
            Ok($test().map_err(|error| format!("{error:#}"))?)
        })),*]
    };
}
use trials;

/// The emulated chips of a plain `cargo test`. They cover both wave sizes and both vendors.
const DEFAULT_CHIPS: [Arch; 3] = [Arch::Gfx942, Arch::Gfx1201, Arch::Sm90];

fn main() -> std::process::ExitCode {
    let mut arguments = Arguments::from_args();
    let emulators = Arch::ALL.map(Device::Emulator);
    let mut trials = Vec::new();
    for device in emulators.into_iter().chain(Device::gpus()) {
        for case in cases_for(device) {
            let name = format!("{device}::{}", case.name);
            let trial = Trial::ignorable_test(name, move || match device.open() {
                Err(error) if Device::lacks_software(&error) => {
                    Ok(Completion::ignored_with(format!("{error:#}")))
                }
                client => run(&client?, case),
            });
            trials.push(match device {
                Device::Emulator(arch) if !DEFAULT_CHIPS.contains(&arch) => {
                    slow::only_on_request(trial, &arguments)
                }
                _ => trial,
            });
        }
    }
    trials.extend(attention::trials());
    trials.extend(barriers::trials());
    trials.extend(chiplets::trials());
    trials.extend(chips::trials());
    trials.extend(direct_loads::trials());
    trials.extend(indexed::trials());
    trials.extend(permutations::trials());
    trials.extend(pipelines::trials(&arguments));
    trials.extend(races::trials());
    trials.extend(transforms::trials());
    trials.extend(trials![
        many_random_tiles_are_redistributed_sliced_and_joined
    ]);
    if !Device::gpus().is_empty() {
        // Cases on one GPU would share its memory, and on CubeCL's runtimes each other's errors.
        arguments.test_threads.get_or_insert(1);
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}

/// The suite has only a few of these, since CI also compiles each of its kernels for AMD.
fn many_random_tiles_are_redistributed_sliced_and_joined() -> anyhow::Result<()> {
    for device in Device::BOTH_WAVE_SIZES {
        check_random_moves(&device.open()?, 100..260, false)?;
        check_random_moves(&device.open()?, 100..130, true)?;
    }
    Ok(())
}

fn cases_for(device: Device) -> Vec<Case> {
    match device {
        Device::Emulator(arch) if arch != arch.family().example() => instruction_cases(),
        _ => cases(),
    }
}

fn run(client: &Client, case: Case) -> Result<Completion, Failed> {
    let outcome = (case.run)(client).map_err(|error| format!("{error:#}"))?;
    // A launch whose output the case never read may have failed too.
    block_on(client.sync())?;
    Ok(match outcome {
        Outcome::Passed => Completion::Completed,
        Outcome::Skipped(reason) => Completion::ignored_with(reason),
    })
}
