//! The host's time for a call, and the time of each kernel's first call.

use anyhow::Result;
use cubecl::prelude::*;
use wavetile::{
    Distribution, EpilogueSpec, Format, Grid, Output, Overflow, Plan, TensorView, View, launch,
    quant::{Block, QuantizedTensor, Recipe, Scheme},
};
use wavetile_kernels::{Gemm, convert, quantize};
use wavetile_suite::bench::{Size, jobs};

use crate::timing::{Bench, OURS, Record, median};

const CALLS: usize = 2000;

#[cube(launch)]
fn bare(input: &[u32], output: &mut [u32]) {
    if ABSOLUTE_POS < output.len() {
        output[ABSOLUTE_POS] = input[ABSOLUTE_POS];
    }
}

#[cube(launch, address_type = "dynamic")]
fn copy(input: &View, output: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let origin = grid.origin();
    output
        .window(held, &origin)
        .store(&input.window(held, &origin).load());
}

/// What a user writes to launch a kernel of their own, plan included.
fn own_kernel(client: &Client, from: &TensorView, to: &TensorView) -> Result<(), wavetile::Error> {
    let mut plan = Plan::new(client, [8, 512], 4)?;
    let (input, output) = (plan.input(from)?, plan.output(to)?);
    let (grid, held) = (plan.grid(from.matrix_lengths())?, plan.raked(16)?);
    launch!(plan, copy(input, output, grid, held))
}

/// Times the first call of each job of `wavetile bench`.
pub fn first_calls(bench: &Bench) -> Result<()> {
    for job in jobs(&bench.client, Size::Full)? {
        let name = format!("first call: {}", job.name());
        if bench.options.wants(&name) {
            record(bench, &name, OURS, job.first_call(&bench.client)?)?;
        }
    }
    Ok(())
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
    let transposed = TensorView::dense(&output, Format::E4m3, &[columns, rows])?.transpose()?;

    let scheme = Scheme::new(Format::E4m3, Block::ROW_128, Recipe::DEFAULT)?;
    let scales = TensorView::empty(client, Format::F32, &[rows, columns / 128])?;
    let quantized = QuantizedTensor::new(&plain, &scales, scheme)?;
    // K is short, so that the device keeps up with the host.
    let (a, b) = (
        source.slice(1, 0..64)?,
        bench.random(Format::Bf16, columns * 64)?.remove(0),
    );
    let b = TensorView::dense(&b, Format::Bf16, &[columns, 64])?.transpose()?;
    let (gemm, epilogue) = (Gemm::new(&a, &b), EpilogueSpec::new(Output::new(&plain)));
    type Call<'a> = &'a dyn Fn() -> Result<(), wavetile::Error>;
    let calls: [(&str, Call<'_>); 5] = [
        ("bf16 to e4m3", &|| {
            convert(client, &source, &plain, Overflow::Saturate)
        }),
        ("transpose bf16 to e4m3", &|| {
            convert(client, &source, &transposed, Overflow::Saturate)
        }),
        ("quantise 1x128", &|| quantize(client, &source, &quantized)),
        ("own kernel", &|| own_kernel(client, &source, &plain)),
        ("gemm of depth 64", &|| gemm.launch(client, &epilogue)),
    ];
    let bare_launch = || {
        let words = rows * columns / 4;
        // SAFETY: both buffers hold at least `words` words.
        let [input, output] =
            [&input, &output].map(|it| unsafe { BufferArg::from_raw_parts(it.clone(), words) });
        let (count, size) = (CubeCount::new_1d(words as u32 / 256), CubeDim::new_1d(256));
        bare::launch(client, count, size, input, output);
        Ok(())
    };
    for (name, call) in calls {
        let (job, call) = (
            format!("host time: {name} {rows}x{columns}"),
            || Ok(call()?),
        );
        call()?;
        bench.confirm(&output)?;
        per_call(bench, &job, OURS, call)?;
        per_call(bench, &job, "bare launch", bare_launch)?;
    }
    #[cfg(feature = "cudarc")]
    on_callers_stream(bench, [rows, columns])?;
    Ok(())
}

/// A conversion of cudarc's memory on cudarc's stream, which is handed back after every few calls.
#[cfg(feature = "cudarc")]
fn on_callers_stream(bench: &Bench, lengths: [usize; 2]) -> Result<()> {
    use std::time::Instant;

    use cudarc::driver::{CudaContext, DevicePtr};
    use wavetile_attach::{Api, Stream};

    let wavetile_suite::Device::Cuda(index) = bench.options.device else {
        return Ok(());
    };
    let index = index.into();
    let stream = CudaContext::new(index)?.new_stream()?;
    // SAFETY: `stream` is dropped later.
    let joined = unsafe { Stream::join(Api::Cuda, index, stream.cu_stream().cast()) }?;
    let elements = lengths[0] * lengths[1];
    let memory = stream.alloc_zeros::<u8>(3 * elements)?;
    let address = memory.device_ptr(&stream).0;
    let view = |start: usize, format: Format| -> Result<TensorView> {
        // SAFETY: both tensors lie in `memory`, which is dropped after the stream has finished.
        let handle = unsafe { joined.wrap(address + start as u64, format.bytes_for(elements)) }?;
        Ok(TensorView::dense(&handle, format, &lengths)?)
    };
    let views = || anyhow::Ok([view(0, Format::Bf16)?, view(2 * elements, Format::E4m3)?]);
    let kept = views()?;
    for (name, batch, wraps) in [
        ("10 calls in each enqueue", 10, false),
        ("1 call in each enqueue", 1, false),
        ("wrap, then 1 call in each enqueue", 1, true),
    ] {
        let call = |client: &Client| {
            let fresh = wraps.then(views).transpose()?;
            let [from, to] = fresh.as_ref().unwrap_or(&kept);
            anyhow::Ok(convert(client, from, to, Overflow::Saturate)?)
        };
        let sample = |_| {
            let start = Instant::now();
            for _ in 0..CALLS / batch {
                joined.enqueue(|client| (0..batch).try_for_each(|_| call(client)))?;
            }
            stream.synchronize()?;
            Ok(start.elapsed().as_secs_f64() / CALLS as f64)
        };
        let seconds = median((0..7).map(sample).collect::<Result<_>>()?);
        record(bench, &format!("host time: {name}"), OURS, seconds)?;
    }
    Ok(())
}

/// Records the time of one call among many in a row, until the device has finished them all.
fn per_call(bench: &Bench, job: &str, who: &str, call: impl Fn() -> Result<()>) -> Result<()> {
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
