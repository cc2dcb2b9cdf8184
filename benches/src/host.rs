//! The host's share of a call.

use anyhow::Result;
use cubecl::prelude::*;
use wavetile::{Format, Overflow, TensorView};
use wavetile_kernels::convert;

use crate::timing::{Bench, OURS, Record, median};

const CALLS: usize = 2000;

#[cube(launch)]
fn bare(input: &[u32], output: &mut [u32]) {
    if ABSOLUTE_POS < output.len() {
        output[ABSOLUTE_POS] = input[ABSOLUTE_POS];
    }
}

pub fn run(bench: &Bench) -> Result<()> {
    let client = &bench.client;
    let (rows, columns) = (16, 7168);
    let (input, output) = (
        bench.random(Format::Bf16, rows * columns)?.remove(0),
        client.empty(rows * columns),
    );
    let source = TensorView::dense(&input, Format::Bf16, &[rows, columns])?;
    let plain = TensorView::dense(&output, Format::E4m3, &[rows, columns])?;
    let turned = TensorView::dense(&output, Format::E4m3, &[columns, rows])?.transpose()?;
    // Nothing is aligned here, which makes the longest of the convert kernels.
    let odd = |handle, lengths: [usize; 2]| TensorView::dense(handle, Format::E4m3, &lengths);
    let (ragged, crossed) = (
        odd(&input, [333, 341])?,
        odd(&output, [341, 333])?.transpose()?,
    );
    let first = bench.seconds(1, || {
        Ok(convert(client, &ragged, &crossed, Overflow::Saturate)?)
    })?;
    bench.confirm(&output)?;
    record(bench, "first call: transpose e4m3 333x341", OURS, first)?;
    for (name, destination) in [("bf16 to e4m3", plain), ("transpose bf16 to e4m3", turned)] {
        let call = || Ok(convert(client, &source, &destination, Overflow::Saturate)?);
        let first = bench.seconds(1, call)?;
        bench.confirm(&output)?;
        record(bench, &format!("first call: {name}"), OURS, first)?;
        per_call(
            bench,
            &format!("host time: {name} {rows}x{columns}"),
            OURS,
            call,
        )?;
        let words = rows * columns / 4;
        per_call(
            bench,
            &format!("host time: {name} {rows}x{columns}"),
            "bare launch",
            || {
                // SAFETY: both buffers hold at least `words` words.
                let [input, output] = [&input, &output]
                    .map(|it| unsafe { BufferArg::from_raw_parts(it.clone(), words) });
                bare::launch(
                    client,
                    CubeCount::new_1d(words as u32 / 256),
                    CubeDim::new_1d(256),
                    input,
                    output,
                );
                Ok(())
            },
        )?;
    }
    Ok(())
}

/// Records the time of one call among many in a row, until the device has finished them all.
pub fn per_call(bench: &Bench, job: &str, who: &str, call: impl Fn() -> Result<()>) -> Result<()> {
    let samples = (0..7).map(|_| bench.seconds(CALLS, &call));
    record(bench, job, who, median(samples.collect::<Result<_>>()?))
}

fn record(bench: &Bench, job: &str, who: &str, seconds: f64) -> Result<()> {
    bench.record(&Record {
        job: job.into(),
        who: who.into(),
        microseconds: seconds * 1e6,
        bytes: 0,
        spec: None,
    })
}
