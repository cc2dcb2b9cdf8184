//! Tracks the LDS that a workgroup's asynchronous copies and products are using.
//!
//! `wgmma` reads LDS from its start to its finish. It sees a write only if a fence follows that
//! write, either in the writing thread or after a barrier. A copy may complete at any time until it
//! is awaited.

use std::ops::Range;

use super::{
    granules::{Granules, extend_first},
    nibbles::{Part, in_bytes},
};

/// The bytes that one asynchronous copy moves.
const CHUNK: usize = 16;

/// The LDS that a product or a tensor store has started to read, and may still be reading.
pub(crate) struct Reading {
    /// The thread that started the read. For a product, this is the first active thread of a wave.
    pub thread: usize,
    pub bytes: Range<usize>,
}

/// The unfinished operation that a write conflicts with, and the thread that started that
/// operation.
pub(crate) enum Unfinished {
    Product(usize),
    Store(usize),
    Copy(usize),
}

/// One write to LDS. The default value means no write.
#[derive(Clone, Copy, Default)]
struct Written {
    time: u32,
    thread: u32,
}

pub(crate) struct AsyncShadow {
    /// A logical clock, which advances at each barrier and each fence.
    time: u32,
    last_barrier: u32,
    /// For each thread, the time before which all of its writes have been fenced.
    fenced: Vec<u32>,
    writes: Granules<Written>,
    pub products: Vec<Reading>,
    pub stores: Vec<Reading>,
    /// For each chunk, the thread that has a copy in flight to that chunk.
    copiers: Vec<Option<u16>>,
}

impl AsyncShadow {
    pub fn new(bytes: usize, threads: usize) -> Self {
        AsyncShadow {
            time: 1,
            last_barrier: 1,
            fenced: vec![1; threads],
            writes: Granules::new(2 * bytes),
            products: Vec::new(),
            stores: Vec::new(),
            copiers: vec![None; bytes.div_ceil(CHUNK)],
        }
    }

    fn tick(&mut self) -> u32 {
        self.time = self.time.saturating_add(1);
        self.time
    }

    pub fn barrier(&mut self) {
        self.last_barrier = self.tick();
    }

    pub fn fence(&mut self, threads: impl Iterator<Item = usize>) {
        let (now, barrier) = (self.tick(), self.last_barrier);
        self.fenced
            .iter_mut()
            .for_each(|time| *time = barrier.max(*time));
        threads.for_each(|thread| self.fenced[thread] = now);
    }

    #[inline]
    pub fn write(&mut self, bytes: Range<usize>, thread: usize) {
        let (time, thread) = (self.time, thread as u32);
        self.writes
            .cover(&Part::Whole.of(bytes))
            .0
            .fill(Written { time, thread });
    }

    /// The first part of `bytes` that an unfinished operation is using.
    #[inline]
    pub fn user_of(&self, bytes: Range<usize>) -> Option<(Range<usize>, Unfinished)> {
        let shared = |other: &Range<usize>| bytes.start.max(other.start)..bytes.end.min(other.end);
        let among = |readings: &[Reading], user: fn(usize) -> Unfinished| {
            let reading = readings.iter().find(|it| !shared(&it.bytes).is_empty())?;
            Some((shared(&reading.bytes), user(reading.thread)))
        };
        let reader = among(&self.products, Unfinished::Product);
        reader
            .or_else(|| among(&self.stores, Unfinished::Store))
            .or_else(|| {
                (bytes.start / CHUNK..bytes.end.div_ceil(CHUNK)).find_map(|chunk| {
                    let copy = Unfinished::Copy(self.copier_of(chunk * CHUNK)?);
                    Some((shared(&(chunk * CHUNK..(chunk + 1) * CHUNK)), copy))
                })
            })
    }

    /// The thread that has a copy in flight to `offset`.
    pub fn copier_of(&self, offset: usize) -> Option<usize> {
        self.copiers[offset / CHUNK].map(Into::into)
    }

    /// Records which thread has a copy in flight to `offset`. `None` means that the copy has
    /// completed.
    pub fn set_copier(&mut self, offset: usize, thread: Option<usize>) {
        self.copiers[offset / CHUNK] = thread.map(|thread| thread as u16);
    }

    /// The first part of `bytes` that was written with no fence afterwards, and the thread that
    /// wrote it.
    pub fn unfenced(&self, bytes: Range<usize>) -> Option<(Range<usize>, usize)> {
        let mut found = None;
        for (nibbles, written) in self.writes.within(Part::Whole.of(bytes)) {
            if written.time >= self.fenced[written.thread as usize] {
                extend_first(&mut found, nibbles, written.thread as usize);
            }
        }
        in_bytes(found)
    }
}
