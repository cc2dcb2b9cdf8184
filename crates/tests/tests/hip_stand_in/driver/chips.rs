//! The two devices, and each thread's current one.

use std::{
    cell::Cell,
    ffi::{c_char, c_int, c_uint},
    mem, slice,
};

use cubecl_hip_sys::*;
use wavetile::Arch;

use super::{Fault, Hip, Outcome, require};

/// A device. Its numbers are AMD's published ones, and do not come from wavetile's table of chips.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Chip {
    pub index: usize,
    pub arch: Arch,
    pub name: &'static str,
    /// The driver's `gcnArchName`.
    pub target: &'static str,
    pub lds: usize,
    pub compute_units: u32,
    pub memory: usize,
}

pub const GFX950: Chip = Chip {
    index: 0,
    arch: Arch::Gfx950,
    name: "AMD Instinct MI355X",
    target: "gfx950:sramecc+:xnack-",
    lds: 160 << 10,
    compute_units: 256,
    memory: 288 << 30,
};

/// This is not device 0, so a thread that does not select its device gets the wrong chip.
pub const GFX942: Chip = Chip {
    index: 1,
    arch: Arch::Gfx942,
    name: "AMD Instinct MI300X",
    target: "gfx942:sramecc+:xnack-",
    lds: 64 << 10,
    compute_units: 304,
    memory: 192 << 30,
};

pub const CHIPS: [Chip; 2] = [GFX950, GFX942];
pub const WAVE_SIZE: usize = 64;
pub const MAX_WORKGROUP: c_int = 1024;
pub const MAX_GRID: [c_int; 3] = [c_int::MAX, 65536, 65536];

thread_local!(static CURRENT: Cell<Chip> = const { Cell::new(CHIPS[0]) });

/// The device of the calling thread.
pub fn current() -> Chip {
    CURRENT.get()
}

fn chip(device: c_int) -> Outcome<Chip> {
    let chip = CHIPS.into_iter().find(|it| it.index as c_int == device);
    chip.ok_or(Fault::Status(hipError_t_hipErrorInvalidDevice))
}

/// Stores as much of `text` as fits, followed by a NUL byte.
fn store_text(text: &str, place: &mut [c_char]) {
    let bytes = text.bytes().take(place.len() - 1).chain([0]);
    for (place, byte) in place.iter_mut().zip(bytes) {
        *place = byte as c_char;
    }
}

fn properties(chip: Chip) -> hipDeviceProp_tR0600 {
    let mut properties = hipDeviceProp_tR0600 {
        totalGlobalMem: chip.memory,
        sharedMemPerBlock: chip.lds,
        maxSharedMemoryPerMultiProcessor: chip.lds,
        warpSize: WAVE_SIZE as c_int,
        maxThreadsPerBlock: MAX_WORKGROUP,
        maxThreadsDim: [MAX_WORKGROUP; 3],
        maxGridSize: MAX_GRID,
        multiProcessorCount: chip.compute_units as c_int,
        textureAlignment: 256,
        // SAFETY: the struct has only numbers and raw pointers, which may be zero.
        ..unsafe { mem::zeroed() }
    };
    store_text(chip.name, &mut properties.name);
    store_text(chip.target, &mut properties.gcnArchName);
    properties
}

impl Hip {
    pub fn init(&mut self, flags: c_uint) -> Outcome {
        require!(flags == 0, "the flags must be 0, and are {flags}");
        Ok(())
    }

    pub fn device_count(&mut self, count: &mut c_int) -> Outcome {
        *count = CHIPS.len() as c_int;
        Ok(())
    }

    pub fn device(&mut self, device: &mut hipDevice_t, ordinal: c_int) -> Outcome {
        chip(ordinal).map(|_| *device = ordinal)
    }

    pub fn set_device(&mut self, device: c_int) -> Outcome {
        chip(device).map(|chip| CURRENT.set(chip))
    }

    /// # Safety
    ///
    /// `name` must have room for `length` bytes.
    pub unsafe fn device_name(
        &mut self,
        name: *mut c_char,
        length: c_int,
        device: c_int,
    ) -> Outcome {
        require!(length > 0, "the name has room for {length} bytes");
        // SAFETY: the caller promises the room.
        let place = unsafe { slice::from_raw_parts_mut(name, length as usize) };
        chip(device).map(|chip| store_text(chip.name, place))
    }

    pub fn total_memory(&mut self, bytes: &mut usize, device: c_int) -> Outcome {
        chip(device).map(|chip| *bytes = chip.memory)
    }

    pub fn properties(&mut self, place: &mut hipDeviceProp_tR0600, device: c_int) -> Outcome {
        chip(device).map(|chip| *place = properties(chip))
    }

    #[allow(non_upper_case_globals, reason = "these are AMD's names")]
    pub fn attribute(
        &mut self,
        value: &mut c_int,
        which: hipDeviceAttribute_t,
        device: c_int,
    ) -> Outcome {
        let it = properties(chip(device)?);
        *value = match which {
            hipDeviceAttribute_t_hipDeviceAttributeWarpSize => it.warpSize,
            hipDeviceAttribute_t_hipDeviceAttributeMaxThreadsPerBlock => it.maxThreadsPerBlock,
            hipDeviceAttribute_t_hipDeviceAttributeMaxBlockDimX => it.maxThreadsDim[0],
            hipDeviceAttribute_t_hipDeviceAttributeMaxBlockDimY => it.maxThreadsDim[1],
            hipDeviceAttribute_t_hipDeviceAttributeMaxBlockDimZ => it.maxThreadsDim[2],
            hipDeviceAttribute_t_hipDeviceAttributeMaxGridDimX => it.maxGridSize[0],
            hipDeviceAttribute_t_hipDeviceAttributeMaxGridDimY => it.maxGridSize[1],
            hipDeviceAttribute_t_hipDeviceAttributeMaxGridDimZ => it.maxGridSize[2],
            hipDeviceAttribute_t_hipDeviceAttributeMultiprocessorCount => it.multiProcessorCount,
            hipDeviceAttribute_t_hipDeviceAttributeMaxSharedMemoryPerBlock => {
                it.sharedMemPerBlock as c_int
            }
            _ => {
                return Err(Fault::Violation(format!(
                    "the stand-in lacks attribute {which}"
                )));
            }
        };
        Ok(())
    }
}
