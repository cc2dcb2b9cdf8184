//! Runs wavetile's kernels on memory and a stream that belong to cudarc, as candle holds them.
//!
//! A layer computes `relu(x * w^T)` with the ready GEMM and a kernel of our own. It runs once between
//! cudarc's own copies, and then again from a graph that cudarc captures. It needs an NVIDIA GPU.

use anyhow::{Context, Result, ensure};
use cubecl::prelude::*;
use cudarc::driver::{
    CudaContext, CudaSlice, CudaStream, DevicePtr, DevicePtrMut,
    sys::{CUgraphInstantiate_flags, CUstreamCaptureMode},
};
use half::bf16;
use wavetile::{Distribution, EpilogueSpec, Format, Grid, Output, Plan, TensorView, View, launch};
use wavetile_attach::{Api, Stream};
use wavetile_kernels::Gemm;

const M: usize = 100;
const N: usize = 384;
const K: usize = 264;

#[cube(launch, address_type = "dynamic")]
fn relu(data: &mut View, grid: &Grid, #[comptime] held: Distribution) {
    let window = data.window(held, &grid.origin());
    window.store(&window.load().max(0.0_f32));
}

/// Queues the layer on `stream`. `joined` is wavetile's handle to the same stream.
fn layer(
    stream: &CudaStream,
    joined: &Stream,
    [x, w]: [&CudaSlice<u16>; 2],
    y: &mut CudaSlice<f32>,
) -> Result<()> {
    ensure!([x.len(), w.len(), y.len()] == [M * K, N * K, M * N]);
    // When these guards are dropped, cudarc notes that the stream uses each buffer.
    let ((x, _reads_x), (w, _reads_w)) = (x.device_ptr(stream), w.device_ptr(stream));
    let (y, _writes_y) = y.device_ptr_mut(stream);
    let view = |address, format: Format, lengths: [usize; 2]| -> Result<TensorView> {
        // SAFETY: each slice holds that many elements, and cudarc frees it in the stream's order.
        let handle = unsafe { joined.wrap(address, format.bytes_for(lengths[0] * lengths[1])) }?;
        Ok(TensorView::dense(&handle, format, &lengths)?)
    };
    let (x, w) = (
        view(x, Format::Bf16, [M, K])?,
        view(w, Format::Bf16, [N, K])?,
    );
    let y = view(y, Format::F32, [M, N])?;

    joined.enqueue(|client| {
        Gemm::new(&x, &w.transpose()?).launch(client, &EpilogueSpec::new(Output::new(&y)))?;
        let mut plan = Plan::new(client, [32, 128], 4)?;
        let data = plan.output(&y)?;
        Ok(launch!(
            plan,
            relu(data, plan.grid([M, N])?, plan.raked(4)?)
        )?)
    })
}

fn main() -> Result<()> {
    // This comes first because cudarc panics where there is no driver.
    wavetile_attach::device_count(Api::Cuda)?;
    let context = CudaContext::new(0)?;
    // SAFETY: everything here is on one stream. cudarc's events would make a graph capture depend on
    // earlier work.
    unsafe { context.disable_event_tracking() };
    let stream = context.new_stream()?;
    // SAFETY: `stream` is declared first, so it is dropped last.
    let joined = unsafe { Stream::join(Api::Cuda, context.ordinal(), stream.cu_stream().cast()) }?;

    let (weights, first, second) = (random(N * K), random(M * K), random(M * K));
    let (mut x, w) = (stream.clone_htod(&first)?, stream.clone_htod(&weights)?);
    let mut y = stream.alloc_zeros(M * N)?;
    layer(&stream, &joined, [&x, &w], &mut y)?;
    ensure!(stream.clone_dtoh(&y)? == expected(&first, &weights));
    println!("ok: the layer ran between cudarc's copies");

    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    layer(&stream, &joined, [&x, &w], &mut y)?;
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags)?.context("nothing was captured")?;
    stream.memcpy_htod(&second, &mut x)?;
    graph.launch()?;
    ensure!(stream.clone_dtoh(&y)? == expected(&second, &weights));
    println!("ok: cudarc's graph ran the layer on a new input");
    Ok(())
}

/// The bits of small integers in bf16, whose sums are exact in f32.
fn random(count: usize) -> Vec<u16> {
    let value = |_| bf16::from(fastrand::i8(-4..=4)).to_bits();
    (0..count).map(value).collect()
}

fn expected(x: &[u16], w: &[u16]) -> Vec<f32> {
    let value = |bits: &u16| bf16::from_bits(*bits).to_f32();
    let dot =
        |a: &[u16], b: &[u16]| -> f32 { a.iter().zip(b).map(|(a, b)| value(a) * value(b)).sum() };
    let row = |a| w.chunks(K).map(move |b| dot(a, b).max(0.0));
    x.chunks(K).flat_map(row).collect()
}
