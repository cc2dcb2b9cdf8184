//! Times conversions and GEMMs of four-bit weights, interleaved with their peers.

mod conversion;
mod jobs;
mod product;
mod tensors;

use anyhow::{Result, ensure};
use wavetile_suite::Device;

use crate::{
    timing::{Bench, OURS, Record, Sampler},
    turns::{Peers, Turns},
};
use jobs::{Choice, Job, Kind};
use product::Ways;

/// The name of a wavetile variant for a job, and its sampler if the variant ran and gave the right
/// result.
type Entrant<'a> = (String, Result<Sampler<'a>>);

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    peers: Peers,
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    ways: Ways,
}

pub fn run(
    bench: &Bench,
    Arguments {
        peers,
        choice,
        ways,
    }: &Arguments,
) -> Result<()> {
    let mut jobs = choice.jobs()?;
    jobs.retain(|job| bench.options.wants(&job.name));
    let mut turns = Turns::start(bench, peers)?;
    // Compile our kernels while the peers compile theirs. Errors are ignored here, because they recur
    // below and are reported there.
    turns.compile(&Vec::from_iter(jobs.iter().map(Job::spec)), || {
        for job in &jobs {
            drop(entrants(bench, ways, job, 1));
        }
    })?;

    println!(
        "{:<40} {:>8} {:>6} {:>7}  peers, in us",
        "job", "us", "GB/s", "vs best"
    );
    let mut failures = 0;
    for job in &jobs {
        bench.client.memory_cleanup()?;
        // The emulator has no cache, and launches only the first set.
        let is_emulated = matches!(bench.options.device, Device::Emulator(_));
        let mut ours = Vec::new();
        for (who, sampler) in entrants(bench, ways, job, if is_emulated { 1 } else { job.sets() }) {
            match sampler {
                Ok(sampler) => ours.push((who, sampler)),
                Err(error) => {
                    println!("FAILED {}, {who}: {:.600}", job.name, format!("{error:#}"));
                    failures += 1;
                }
            }
        }
        let mut records = turns.measure(&job.name, job.bytes(), &ours, &job.spec())?;
        for record in &mut records {
            // The report's chart gives the speed of the peers too.
            record.bytes = job.bytes();
            bench.options.save(record)?;
        }
        let (ours, peers) = records.split_at(ours.len());
        print(ours, peers);
    }
    ensure!(failures == 0, "{failures} of our runs failed");
    Ok(())
}

fn entrants<'a>(bench: &'a Bench, ways: &Ways, job: &Job, sets: usize) -> Vec<Entrant<'a>> {
    match job.kind {
        Kind::Quantize | Kind::Dequantize => {
            vec![(OURS.to_owned(), conversion::sampler(bench, job, sets))]
        }
        Kind::Gemm | Kind::Experts => (ways.entrants(bench, job, sets))
            .unwrap_or_else(|error| vec![(OURS.to_owned(), Err(error))]),
    }
}

/// Prints one line for each of `ours`. The first line ends with the peers, and the other lines with
/// their tunings. "vs best" is our speed divided by that of the fastest peer, which may be the copy.
fn print(ours: &[Record], peers: &[Record]) {
    let best = peers.iter().map(|it| it.microseconds).reduce(f64::min);
    let times = peers
        .iter()
        .map(|it| format!("{}: {:.1}", it.who, it.microseconds));
    let times = Vec::from_iter(times).join("; ");
    for Record {
        job,
        who,
        microseconds,
        bytes,
        ..
    } in ours
    {
        let speed = *bytes as f64 / microseconds / 1e3;
        let lead = best.map_or(String::new(), |best| format!("{:.2}x", best / microseconds));
        let remark = if who == OURS { &times } else { who };
        println!("{job:<40} {microseconds:8.1} {speed:6.0} {lead:>7}  {remark}");
    }
}
