//! Carries out a plan: reserves the output, streams the tensors through a device, and reports.

mod damage;
mod destination;
mod jobs;
mod loss;
mod sharing;
mod streaming;
mod values;
mod worker;

use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
use cubecl::client::Client;
pub use destination::Destination;
use jobs::{Job, Jobs};
pub use loss::Loss;
use streaming::stream;
pub(crate) use streaming::upload;
pub(crate) use values::decode;
use worker::Worker;

use crate::{
    Plan,
    plan::{Action, Task},
};

/// What was written.
#[derive(Debug)]
#[non_exhaustive]
pub struct Report {
    /// One for each tensor that was not just copied or dropped.
    pub changes: Vec<Change>,
    /// What a user should know. Each line starts with `note:` or `warning:`.
    pub notes: Vec<String>,
}

/// What became of one tensor.
#[derive(Debug)]
#[non_exhaustive]
pub struct Change {
    /// Its name.
    pub name: String,
    /// Its shape in the input.
    pub shape: Vec<usize>,
    /// What was done.
    pub operation: Operation,
    /// The error that the operation introduced. For a dequantised tensor, only overflow is counted.
    pub loss: Loss,
}

/// What is done to a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// It is rounded to another format, or transposed.
    Convert,
    /// It becomes fp8 or e2m1, with scales.
    Quantize,
    /// It is multiplied by its scales.
    Dequantize,
    /// Its OCP codes become FNUZ.
    Reencode,
    /// It holds the scales of a tensor that is re-encoded, and they are doubled.
    Double,
}

impl Plan {
    /// Writes a file if the input is a file, or a folder if it is a folder. The output appears
    /// complete or not at all.
    ///
    /// Quantising a tensor that holds a NaN or an infinity is an error. So is a value that the new
    /// format cannot hold, unless the plan allows overflow.
    ///
    /// `progress` is called from several threads, with the bytes read so far and the total to read.
    pub fn write(
        &self,
        client: &Client,
        destination: &Destination,
        progress: impl Fn(u64, u64) + Sync,
    ) -> Result<Report> {
        let shown = || destination.path.display().to_string();
        let claim = destination.claim(self).with_context(shown)?;
        let tasks: Vec<_> = (self.shards.iter().zip(&claim.outputs))
            .flat_map(|(shard, output)| shard.tasks.iter().map(move |task| (task, output)))
            .collect();

        let (worker, mut jobs) = (Worker { client }, Jobs::cut(&tasks));
        let twice = jobs.parts.iter().chain(&jobs.parts);
        let (total, done) = (
            jobs.whole.iter().chain(twice).map(Job::bytes).sum(),
            AtomicU64::new(0),
        );
        let advance = |job: &Job| {
            progress(
                done.fetch_add(job.bytes(), Ordering::Relaxed) + job.bytes(),
                total,
            );
        };
        let maxima = stream(client, &jobs.parts, |job| {
            worker.amax(job).inspect(|_| advance(job))
        })?;
        worker.share(&tasks, &mut jobs, &maxima)?;
        jobs.whole.append(&mut jobs.parts);
        let measured = stream(client, &jobs.whole, |job| {
            worker.run(job).inspect(|_| advance(job))
        })?;
        let mut losses = vec![Loss::default(); tasks.len()];
        for (job, loss) in jobs.whole.iter().zip(measured) {
            losses[job.number] += loss;
        }

        let changes = (tasks.iter().zip(losses)).filter_map(|((task, _), loss)| change(task, loss));
        let changes: Vec<_> = changes.collect();
        let mut notes = damage::check(&changes, self.overflow_remedy)?;
        claim.commit(self, &mut notes).with_context(shown)?;
        Ok(Report {
            changes,
            notes: notes.0,
        })
    }
}

fn change(Task { tensor, action }: &Task, loss: Loss) -> Option<Change> {
    let operation = match action {
        Action::Copy => return None,
        Action::Convert { .. } => Operation::Convert,
        Action::Quantize { .. } => Operation::Quantize,
        Action::Dequantize { .. } => Operation::Dequantize,
        Action::Reencode { .. } => Operation::Reencode,
        Action::Double { .. } => Operation::Double,
    };
    Some(Change {
        name: tensor.name.clone(),
        shape: tensor.shape.clone(),
        operation,
        loss,
    })
}
