//! Keeps slow trials out of a plain `cargo test`.

use libtest_mimic::{Arguments, Completion, Trial};

/// Makes `trial` run only with `--ignored`, `--include-ignored` or a filter that matches its name.
pub fn only_on_request(trial: Trial, arguments: &Arguments) -> Trial {
    if arguments.ignored || arguments.include_ignored || arguments.filter.is_some() {
        // `--ignored` selects the trials that have this flag.
        return trial.with_ignored_flag(arguments.ignored);
    }
    // libtest-mimic prints no reason for a trial that has the flag, so this one skips itself.
    let reason = "slow; to run it, give this test target a filter or --include-ignored";
    Trial::ignorable_test(trial.name(), move || Ok(Completion::ignored_with(reason)))
}
