//! Device memory, pinned host memory, and the copies between them.
//!
//! Device addresses are made up, so the host cannot read through one. No address is given out twice.

use std::{
    collections::{BTreeMap, HashMap},
    ffi::{c_uint, c_void},
    ops::Range,
    ptr, slice,
};

use cubecl_hip_sys::*;

use super::{Chip, Fault, Hip, Outcome, chips::current, live, require, streams::Work};

const PAGE: usize = 4096;
const FIRST_ADDRESS: usize = 0x6000_0000_0000;
/// What memory holds before it is written.
const JUNK: u8 = 0xcd;

#[derive(Default)]
pub(super) struct Memory {
    /// The end and the device of each live allocation, by its start.
    allocations: BTreeMap<usize, (usize, Chip)>,
    /// The total size of the address ranges that were given out so far.
    taken: usize,
    /// Only the pages that were touched use host memory.
    pages: HashMap<usize, Vec<u8>>,
    /// The end of each live allocation of pinned memory, by its start.
    pinned: BTreeMap<usize, usize>,
}

impl Memory {
    /// The bytes from `address` to the end of its allocation, which must be on `chip`.
    pub fn room(&self, address: usize, chip: Chip) -> Outcome<usize> {
        let before = self.allocations.range(..=address).next_back();
        let around = before.filter(|(_, (end, _))| address < *end);
        let (_, &(end, owner)) = live(around, "device address", address)?;
        require!(
            owner == chip,
            "{address:#x} is on device {}, and is used on device {}",
            owner.index,
            chip.index
        );
        Ok(end - address)
    }

    fn check(&self, address: usize, bytes: usize, chip: Chip) -> Outcome {
        let room = self.room(address, chip)?;
        require!(
            bytes <= room,
            "{bytes} bytes at {address:#x} pass the end of their allocation"
        );
        Ok(())
    }

    /// Calls `visit` with each page's part of a range, and that part's place in the range.
    fn each_part(
        &mut self,
        address: usize,
        bytes: usize,
        mut visit: impl FnMut(&mut [u8], Range<usize>),
    ) {
        let mut done = 0;
        while done < bytes {
            let (page, offset) = ((address + done) / PAGE, (address + done) % PAGE);
            let length = (PAGE - offset).min(bytes - done);
            let page = self.pages.entry(page).or_insert_with(|| vec![JUNK; PAGE]);
            visit(&mut page[offset..][..length], done..done + length);
            done += length;
        }
    }

    pub fn read(&mut self, address: usize, bytes: usize, chip: Chip) -> Outcome<Vec<u8>> {
        self.check(address, bytes, chip)?;
        let mut data = vec![0; bytes];
        self.each_part(address, bytes, |part, at| data[at].copy_from_slice(part));
        Ok(data)
    }

    fn is_pinned(&self, address: usize, bytes: usize) -> bool {
        let before = self.pinned.range(..=address).next_back();
        before.is_some_and(|(_, &end)| address + bytes <= end)
    }

    fn pinned_bytes(&mut self, address: usize, bytes: usize) -> Outcome<&mut [u8]> {
        let found = self.is_pinned(address, bytes).then_some(address);
        let start = ptr::with_exposed_provenance_mut(live(found, "pinned buffer", address)?);
        // SAFETY: the bytes lie in a leaked allocation, which the caller provided for this copy.
        Ok(unsafe { slice::from_raw_parts_mut(start, bytes) })
    }

    /// Carries out a copy when its stream reaches it.
    pub fn run(&mut self, copy: &Transfer, chip: Chip) -> Outcome {
        match *copy {
            Transfer::Up {
                to,
                pinned,
                ref data,
            } => {
                if let Some(from) = pinned {
                    require!(
                        self.pinned_bytes(from, data.len())? == &data[..],
                        "the pinned buffer at {from:#x} changed before its copy ran"
                    );
                }
                self.check(to, data.len(), chip)?;
                self.each_part(to, data.len(), |part, at| part.copy_from_slice(&data[at]));
            }
            Transfer::Down { to, from, bytes } => {
                let data = self.read(from, bytes, chip)?;
                self.pinned_bytes(to, bytes)?.copy_from_slice(&data);
            }
        }
        Ok(())
    }
}

/// A copy that waits in a stream or a graph.
#[derive(Clone)]
pub(super) enum Transfer {
    /// `data` is what the source held at the call. A pinned source must not change until the copy runs.
    Up {
        to: usize,
        pinned: Option<usize>,
        data: Vec<u8>,
    },
    Down {
        to: usize,
        from: usize,
        bytes: usize,
    },
}

impl Hip {
    pub fn allocate(&mut self, pointer: &mut *mut c_void, bytes: usize) -> Outcome {
        self.unless_capturing()?;
        let (chip, memory) = (current(), &mut self.memory);
        let on_chip = memory.allocations.iter().filter(|(_, it)| it.1 == chip);
        let used: usize = on_chip.map(|(start, (end, _))| end - start).sum();
        if bytes > chip.memory - used {
            return Err(Fault::Status(hipError_t_hipErrorOutOfMemory));
        }
        *pointer = ptr::null_mut();
        if bytes > 0 {
            let start = FIRST_ADDRESS + memory.taken;
            memory.taken += bytes.next_multiple_of(PAGE) + PAGE;
            memory.allocations.insert(start, (start + bytes, chip));
            *pointer = ptr::without_provenance_mut(start);
        }
        Ok(())
    }

    /// HIP waits for the device's streams before it frees memory.
    pub fn free(&mut self, pointer: *mut c_void) -> Outcome {
        self.unless_capturing()?;
        if !pointer.is_null() {
            let found = self.memory.allocations.get(&pointer.addr());
            let &(_, chip) = live(found, "allocation", pointer.addr())?;
            self.drain(chip)?;
            self.memory.allocations.remove(&pointer.addr());
        }
        Ok(())
    }

    pub fn allocate_pinned(
        &mut self,
        pointer: &mut *mut c_void,
        bytes: usize,
        flags: c_uint,
    ) -> Outcome {
        self.unless_capturing()?;
        let known = hipHostMallocPortable | hipHostMallocMapped;
        require!(
            flags & !known == 0,
            "the stand-in lacks the flags {flags:#x}"
        );
        // The memory is leaked, so a use after free is reported as a violation instead of crashing.
        let start = vec![JUNK; bytes + PAGE].leak().as_mut_ptr();
        *pointer = start.wrapping_add(start.align_offset(PAGE)).cast();
        let address = pointer.expose_provenance();
        self.memory.pinned.insert(address, address + bytes);
        Ok(())
    }

    pub fn free_pinned(&mut self, pointer: *mut c_void) -> Outcome {
        self.unless_capturing()?;
        self.drain(current())?;
        let found = self.memory.pinned.remove(&pointer.addr());
        live(found, "pinned buffer", pointer.addr()).map(drop)
    }

    /// Whether a copy's host memory is pinned. A captured copy must be pinned, because the graph uses
    /// the memory after the call has returned.
    fn is_pinned(&mut self, host: *mut c_void, bytes: usize, stream: hipStream_t) -> Outcome<bool> {
        let pinned = self.memory.is_pinned(host.addr(), bytes);
        require!(
            pinned || self.stream(stream)?.capture.is_none(),
            "a captured copy uses {host:?}, which is not pinned"
        );
        Ok(pinned)
    }

    /// # Safety
    ///
    /// `from` must hold `bytes` bytes.
    pub unsafe fn upload(
        &mut self,
        to: hipDeviceptr_t,
        from: *mut c_void,
        bytes: usize,
        stream: hipStream_t,
    ) -> Outcome {
        if bytes == 0 {
            return Ok(());
        }
        let pinned = self.is_pinned(from, bytes, stream)?.then_some(from.addr());
        // SAFETY: the caller promises the bytes.
        let data = unsafe { slice::from_raw_parts(from.cast(), bytes) }.to_vec();
        let to = to.addr();
        self.submit(stream, Work::Transfer(Transfer::Up { to, pinned, data }))
    }

    /// A copy to memory that is not pinned waits for the stream, as HIP's does.
    ///
    /// # Safety
    ///
    /// `to` must have room for `bytes` bytes.
    pub unsafe fn download(
        &mut self,
        to: *mut c_void,
        from: hipDeviceptr_t,
        bytes: usize,
        stream: hipStream_t,
    ) -> Outcome {
        if bytes == 0 {
            return Ok(());
        }
        if self.is_pinned(to, bytes, stream)? {
            let (to, from) = (to.addr(), from.addr());
            return self.submit(stream, Work::Transfer(Transfer::Down { to, from, bytes }));
        }
        self.synchronize(stream)?;
        let chip = self.stream(stream)?.chip;
        let data = self.memory.read(from.addr(), bytes, chip)?;
        // SAFETY: the caller promises the room.
        unsafe { ptr::copy_nonoverlapping(data.as_ptr(), to.cast(), bytes) };
        Ok(())
    }
}
