//! One GPU, and what all the streams on it share.

use std::{
    ffi::{CStr, c_int},
    sync::{Mutex, PoisonError},
};

use cubecl::ir::{DeviceIdentity, DeviceProperties, amd::GfxArch};
use wavetile::target::ATTACHED_FINGERPRINT;
use wavetile_server::{Isa, Limits};

use crate::{
    Api, Error,
    compile::{Kernels, Rtc},
    driver::{Driver, Object, RELAXED_CAPTURE, returned},
    server::{InfoPool, PinnedPool},
};

/// An opened GPU. It stays open until the process ends, so that a graph may outlive its stream.
pub(crate) struct Device {
    pub driver: &'static Driver,
    pub index: usize,
    /// CUDA's primary context, which its runtime API, PyTorch and cudarc use too.
    pub context: Object,
    pub isa: Isa,
    pub properties: DeviceProperties,
    pub kernels: Kernels,
    pub pinned: PinnedPool,
    pub info: InfoPool,
}

/// The number that each driver gives an attribute of a device, HIP's first.
type Attribute = [c_int; 2];
const WAVE_SIZE: Attribute = [87, 10];
/// For CUDA, this is the limit that a kernel must opt in to.
const LDS: Attribute = [74, 97];
const THREADS: Attribute = [56, 1];
/// The attributes of the other two axes follow each of these.
const WORKGROUP_X: Attribute = [26, 2];
const GRID_X: Attribute = [29, 5];
const COMPUTE_UNITS: Attribute = [63, 16];
/// CUDA's major version, which the minor one follows.
const CAPABILITY: Attribute = [0, 75];

/// `hipDeviceProp_tR0600`, which has this layout in every release since ROCm 6.0.
#[repr(C, align(8))]
struct HipProperties {
    _before: [u8; 1160],
    /// Such as `gfx942:sramecc+:xnack-`.
    target: [u8; 256],
    _after: [u8; 56],
}

impl Device {
    /// Opens a GPU, once for the process. This leaves the thread's current device as it is.
    pub fn get(api: Api, index: usize) -> Result<&'static Device, Error> {
        static OPENED: Mutex<Vec<&Device>> = Mutex::new(Vec::new());
        let mut opened = OPENED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(device) = opened
            .iter()
            .find(|it| (it.driver.api, it.index) == (api, index))
        {
            return Ok(device);
        }
        let device = &*Box::leak(Box::new(Device::open(Driver::get(api)?, index)?));
        opened.push(device);
        Ok(device)
    }

    fn open(driver: &'static Driver, index: usize) -> Result<Device, Error> {
        let (api, probe) = (driver.api, Probe::new(driver, index)?);
        let (target, isa) = probe.chip()?;
        let fingerprint = match &isa {
            Isa::Amd(_) => format!("hip-kernel_{target}"),
            Isa::Nvidia(capability) => format!("ptx_sm{capability}"),
        };
        // HIP's compiler is the one that came with the driver, wherever that was found.
        let beside_driver = driver.file().filter(|_| api == Api::Hip);
        let mut folders = Vec::from_iter(beside_driver.map(|file| file.with_file_name("")));
        folders.extend(api.library_folders());
        let rtc = Rtc::load(api, &folders)?;
        rtc.check(&target)?;

        let identity = DeviceIdentity {
            name: probe.name()?,
            fingerprint: format!("{ATTACHED_FINGERPRINT}{fingerprint}"),
            physical: None,
        };
        let mut matrices = isa.matrix_features();
        if api == Api::Hip && !rtc.has_header("rocwmma/rocwmma.hpp") {
            matrices.cmma.clear();
        }
        let mut properties = isa.properties(identity, probe.limits()?, matrices);
        isa.add_cpp_features(&mut properties);
        let context = match api {
            Api::Hip => Object::default(),
            // SAFETY: `number` is a device of this driver.
            Api::Cuda => returned(|it| unsafe { driver.retain_context(it, probe.number) })?,
        };
        Ok(Device {
            kernels: Kernels::new(rtc, &target, &isa, &properties),
            pinned: PinnedPool::new(driver),
            info: InfoPool::default(),
            driver,
            index,
            context,
            isa,
            properties,
        })
    }

    /// Makes this the current device of a server's thread, and lets that thread allocate and load
    /// kernels while the caller captures a graph.
    pub fn enter(&self) -> Result<(), Error> {
        // SAFETY: the device exists, and its context is never released.
        unsafe {
            match self.driver.api {
                Api::Hip => self.driver.set_device(self.index as c_int)?,
                Api::Cuda => self.driver.set_context(self.context)?,
            }
            self.driver.exchange_capture_mode(&mut { RELAXED_CAPTURE })
        }
    }
}

/// Asks a driver about one of its devices.
pub(crate) struct Probe {
    driver: &'static Driver,
    number: c_int,
}

impl Probe {
    pub fn new(driver: &'static Driver, index: usize) -> Result<Self, Error> {
        let (api, count) = (driver.api, driver.device_count()?);
        if index >= count {
            return Err(Error::NoDevice { api, index, count });
        }
        // SAFETY: the driver has been started, and has a device of this index.
        let number = returned(|it| unsafe { driver.get_device(it, index as c_int) })?;
        Ok(Probe { driver, number })
    }

    /// The name that its compiler knows the chip by, and its instruction set.
    pub fn chip(&self) -> Result<(String, Isa), Error> {
        if self.driver.api == Api::Hip {
            let target = self.hip_target()?;
            let isa = Isa::Amd(GfxArch::parse(&target));
            return Ok((target, isa));
        }
        let capability = self.attribute(CAPABILITY, 0)? * 10 + self.attribute(CAPABILITY, 1)?;
        Ok((format!("sm_{capability}"), Isa::Nvidia(capability)))
    }

    /// The attribute that comes `later` places after `first`.
    fn attribute(&self, first: Attribute, later: c_int) -> Result<u32, Error> {
        let attribute = first[self.driver.api as usize] + later;
        // SAFETY: `number` is a device of this driver.
        let value =
            returned(|it| unsafe { self.driver.device_attribute(it, attribute, self.number) });
        Ok(value? as u32)
    }

    fn limits(&self) -> Result<Limits, Error> {
        let axes = |first| {
            let [x, y, z] = [0, 1, 2].map(|axis| self.attribute(first, axis));
            Ok::<_, Error>([x?, y?, z?])
        };
        // SAFETY: `number` is a device of this driver.
        let memory = returned(|it| unsafe { self.driver.device_memory(it, self.number) })? as u64;
        Ok(Limits {
            wave_size: self.attribute(WAVE_SIZE, 0)?,
            lds: self.attribute(LDS, 0)? as usize,
            threads: self.attribute(THREADS, 0)?,
            workgroup: axes(WORKGROUP_X)?,
            grid: axes(GRID_X)?,
            compute_units: self.attribute(COMPUTE_UNITS, 0)?,
            memory,
            // CubeCL's pools need a multiple of the alignment.
            buffer: memory >> 20 << 20,
        })
    }

    fn name(&self) -> Result<String, Error> {
        let mut name = [0; 256];
        // SAFETY: the buffer has the room that the driver is told of.
        unsafe { (self.driver).device_name(name.as_mut_ptr(), name.len() as c_int, self.number) }?;
        Ok(text(&name))
    }

    fn hip_target(&self) -> Result<String, Error> {
        let mut properties = HipProperties {
            _before: [0; _],
            target: [0; _],
            _after: [0; _],
        };
        // SAFETY: the structure has the size and the alignment of HIP's.
        unsafe { (self.driver).device_properties((&raw mut properties).cast(), self.number) }?;
        Ok(text(&properties.target))
    }
}

fn text(terminated: &[u8]) -> String {
    let text = CStr::from_bytes_until_nul(terminated).unwrap_or_default();
    text.to_string_lossy().into_owned()
}
