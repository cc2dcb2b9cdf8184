//! The caller's stream, and the caller's memory.

use std::{
    ffi::c_void,
    fmt, hint,
    sync::{Arc, OnceLock},
};

use cubecl::{client::Client, server::Handle};
use cubecl_common::device_handle::DeviceHandle;
use cubecl_environment::stream::StreamId;
use cubecl_server::server::ServerError;
use wavetile_server::Close;

use crate::{
    Api, Error,
    device::Device,
    driver::Object,
    server::{self, Server},
};

/// Every device address is below this.
const ADDRESS_SPACE: u64 = 1 << 60;
/// `cudaStreamPerThread` and `hipStreamPerThread`.
const PER_THREAD: usize = 2;
/// The server's thread is usually done within microseconds, which is sooner than a sleeping thread
/// wakes up. So the caller polls this many times before it sleeps.
const POLLS: usize = 20_000;

/// A stream that belongs to the caller, such as PyTorch's or cudarc's, with kernels to put on it.
///
/// Make one for each stream, and keep it: it has a thread of its own. If its client has allocated
/// tensors, dropping it frees them, which waits for the device.
///
/// ```no_run
/// use wavetile::{Format, TensorView};
/// use wavetile_attach::Stream;
///
/// /// `weights` is the address of `rows` x 4096 bf16 values on the stream's device.
/// unsafe fn check(stream: &Stream, weights: u64, rows: usize) -> Result<(), Box<dyn std::error::Error>> {
///     // SAFETY: the caller says so.
///     let handle = unsafe { stream.wrap(weights, rows * 4096 * 2) }?;
///     let weights = TensorView::dense(&handle, Format::Bf16, &[rows, 4096])?;
///     stream.enqueue(|client| {
///         println!("{:?}", weights.to_vec::<f32>(client)?);
///         Ok(())
///     })
/// }
/// # fn main() {}
/// ```
pub struct Stream {
    /// A handle for all addresses, of which each wrapped buffer is a part. Views therefore see the
    /// real alignment of each buffer, and whether two of them overlap.
    address_space: Handle,
    client: Client,
    server: DeviceHandle<Server>,
    /// Dropped last, when the client is gone.
    _stop: StopUnused,
}

struct StopUnused;

impl Drop for StopUnused {
    fn drop(&mut self) {
        wavetile_server::stop_unused();
    }
}

impl Stream {
    /// Joins `stream`, a `hipStream_t` or a `CUstream` of the GPU with this `index`. A null pointer
    /// is the device's default stream.
    ///
    /// Kernels are launched from another thread, so the per-thread default stream is refused. So is
    /// a stream of another device, or of a CUDA context other than the primary one.
    ///
    /// # Safety
    ///
    /// `stream` must be a stream of this driver, and must not be destroyed before the result is
    /// dropped.
    pub unsafe fn join(api: Api, index: usize, stream: *mut c_void) -> Result<Self, Error> {
        if stream.addr() == PER_THREAD {
            let reason = "the per-thread default stream is a different one on the thread that \
                          launches kernels; create a stream and join that";
            return Err(Error::Stream(reason.into()));
        }
        let stream = Object(stream.expose_provenance());
        let client = server::start(Device::get(api, index)?, Some(stream))?;
        let service = client.service_id();
        let server = DeviceHandle::<Server>::new(service.device);
        let foreign = server::ask(&server, |server| server.memory.foreign().clone());
        Ok(Stream {
            address_space: Handle::from_memory(
                foreign,
                service,
                StreamId::current(),
                ADDRESS_SPACE,
            ),
            client,
            server,
            _stop: StopUnused,
        })
    }

    /// A handle for `bytes` bytes of the caller's device memory at `address`. Nothing is copied,
    /// and the memory stays the caller's to free.
    ///
    /// The address may have any alignment, and wrapped buffers may overlap: a `TensorView` of the
    /// handle knows both from the real addresses.
    ///
    /// # Safety
    ///
    /// - The bytes must be memory that this stream's device can read, and write if a kernel has them
    ///   as an output.
    /// - They must stay allocated until the device has run all the work that was given the handle.
    ///   That includes every replay of a graph that captured such work.
    /// - Work on other streams must not write them, or read an output, while that work runs.
    pub unsafe fn wrap(&self, address: u64, bytes: usize) -> Result<Handle, Error> {
        let refuse = |reason| Error::Address {
            address,
            bytes,
            reason,
        };
        // Allocators give empty tensors a null pointer.
        if address == 0 && bytes > 0 {
            return Err(refuse("the pointer is null"));
        }
        let end = address.checked_add(bytes as u64);
        let after = end.and_then(|end| ADDRESS_SPACE.checked_sub(end));
        let after = after.ok_or_else(|| refuse("they reach past every device address"))?;
        Ok(self
            .address_space
            .clone()
            .offset_start(address)
            .offset_end(after))
    }

    /// Runs `work`, and returns once everything that it launched is on the stream.
    ///
    /// Those kernels therefore run after what the caller put on the stream before this call, and
    /// before what the caller puts on it afterwards. Launches do not wait for the GPU, so the call may be
    /// made while the stream is being captured in a graph. The stream is not to be used in any other
    /// way from inside `work`, since its launches have not all reached the stream yet.
    ///
    /// The result is `work`'s own error, or else the failure of a launch that should have written
    /// wrapped memory. The client refuses work outside this call.
    pub fn enqueue<T, E: From<Error>>(
        &self,
        work: impl FnOnce(&Client) -> Result<T, E>,
    ) -> Result<T, E> {
        /// Hands the stream back also when `work` panics.
        struct Lent<'a>(&'a Stream);
        impl Drop for Lent<'_> {
            fn drop(&mut self) {
                drop(self.0.hand_back());
            }
        }

        self.server.submit(Server::borrow_stream);
        let lent = Lent(self);
        let result = work(&self.client);
        std::mem::forget(lent);
        let written = self.hand_back();
        let value = result?;
        written.map_err(|error| Error::Unwritten(Box::new(error)))?;
        Ok(value)
    }

    /// Waits until the server's thread has done all that was queued for it.
    fn hand_back(&self) -> Result<(), ServerError> {
        let answer = Arc::new(OnceLock::new());
        let to_give = answer.clone();
        self.server
            .submit(move |server| drop(to_give.set(server.return_stream())));
        self.server.flush_queue();
        for _ in (0..POLLS).take_while(|_| answer.get().is_none()) {
            hint::spin_loop();
        }
        answer.wait().clone()
    }
}

impl Drop for Stream {
    /// A clone of the client may outlive the caller's stream, so the server lets go of it now.
    fn drop(&mut self) {
        server::ask(&self.server, Server::close);
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let device = &self.client.properties().identity.name;
        f.debug_tuple("Stream").field(device).finish()
    }
}
