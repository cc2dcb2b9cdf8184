//! CubeCL's server contract, on one stream.
//!
//! CubeCL runs each server on a thread of its own, and queues a client's calls for it. All work goes
//! to the one stream in that order, whichever thread it came from.

mod graphs;
mod info;
mod launch;
mod queue;
mod storage;
mod tensor_map;
mod transfer;

use std::{fmt, future::ready, sync::Arc};

use cubecl::{client::Client, prelude::KernelId};
use cubecl_common::{
    bytes::Bytes,
    device::{DeviceId, DeviceService, ServerUtilitiesHandle, ServiceId},
    device_handle::{CallResultExt, DeviceHandle},
    profile::ProfileDuration,
};
use cubecl_environment::{collections::HashMap, future::DynFut, stream::StreamId};
use cubecl_server::{
    allocator::PitchedMemoryLayoutPolicy,
    dry_run::LaunchMode,
    id::GraphId,
    kernel::CubeKernel,
    logging::ServerLogger,
    memory_management::{
        ManagedMemoryHandle, MemoryAllocationMode, PageUpdate, StreamMemoryReport,
    },
    server::{
        self, BufferBinding, CopyDescriptor, CubeCount, IoError, KernelArguments, ProfileError,
        ProfilingToken, ServerCommunication, ServerError, ServerStorage, ServerUtilities,
    },
    storage::{ManagedResource, StorageId},
    timestamp_profiler::TimestampProfiler,
};
use wavetile_server::{Close, Memory};

use self::{
    graphs::Graphs,
    info::InfoBuffers,
    launch::Values,
    queue::{Ownership, Queue},
    storage::{Place, Span, Storage},
    transfer::InFlight,
};
pub(crate) use self::{info::InfoPool, storage::PinnedPool};
use crate::{
    Error,
    compile::Kernel,
    device::Device,
    driver::{Address, Object},
};

pub(crate) struct Server {
    device: &'static Device,
    stream: Ownership,
    utilities: Arc<ServerUtilities>,
    pub memory: Memory<Storage>,
    /// The device's kernels that this server has launched, which it finds again without a lock.
    kernels: HashMap<KernelId, &'static Kernel>,
    values: Values,
    info: InfoBuffers,
    in_flight: InFlight,
    graphs: Graphs,
    timestamps: TimestampProfiler,
}

/// Starts a server on the `callers` stream, or else on a new one.
pub(crate) fn start(device: &'static Device, callers: Option<Object>) -> Result<Client, Error> {
    let client = wavetile_server::start(|id| Server::new(id, device));
    let connect = |server: &mut Server| {
        server.stream = Ownership::connect(device, callers)?;
        Ok(())
    };
    ask(&DeviceHandle::new(client.service_id().device), connect).map(|()| client)
}

/// Runs `task` on a server's thread, after all that is queued for it.
pub(crate) fn ask<T: Send>(
    server: &DeviceHandle<Server>,
    task: impl FnOnce(&mut Server) -> T + Send,
) -> T {
    server.submit_blocking(task).unwrap_or_resume()
}

/// The address of a buffer, and its allocation if that is the server's own.
fn locate(
    memory: &mut Memory<Storage>,
    buffer: &BufferBinding,
) -> Result<(Address, Option<StorageId>), IoError> {
    if memory.is_foreign(buffer) {
        return Ok((buffer.range().start, None));
    }
    let span = memory.resource(buffer)?;
    Ok((span.address, Some(span.allocation)))
}

impl Server {
    fn new(id: DeviceId, device: &'static Device) -> Self {
        let memory = &device.properties.memory;
        let (utilities, captures) = ServerUtilities::init(
            ServiceId::of::<Self>(id),
            "wavetile-attach",
            device.properties.clone(),
            device.isa.target_properties(),
            Arc::new(ServerLogger::default()),
            PitchedMemoryLayoutPolicy::new(memory.alignment as usize),
        );
        let storage = Storage::new(device.driver, Place::Device);
        Server {
            device,
            stream: Ownership::Closed,
            utilities: Arc::new(utilities),
            memory: Memory::new(storage, memory, MemoryAllocationMode::Auto),
            kernels: HashMap::default(),
            values: Values::default(),
            info: InfoBuffers::default(),
            in_flight: InFlight::default(),
            graphs: Graphs::new(&captures),
            timestamps: TimestampProfiler::default(),
        }
    }

    fn queue(&self) -> Result<Queue, Error> {
        self.stream.queue(self.device.driver)
    }

    /// Starts a call of `Stream::enqueue`.
    pub fn borrow_stream(&mut self) {
        if let Ownership::Callers { loans, .. } = &mut self.stream {
            *loans += 1;
        }
    }

    /// Ends a call of `Stream::enqueue`, and fails if failed work left the caller's memory unwritten.
    pub fn return_stream(&mut self) -> Result<(), ServerError> {
        let written = self.memory.ensure_foreign_written();
        if let Ownership::Callers { loans, .. } = &mut self.stream {
            *loans -= 1;
            // Calls from several threads may overlap, and a failure may belong to any of them. So
            // it is kept, and reported by each, until the last one ends.
            if *loans == 0 {
                self.memory.forget_foreign_failures();
            }
        }
        written
    }

    /// Marks the outputs of a piece of work as written, or as carrying its error.
    fn settle<'a>(
        &mut self,
        outputs: impl IntoIterator<Item = &'a BufferBinding>,
        result: Result<(), ServerError>,
    ) {
        if let Err(error) = &result {
            self.timestamps.failure(error);
        }
        self.graphs.note(&result);
        self.memory.settle(outputs, result);
    }

    fn allocate(&mut self, handle: &ManagedMemoryHandle, size: u64) -> Result<(), ServerError> {
        let is_capturing = self.queue().and_then(Queue::is_capturing);
        if is_capturing.map_err(|error| self.memory.refuse(handle, error.into()))? {
            return self.memory.allocate(handle, size, PageUpdate::AddOnly);
        }
        let allocated = self.memory.allocate(handle, size, PageUpdate::Allow);
        if allocated.is_err() {
            self.memory.release_unused();
        }
        // Freeing has to wait for the device. The pools retire memory only rarely.
        if self.memory.pools().storage().has_retired() && self.wait().is_ok() && allocated.is_err()
        {
            return self.memory.allocate(handle, size, PageUpdate::Allow);
        }
        allocated
    }
}

impl Close for Server {
    /// Waits for the stream only if the server has memory of its own to free. Memory that the
    /// device or a graph of the caller's may still use is leaked.
    fn close(&mut self) {
        self.borrow_stream();
        let Ok(queue) = self.queue() else { return };
        // The copies that retire a page must not become part of the caller's graph.
        if let Ok(false) = queue.is_capturing() {
            self.info.retire(queue, &self.device.info);
        }
        let is_idle = self.memory.pools().bytes_allocated() == 0
            && self.in_flight.is_empty()
            && self.graphs.is_empty();
        if is_idle || self.wait().is_ok() {
            self.graphs.destroy(None, queue);
            let storage = self.memory.pools().storage();
            self.graphs.of_caller().for_each(|it| storage.leak(it));
            // SAFETY: the stream has finished with any allocation that is left.
            unsafe { storage.free_all() };
        }
        std::mem::forget(std::mem::take(&mut self.in_flight));
        if let Ownership::Own(stream) = std::mem::replace(&mut self.stream, Ownership::Closed) {
            // SAFETY: the server created it, and cannot reach it any more.
            drop(unsafe { queue.driver.destroy_stream(stream) });
        }
    }
}

impl server::Server for Server {
    fn logger(&self) -> Arc<ServerLogger> {
        self.utilities.logger.clone()
    }

    fn utilities(&self) -> Arc<ServerUtilities> {
        self.utilities.clone()
    }

    fn initialize_memory(
        &mut self,
        handle: ManagedMemoryHandle,
        size: u64,
        _: StreamId,
    ) -> Result<(), ServerError> {
        self.allocate(&handle, size)
    }

    fn staging(&mut self, sizes: &[usize], _: StreamId) -> Result<Vec<Bytes>, ServerError> {
        self.queue()?;
        sizes
            .iter()
            .map(|&size| self.device.pinned.take(size))
            .collect()
    }

    fn read(
        &mut self,
        tensors: Vec<CopyDescriptor>,
        _: StreamId,
    ) -> DynFut<Result<Vec<Bytes>, ServerError>> {
        Box::pin(ready(self.download(&tensors)))
    }

    fn write(&mut self, tensors: Vec<(CopyDescriptor, Bytes)>, _: StreamId) {
        for (tensor, data) in tensors {
            let result = self.upload(&tensor, data);
            self.settle([&tensor.handle], result);
        }
    }

    fn sync(
        &mut self,
        buffers: Vec<BufferBinding>,
        _: StreamId,
    ) -> DynFut<Result<(), ServerError>> {
        Box::pin(ready(self.wait().and_then(|()| self.memory.tell(&buffers))))
    }

    fn check(&mut self, buffers: Vec<BufferBinding>, _: StreamId) -> Result<(), ServerError> {
        self.memory.tell(&buffers)
    }

    unsafe fn launch(
        &mut self,
        kernel: Box<dyn CubeKernel>,
        count: CubeCount,
        arguments: KernelArguments,
        _: StreamId,
        mode: LaunchMode,
    ) {
        self.handle_launch(&*kernel, &count, &arguments, mode);
    }

    /// All that was queued before this call is on the stream by now.
    fn flush(&mut self, _: StreamId) -> Result<(), ServerError> {
        Ok(())
    }

    fn graph_prepare(&mut self, owner: StreamId) -> Result<(), ServerError> {
        self.graphs.prepare(owner)
    }

    fn begin_capture(&mut self, _: StreamId) -> Result<(), ServerError> {
        self.graphs.begin(self.queue()?)
    }

    fn end_capture(&mut self, caller: StreamId) -> Result<GraphId, ServerError> {
        self.graphs.end(self.queue()?, caller)
    }

    fn replay(&mut self, graph: GraphId, _: StreamId) -> Result<(), ServerError> {
        self.graphs.replay(graph, self.queue()?)
    }

    /// A graph that cannot be destroyed now is destroyed when the server closes.
    fn graph_destroy(&mut self, graph: GraphId, _: StreamId) {
        if let (Ok(()), Ok(queue)) = (self.wait(), self.queue()) {
            self.graphs.destroy(Some(graph), queue);
        }
    }

    fn memory_report(&mut self, stream: StreamId) -> Option<StreamMemoryReport> {
        Some(self.memory.report(stream))
    }

    fn memory_cleanup(&mut self, _: StreamId) -> Result<(), ServerError> {
        self.memory.release_unused();
        self.wait()
    }

    fn start_profile(&mut self, _: StreamId) -> Result<ProfilingToken, ServerError> {
        self.wait().map(|()| self.timestamps.start())
    }

    fn end_profile(
        &mut self,
        _: StreamId,
        token: ProfilingToken,
    ) -> Result<ProfileDuration, ProfileError> {
        if let Err(error) = self.wait() {
            self.timestamps.failure(&error);
        }
        self.timestamps.stop(token)
    }

    fn allocation_mode(&mut self, mode: MemoryAllocationMode, _: StreamId) {
        self.memory.pools().mode(mode);
    }
}

impl ServerStorage for Server {
    type Storage = Storage;

    fn get_resource(
        &mut self,
        buffer: BufferBinding,
        _: StreamId,
    ) -> Result<ManagedResource<Span>, ServerError> {
        self.memory.ensure_written([&buffer])?;
        let span = self.memory.resource(&buffer)?;
        Ok(ManagedResource::new(buffer.memory, span))
    }
}

impl ServerCommunication for Server {}

impl DeviceService for Server {
    fn init(_: DeviceId) -> Self {
        unreachable!("`start` gives CubeCL every server, and no other code can name the type")
    }

    fn utilities(&self) -> ServerUtilitiesHandle {
        self.utilities.clone()
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Server").field(&self.stream).finish()
    }
}
