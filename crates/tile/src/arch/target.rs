//! The properties that a device reports, together with its row of the architecture table.

use std::{cell::RefCell, ops::Deref};

use cubecl::{
    client::Client,
    ir::{DeviceProperties, features::Tma},
};

use super::{Operation, older};
use crate::{Error, target::Chip};

/// An emulator's device fingerprint is this prefix, followed by its architecture's name.
pub const EMULATOR_FINGERPRINT: &str = "wavetile-emu_";

/// The fingerprint of a `wavetile-attach` device is this prefix, followed by the fingerprint that
/// CubeCL's own runtime gives that device.
pub const ATTACHED_FINGERPRINT: &str = "wavetile-attach_";

/// The CubeCL runtime behind a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RuntimeKind {
    /// `wavetile-emu`.
    Emulator,
    /// `cubecl-hip`, or `wavetile-attach` on the HIP driver.
    Hip,
    /// `cubecl-cuda`, or `wavetile-attach` on the CUDA driver.
    Cuda,
    /// Any other runtime. Kernels take the portable path.
    Other,
}

/// The device that a kernel is planned for. It can only be made from the properties that the device
/// reports.
///
/// Its `arch` and `wave_size` are those of its [`Chip`], and cannot be changed:
///
/// ```compile_fail,E0594
/// fn narrow(target: &mut wavetile::Target) {
///     target.wave_size = 32;
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Target {
    /// The runtime that drives it.
    pub runtime: RuntimeKind,
    chip: Chip,
    /// The most LDS that one workgroup may use, in bytes.
    pub lds_limit: usize,
    /// The most threads in one workgroup.
    pub max_threads: usize,
    /// The most workgroups along each axis of a launch.
    pub max_grid: [usize; 3],
    /// The number of CUs or SMs, if the runtime says.
    pub compute_units: Option<usize>,
    /// Whether kernels can use tensor copies (TMA) and teams of producer waves. Hopper has them,
    /// but only CubeCL's C++ back end can pass a tensor map to a kernel.
    pub has_tensor_copies: bool,
}

impl Target {
    /// The target of `client`. It is an error if the device's wave size is not fixed.
    pub fn of(client: &Client) -> Result<Self, Error> {
        Self::from_properties(client.properties())
    }

    /// Reads the properties of a client, or those that a kernel sees as it is expanded.
    pub fn from_properties(properties: &DeviceProperties) -> Result<Self, Error> {
        let target = Self::as_reported(properties)?;
        let older = (target.runtime == RuntimeKind::Cuda).then(older::chosen);
        let Some(arch) = older.flatten() else {
            return Ok(target);
        };
        target.check_runs_as(arch)?;
        Ok(Target {
            chip: Chip::new(Some(arch), target.wave_size, true),
            lds_limit: arch.info().lds_per_workgroup,
            has_tensor_copies: target.has_tensor_copies && Operation::AwaitStores.exists_on(arch),
            ..target
        })
    }

    /// The device as it is, whatever [`run_as`](older::run_as) chose.
    pub(super) fn as_reported(properties: &DeviceProperties) -> Result<Self, Error> {
        let hardware = &properties.hardware;
        let (min, max) = (hardware.plane_size_min, hardware.plane_size_max);
        if min != max || !min.is_power_of_two() {
            return Err(Error::WaveSizeNotFixed { min, max });
        }
        let Named {
            runtime,
            chip,
            has_copy_instructions,
        } = Named::remembered(&properties.identity.fingerprint, min as usize);
        let (x, y, z) = hardware.max_cube_count;
        Ok(Target {
            runtime,
            chip,
            has_tensor_copies: has_copy_instructions && properties.features.tma.contains(Tma::Base),
            lds_limit: hardware.max_shared_memory_size,
            max_threads: hardware.max_units_per_cube as usize,
            max_grid: [x, y, z].map(|count| count as usize),
            compute_units: hardware.num_streaming_multiprocessors.map(|n| n as usize),
        })
    }

    /// The number of dies that have their own L2 cache: 8 on an MI300X, and 1 on most GPUs.
    ///
    /// No runtime reports this number, so it is inferred from the number of CUs. An MI300A has the
    /// CUs of 6 dies, and a partition of an MI300X may have those of one die. If the CUs are not a
    /// whole number of dies, the device counts as a whole chip.
    pub fn chiplets(&self) -> usize {
        let Some(info) = self.arch.map(|arch| arch.info()) else {
            return 1;
        };
        let on_each = info.typical_compute_units / info.chiplets;
        let whole_dies = self.compute_units.filter(|all| all.is_multiple_of(on_each));
        whole_dies.map_or(info.chiplets, |all| (all / on_each).clamp(1, info.chiplets))
    }
}

/// What follows from a device's fingerprint and its wave size.
#[derive(Clone, Copy)]
struct Named {
    runtime: RuntimeKind,
    chip: Chip,
    /// Whether wavetile may emit the instructions of tensor copies for it.
    has_copy_instructions: bool,
}

impl Named {
    /// Caches the last answer. A call asks for its target several times, and nearly always for the
    /// same one.
    fn remembered(fingerprint: &str, wave_size: usize) -> Self {
        thread_local!(static LAST: RefCell<Option<(String, Named)>> = const { RefCell::new(None) });
        LAST.with_borrow_mut(|last| match last {
            Some((of, named)) if of == fingerprint && named.chip.wave_size == wave_size => *named,
            _ => {
                last.insert((fingerprint.into(), Named::new(fingerprint, wave_size)))
                    .1
            }
        })
    }

    fn new(fingerprint: &str, wave_size: usize) -> Self {
        let attached = fingerprint.strip_prefix(ATTACHED_FINGERPRINT);
        let fingerprint = attached.unwrap_or(fingerprint);
        let (runtime, arch) = if let Some(name) = fingerprint.strip_prefix(EMULATOR_FINGERPRINT) {
            (RuntimeKind::Emulator, name.parse().ok())
        } else if let Some(name) = fingerprint.strip_prefix("hip-kernel_") {
            (RuntimeKind::Hip, name.parse().ok())
        } else if let Some(version) = fingerprint.strip_prefix("ptx_sm") {
            (RuntimeKind::Cuda, format!("sm_{version}").parse().ok())
        } else {
            (RuntimeKind::Other, None)
        };
        // The features add the lowerings for LLVM, which `wavetile-attach` does not use.
        let uses_instructions = match runtime {
            RuntimeKind::Emulator => true,
            RuntimeKind::Hip => attached.is_some() || cfg!(feature = "hip"),
            RuntimeKind::Cuda => attached.is_some() || cfg!(feature = "cuda"),
            RuntimeKind::Other => false,
        };
        let chip = Chip::new(arch, wave_size, uses_instructions);
        let has_copy_instructions = chip
            .instruction_set()
            .is_some_and(|arch| Operation::AwaitStores.exists_on(arch) && chip == Chip::of(arch));
        Named {
            runtime,
            chip,
            has_copy_instructions,
        }
    }
}

impl Deref for Target {
    type Target = Chip;

    fn deref(&self) -> &Chip {
        &self.chip
    }
}
