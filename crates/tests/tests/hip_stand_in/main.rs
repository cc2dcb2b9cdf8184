//! Runs the HIP half of `wavetile-attach` against a stand-in for AMD's driver, which checks each call
//! and runs no kernel. A test is named `SCENARIO::CHIP`.
//!
//! A test whose compiler is not installed is skipped, or fails if `WAVETILE_NO_SKIP` is set.

mod caller;
#[allow(dead_code, reason = "only `completion` is used here")]
#[path = "../amd_compile/common.rs"]
mod common;
mod driver;
mod kernels;
mod process;
mod rocm;
mod scenarios;

use std::{env, process::ExitCode};

use libtest_mimic::{Arguments, Trial};
use process::{Machine, SCENARIO};

fn main() -> ExitCode {
    if let Ok(name) = env::var(SCENARIO) {
        // SAFETY: no thread has been started yet.
        unsafe { rocm::connect() };
        let mut all = scenarios::tests().into_iter().chain(scenarios::steps());
        return all.find(|it| it.name == name).unwrap().run_here();
    }
    let mut trials = Vec::new();
    for scenario in scenarios::tests() {
        trials.push(Trial::ignorable_test(scenario.name.clone(), move || {
            let output = Machine::new(scenario.rtc).and_then(|it| it.run(&scenario, &[]));
            common::completion(output.map(drop))
        }));
    }
    for (name, test) in scenarios::tests_that_start_processes() {
        trials.push(Trial::ignorable_test(name, move || {
            common::completion(test())
        }));
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
