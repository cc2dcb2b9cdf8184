//! Buffers in the host's memory.
//!
//! CubeCL's own storage writes zeros to all of a new buffer. These come zeroed from the system, so
//! a kernel can be tested on rows that lie gigabytes apart.

use std::{
    alloc::{Layout, alloc_zeroed, dealloc},
    collections::HashMap,
    ptr::NonNull,
    sync::Arc,
};

use cubecl_environment::backtrace::BackTrace;
use cubecl_server::{
    server::IoError,
    storage::{ComputeStorage, StorageHandle, StorageId, StorageUtilization},
};

/// The alignment of the widest atomic. With a much larger alignment, Rust's allocator would write
/// the zeros itself.
const ALIGNMENT: usize = align_of::<u64>();

#[derive(Debug)]
struct Allocation {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: it owns its bytes as a `Box` would.
unsafe impl Send for Allocation {}
// SAFETY: only the server's thread makes references to the bytes.
unsafe impl Sync for Allocation {}

impl Allocation {
    fn zeroed(bytes: u64) -> Option<Self> {
        let layout = Layout::from_size_align(bytes.max(1).try_into().ok()?, ALIGNMENT).ok()?;
        // SAFETY: the layout is not empty.
        let start = NonNull::new(unsafe { alloc_zeroed(layout) })?;
        Some(Allocation { start, layout })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: `zeroed` allocated it with this layout.
        unsafe { dealloc(self.start.as_ptr(), self.layout) }
    }
}

/// Some bytes of a buffer.
#[derive(Debug)]
pub struct HostBytes {
    allocation: Arc<Allocation>,
    part: StorageUtilization,
}

impl HostBytes {
    /// Their address and their length.
    pub(super) fn raw_parts(&self) -> (*mut u8, usize) {
        let (offset, size) = (self.part.offset as usize, self.part.size as usize);
        let end = offset.checked_add(size);
        assert!(end.is_some_and(|end| end <= self.allocation.layout.size()));
        (self.allocation.start.as_ptr().wrapping_add(offset), size)
    }

    pub(super) fn read(&self) -> &[u8] {
        let (start, len) = self.raw_parts();
        // SAFETY: they are initialised and in bounds, and the server touches one buffer at a time.
        unsafe { std::slice::from_raw_parts(start, len) }
    }

    pub(super) fn write(&mut self) -> &mut [u8] {
        let (start, len) = self.raw_parts();
        // SAFETY: as in `read`.
        unsafe { std::slice::from_raw_parts_mut(start, len) }
    }
}

/// The buffers of one emulated device.
#[derive(Debug, Default)]
pub struct HostStorage(HashMap<StorageId, Arc<Allocation>>);

impl ComputeStorage for HostStorage {
    type Resource = HostBytes;

    fn alignment(&self) -> usize {
        ALIGNMENT
    }

    fn get(&mut self, handle: &StorageHandle) -> Result<HostBytes, IoError> {
        let missing = || IoError::StorageHandleNotFound {
            reason: format!("{} on the emulator", handle.id).into(),
            backtrace: BackTrace::capture(),
        };
        Ok(HostBytes {
            allocation: self.0.get(&handle.id).ok_or_else(missing)?.clone(),
            part: handle.utilization.clone(),
        })
    }

    fn alloc(&mut self, size: u64) -> Result<StorageHandle, IoError> {
        let allocation = Allocation::zeroed(size).ok_or_else(|| IoError::BufferTooBig {
            size,
            backtrace: BackTrace::capture(),
        })?;
        let id = StorageId::new();
        self.0.insert(id, Arc::new(allocation));
        Ok(StorageHandle::new(
            id,
            StorageUtilization { offset: 0, size },
        ))
    }

    fn dealloc(&mut self, id: StorageId) {
        self.0.remove(&id);
    }

    fn flush(&mut self) {}

    fn bytes_allocated(&self) -> u64 {
        self.0.values().map(|it| it.layout.size() as u64).sum()
    }
}
