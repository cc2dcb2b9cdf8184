//! Device memory and pinned host memory from the driver, for CubeCL's pools to give out.

use std::{
    collections::HashMap,
    mem, ptr,
    sync::{Mutex, PoisonError},
};

use cubecl::ir::MemoryDeviceProperties;
use cubecl_common::bytes::Bytes;
use cubecl_environment::backtrace::BackTrace;
use cubecl_server::{
    memory_management::{ManagedMemoryHandle, MemoryAllocationMode, PageUpdate},
    server::{IoError, ServerError},
    storage::{
        ComputeStorage, PinnedMemoryAllocController, PinnedMemoryResource, StorageHandle,
        StorageId, StorageUtilization,
    },
};
use wavetile_server::Memory;

use crate::{
    Error,
    driver::{Address, Driver, OUT_OF_MEMORY, returned},
};

/// Both drivers align every allocation to this at least.
const ALIGNMENT: usize = 256;
/// Pinning takes longer than a copy gains from it, unless the buffer is used again. So a larger
/// copy goes straight to or from the caller's memory.
pub(super) const MOST_PINNED: usize = 128 << 20;

/// Where an allocation lies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    Device,
    PinnedHost,
}

/// Some bytes of an allocation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub address: Address,
    pub allocation: StorageId,
}

/// The allocations of one place. Dropping it frees none of them: see [`Storage::free_all`].
pub(crate) struct Storage {
    driver: &'static Driver,
    place: Place,
    /// The address and the size of each.
    live: HashMap<StorageId, (Address, u64)>,
    /// Those that the pools have given back. The device may still be using them.
    retired: Vec<(Address, u64)>,
}

impl Storage {
    pub(super) fn new(driver: &'static Driver, place: Place) -> Self {
        Storage {
            driver,
            place,
            live: HashMap::new(),
            retired: Vec::new(),
        }
    }

    pub fn has_retired(&self) -> bool {
        !self.retired.is_empty()
    }

    /// Gives up an allocation for good, without freeing it.
    pub fn leak(&mut self, allocation: StorageId) {
        self.live.remove(&allocation);
    }

    /// # Safety
    ///
    /// It must hold device memory. The device must have finished with the allocations that the
    /// pools have given back.
    pub unsafe fn free_retired(&mut self) {
        for (address, _) in mem::take(&mut self.retired) {
            // SAFETY: this storage allocated it, and nothing uses it. A failure means that the
            // device has faulted, which the next wait reports.
            drop(unsafe { self.driver.free(address) });
        }
    }

    /// # Safety
    ///
    /// It must hold device memory. The device must have finished with every allocation.
    pub unsafe fn free_all(&mut self) {
        self.retired.extend(self.live.drain().map(|(_, it)| it));
        // SAFETY: the caller says so.
        unsafe { self.free_retired() }
    }
}

impl ComputeStorage for Storage {
    type Resource = Span;

    fn alignment(&self) -> usize {
        ALIGNMENT
    }

    fn get(&mut self, handle: &StorageHandle) -> Result<Span, IoError> {
        let missing = || IoError::StorageHandleNotFound {
            reason: format!("{} on wavetile-attach", handle.id).into(),
            backtrace: BackTrace::capture(),
        };
        let (start, _) = self.live.get(&handle.id).ok_or_else(missing)?;
        Ok(Span {
            address: start + handle.offset(),
            allocation: handle.id,
        })
    }

    fn alloc(&mut self, size: u64) -> Result<StorageHandle, IoError> {
        let bytes = size.max(1) as usize;
        // SAFETY: a server's thread has a current device, and any size may be asked for.
        let address = returned(|it| unsafe {
            match self.place {
                Place::Device => self.driver.allocate(it, bytes),
                Place::PinnedHost => self.driver.allocate_pinned(it, bytes, 0),
            }
        });
        let address = address.map_err(|error| match error {
            Error::Driver {
                code: OUT_OF_MEMORY,
                ..
            } => {
                let backtrace = BackTrace::default();
                IoError::OutOfMemory { size, backtrace }
            }
            error => error.into(),
        })?;
        let id = StorageId::new();
        self.live.insert(id, (address, size));
        Ok(StorageHandle::new(
            id,
            StorageUtilization { offset: 0, size },
        ))
    }

    fn dealloc(&mut self, id: StorageId) {
        self.retired.extend(self.live.remove(&id));
    }

    /// Only the server knows when the device has finished, so it frees the retired allocations.
    fn flush(&mut self) {}

    fn bytes_allocated(&self) -> u64 {
        self.live.values().chain(&self.retired).map(|it| it.1).sum()
    }
}

/// Pinned buffers for the copies of all the streams of a device. A buffer that was read into may
/// outlive its stream. The pool never shrinks, because freeing pinned memory waits for the device.
pub(crate) struct PinnedPool(Mutex<Memory<Storage>>);

impl PinnedPool {
    pub fn new(driver: &'static Driver) -> Self {
        let properties = MemoryDeviceProperties::new(MOST_PINNED as u64, ALIGNMENT as u64);
        let storage = Storage::new(driver, Place::PinnedHost);
        PinnedPool(Mutex::new(Memory::new(
            storage,
            &properties,
            MemoryAllocationMode::Auto,
        )))
    }

    /// A buffer of `size` bytes, up to [`MOST_PINNED`], which hold whatever they held before.
    pub(super) fn take(&self, size: usize) -> Result<Bytes, ServerError> {
        let mut memory = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let handle = ManagedMemoryHandle::new();
        memory.allocate(&handle, size as u64, PageUpdate::AddOnly)?;
        let binding = handle.binding();
        let span = memory.pools().get_resource(binding.clone(), None, None)?;
        let ptr = ptr::with_exposed_provenance_mut(span.address as usize);
        let controller =
            PinnedMemoryAllocController::init(binding, PinnedMemoryResource { ptr, size });
        // SAFETY: the driver has mapped `size` bytes there, which the binding keeps for this buffer.
        Ok(unsafe { Bytes::from_controller(Box::new(controller), size) })
    }
}
