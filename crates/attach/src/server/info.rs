//! Device copies of the `info` that launches pass: their scalars, and their tensors' shapes.
//!
//! HIP kernels read all of it from a buffer, and CUDA kernels the shapes and strides. Each distinct
//! content is uploaded once, so a repeated launch copies nothing.

use std::ptr;

use cubecl_environment::collections::HashMap;
use cubecl_server::{server::ServerError, storage::ComputeStorage};

use super::{
    queue::Queue,
    storage::{Place, Storage},
};
use crate::driver::{Address, Driver};

/// This holds the contents of some thousands of launches.
const PAGE_BYTES: usize = 1 << 20;
/// No two entries share a line of any cache, where a kernel could find stale bytes.
const ENTRY_ALIGNMENT: usize = 128;

/// Device memory, and pinned memory of the same layout that it is uploaded from.
#[derive(Clone, Copy)]
struct Page {
    device: Address,
    host: Address,
    size: usize,
    used: usize,
    /// Whether a graph reads it. It is then neither reused nor freed.
    is_captured: bool,
}

pub(super) struct InfoBuffers {
    /// The allocations of the current page, on the device and on the host.
    storage: [Storage; 2],
    page: Option<Page>,
    uploaded: HashMap<Vec<u64>, Address>,
}

impl InfoBuffers {
    pub fn new(driver: &'static Driver) -> Self {
        InfoBuffers {
            storage: [Place::Device, Place::PinnedHost].map(|place| Storage::new(driver, place)),
            page: None,
            uploaded: HashMap::default(),
        }
    }

    /// The address of `words` for a launch that is about to be put on `queue`.
    pub fn address_of(
        &mut self,
        words: &[u64],
        queue: Queue,
        is_capturing: bool,
    ) -> Result<Address, ServerError> {
        if let (Some(page), Some(&address)) = (&mut self.page, self.uploaded.get(words)) {
            page.is_captured |= is_capturing;
            return Ok(address);
        }
        let bytes: &[u8] = bytemuck::cast_slice(words);
        let room = bytes.len().max(1).next_multiple_of(ENTRY_ALIGNMENT);
        let mut page = match self.page {
            Some(page) if page.used + room <= page.size => page,
            _ => self.empty_page(room, queue, is_capturing)?,
        };
        let address = page.device + page.used as u64;
        let staged = ptr::with_exposed_provenance_mut::<u8>(page.host as usize + page.used);
        page.used += room;
        page.is_captured |= is_capturing;
        self.page = Some(page);
        // SAFETY: both halves of the page have room for the entry, which nothing else uses. The
        // pinned half stays as it is until the stream has finished, or for good if it is captured.
        unsafe {
            staged.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            queue.driver.upload(address, staged, room, queue.stream)?;
        }
        // A captured upload happens only when the graph is replayed, so no other launch can share it.
        if !is_capturing {
            self.uploaded.insert(words.to_vec(), address);
        }
        Ok(address)
    }

    /// Replaces a full page. That waits for the stream, unless the page has to be kept.
    fn empty_page(
        &mut self,
        room: usize,
        queue: Queue,
        is_capturing: bool,
    ) -> Result<Page, ServerError> {
        self.release(queue, is_capturing);
        let size = room.max(PAGE_BYTES);
        let [device, host] = self.storage.each_mut().map(|storage| {
            let allocation = storage.alloc(size as u64)?;
            storage.get(&allocation).map(|span| span.address)
        });
        Ok(Page {
            device: device?,
            host: host?,
            size,
            used: 0,
            is_captured: false,
        })
    }

    /// Frees the page once the stream has finished with it, or else leaves it to the graphs.
    pub fn release(&mut self, queue: Queue, is_capturing: bool) {
        let page = self.page.take();
        let mut storage = std::mem::replace(self, InfoBuffers::new(queue.driver)).storage;
        if page.is_some_and(|it| !it.is_captured) && !is_capturing && queue.wait().is_ok() {
            // SAFETY: the stream has finished, and no graph reads the page.
            storage.iter_mut().for_each(|it| unsafe { it.free_all() });
        }
    }
}
