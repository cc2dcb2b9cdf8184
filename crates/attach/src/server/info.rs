//! Device copies of the `info` that launches pass: their scalars, and their tensors' shapes.
//!
//! HIP kernels read all of it from a buffer, and CUDA kernels the shapes and strides. Each distinct
//! content is uploaded once, so a repeated launch copies nothing. Nothing here waits for a stream
//! that runs kernels, and nothing is freed, since freeing waits for the whole device.

use std::{
    collections::VecDeque,
    ptr,
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicU64, Ordering::Acquire},
    },
};

use cubecl_environment::collections::HashMap;

use super::queue::Queue;
use crate::{
    Error,
    driver::{Address, Driver, returned},
};

/// This holds the contents of about two thousand launches.
const PAGE_BYTES: usize = 256 << 10;
/// No two entries share a line of any cache, where a kernel could find stale bytes.
const ENTRY_ALIGNMENT: usize = 128;
/// The byte of a page's second word.
const FLAG: usize = size_of::<u64>();

/// Device memory, and pinned memory of the same layout that it is uploaded from. The first entry is
/// the page's own, and tells when the device has finished with it.
struct Page {
    device: Address,
    host: Address,
    size: usize,
    used: usize,
}

impl Page {
    /// The pinned word at this byte.
    fn word(&self, byte: usize) -> *mut u64 {
        ptr::with_exposed_provenance_mut(self.host as usize + byte)
    }

    /// Has `queue` copy a 1 from the first word, through the device, to the second word.
    ///
    /// An event would be simpler. But a query of a HIP event reads the stream that recorded it,
    /// which may have been destroyed, and spoils that stream's capture if it has begun one.
    fn mark_end_of_use(&self, queue: Queue) -> Result<(), Error> {
        let (one, flag, bytes) = (self.word(0), self.word(FLAG), size_of::<u64>());
        // SAFETY: no launch reads these words, and the page's last such copies have finished.
        unsafe {
            one.write(1);
            flag.write_volatile(0);
            (queue.driver).upload(self.device, one.cast(), bytes, queue.stream)?;
            (queue.driver).download(flag.cast(), self.device, bytes, queue.stream)
        }
    }

    fn has_reached_end_of_use(&self) -> bool {
        // SAFETY: the word is aligned and never freed, and only that copy writes it.
        unsafe { AtomicU64::from_ptr(self.word(FLAG)) }.load(Acquire) != 0
    }
}

/// The contents that one stream has uploaded.
#[derive(Default)]
pub(super) struct InfoBuffers {
    page: Option<Page>,
    uploaded: HashMap<Vec<u64>, Address>,
}

/// What the streams of one device share.
#[derive(Default)]
pub(crate) struct InfoPool {
    /// The pages that streams have given up, the oldest first.
    retired: Mutex<VecDeque<Page>>,
    /// The contents that graphs read, which stay for good, and a stream to upload them on.
    of_graphs: Mutex<(InfoBuffers, Option<Queue>)>,
}

impl InfoBuffers {
    /// The address of `words` for a launch that is about to be put on `queue`.
    pub fn address_of(
        &mut self,
        words: &[u64],
        queue: Queue,
        pool: &InfoPool,
    ) -> Result<Address, Error> {
        if let Some(&address) = self.uploaded.get(words) {
            return Ok(address);
        }
        if !self.has_room_for(words) {
            self.retire(queue, pool);
        }
        let address = self.upload(words, queue, pool)?;
        self.uploaded.insert(words.to_vec(), address);
        Ok(address)
    }

    /// Lets any stream use the page again, once `queue` has run the work that it has now.
    pub fn retire(&mut self, queue: Queue, pool: &InfoPool) {
        self.uploaded.clear();
        let page = self
            .page
            .take()
            .filter(|page| page.mark_end_of_use(queue).is_ok());
        (pool.retired.lock().unwrap_or_else(PoisonError::into_inner)).extend(page);
    }

    fn has_room_for(&self, words: &[u64]) -> bool {
        (self.page.as_ref()).is_some_and(|page| page.used + room_for(words) <= page.size)
    }

    /// Starts the upload of a new entry. If the current page has no room, this takes another. The full
    /// page then keeps its entries for good, so call [`retire`](Self::retire) first if it can be reused.
    fn upload(&mut self, words: &[u64], queue: Queue, pool: &InfoPool) -> Result<Address, Error> {
        let room = room_for(words);
        let page = match (self.has_room_for(words), &mut self.page) {
            (true, Some(page)) => page,
            (_, page) => page.insert(pool.empty_page(queue.driver, room)?),
        };
        let address = page.device + page.used as u64;
        let staged = page.word(page.used);
        page.used += room;
        // SAFETY: both halves of the page have room for the entry, which nothing else uses. The
        // pinned half stays as it is until the page reaches its end of use.
        unsafe {
            staged.copy_from_nonoverlapping(words.as_ptr(), words.len());
            queue
                .driver
                .upload(address, staged.cast(), room, queue.stream)?;
        }
        Ok(address)
    }
}

fn room_for(words: &[u64]) -> usize {
    size_of_val(words).max(1).next_multiple_of(ENTRY_ALIGNMENT)
}

impl InfoPool {
    /// The address of `words` for a launch that is being captured. They are on the device when this
    /// returns, so the graph needs no copy of its own, and can be replayed on any stream.
    pub(super) fn address_for_graph(
        &self,
        words: &[u64],
        driver: &'static Driver,
    ) -> Result<Address, Error> {
        let mut of_graphs = self
            .of_graphs
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let (buffers, queue) = &mut *of_graphs;
        if let Some(&address) = buffers.uploaded.get(words) {
            return Ok(address);
        }
        let queue = *queue.insert(queue.map_or_else(|| Queue::create(driver), Ok)?);
        let address = buffers.upload(words, queue, self)?;
        queue.wait()?;
        buffers.uploaded.insert(words.to_vec(), address);
        Ok(address)
    }

    /// A retired page that the device has finished with, or else a new one.
    fn empty_page(&self, driver: &Driver, room: usize) -> Result<Page, Error> {
        let mut retired = self.retired.lock().unwrap_or_else(PoisonError::into_inner);
        let used = ENTRY_ALIGNMENT;
        let is_free = |page: &Page| used + room <= page.size && page.has_reached_end_of_use();
        if let Some(page) = retired
            .iter()
            .position(is_free)
            .and_then(|it| retired.remove(it))
        {
            return Ok(Page { used, ..page });
        }
        let size = PAGE_BYTES.max(used + room);
        // SAFETY: a server's thread has a current device.
        unsafe {
            Ok(Page {
                device: returned(|it| driver.allocate(it, size))?,
                host: returned(|it| driver.allocate_pinned(it, size, 0))?,
                size,
                used,
            })
        }
    }
}
