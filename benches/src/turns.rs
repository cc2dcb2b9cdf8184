//! Interleaves the samples of several kernels for one job, because the speed of a GPU at its power
//! limit depends on what ran just before. The peers run in a Python process, in `harness.Peers`.

use std::{path::PathBuf, thread, time::Duration};

use anyhow::Result;
use serde_json::json;

use crate::{
    gemm::worker::Worker,
    timing::{Bench, OURS, Record, Sampler, median},
};

/// A peer may compile for this long.
const PATIENCE: Duration = Duration::from_secs(120);

/// The `--peers` option of the benchmarks that interleave their samples.
#[derive(clap::Args)]
pub struct Peers {
    /// Also runs the peers, with `python3` and this benchmark's file in benches/peers.
    #[arg(long, value_name = "FILE")]
    peers: Option<PathBuf>,
}

pub struct Turns<'a> {
    bench: &'a Bench,
    peers: Option<Worker>,
}

impl<'a> Turns<'a> {
    pub fn start(bench: &'a Bench, Peers { peers }: &Peers) -> Result<Self> {
        let start = |file: &PathBuf| Worker::start(&["python3".into(), file.into()], PATIENCE);
        Ok(Turns {
            bench,
            peers: peers.as_ref().map(start).transpose()?,
        })
    }

    /// Has the peers compile the jobs that `specs` describe, and calls `meanwhile`. With no peers it
    /// does neither.
    pub fn compile(
        &mut self,
        specs: &impl serde::Serialize,
        meanwhile: impl FnOnce(),
    ) -> Result<()> {
        let Some(peers) = &mut self.peers else {
            return Ok(());
        };
        let request = json!({ "compile": specs });
        thread::scope(|scope| {
            let compiling = scope.spawn(|| peers.ask::<()>(&request));
            meanwhile();
            compiling.join().expect("it does not panic")
        })
    }

    /// Records the times of `ours`, which each move `bytes`, and of the peers that `spec` describes.
    pub fn time(
        &mut self,
        job: &str,
        bytes: usize,
        ours: &[(String, Sampler<'_>)],
        spec: &impl serde::Serialize,
    ) -> Result<()> {
        let records = self.measure(job, bytes, ours, spec)?;
        records.iter().try_for_each(|it| self.bench.record(it))
    }

    /// What [`Turns::time`] records: ours in their order, and then the peers.
    pub fn measure(
        &mut self,
        job: &str,
        bytes: usize,
        ours: &[(String, Sampler<'_>)],
        spec: &impl serde::Serialize,
    ) -> Result<Vec<Record>> {
        let mut names = Vec::from_iter(ours.iter().map(|it| it.0.clone()));
        if let Some(peers) = &mut self.peers {
            names.extend(peers.ask::<Vec<String>>(&json!({ "load": spec }))?);
        }
        let _turn = self.bench.take_turn()?;
        let mut samples = vec![Vec::new(); names.len()];
        let mut order = Vec::from_iter(0..names.len());
        for _ in 0..self.bench.options.samples.get() {
            fastrand::shuffle(&mut order);
            for &number in &order {
                samples[number].push(match (ours.get(number), &mut self.peers) {
                    (Some((_, sampler)), _) => sampler.sample_in_turn()?,
                    (None, peers) => (peers.as_mut().expect("it has a name"))
                        .ask(&json!({ "sample": names[number] }))?,
                });
            }
        }
        let record = |(who, samples): (String, Vec<f64>)| Record {
            job: job.into(),
            bytes: if who.starts_with(OURS) { bytes } else { 0 },
            who,
            microseconds: median(samples),
            spec: None,
        };
        Ok(names.into_iter().zip(samples).map(record).collect())
    }
}
