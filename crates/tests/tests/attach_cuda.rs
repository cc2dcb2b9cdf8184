//! The caller's pointers, stream and graphs on an NVIDIA GPU, with cudarc as the caller.
//!
//! Every test is skipped where there is no such GPU. The device suite covers the kernels themselves.

use std::{process::ExitCode, ptr, sync::Arc};

use anyhow::{Context, Result, ensure};
use cubecl::{future::block_on, prelude::*, server::Handle};
use cudarc::driver::{
    CudaContext, CudaGraph, CudaSlice, CudaStream, DevicePtr,
    sys::{CUgraphInstantiate_flags, CUstreamCaptureMode},
};
use libtest_mimic::{Arguments, Completion, Trial};
use wavetile::{Format, Overflow, TensorView, half::bf16};
use wavetile_attach::{Api, Error, Stream};
use wavetile_kernels::convert;

/// cudarc's stream, and wavetile's handle to that stream.
struct Caller {
    joined: Stream,
    stream: Arc<CudaStream>,
}

impl Caller {
    fn on(stream: impl FnOnce(&Arc<CudaContext>) -> Result<Arc<CudaStream>>) -> Result<Self> {
        let context = CudaContext::new(0)?;
        // SAFETY: each test uses one stream.
        unsafe { context.disable_event_tracking() };
        let stream = stream(&context)?;
        // SAFETY: the field that holds the stream is dropped last.
        let joined = unsafe { Stream::join(Api::Cuda, 0, stream.cu_stream().cast()) }?;
        Ok(Caller { joined, stream })
    }

    fn new() -> Result<Self> {
        Caller::on(|context| Ok(context.new_stream()?))
    }

    /// The `bytes` of `slice` that follow its first `start`.
    fn wrap<T>(&self, slice: &CudaSlice<T>, start: usize, bytes: usize) -> Result<Handle> {
        assert!(start + bytes <= slice.num_bytes());
        // SAFETY: they lie in the slice, which each test keeps until it has read its results.
        Ok(unsafe { (self.joined).wrap(slice.device_ptr(&self.stream).0 + start as u64, bytes) }?)
    }

    fn capture(&self, work: impl FnOnce(&Client) -> Result<()>) -> Result<CudaGraph> {
        (self.stream).begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
        self.joined.enqueue(work)?;
        let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        self.stream
            .end_capture(flags)?
            .context("nothing was captured")
    }
}

/// A `Tensor`'s shape is read from a buffer, and a scalar is passed by value.
#[cube(launch)]
fn scale_and_add_rows(input: &Tensor<u32>, output: &mut [u32], factor: u32) {
    if ABSOLUTE_POS < output.len() {
        output[ABSOLUTE_POS] = input[ABSOLUTE_POS] * factor + input.shape(0) as u32;
    }
}

/// `output = input * factor + rows` on 64 words, in a workgroup of `threads`.
fn step(client: &Client, [input, output]: [&Handle; 2], factor: u32, rows: usize, threads: u32) {
    // SAFETY: both hold 64 words, and the kernel does not index by the shape.
    let (input, output) = unsafe {
        (
            TensorArg::from_raw_parts(input.clone(), [0, 1].into(), [rows, 64].into()),
            BufferArg::from_raw_parts(output.clone(), 64),
        )
    };
    let (count, size) = (CubeCount::new_single(), CubeDim::new_1d(threads));
    scale_and_add_rows::launch(client, count, size, input, output, factor);
}

fn pointers_of_any_alignment_are_read_and_written_within_their_bytes() -> Result<()> {
    let (caller, mut random) = (Caller::new()?, fastrand::Rng::with_seed(18));
    for _ in 0..24 {
        let lengths = [random.usize(1..70), [64, 131][random.usize(..2)]];
        let (count, [from, to]) = (
            lengths[0] * lengths[1],
            [(); 2].map(|()| random.usize(..40)),
        );
        let values = Vec::from_iter((0..count).map(|_| bf16::from(random.i8(..))));
        let mut input = vec![0xAB; from];
        input.extend(values.iter().flat_map(|it| it.to_le_bytes()));
        let mut expected = vec![0xCD; to];
        expected.extend(values.iter().flat_map(|it| it.to_f32().to_le_bytes()));
        expected.extend([0xCD; 40]);

        let input = caller.stream.clone_htod(&input)?;
        let output = caller.stream.clone_htod(&vec![0xCD_u8; expected.len()])?;
        let source = TensorView::dense(
            &caller.wrap(&input, from, 2 * count)?,
            Format::Bf16,
            &lengths,
        )?;
        let target =
            TensorView::dense(&caller.wrap(&output, to, 4 * count)?, Format::F32, &lengths)?;
        let work =
            |client: &Client| anyhow::Ok(convert(client, &source, &target, Overflow::Saturate)?);
        caller.joined.enqueue(work)?;
        ensure!(
            caller.stream.clone_dtoh(&output)? == expected,
            "{lengths:?} at {from} and {to}"
        );
    }
    Ok(())
}

fn buffers_that_are_wrapped_separately_are_seen_to_overlap() -> Result<()> {
    let caller = Caller::new()?;
    let memory = caller.stream.alloc_zeros::<u8>(4096)?;
    let view = |start| {
        anyhow::Ok(TensorView::dense(
            &caller.wrap(&memory, start, 1024)?,
            Format::F32,
            &[16, 16],
        )?)
    };
    let copy = |from, to| {
        let (from, to) = (view(from)?, view(to)?);
        (caller.joined)
            .enqueue(|client| anyhow::Ok(convert(client, &from, &to, Overflow::Saturate)?))
    };
    let error = copy(0, 1020).err().context("an overlap was accepted")?;
    ensure!(format!("{error:#}").contains("overlap"), "{error:#}");
    copy(0, 1024)
}

fn launches_are_in_order_with_the_callers_copies() -> Result<()> {
    for caller in [
        Caller::new()?,
        Caller::on(|context| Ok(context.default_stream()))?,
    ] {
        let (mut a, b) = (
            caller.stream.alloc_zeros::<u32>(64)?,
            caller.stream.alloc_zeros::<u32>(64)?,
        );
        let handles = [caller.wrap(&a, 0, 256)?, caller.wrap(&b, 0, 256)?];
        let mut expected = 0_u32;
        // This many shapes need more than one page of metadata buffers.
        for rows in 1..10_000 {
            caller.joined.enqueue(|client| {
                step(client, handles.each_ref(), 3, rows, 64);
                anyhow::Ok(())
            })?;
            caller.stream.memcpy_dtod(&b, &mut a)?;
            expected = expected.wrapping_mul(3).wrapping_add(rows as u32);
        }
        ensure!(caller.stream.clone_dtoh(&a)? == [expected; 64]);
    }
    Ok(())
}

fn the_callers_graph_outlives_later_work_and_the_joined_stream() -> Result<()> {
    let caller = Caller::new()?;
    let (a, b) = (
        caller.stream.clone_htod(&[5_u32; 64])?,
        caller.stream.alloc_zeros::<u32>(64)?,
    );
    let [input, output] = [caller.wrap(&a, 0, 256)?, caller.wrap(&b, 0, 256)?];
    // A new kernel, a new shape and a temporary buffer all first appear in the capture.
    let graph = caller.capture(|client| {
        let between = client.empty(256);
        step(client, [&input, &between], 2, 7, 96);
        step(client, [&between, &output], 10, 3, 96);
        Ok(())
    })?;
    caller.joined.enqueue(|client| {
        let later = client.create_from_slice(&[9; 256]);
        (1..10_000).for_each(|rows| step(client, [&input, &client.empty(256)], 1, rows, 64));
        graph.launch()?;
        ensure!(
            client.read_one(later)?[..] == [9; 256],
            "the graph wrote a later tensor"
        );
        Ok(())
    })?;
    let Caller { joined, stream } = caller;
    drop(joined);
    let mut b = b;
    stream.memset_zeros(&mut b)?;
    graph.launch()?;
    ensure!(stream.clone_dtoh(&b)? == [(5 * 2 + 7) * 10 + 3; 64]);
    Ok(())
}

fn a_copy_or_a_wait_in_a_capture_is_refused_and_the_capture_goes_on() -> Result<()> {
    let caller = Caller::new()?;
    let (a, b) = (
        caller.stream.clone_htod(&[5_u32; 64])?,
        caller.stream.alloc_zeros::<u32>(64)?,
    );
    let handles = [caller.wrap(&a, 0, 256)?, caller.wrap(&b, 0, 256)?];
    let graph = caller.capture(|client| {
        let errors = [
            client.read_one(handles[0].clone()).err(),
            block_on(client.sync()).err(),
            client.check([&client.create_from_slice(&[1; 4])]).err(),
        ];
        for error in errors {
            ensure!(
                error
                    .context("it was accepted")?
                    .to_string()
                    .contains("being captured")
            );
        }
        step(client, handles.each_ref(), 2, 1, 64);
        Ok(())
    })?;
    graph.launch()?;
    ensure!(caller.stream.clone_dtoh(&b)? == [11; 64]);
    Ok(())
}

fn a_launch_that_leaves_the_callers_memory_unwritten_is_an_error_once() -> Result<()> {
    let caller = Caller::new()?;
    let (a, b) = (
        caller.stream.clone_htod(&[5_u32; 64])?,
        caller.stream.alloc_zeros::<u32>(64)?,
    );
    let handles = [caller.wrap(&a, 0, 256)?, caller.wrap(&b, 0, 256)?];
    let run = |threads| {
        caller.joined.enqueue(|client| {
            step(client, handles.each_ref(), 2, 1, threads);
            Ok::<_, Error>(client.clone())
        })
    };
    let error = run(2048).err().context("2048 threads were accepted")?;
    ensure!(error.to_string().contains("2048"), "{error}");
    let escaped = run(64)?;

    step(&escaped, [&handles[1], &handles[0]], 100, 1, 64);
    let error = run(64)
        .err()
        .context("a launch outside `enqueue` was accepted")?;
    ensure!(
        error.to_string().contains("outside `Stream::enqueue`"),
        "{error}"
    );
    ensure!(caller.stream.clone_dtoh(&a)? == [5; 64]);
    ensure!(caller.stream.clone_dtoh(&b)? == [11; 64]);
    Ok(())
}

fn bad_streams_pointers_and_sizes_are_errors() -> Result<()> {
    let caller = Caller::new()?;
    // SAFETY: both are streams that always exist, and neither pointer is given to a kernel.
    let errors = unsafe {
        [
            (
                Stream::join(Api::Cuda, 0, ptr::without_provenance_mut(2)).err(),
                "per-thread",
            ),
            (
                Stream::join(Api::Cuda, 99, ptr::null_mut()).err(),
                "there is no cuda:99",
            ),
            (caller.joined.wrap(0, 4).err(), "null"),
            (caller.joined.wrap(u64::MAX, 4).err(), "past every"),
        ]
    };
    for (error, cause) in errors {
        ensure!(error.context(cause)?.to_string().contains(cause));
    }

    let client = wavetile_attach::open(Api::Cuda, 0)?;
    let half = client.properties().memory.max_page_size as usize / 5 * 3;
    let (first, second) = (client.empty(half), client.empty(half));
    client.check([&first])?;
    let error = client
        .check([&second])
        .err()
        .context("the device's memory was given out twice")?;
    ensure!(
        error.to_string().contains("out of device memory"),
        "{error}"
    );
    drop((first, second));
    // This allocation fits only if the pool frees the memory of `first`.
    Ok(client.check([&client.empty(half / 2)])?)
}

fn main() -> ExitCode {
    macro_rules! named {
        ($($test:ident),* $(,)?) => { [$((stringify!($test), $test as fn() -> Result<()>)),*] };
    }
    let tests = named![
        pointers_of_any_alignment_are_read_and_written_within_their_bytes,
        buffers_that_are_wrapped_separately_are_seen_to_overlap,
        launches_are_in_order_with_the_callers_copies,
        the_callers_graph_outlives_later_work_and_the_joined_stream,
        a_copy_or_a_wait_in_a_capture_is_refused_and_the_capture_goes_on,
        a_launch_that_leaves_the_callers_memory_unwritten_is_an_error_once,
        bad_streams_pointers_and_sizes_are_errors,
    ];
    let trials = tests.map(|(name, test)| {
        Trial::ignorable_test(name, move || match wavetile_attach::open(Api::Cuda, 0) {
            Err(error) => Ok(Completion::ignored_with(error.to_string())),
            Ok(_) => Ok(test()
                .map(|()| Completion::Completed)
                .map_err(|it| format!("{it:#}"))?),
        })
    });
    let mut arguments = Arguments::from_args();
    // A capture in the global mode forbids some calls in every other thread.
    arguments.test_threads = Some(1);
    libtest_mimic::run(&arguments, trials.into()).exit_code()
}
