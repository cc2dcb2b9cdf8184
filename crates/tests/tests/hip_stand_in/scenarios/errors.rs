//! A mistake, or a failure of the driver, is an error that names it.

use std::{ffi::c_void, ptr};

use anyhow::{Result, ensure};
use cubecl::future::block_on;
use cubecl_hip_sys::*;
use wavetile::{Format, Overflow, TensorView};
use wavetile_attach::{Api, Stream};

use super::{Joined, fails_naming, same};
use crate::{
    caller::Caller,
    driver::{Chip, GFX942, GFX950, hip},
    kernels::{self, GRID},
    process::Scenario,
};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new("a_wrong_device_or_stream_is_an_error", GFX950, wrong_choice),
        Scenario::new("a_machine_with_no_gpu_is_an_error", GFX942, no_gpu),
        Scenario::new(
            "a_failed_call_is_named_and_can_be_repeated",
            GFX950,
            failed_calls,
        ),
        Scenario::new(
            "a_failed_allocation_or_kernel_fails_the_read",
            GFX942,
            failed_read,
        ),
        Scenario::new("a_launch_outside_enqueue_is_refused", GFX942, outside),
        Scenario::new(
            "a_later_write_does_not_hide_a_failed_launch",
            GFX942,
            overwritten,
        ),
        Scenario::new("a_grid_beyond_the_chip_is_an_error", GFX942, grids),
    ]
}

fn wrong_choice(chip: Chip) -> Result<()> {
    fails_naming(wavetile_attach::open(Api::Hip, 2), &["hip:2"])?;
    // SAFETY: each stream is one of HIP's own, or the caller's, which is never destroyed.
    let join = |index, stream: *mut c_void| unsafe { Stream::join(Api::Hip, index, stream) };
    fails_naming(
        join(usize::MAX, ptr::null_mut()),
        &[&usize::MAX.to_string()],
    )?;
    fails_naming(
        join(chip.index, ptr::without_provenance_mut(2)),
        &["per-thread"],
    )?;
    fails_naming(
        join(GFX942.index, Caller::new(chip)?.stream.cast()),
        &["stream", "hip:1"],
    )
}

fn no_gpu(_: Chip) -> Result<()> {
    for call in ["hipInit", "hipGetDeviceCount"] {
        hip().failing.insert(call, hipError_t_hipErrorNoDevice);
    }
    fails_naming(wavetile_attach::open(Api::Hip, 0), &["hip:0", "no GPU"])
}

/// Makes each driver call fail, in the order in which a first launch makes the calls.
fn failed_calls(chip: Chip) -> Result<()> {
    let joined = Joined::new(chip)?;
    let (image, memory) = (
        hipError_t_hipErrorInvalidImage,
        hipError_t_hipErrorOutOfMemory,
    );
    let (value, resources) = (
        hipError_t_hipErrorInvalidValue,
        hipError_t_hipErrorLaunchOutOfResources,
    );
    for (call, status, words) in [
        (
            "hipModuleLoadData",
            image,
            "hipModuleLoadData failed with hipErrorInvalidImage",
        ),
        (
            "hipMalloc",
            memory,
            "hipMalloc failed with hipErrorOutOfMemory",
        ),
        (
            "hipMalloc",
            value,
            "hipMalloc failed with hipErrorInvalidValue",
        ),
        (
            "hipHostMalloc",
            value,
            "hipHostMalloc failed with hipErrorInvalidValue",
        ),
        (
            "hipMemcpyHtoDAsync",
            value,
            "hipMemcpyHtoDAsync failed with hipErrorInvalidValue",
        ),
        (
            "hipModuleLaunchKernel",
            resources,
            "hipModuleLaunchKernel failed with hipErrorLaunchOutOfResources",
        ),
    ] {
        hip().failing = [(call, status)].into();
        fails_naming(joined.scale([1]), &[words])?;
    }
    hip().failing.clear();
    joined.scale([1])?;
    same("tags", joined.finish()?, vec![1])
}

fn failed_read(chip: Chip) -> Result<()> {
    let client = wavetile_attach::open(Api::Hip, chip.index)?;
    hip().failing = [("hipMalloc", hipError_t_hipErrorOutOfMemory)].into();
    let read = || client.read_one(client.create_from_slice(&[1; 100]));
    fails_naming(read(), &["out of device memory"])?;

    // A kernel's fault shows in the next wait.
    hip().failing = [("hipStreamSynchronize", hipError_t_hipErrorIllegalAddress)].into();
    fails_naming(read(), &["hipErrorIllegalAddress"])?;
    fails_naming(block_on(client.sync()), &["hipErrorIllegalAddress"])
}

fn outside(chip: Chip) -> Result<()> {
    let joined = Joined::new(chip)?;
    let client = joined.stream.enqueue(|client| anyhow::Ok(client.clone()))?;
    kernels::scale(&client, &joined.buffers, GRID, 1);
    fails_naming(joined.scale([]), &["outside `Stream::enqueue`"])?;
    joined.scale([2])?;
    same("tags", joined.finish()?, vec![2])?;

    let [from, _, to] = joined
        .buffers
        .each_ref()
        .map(|it| TensorView::dense(it, Format::F32, &[2, 4]));
    let converted = wavetile_kernels::convert(&client, &from?, &to?, Overflow::Saturate);
    fails_naming(converted, &["outside `Stream::enqueue`"])
}

/// The second launch may write different elements of the buffer from those that the first would have
/// written.
fn overwritten(chip: Chip) -> Result<()> {
    let joined = Joined::new(chip)?;
    let buffer = |number: usize| TensorView::dense(&joined.buffers[number], Format::F32, &[2, 4]);
    let (from, to) = (buffer(0)?, buffer(2)?);
    let after_a_failure = |is_told| {
        hip().failing = [("hipModuleLaunchKernel", hipError_t_hipErrorInvalidValue)].into();
        joined.stream.enqueue(|client| {
            let convert = || wavetile_kernels::convert(client, &from, &to, Overflow::Saturate);
            convert()?;
            let asked = if is_told { &joined.buffers[2..] } else { &[] };
            same("the check's result", client.check(asked).is_err(), is_told)?;
            hip().failing.clear();
            anyhow::Ok(convert()?)
        })
    };
    joined.stream.enqueue(|client| {
        anyhow::Ok(wavetile_kernels::convert(
            client,
            &from,
            &to,
            Overflow::Saturate,
        )?)
    })?;
    fails_naming(after_a_failure(false), &["hipModuleLaunchKernel"])?;
    after_a_failure(true)
}

/// A workgroup has 16 threads along x, so the thread count of 2^28 workgroups overflows 32 bits.
fn grids(chip: Chip) -> Result<()> {
    let joined = Joined::new(chip)?;
    let launch = |grid| {
        joined.stream.enqueue(|client| {
            kernels::scale(client, &joined.buffers, grid, 1);
            anyhow::Ok(())
        })
    };
    for grid in [[1 << 28, 1, 1], [1, 65537, 1], [1, 1, 65537]] {
        ensure!(launch(grid).is_err(), "{grid:?} is no error");
    }
    // HIP refuses these itself, so the runtime may pass them on.
    hip().violations.clear();
    launch([0, 1, 1])?;
    launch([(1 << 28) - 1, 1, 1])?;
    same("tags", joined.finish()?, vec![1])
}
