//! Runs one case of the suite.

use std::{
    fmt,
    panic::{self, AssertUnwindSafe},
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use cubecl::{client::Client, future::block_on};
use serde::{Deserialize, Serialize};
use wavetile_suite::{Case, Outcome};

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
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| (case.run)(client)));
    // A launch whose output the case never read may have failed, and is not the next one's fault.
    let synced = block_on(client.sync());
    let outcome = outcome.map_err(|_| anyhow!("it panicked; standard error has the message"))??;
    synced?;
    // Other workers cannot use the memory that this client's pools keep.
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
