//! A server's buffers, and which of their bytes failed work left unwritten.
//!
//! CubeCL reports a failed launch or copy through its outputs. They carry the error until something
//! else writes them, and a kernel that reads them is skipped and passes the error on.

use cubecl::{ir::MemoryDeviceProperties, prelude::KernelId};
use cubecl_environment::{backtrace::BackTrace, stream::StreamId};
use cubecl_server::{
    kernel::BufferIOAttr,
    memory_management::{
        Claim, Cleanup, ErrorGraph, FailureId, ManagedMemoryHandle, MemoryAllocationMode,
        MemoryConfiguration, MemoryManagement, MemoryManagementOptions, PageUpdate, Skipped,
        StreamMemoryReport, Taint,
    },
    server::{BufferBinding, IoError, KernelArguments, ServerError},
    storage::ComputeStorage,
};

/// A loop of failing launches must not fill the host's memory with their errors.
const MOST_UNTOLD: usize = 64;

/// The buffers of one server, allocated from a `Storage`.
pub struct Memory<Storage> {
    pools: MemoryManagement<Storage>,
    largest: u64,
    failures: ErrorGraph,
    /// Stands for all the memory that others own. It is in no pool.
    foreign: ManagedMemoryHandle,
    foreign_failures: Taint,
    /// The failures on foreign memory that nobody has been told of. A kernel that writes any of a
    /// buffer counts as writing all of it, so these outlast later writes.
    untold: Vec<(FailureId, ServerError)>,
}

impl<Storage: ComputeStorage> Memory<Storage> {
    /// Each buffer gets an allocation to itself. In the `Auto` mode, later buffers reuse it.
    pub fn new(
        storage: Storage,
        properties: &MemoryDeviceProperties,
        mode: MemoryAllocationMode,
    ) -> Self {
        let pools = MemoryManagement::from_configuration(
            storage,
            properties,
            MemoryConfiguration::ExclusivePages,
            Default::default(),
            MemoryManagementOptions::new("wavetile").mode(mode),
        );
        Memory {
            pools,
            largest: properties.max_page_size,
            failures: ErrorGraph::default(),
            foreign: ManagedMemoryHandle::new(),
            foreign_failures: Taint::default(),
            untold: Vec::new(),
        }
    }

    /// Gives `handle` a buffer of `size` bytes. If that fails, later uses of it give the error.
    pub fn allocate(
        &mut self,
        handle: &ManagedMemoryHandle,
        size: u64,
        update: PageUpdate,
    ) -> Result<(), ServerError> {
        let reserved = self.reserve(size, update);
        let bound =
            reserved.and_then(|it| (self.pools).bind(it, handle.clone(), 0, &mut self.failures));
        bound.map_err(|error| self.refuse(handle, error.into()))
    }

    /// Notes that `handle` gets no buffer because of `error`, and returns that.
    pub fn refuse(&mut self, handle: &ManagedMemoryHandle, error: ServerError) -> ServerError {
        self.failures.fail_unallocated(handle, error.clone());
        error
    }

    fn reserve(&mut self, size: u64, update: PageUpdate) -> Result<ManagedMemoryHandle, IoError> {
        if size > self.largest {
            let backtrace = BackTrace::capture();
            return Err(IoError::BufferTooBig { size, backtrace });
        }
        self.pools.reserve(size, update, &mut self.failures)
    }

    /// Returns the allocations that no buffer uses to the storage.
    pub fn release_unused(&mut self) {
        self.pools.cleanup(Cleanup::Explicit, &mut self.failures);
    }

    /// The pools, for their storage and their mode.
    pub fn pools(&mut self) -> &mut MemoryManagement<Storage> {
        &mut self.pools
    }

    /// What the pools hold.
    pub fn report(&self, stream: StreamId) -> StreamMemoryReport {
        StreamMemoryReport {
            stream,
            pools: self.pools.memory_report(),
            auxiliary: Vec::new(),
        }
    }

    /// The bytes that `buffer` names. It must not be [foreign](Self::foreign).
    pub fn resource(&mut self, buffer: &BufferBinding) -> Result<Storage::Resource, IoError> {
        let memory = buffer.memory.clone();
        (self.pools).get_resource(memory, buffer.offset_start, buffer.offset_end)
    }

    /// One handle for all the memory that others own. An offset into it is a device address.
    pub fn foreign(&self) -> &ManagedMemoryHandle {
        &self.foreign
    }

    /// Whether `buffer` lies in [foreign](Self::foreign) memory.
    pub fn is_foreign(&self, buffer: &BufferBinding) -> bool {
        buffer.memory.id() == self.foreign.descriptor().id
    }

    /// Fails if any foreign memory was left unwritten by work that failed, or if such a failure has
    /// not been [told](Self::tell).
    pub fn ensure_foreign_written(&self) -> Result<(), ServerError> {
        if let Some((_, error)) = self.untold.first() {
            return Err(error.clone());
        }
        let failure = self.foreign_failures.failure(&(0..u64::MAX));
        let claim = failure.map(|failure| Claim::Failed(failure, self.foreign.descriptor().id));
        self.failures.reports(claim.into_iter())
    }

    /// Takes all foreign memory as written, for when its owner may write it unseen.
    pub fn forget_foreign_failures(&mut self) {
        self.foreign_failures.clear(&mut self.failures);
        self.untold.clear();
    }

    /// [`ensure_written`](Self::ensure_written), for a result that goes to the client's caller.
    pub fn tell<'a>(
        &mut self,
        buffers: impl IntoIterator<Item = &'a BufferBinding> + Clone,
    ) -> Result<(), ServerError> {
        let told = Vec::from_iter(
            buffers
                .clone()
                .into_iter()
                .filter_map(|it| self.failure(it)),
        );
        self.untold.retain(|(failure, _)| !told.contains(failure));
        self.ensure_written(buffers)
    }

    /// Fails if one of `buffers` was left unwritten by work that failed.
    pub fn ensure_written<'a>(
        &self,
        buffers: impl IntoIterator<Item = &'a BufferBinding>,
    ) -> Result<(), ServerError> {
        let claim = |buffer: &BufferBinding| match self.failure(buffer) {
            Some(failure) => Some(Claim::Failed(failure, buffer.memory.id())),
            None if self.is_foreign(buffer) || buffer.memory.descriptor().is_allocated() => None,
            None => Some(Claim::Unallocated(buffer.memory.id())),
        };
        self.failures.reports(buffers.into_iter().filter_map(claim))
    }

    fn failure(&self, buffer: &BufferBinding) -> Option<FailureId> {
        if self.is_foreign(buffer) {
            return self.foreign_failures.failure(&buffer.range());
        }
        let is_allocated = buffer.memory.descriptor().is_allocated();
        is_allocated.then(|| self.pools.failure(&buffer.memory, buffer.range()))?
    }

    /// If an input of a launch was left unwritten by work that failed, so are its outputs, and it
    /// must not run. Returns whether that is so. `io` says what the kernel does with each buffer.
    pub fn passes_on_failure(
        &mut self,
        kernel: &KernelId,
        arguments: &KernelArguments,
        io: Option<&[BufferIOAttr]>,
    ) -> bool {
        let mut inputs = arguments.buffers_read(io);
        let Some((input, failure)) = inputs.find_map(|it| Some((it, self.failure(it)?))) else {
            return false;
        };
        let outputs = || arguments.buffers_written(io);
        let skipped = Skipped {
            kernel: kernel.clone(),
            needed: input.memory.id(),
            produced: outputs().map(|buffer| buffer.memory.id()).collect(),
        };
        self.failures.skipped(failure, skipped);
        outputs().for_each(|buffer| self.taint(buffer, failure));
        true
    }

    /// Marks the outputs of a piece of work as written, or as carrying its error.
    pub fn settle<'a>(
        &mut self,
        outputs: impl IntoIterator<Item = &'a BufferBinding>,
        result: Result<(), ServerError>,
    ) {
        let Err(error) = result else {
            return outputs.into_iter().for_each(|buffer| self.written(buffer));
        };
        let failure = self.failures.insert(error);
        (outputs.into_iter()).for_each(|buffer| self.taint(buffer, failure));
        self.failures.prune(failure);
    }

    fn taint(&mut self, buffer: &BufferBinding, failure: FailureId) {
        let range = buffer.range();
        if !self.is_foreign(buffer) {
            return (self.pools).taint(&buffer.memory, range, failure, &mut self.failures);
        }
        if self.untold.len() < MOST_UNTOLD && self.untold.iter().all(|it| it.0 != failure) {
            (self.untold).extend(self.failures.error(failure).map(|it| (failure, it.clone())));
        }
        (self.foreign_failures).taint(range, failure, &mut self.failures);
    }

    fn written(&mut self, buffer: &BufferBinding) {
        let range = buffer.range();
        match self.is_foreign(buffer) {
            true => self.foreign_failures.written(range, &mut self.failures),
            false => (self.pools).written(&buffer.memory, range, &mut self.failures),
        }
    }
}
