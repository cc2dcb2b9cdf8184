//! CubeCL's server contract: memory, transfers and errors.

use std::{collections::HashMap, fmt, future::ready, ops::Range, sync::Arc};

use cubecl_common::{
    bytes::Bytes,
    device::{DeviceId, DeviceService, ServerUtilitiesHandle, ServiceId},
    profile::ProfileDuration,
};
use cubecl_environment::{backtrace::BackTrace, future::DynFut, stream::StreamId};
use cubecl_server::{
    allocator::PitchedMemoryLayoutPolicy,
    dry_run::LaunchMode,
    id::KernelId,
    kernel::CubeKernel,
    logging::ServerLogger,
    memory_management::{
        Claim, Cleanup, ErrorGraph, FailureId, ManagedMemoryHandle, MemoryAllocationMode,
        MemoryConfiguration, MemoryManagement, MemoryManagementOptions, PageUpdate, Skipped,
        StreamMemoryReport,
    },
    server::{
        BufferBinding, CopyDescriptor, CubeCount, IoError, KernelArguments, LaunchError,
        ProfileError, ProfilingToken, Server, ServerCommunication, ServerError, ServerStorage,
        ServerUtilities,
    },
    storage::ManagedResource,
    timestamp_profiler::TimestampProfiler,
};
use wavetile::Arch;

use super::{
    properties::{properties, target_properties},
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
    memory: MemoryManagement<HostStorage>,
    failures: ErrorGraph,
    timestamps: TimestampProfiler,
}

/// Whether the rows are dense and evenly spaced, which is what GPUs can copy.
pub(super) fn has_plain_rows(shape: &[usize], strides: &[usize]) -> bool {
    let rank = shape.len();
    let is_nested =
        |axis: usize| shape[axis] == 1 || strides[axis] == strides[axis + 1] * shape[axis + 1];
    shape.contains(&0)
        || (rank == 0 || strides[rank - 1] == 1 || shape[rank - 1] == 1)
            && (0..rank.saturating_sub(2)).all(is_nested)
}

/// The bytes of each row of a tensor in a buffer of `size` bytes.
fn rows(
    tensor: &CopyDescriptor,
    size: usize,
) -> Result<impl Iterator<Item = Range<usize>> + use<>, IoError> {
    let (shape, rank) = (&tensor.shape, tensor.shape.len());
    let width = shape.last().unwrap_or(&1) * tensor.elem_size;
    let count: usize = if width == 0 {
        0
    } else {
        shape.iter().rev().skip(1).product()
    };
    let pitch = if rank > 1 {
        tensor.strides[rank - 2] * tensor.elem_size
    } else {
        width
    };
    if !has_plain_rows(shape, &tensor.strides) || count > 0 && (count - 1) * pitch + width > size {
        let backtrace = BackTrace::capture();
        return Err(IoError::UnsupportedStrides { backtrace });
    }
    Ok((0..count).map(move |row| row * pitch..row * pitch + width))
}

impl EmulatorServer {
    pub(super) fn new(id: DeviceId, settings: Settings, log: SharedLog) -> Self {
        let (properties, logger) = (properties(settings), Arc::new(ServerLogger::default()));
        // With no pools, a dropped buffer goes back to the host at the next allocation.
        let memory = MemoryManagement::from_configuration(
            HostStorage::default(),
            &properties.memory,
            MemoryConfiguration::default(),
            logger.clone(),
            MemoryManagementOptions::new("emulator").mode(MemoryAllocationMode::Dedicated),
        );
        let layouts = PitchedMemoryLayoutPolicy::new(properties.memory.alignment as usize);
        let (utilities, _) = ServerUtilities::init(
            ServiceId::of::<Self>(id),
            "wavetile-emu",
            properties,
            target_properties(settings.arch),
            logger,
            layouts,
        );
        EmulatorServer {
            settings,
            log,
            programs: HashMap::new(),
            utilities: Arc::new(utilities),
            memory,
            failures: ErrorGraph::default(),
            timestamps: TimestampProfiler::default(),
        }
    }

    pub(super) fn resource(&mut self, buffer: &BufferBinding) -> Result<HostBytes, IoError> {
        self.memory.get_resource(
            buffer.memory.clone(),
            buffer.offset_start,
            buffer.offset_end,
        )
    }

    /// Fails if one of `buffers` was left unwritten by work that failed.
    pub(super) fn ensure_written<'a>(
        &self,
        buffers: impl IntoIterator<Item = &'a BufferBinding>,
    ) -> Result<(), ServerError> {
        self.failures
            .reports(buffers.into_iter().filter_map(|buffer| {
                let id = buffer.memory.id();
                if !buffer.memory.descriptor().is_allocated() {
                    return Some(Claim::Unallocated(id));
                }
                Some(Claim::Failed(
                    self.memory.failure(&buffer.memory, buffer.range())?,
                    id,
                ))
            }))
    }

    /// If `input` was left unwritten by work that failed, so are the `outputs` of `kernel`, which
    /// must then not run. Returns whether that is so.
    pub(super) fn pass_on_failure(
        &mut self,
        kernel: &dyn CubeKernel,
        input: &BufferBinding,
        outputs: &[BufferBinding],
    ) -> bool {
        let is_allocated = input.memory.descriptor().is_allocated();
        let failure = is_allocated.then(|| self.memory.failure(&input.memory, input.range()));
        let Some(failure) = failure.flatten() else {
            return false;
        };
        let skipped = Skipped {
            kernel: kernel.id(),
            needed: input.memory.id(),
            produced: outputs.iter().map(|buffer| buffer.memory.id()).collect(),
        };
        self.failures.skipped(failure, skipped);
        self.taint(outputs, failure);
        true
    }

    fn taint(&mut self, buffers: &[BufferBinding], failure: FailureId) {
        for buffer in buffers {
            self.memory
                .taint(&buffer.memory, buffer.range(), failure, &mut self.failures);
        }
    }

    /// Marks the outputs of a piece of work as sound, or as carrying its error.
    pub(super) fn settle(&mut self, outputs: &[BufferBinding], result: Result<(), ServerError>) {
        let Err(error) = result else {
            for buffer in outputs {
                self.memory
                    .written(&buffer.memory, buffer.range(), &mut self.failures);
            }
            return;
        };
        self.timestamps.failure(&error);
        let failure = self.failures.insert(error);
        self.taint(outputs, failure);
        self.failures.prune(failure);
    }

    /// Fails for one of `buffers`, or else for a failed launch that nobody has been told of and
    /// that `concerns` the caller.
    fn tell<'a>(
        &self,
        buffers: impl IntoIterator<Item = &'a BufferBinding>,
        concerns: impl Fn(&ServerError) -> bool,
    ) -> Result<(), ServerError> {
        let own = self.ensure_written(buffers);
        let untold = self
            .log
            .lock()
            .untold
            .take_if(|error| own.is_err() || concerns(error));
        own.and(untold.map_or(Ok(()), Err))
    }

    fn allocate(&mut self, handle: ManagedMemoryHandle, size: u64) -> Result<(), IoError> {
        if size > self.utilities.properties.memory.max_page_size {
            let backtrace = BackTrace::capture();
            return Err(IoError::BufferTooBig { size, backtrace });
        }
        let reserved = self
            .memory
            .reserve(size, PageUpdate::Allow, &mut self.failures)?;
        self.memory
            .bind(reserved, handle.clone(), 0, &mut self.failures)?;
        // Nothing runs while recording, so huge buffers need never be touched.
        if !self.settings.recording && size <= MOST_JUNK {
            let mut bytes = self.memory.get_resource(handle.binding(), None, None)?;
            let (words, tail) = bytes.write().as_chunks_mut();
            words.fill(JUNK.to_le_bytes());
            tail.fill(JUNK as u8);
        }
        Ok(())
    }

    fn read_tensor(&mut self, tensor: &CopyDescriptor) -> Result<Bytes, ServerError> {
        let resource = self.resource(&tensor.handle)?;
        let stored = resource.read();
        let rows: Vec<_> = rows(tensor, stored.len())?
            .map(|row| &stored[row])
            .collect();
        let mut bytes = Vec::with_capacity(rows.iter().map(|row| row.len()).sum());
        rows.into_iter()
            .for_each(|row| bytes.extend_from_slice(row));
        Ok(Bytes::from_bytes_vec(bytes))
    }

    fn write_tensor(&mut self, tensor: &CopyDescriptor, data: &[u8]) -> Result<(), ServerError> {
        let mut resource = self.resource(&tensor.handle)?;
        let stored = resource.write();
        let mut rest = data;
        for row in rows(tensor, stored.len())? {
            let (now, later) = rest.split_at(row.len().min(rest.len()));
            stored[row][..now.len()].copy_from_slice(now);
            rest = later;
        }
        if rest.is_empty() {
            return Ok(());
        }
        Err(ServerError::Validation {
            message: format!(
                "{} bytes were written to a tensor of {}",
                data.len(),
                data.len() - rest.len()
            ),
            backtrace: BackTrace::capture(),
        })
    }
}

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
        let result = self
            .allocate(memory.clone(), size)
            .map_err(ServerError::from);
        result.inspect_err(|error| self.failures.fail_unallocated(&memory, error.clone()))
    }

    fn read(
        &mut self,
        tensors: Vec<CopyDescriptor>,
        _: StreamId,
    ) -> DynFut<Result<Vec<Bytes>, ServerError>> {
        // CubeCL promises that a refused launch spoils only its own outputs.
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
        let own = self.ensure_written(&buffers);
        // `launch!` asks so that it can return a refusal, which then needs no second report.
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
        let (pools, auxiliary) = (self.memory.memory_report(), Vec::new());
        Some(StreamMemoryReport {
            stream,
            pools,
            auxiliary,
        })
    }

    fn memory_cleanup(&mut self, _: StreamId) -> Result<(), ServerError> {
        self.memory.cleanup(Cleanup::Explicit, &mut self.failures);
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
        self.memory.mode(mode);
    }
}

impl ServerStorage for EmulatorServer {
    type Storage = HostStorage;

    fn get_resource(
        &mut self,
        buffer: BufferBinding,
        _: StreamId,
    ) -> Result<ManagedResource<HostBytes>, ServerError> {
        self.ensure_written([&buffer])?;
        let resource = self.resource(&buffer)?;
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
