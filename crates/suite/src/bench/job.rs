//! Fits one job to a device, times it beside a copy, and checks what the timed launches wrote.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use cubecl::{client::Client, future::block_on};
use wavetile::{Error, Target};

use super::{
    copy::PlainCopy,
    noise::spoil,
    timing::{SAMPLES, SETS, Sampler, is_emulated, seconds, sets_for},
    work::{Set, Work, Workspace},
};

/// The input sets hold about this much together, which is four times an MI300X's last-level cache.
const ROTATED_BYTES: usize = 1 << 30;
/// A job shrinks until one launch takes at most this many seconds. Timing it takes about 90 launches.
const LONGEST_LAUNCH: f64 = 0.02;
/// A high estimate. It only has to keep the first launch on a small GPU from taking seconds.
const FLOPS_PER_COMPUTE_UNIT: f64 = 2e12;
/// A GPU lowers its clocks while a kernel compiles, so it runs this long before it is timed.
const WARM_UP: Duration = Duration::from_millis(50);

/// What limits the speed of a job at its full size.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Bound {
    Memory,
    Arithmetic,
}

/// One row of the report.
pub struct Job {
    name: String,
    work: Box<dyn Work>,
    bound: Bound,
}

/// How fast a job ran.
#[derive(Clone, Copy, Debug)]
pub struct Figures {
    /// The time of one launch.
    pub microseconds: f64,
    /// For a memory-bound job: its GB/s, and then that of a copy of as many bytes.
    pub bandwidths: Option<[f64; 2]>,
    /// For a job with matrix products: its TFLOP/s.
    pub teraflops: Option<f64>,
}

impl Job {
    pub(super) fn new(name: &str, work: impl Work + 'static, bound: Bound) -> Self {
        Job {
            name: name.to_owned(),
            work: Box::new(work),
            bound,
        }
    }

    /// The kernel and its formats.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its lengths. [`measure`](Self::measure) may shrink them.
    pub fn shape(&self) -> String {
        self.work.shape()
    }

    fn shrink_while(&mut self, is_too_large: impl Fn(&dyn Work) -> bool) {
        while is_too_large(&*self.work) {
            match self.work.smaller() {
                Some(smaller) => self.work = smaller,
                None => break,
            }
        }
    }

    /// Shrinks the job to suit the device's reported properties.
    pub(super) fn fit(&mut self, client: &Client, target: &Target) {
        let speed = |units: usize| units as f64 * FLOPS_PER_COMPUTE_UNIT;
        let speed = target.compute_units.map_or(f64::INFINITY, speed);
        self.shrink_while(|work| {
            SETS * work.bytes() > room(client) || work.flops() as f64 / speed > LONGEST_LAUNCH
        });
    }

    /// Queues one launch on new inputs, and neither waits for it nor checks it. A recording emulator
    /// can then show the kernels of the job.
    pub fn launch(&self, client: &Client) -> Result<()> {
        let set = self.work.set(client, 0, &mut Workspace::default())?;
        (set.launch)(client)
    }

    /// The seconds of one launch on new inputs, until the device has finished it. In a new process,
    /// that includes compiling its kernels, or reading them from the cache.
    pub fn first_call(&self, client: &Client) -> Result<f64> {
        let set = new_sets(client, &*self.work, 1)?.remove(0);
        block_on(client.sync())?;
        let first = seconds(client, 1, || (set.launch)(client))?;
        (set.check)(client)?;
        Ok(first)
    }

    /// Times it, after shrinking it if a launch is too slow. It fails if a launch did not run, or if
    /// a checked element is wrong.
    pub fn measure(&mut self, client: &Client) -> Result<Figures> {
        let mut launch = trial(client, &*self.work)?;
        if launch > LONGEST_LAUNCH && !is_emulated(client) {
            let amount = |work: &dyn Work| work.flops().max(work.bytes()) as f64;
            let most = amount(&*self.work) * LONGEST_LAUNCH / launch;
            self.shrink_while(|work| amount(work) > most);
            launch = trial(client, &*self.work)?;
        }
        let (work, total) = (&*self.work, ROTATED_BYTES.min(room(client) / 2));
        let affordable = SETS.max((SETS as f64 * LONGEST_LAUNCH / launch) as usize);
        let sets = match is_emulated(client) {
            true => 1,
            false => sets_for(work.bytes(), total).min(affordable),
        };
        let microseconds = time(client, work, sets)?;
        let bandwidths = (self.bound == Bound::Memory).then(|| {
            let copy = copy_bandwidth(client, work.bytes(), sets).context("in the copy")?;
            anyhow::Ok([bandwidth(work, microseconds), copy])
        });
        Ok(Figures {
            microseconds,
            bandwidths: bandwidths.transpose()?,
            teraflops: (work.flops() > 0).then(|| work.flops() as f64 / microseconds / 1e6),
        })
    }
}

/// Whether a job failed only because no kernel for it suits the device.
pub fn is_refusal(error: &anyhow::Error) -> bool {
    matches!(
        error.downcast_ref(),
        Some(
            Error::Tiling { .. }
                | Error::Attention { .. }
                | Error::Product { .. }
                | Error::Workgroup { .. }
                | Error::TooMuchLds { .. }
                | Error::GridTooLarge { .. }
        )
    )
}

/// The bytes that the input sets may take. The rest of the memory is left for a workspace, for the
/// allocator's rounding and for the desktop.
fn room(client: &Client) -> usize {
    let memory = &client.properties().memory;
    let share = memory
        .max_memory()
        .map_or(memory.max_page_size, |it| it / 3);
    // With this limit, no input set exceeds the maximum size of one buffer.
    share.min(memory.max_page_size.saturating_mul(SETS as u64)) as usize
}

/// In GB/s.
fn bandwidth(work: &dyn Work, microseconds: f64) -> f64 {
    work.bytes() as f64 / microseconds / 1e3
}

/// The GB/s of the faster plain copy that moves `bytes`.
fn copy_bandwidth(client: &Client, bytes: usize, sets: usize) -> Result<f64> {
    PlainCopy::both(bytes).iter().try_fold(0.0, |best, copy| {
        trial(client, copy)?;
        Ok(bandwidth(copy, time(client, copy, sets)?).max(best))
    })
}

/// Frees the memory of the old input sets, and makes new ones.
fn new_sets(client: &Client, work: &dyn Work, count: usize) -> Result<Vec<Set>> {
    client.memory_cleanup()?;
    let mut workspace = Workspace::default();
    let sets = (0..count).map(|number| work.set(client, number, &mut workspace));
    sets.collect()
}

/// Compiles the kernels, so that a faulty one fails before a graph is being captured. It returns the
/// rough seconds of a launch.
fn trial(client: &Client, work: &dyn Work) -> Result<f64> {
    let set = new_sets(client, work, 1)?.remove(0);
    (set.launch)(client)?;
    (set.check)(client)?;
    // The first launch may run at low clocks.
    let launch = || seconds(client, 1, || (set.launch)(client));
    Ok(launch()?.min(launch()?))
}

/// The microseconds of one launch.
fn time(client: &Client, work: &dyn Work, count: usize) -> Result<f64> {
    let sets = new_sets(client, work, count)?;
    let sampler = Sampler::new(client, count, |number| (sets[number].launch)(client))?;
    // Overwrite the outputs, so that the checks pass only if the graph replays write them.
    for output in sets.iter().flat_map(|set| &set.outputs) {
        spoil(client, output)?;
    }
    // Start timing only after that kernel has compiled and run.
    block_on(client.sync())?;
    let start = Instant::now();
    while start.elapsed() < WARM_UP && !is_emulated(client) {
        sampler.sample()?;
    }
    let microseconds = sampler.median_of(SAMPLES)?;
    // A launch whose buffer could not be allocated takes no time, so every set is checked.
    sets.iter().try_for_each(|set| (set.check)(client))?;
    Ok(microseconds)
}
