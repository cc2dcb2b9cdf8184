//! The method: graph replays over rotating random inputs, and the median of several samples.

use std::time::{Duration, Instant};

use anyhow::Result;
use cubecl::{client::Client, future::block_on};
use wavetile::{Target, target::RuntimeKind};

/// A job cycles through at least this many input sets, so that no input is still in the cache.
pub const SETS: usize = 4;
const MOST_SETS: usize = 64;
/// A figure is usually the median of this many samples.
pub const SAMPLES: usize = 7;
/// The length of a sample. The wait at its end then takes less than one percent of the time.
const SAMPLE: Duration = Duration::from_millis(5);

/// The number of input sets, of `bytes` each, that together hold about `total` bytes.
pub fn sets_for(bytes: usize, total: usize) -> usize {
    total.div_ceil(bytes).clamp(SETS, MOST_SETS)
}

/// An emulator has no graphs, and its times do not vary enough to need several samples.
pub(super) fn is_emulated(client: &Client) -> bool {
    Target::of(client).is_ok_and(|it| it.runtime == RuntimeKind::Emulator)
}

/// The seconds per call, measured over `repeats` calls until the device has finished them all.
pub fn seconds(client: &Client, repeats: usize, call: impl Fn() -> Result<()>) -> Result<f64> {
    block_on(client.sync())?;
    let start = Instant::now();
    (0..repeats).try_for_each(|_| call())?;
    block_on(client.sync())?;
    Ok(start.elapsed().as_secs_f64() / repeats as f64)
}

/// The middle one of `samples`, of which there is at least one.
pub fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// A graph of launches that is ready to be timed.
pub struct Sampler<'a> {
    client: &'a Client,
    replay: Box<dyn Fn() -> Result<()> + 'a>,
    /// The launches in one replay.
    launches: usize,
    /// The replays in one sample.
    replays: usize,
}

impl<'a> Sampler<'a> {
    /// Captures a graph that calls `launch` twice with the number of each of the input `sets`, and
    /// replays it to find how many replays make a sample. An emulator launches only set 0.
    ///
    /// `launch` must own or borrow every buffer that its kernels use, and no other thread may use them.
    pub fn new(
        client: &'a Client,
        sets: usize,
        launch: impl Fn(usize) -> Result<()> + 'a,
    ) -> Result<Self> {
        if is_emulated(client) {
            launch(0)?;
            return Ok(Sampler {
                client,
                replay: Box::new(move || launch(0)),
                launches: 1,
                replays: 1,
            });
        }
        let launches = || (0..2 * sets).try_for_each(|number| launch(number % sets));
        client.graph_prepare()?;
        let captured = launches().and_then(|()| {
            client.start_capture()?;
            launches()
        });
        // The capture must end even after an error, or the stream would refuse the next job.
        let graph = client.stop_capture();
        captured?;
        let graph = graph?;
        let replay = move || {
            let _buffers = &launch;
            // SAFETY: this closure owns `launch`, which owns or borrows every buffer, and only this
            // thread uses them.
            Ok(unsafe { graph.replay() }?)
        };
        seconds(client, 1, &replay)?;
        let replays = (SAMPLE.as_secs_f64() / seconds(client, 1, &replay)?).ceil() as usize;
        Ok(Sampler {
            client,
            replay: Box::new(replay),
            launches: 2 * sets,
            replays,
        })
    }

    /// The microseconds of one launch.
    pub fn sample(&self) -> Result<f64> {
        Ok(seconds(self.client, self.replays, &self.replay)? * 1e6 / self.launches as f64)
    }

    /// Takes a sample just after another process has used the device. The switch between the
    /// processes is not timed.
    pub fn sample_in_turn(&self) -> Result<f64> {
        (self.replay)()?;
        self.sample()
    }

    /// The median of `count` samples. An emulator takes only one.
    pub fn median_of(&self, count: usize) -> Result<f64> {
        let count = if is_emulated(self.client) { 1 } else { count };
        let samples = (0..count).map(|_| self.sample());
        samples.collect::<Result<_>>().map(median)
    }
}
