//! What a case is, and how it ends.

use cubecl::client::Client;

/// One check that runs on any device.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    /// A sentence that says what holds, in snake case.
    pub name: &'static str,
    /// Whether `wavetile check` runs it on an emulator too.
    pub quick: bool,
    /// Whether it takes several seconds on a GPU, so that `wavetile check` starts it early.
    pub slow: bool,
    /// Runs it. An error is a failure.
    pub run: fn(&Client) -> anyhow::Result<Outcome>,
}

/// How a case ended, if it did not fail.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The case ran and passed.
    Passed,
    /// It cannot run on this device, for this reason.
    Skipped(String),
}

/// A [`Case`] that is named after its function.
macro_rules! case {
    ($run:ident) => {
        $crate::Case {
            name: stringify!($run),
            quick: false,
            slow: false,
            run: $run,
        }
    };
    (slow $run:ident) => {
        $crate::Case {
            slow: true,
            ..$crate::case::case!($run)
        }
    };
    (quick $run:ident) => {
        $crate::Case {
            quick: true,
            ..$crate::case::case!($run)
        }
    };
}
pub(crate) use case;
