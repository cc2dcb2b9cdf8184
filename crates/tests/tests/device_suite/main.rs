//! Runs the suite on both wave sizes, on every emulated architecture's own instructions, and on
//! each GPU that the build can drive. A test is named `DEVICE::CASE`.

use cubecl::{client::Client, future::block_on};
use libtest_mimic::{Arguments, Completion, Failed, Trial};
use wavetile::Arch;
use wavetile_suite::{Case, Device, Outcome, cases, instruction_cases};

fn main() -> std::process::ExitCode {
    let emulators = Arch::ALL.map(Device::Emulator);
    let mut trials = Vec::new();
    for device in emulators.into_iter().chain(Device::gpus()) {
        let in_full = Device::BOTH_WAVE_SIZES.contains(&device) || !emulators.contains(&device);
        for case in if in_full {
            cases()
        } else {
            instruction_cases()
        } {
            let name = format!("{device}::{}", case.name);
            trials.push(Trial::ignorable_test(name, move || run(device, case)));
        }
    }
    let mut arguments = Arguments::from_args();
    if !Device::gpus().is_empty() {
        // Cases on one GPU would share its memory and each other's errors.
        arguments.test_threads.get_or_insert(1);
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}

fn run(device: Device, case: Case) -> Result<Completion, Failed> {
    let client: Client = device.open()?;
    let outcome = (case.run)(&client).map_err(|error| format!("{error:#}"))?;
    // A launch whose output the case never read may have failed too.
    block_on(client.sync())?;
    Ok(match outcome {
        Outcome::Passed => Completion::Completed,
        Outcome::Skipped(reason) => Completion::ignored_with(reason),
    })
}
