//! CubeCL's server contract: memory, transfers and errors.

use std::{collections::HashMap, fmt, future::ready, sync::Arc};

use cubecl_common::{
    bytes::Bytes,
    device::{DeviceId, DeviceService, ServerUtilitiesHandle, ServiceId},
    profile::ProfileDuration,
};
use cubecl_environment::{future::DynFut, stream::StreamId};
use cubecl_server::{
    allocator::PitchedMemoryLayoutPolicy,
    dry_run::LaunchMode,
    id::KernelId,
    kernel::CubeKernel,
    logging::ServerLogger,
    memory_management::{
        ManagedMemoryHandle, MemoryAllocationMode, PageUpdate, StreamMemoryReport,
    },
    server::{
        BufferBinding, CopyDescriptor, CubeCount, KernelArguments, LaunchError, ProfileError,
        ProfilingToken, Server, ServerCommunication, ServerError, ServerStorage, ServerUtilities,
    },
    storage::ManagedResource,
    timestamp_profiler::TimestampProfiler,
};
use wavetile::Arch;
use wavetile_server::{Close, Isa, Memory, Rows};

use super::{
    properties::properties,
    storage::{HostBytes, HostStorage},
};
use crate::{
    emulator::{Settings, SharedLog},
    lanes::JUNK,
    program::Program,
};

/// A larger buffer is not filled with junk, so that only the parts in use take the host's memory.
const MOST_JUNK: u64 = 2 << 30;

/// The CubeCL server behind an emulator's clients.
pub struct EmulatorServer {
    pub(super) settings: Settings,
    pub(super) log: SharedLog,
    pub(super) programs: HashMap<KernelId, Arc<Program>>,
    pub(super) utilities: Arc<ServerUtilities>,
    pub(super) memory: Memory<HostStorage>,
    timestamps: TimestampProfiler,
}

impl EmulatorServer {
    pub(super) fn new(id: DeviceId, settings: Settings, log: SharedLog) -> Self {
        let (properties, logger) = (properties(settings), Arc::new(ServerLogger::default()));
        // With no pools, a dropped buffer goes back to the host at the next allocation.
        let mode = MemoryAllocationMode::Dedicated;
        let memory = Memory::new(HostStorage::default(), &properties.memory, mode);
        let layouts = PitchedMemoryLayoutPolicy::new(properties.memory.alignment as usize);
        let (utilities, _) = ServerUtilities::init(
            ServiceId::of::<Self>(id),
            "wavetile-emu",
            properties,
            Isa::from(settings.arch).target_properties(),
            logger,
            layouts,
        );
        EmulatorServer {
            settings,
            log,
            programs: HashMap::new(),
            utilities: Arc::new(utilities),
            memory,
            timestamps: TimestampProfiler::default(),
        }
    }

    /// Marks the outputs of a piece of work as written, or as failed with its error.
    pub(super) fn settle(&mut self, outputs: &[BufferBinding], result: Result<(), ServerError>) {
        if let Err(error) = &result {
            self.timestamps.failure(error);
        }
        self.memory.settle(outputs, result);
    }

    /// Returns the error of one of `buffers`. Otherwise returns the error of a failed launch that
    /// has not been reported yet and that `concerns` the caller.
    fn tell<'a>(
        &self,
        buffers: impl IntoIterator<Item = &'a BufferBinding>,
        concerns: impl Fn(&ServerError) -> bool,
    ) -> Result<(), ServerError> {
        let own = self.memory.ensure_written(buffers);
        let untold = self
            .log
            .lock()
            .untold
            .take_if(|error| own.is_err() || concerns(error));
        own.and(untold.map_or(Ok(()), Err))
    }

    fn read_tensor(&mut self, tensor: &CopyDescriptor) -> Result<Bytes, ServerError> {
        let stored = self.memory.resource(&tensor.handle)?;
        Ok(Bytes::from_bytes_vec(
            Rows::of(tensor)?.gather(stored.read()),
        ))
    }

    fn write_tensor(&mut self, tensor: &CopyDescriptor, data: &[u8]) -> Result<(), ServerError> {
        let (mut stored, rows) = (self.memory.resource(&tensor.handle)?, Rows::of(tensor)?);
        rows.check_holds(data)?;
        rows.scatter(data, stored.write());
        Ok(())
    }
}

impl Close for EmulatorServer {}

impl Server for EmulatorServer {
    fn logger(&self) -> Arc<ServerLogger> {
        self.utilities.logger.clone()
    }

    fn utilities(&self) -> Arc<ServerUtilities> {
        self.utilities.clone()
    }

    fn initialize_memory(
        &mut self,
        memory: ManagedMemoryHandle,
        size: u64,
        _: StreamId,
    ) -> Result<(), ServerError> {
        self.memory.allocate(&memory, size, PageUpdate::Allow)?;
        // Nothing runs while recording, so huge buffers need never be touched.
        if !self.settings.recording && size <= MOST_JUNK {
            let mut bytes = self
                .memory
                .pools()
                .get_resource(memory.binding(), None, None)?;
            let (words, tail) = bytes.write().as_chunks_mut();
            words.fill(JUNK.to_le_bytes());
            tail.fill(JUNK as u8);
        }
        Ok(())
    }

    fn read(
        &mut self,
        tensors: Vec<CopyDescriptor>,
        _: StreamId,
    ) -> DynFut<Result<Vec<Bytes>, ServerError>> {
        // CubeCL promises that a refused launch invalidates only its own outputs.
        let arose_in_a_kernel =
            |error: &ServerError| matches!(error, ServerError::Launch(LaunchError::Unknown { .. }));
        let told = self.tell(
            tensors.iter().map(|tensor| &tensor.handle),
            arose_in_a_kernel,
        );
        let read = |()| {
            tensors
                .iter()
                .map(|tensor| self.read_tensor(tensor))
                .collect()
        };
        Box::pin(ready(told.and_then(read)))
    }

    fn write(&mut self, tensors: Vec<(CopyDescriptor, Bytes)>, _: StreamId) {
        for (tensor, data) in tensors {
            let result = self.write_tensor(&tensor, &data);
            self.settle(&[tensor.handle], result);
        }
    }

    fn sync(
        &mut self,
        buffers: Vec<BufferBinding>,
        _: StreamId,
    ) -> DynFut<Result<(), ServerError>> {
        Box::pin(ready(self.tell(&buffers, |_| true)))
    }

    fn check(&mut self, buffers: Vec<BufferBinding>, _: StreamId) -> Result<(), ServerError> {
        let own = self.memory.ensure_written(&buffers);
        // `launch!` makes this call in order to return a refusal. That refusal then needs no second
        // report.
        let is_told = own.as_ref().is_err_and(ServerError::is_refusal);
        (self.log.lock().untold).take_if(|untold| is_told && untold.is_refusal());
        own
    }

    unsafe fn launch(
        &mut self,
        kernel: Box<dyn CubeKernel>,
        count: CubeCount,
        arguments: KernelArguments,
        _: StreamId,
        mode: LaunchMode,
    ) {
        self.handle_launch(kernel.into(), &count, &arguments, mode);
    }

    fn flush(&mut self, _: StreamId) -> Result<(), ServerError> {
        Ok(())
    }

    fn memory_report(&mut self, stream: StreamId) -> Option<StreamMemoryReport> {
        Some(self.memory.report(stream))
    }

    fn memory_cleanup(&mut self, _: StreamId) -> Result<(), ServerError> {
        self.memory.release_unused();
        Ok(())
    }

    fn start_profile(&mut self, _: StreamId) -> Result<ProfilingToken, ServerError> {
        Ok(self.timestamps.start())
    }

    fn end_profile(
        &mut self,
        _: StreamId,
        token: ProfilingToken,
    ) -> Result<ProfileDuration, ProfileError> {
        self.timestamps.stop(token)
    }

    fn allocation_mode(&mut self, mode: MemoryAllocationMode, _: StreamId) {
        self.memory.pools().mode(mode);
    }
}

impl ServerStorage for EmulatorServer {
    type Storage = HostStorage;

    fn get_resource(
        &mut self,
        buffer: BufferBinding,
        _: StreamId,
    ) -> Result<ManagedResource<HostBytes>, ServerError> {
        self.memory.ensure_written([&buffer])?;
        let resource = self.memory.resource(&buffer)?;
        Ok(ManagedResource::new(buffer.memory, resource))
    }
}

impl ServerCommunication for EmulatorServer {}

impl DeviceService for EmulatorServer {
    fn init(id: DeviceId) -> Self {
        Self::new(id, Settings::new(Arch::Gfx942), SharedLog::default())
    }

    fn utilities(&self) -> ServerUtilitiesHandle {
        self.utilities.clone()
    }
}

impl fmt::Debug for EmulatorServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("EmulatorServer")
            .field(&self.settings)
            .finish()
    }
}
