//! What a user does with `wavetile-attach`.

mod arguments;
mod cache;
mod errors;
mod graphs;
mod libraries;
mod memory;
mod order;
mod program;
mod wrong_calls;

use std::fmt::Debug;

use anyhow::{Result, bail, ensure};
use cubecl::server::Handle;
use wavetile_attach::Stream;

use crate::{
    caller::{Caller, wrap},
    driver::Chip,
    kernels::{self, BYTES, GRID},
    process::Scenario,
};

/// The tests that are one process each.
pub fn tests() -> Vec<Scenario> {
    let lists = [
        arguments::scenarios(),
        errors::scenarios(),
        graphs::scenarios(),
        libraries::scenarios(),
        memory::scenarios(),
        order::scenarios(),
        program::scenarios(),
        wrong_calls::scenarios(),
    ];
    lists.into_iter().flatten().collect()
}

type Test = (&'static str, fn() -> Result<()>);

pub fn tests_that_start_processes() -> Vec<Test> {
    [&cache::TESTS[..], &wrong_calls::TESTS].concat()
}

/// The child processes that those tests start.
pub fn steps() -> impl Iterator<Item = Scenario> {
    cache::steps().into_iter().chain([wrong_calls::step()])
}

/// A caller that has given wavetile its stream and three buffers.
struct Joined {
    caller: Caller,
    stream: Stream,
    addresses: [usize; 3],
    buffers: [Handle; 3],
}

impl Joined {
    fn new(chip: Chip) -> Result<Self> {
        Self::of(Caller::new(chip)?)
    }

    fn of(caller: Caller) -> Result<Self> {
        let stream = caller.join()?;
        let addresses = [
            caller.allocate(BYTES)?,
            caller.allocate(BYTES)?,
            caller.allocate(BYTES)?,
        ];
        let buffers = wrap_each(&stream, addresses)?;
        Ok(Joined {
            caller,
            stream,
            addresses,
            buffers,
        })
    }

    /// Enqueues one launch of [`kernels::scale`] for each tag.
    fn scale(&self, tags: impl IntoIterator<Item = u32>) -> Result<()> {
        self.stream.enqueue(|client| {
            for tag in tags {
                kernels::scale(client, &self.buffers, GRID, tag);
            }
            Ok(())
        })
    }

    /// The tags of the launches that have run once the stream is idle.
    fn finish(&self) -> Result<Vec<u32>> {
        Ok(kernels::tags(&self.caller.synchronize()?))
    }
}

fn wrap_each(stream: &Stream, addresses: [usize; 3]) -> Result<[Handle; 3]> {
    let [a, b, c] = addresses.map(|address| wrap(stream, address, BYTES));
    Ok([a?, b?, c?])
}

/// Succeeds if `result` is an error that has each of the `words`.
fn fails_naming<T>(result: Result<T, impl Into<anyhow::Error>>, words: &[&str]) -> Result<()> {
    let Err(error) = result else {
        bail!("there is no error that names {words:?}");
    };
    let message = format!("{:#}", error.into());
    ensure!(
        words.iter().all(|it| message.contains(it)),
        "this does not name {words:?}: {message}"
    );
    Ok(())
}

fn same<T: PartialEq + Debug>(what: &str, found: T, expected: T) -> Result<()> {
    ensure!(found == expected, "{what}: {found:?}, and not {expected:?}");
    Ok(())
}
