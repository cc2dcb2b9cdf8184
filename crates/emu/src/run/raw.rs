//! Memory that many threads read and write at once. Every access is atomic, because the kernel
//! under test may race.

use std::{
    marker::PhantomData,
    sync::atomic::{
        AtomicU8, AtomicU16, AtomicU32, AtomicU64,
        Ordering::{Relaxed, SeqCst},
    },
};

#[derive(Clone, Copy)]
pub(crate) struct RawBytes<'a> {
    start: *mut u8,
    len: usize,
    lifetime: PhantomData<&'a [AtomicU8]>,
}

// SAFETY: it is a shared slice that is only accessed atomically.
unsafe impl Send for RawBytes<'_> {}
// SAFETY: as above.
unsafe impl Sync for RawBytes<'_> {}

impl<'a> RawBytes<'a> {
    /// # Safety
    ///
    /// For `'a`, the bytes must be initialised, writable, and accessed only through `RawBytes`.
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        RawBytes {
            start,
            len,
            lifetime: PhantomData,
        }
    }

    pub fn of(words: &'a [AtomicU64]) -> Self {
        // SAFETY: atomics may be written through a shared reference, which lasts for `'a`.
        unsafe { Self::new(words.as_ptr().cast_mut().cast(), size_of_val(words)) }
    }

    pub fn len(self) -> usize {
        self.len
    }

    /// `T` is always an atomic integer, or an array of them.
    #[inline(always)]
    fn cell<T>(self, offset: usize) -> &'a T {
        let pointer = self.start.wrapping_add(offset).cast::<T>();
        assert!(offset < self.len && size_of::<T>() <= self.len - offset && pointer.is_aligned());
        // SAFETY: it is in bounds and aligned, and any bits are a valid atomic integer.
        unsafe { &*pointer }
    }

    /// Loads `N` consecutive values of `UNIT` bytes each.
    #[inline(always)]
    pub fn load<const UNIT: usize, const N: usize>(
        self,
        offset: usize,
        mut take: impl FnMut(usize, u32),
    ) {
        for i in 0..N {
            take(
                i,
                match UNIT {
                    1 => self.cell::<[AtomicU8; N]>(offset)[i].load(Relaxed).into(),
                    2 => self.cell::<[AtomicU16; N]>(offset)[i].load(Relaxed).into(),
                    _ => self.cell::<[AtomicU32; N]>(offset)[i].load(Relaxed),
                },
            );
        }
    }

    /// Stores `N` consecutive values of `UNIT` bytes each.
    #[inline(always)]
    pub fn store<const UNIT: usize, const N: usize>(
        self,
        offset: usize,
        value: impl Fn(usize) -> u32,
    ) {
        for i in 0..N {
            match UNIT {
                1 => self.cell::<[AtomicU8; N]>(offset)[i].store(value(i) as u8, Relaxed),
                2 => self.cell::<[AtomicU16; N]>(offset)[i].store(value(i) as u16, Relaxed),
                _ => self.cell::<[AtomicU32; N]>(offset)[i].store(value(i), Relaxed),
            }
        }
    }

    /// Replaces 4 or 8 bytes atomically, and returns what they held.
    pub fn update(self, offset: usize, bytes: usize, new: impl Fn(u64) -> u64) -> u64 {
        match bytes {
            8 => self.cell::<AtomicU64>(offset).update(SeqCst, SeqCst, new),
            1 => {
                let cell = self.cell::<AtomicU8>(offset);
                cell.update(SeqCst, SeqCst, |old| new(old.into()) as u8)
                    .into()
            }
            _ => {
                let cell = self.cell::<AtomicU32>(offset);
                cell.update(SeqCst, SeqCst, |old| new(old.into()) as u32)
                    .into()
            }
        }
    }
}
