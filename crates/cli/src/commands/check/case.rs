//! Runs one case of the suite.

use std::{
    fmt,
    time::{Duration, Instant},
};

use anyhow::Result;
use cubecl::client::Client;
use serde::{Deserialize, Serialize};
use wavetile_suite::{Case, Outcome};

use crate::device::run_to_end;

/// How a case ended.
#[derive(Serialize, Deserialize)]
pub enum Ending {
    Passed(Duration),
    Skipped(String),
    Failed(String),
}

pub fn run_case(case: &Case, client: &Client) -> Ending {
    let start = Instant::now();
    match outcome(case, client) {
        Ok(Outcome::Passed) => Ending::Passed(start.elapsed()),
        Ok(Outcome::Skipped(reason)) => Ending::Skipped(reason),
        Err(error) => Ending::Failed(format!("{error:#}")),
    }
}

fn outcome(case: &Case, client: &Client) -> Result<Outcome> {
    let outcome = run_to_end(client, || (case.run)(client))?;
    // Release this client's pooled memory, so that other workers can use it.
    client.memory_cleanup()?;
    Ok(outcome)
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = match self {
            Ending::Passed(time) => format!("ok ({time:.1?})"),
            Ending::Skipped(reason) => format!("skipped: {reason}"),
            Ending::Failed(error) => format!("FAILED\n{error}"),
        };
        f.write_str(&text.trim_end().replace('\n', "\n      "))
    }
}
