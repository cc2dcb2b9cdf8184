//! Times a GEMM's candidates on the caller's device.

use std::time::{Duration, Instant};

use cubecl::{future::block_on, prelude::*};
use wavetile::{EpilogueSpec, Error};

use super::{Gemm, Tuning};

/// How many of the best estimates are timed.
const CANDIDATES: usize = 8;
/// The rounds in which every candidate is timed. They alternate, because a device's clock drifts as
/// it warms up.
const ROUNDS: usize = 5;
/// A sample takes about this long, unless one launch takes longer.
const SAMPLE: Duration = Duration::from_millis(2);

impl Gemm {
    /// Times the best [candidates](Self::candidates) on the device, and returns the fastest. Pass
    /// the result to [`tuned`](Self::tuned) for products of the same shapes, formats and strides.
    ///
    /// This compiles up to eight kernels and waits for the device, which takes some seconds. It
    /// runs the product many times, and overwrites the outputs and the workspace. It therefore
    /// refuses an epilogue that reads an output: as `c`, as an accumulated amax, or through `scatter_add`.
    pub fn tune(&self, client: &Client, epilogue: &EpilogueSpec) -> Result<Tuning, Error> {
        let problem = self.problem(client, epilogue)?;
        if epilogue.reads_an_output() {
            return Err(Error::Tiling {
                reason:
                    "tuning runs the product many times, which would change an output that the \
                         epilogue also reads; tune with an output of its own"
                        .into(),
            });
        }
        let best = problem.best(self.room()?)?;
        let candidates = problem.ranked(self.room()?).into_iter().take(CANDIDATES);
        let gemms = Vec::from_iter(candidates.map(|tuning| self.clone().tuned(tuning)));
        let time = |gemm: &Gemm, launches: u32| {
            let wait = || {
                block_on(client.sync()).map_err(|error| Error::Launch {
                    kernel: "gemm",
                    reason: error.to_string(),
                })
            };
            wait()?;
            let start = Instant::now();
            (0..launches).try_for_each(|_| gemm.launch(client, epilogue))?;
            wait().map(|()| start.elapsed() / launches)
        };
        let mut samples = vec![Vec::new(); gemms.len()];
        for gemm in &gemms {
            time(gemm, 1)?;
        }
        let launches = SAMPLE
            .div_duration_f64(time(&gemms[0], 1)?)
            .clamp(1.0, 1000.0) as u32;
        for _ in 0..ROUNDS {
            for (gemm, samples) in gemms.iter().zip(&mut samples) {
                samples.push(time(gemm, launches)?);
            }
        }
        let medians = samples
            .iter_mut()
            .map(|it| *it.select_nth_unstable(ROUNDS / 2).1);
        let fastest = medians.zip(&gemms).min_by_key(|it| it.0);
        Ok(fastest.and_then(|it| it.1.tuning).unwrap_or(best))
    }
}
