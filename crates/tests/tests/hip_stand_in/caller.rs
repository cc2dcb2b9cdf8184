//! A program that has its own HIP stream and memory, as PyTorch has.

use std::{ffi::c_int, mem, ptr};

use anyhow::Result;
use cubecl::server::Handle;
use cubecl_hip_sys::*;
use wavetile_attach::{Api, Stream};

use crate::driver::{Chip, Ran, hip};

pub struct Caller {
    pub chip: Chip,
    pub stream: hipStream_t,
}

impl Caller {
    /// Makes `chip` this thread's device, and takes its default stream.
    pub fn on_default_stream(chip: Chip) -> Result<Self> {
        hip().set_device(chip.index as c_int)?;
        let stream = ptr::null_mut();
        Ok(Caller { chip, stream })
    }

    /// As above, with a new stream.
    pub fn new(chip: Chip) -> Result<Self> {
        let mut caller = Self::on_default_stream(chip)?;
        hip().create_stream(&mut caller.stream, hipStreamNonBlocking)?;
        Ok(caller)
    }

    pub fn join(&self) -> Result<Stream> {
        // SAFETY: the stream is on this device, and is never destroyed.
        Ok(unsafe { Stream::join(Api::Hip, self.chip.index, self.stream.cast()) }?)
    }

    pub fn allocate(&self, bytes: usize) -> Result<usize> {
        let mut pointer = ptr::null_mut();
        hip().allocate(&mut pointer, bytes)?;
        Ok(pointer.addr())
    }

    /// Queues a copy of `data` to `address` on the stream.
    pub fn write(&self, address: usize, data: &[u8]) -> Result<()> {
        let (to, from) = (
            ptr::without_provenance_mut(address),
            data.as_ptr().cast_mut(),
        );
        // SAFETY: `data` has this length.
        Ok(unsafe { hip().upload(to, from.cast(), data.len(), self.stream) }?)
    }

    /// Waits for the stream, and takes the launches that have run since the last call.
    pub fn synchronize(&self) -> Result<Vec<Ran>> {
        hip().synchronize(self.stream)?;
        Ok(mem::take(&mut hip().ran))
    }

    /// Captures `work` in the global capture mode, which is the strictest and is PyTorch's default.
    pub fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<hipGraphExec_t> {
        hip().begin_capture(self.stream, hipStreamCaptureMode_hipStreamCaptureModeGlobal)?;
        let result = work();
        let (mut graph, mut executable) = (ptr::null_mut(), ptr::null_mut());
        hip().end_capture(self.stream, &mut graph)?;
        hip().instantiate(&mut executable, graph, 0)?;
        result.map(|()| executable)
    }

    /// Runs a graph to its end, and gives its launches.
    pub fn replay(&self, graph: hipGraphExec_t) -> Result<Vec<Ran>> {
        hip().launch_graph(graph, self.stream)?;
        self.synchronize()
    }
}

/// A handle for memory that [`Caller::allocate`] gave.
pub fn wrap(stream: &Stream, address: usize, bytes: usize) -> Result<Handle> {
    // SAFETY: the stand-in checks each use of device memory, and runs no kernel.
    Ok(unsafe { stream.wrap(address as u64, bytes) }?)
}
