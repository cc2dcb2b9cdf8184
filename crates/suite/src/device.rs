//! Naming, finding and opening devices.

use std::{
    fmt, panic,
    str::FromStr,
    sync::{Arc, OnceLock},
};

use anyhow::{Context, anyhow, bail};
use cubecl::client::Client;
use wavetile::Arch;
use wavetile_attach::{Api, compile::Isa};
use wavetile_emu::Emulator;

/// A device, spelled `hip[:N]`, `cuda[:N]` or `emu:ARCH`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Device {
    /// The AMD GPU with this number.
    Hip(u16),
    /// The NVIDIA GPU with this number.
    Cuda(u16),
    /// An emulator of this architecture, at its usual wave size.
    Emulator(Arch),
}

impl Device {
    /// An emulator with 32-lane waves and one with 64-lane waves.
    pub const BOTH_WAVE_SIZES: [Device; 2] = [
        Device::Emulator(Arch::Gfx1201),
        Device::Emulator(Arch::Gfx942),
    ];

    /// The GPUs of this machine that their drivers list, AMD's first. One may still fail to open,
    /// for example if its compiler is not installed.
    pub fn gpus() -> Vec<Device> {
        Device::find_gpus(drop)
    }

    /// Like [`Device::gpus`]. `refused` receives the error of each driver that is installed but does
    /// not start.
    pub fn find_gpus(mut refused: impl FnMut(anyhow::Error)) -> Vec<Device> {
        let mut gpus = Vec::new();
        for (api, device) in [
            (Api::Hip, Device::Hip as fn(_) -> _),
            (Api::Cuda, Device::Cuda),
        ] {
            let count = wavetile_attach::device_count(api).unwrap_or_else(|error| {
                if !error.is_missing_software() {
                    refused(anyhow!(error).context(format!("could not list the GPUs of {api}")));
                }
                0
            });
            // CubeCL's runtimes can also find GPUs on systems other than Linux.
            let exists =
                |&index: &u16| usize::from(index) < count || device(index).of_cubecl().is_some();
            gpus.extend((0..=u16::MAX).take_while(exists).map(device));
        }
        gpus
    }

    /// Whether `error`, from [`Device::open`], only says that the GPU's compiler is not installed
    /// or does not know the chip. That is a reason to skip the GPU, and not a failure.
    pub fn lacks_software(error: &anyhow::Error) -> bool {
        (error.downcast_ref()).is_some_and(wavetile_attach::Error::is_missing_software)
    }

    /// Opens this device, and never falls back to another. An emulator has its checker on. A GPU is
    /// opened by CubeCL's own runtime if this build has one that knows the chip, and otherwise by
    /// `wavetile-attach`.
    pub fn open(self) -> anyhow::Result<Client> {
        let client = match (self, self.of_cubecl()) {
            (Device::Emulator(arch), _) => return Ok(Emulator::new(arch).client()),
            (_, Some(gpu)) => start(&gpu),
            (Device::Hip(index), None) => {
                wavetile_attach::open(Api::Hip, index.into()).map_err(Into::into)
            }
            (Device::Cuda(index), None) => {
                wavetile_attach::open(Api::Cuda, index.into()).map_err(Into::into)
            }
        };
        client.with_context(|| format!("could not open {self}"))
    }

    /// The GPU in CubeCL's own runtime, if this build has that and it can open the chip.
    fn of_cubecl(self) -> Option<cubecl::Device> {
        match self {
            Device::Hip(index) => {
                let gpu = cubecl::Device::rocm(index.into()).ok()?;
                let isa = wavetile_attach::isa(Api::Hip, index.into());
                let is_unknown = matches!(isa, Ok(Isa::Amd(chip)) if chip.plane_dim().is_none());
                (!is_unknown).then_some(gpu)
            }
            Device::Cuda(index) => cubecl::Device::cuda(index.into()).ok(),
            Device::Emulator(_) => None,
        }
    }

    /// Opens the first GPU that can be opened. `refused` receives the error of each earlier GPU.
    pub fn first_gpu(mut refused: impl FnMut(anyhow::Error)) -> Option<(Device, Client)> {
        let gpus = Device::find_gpus(&mut refused);
        let open = |gpu: Device| Some((gpu, gpu.open().map_err(&mut refused).ok()?));
        gpus.into_iter().find_map(open)
    }

    /// As [`Device::open`], but an emulator runs without its checker, which is faster.
    pub fn open_unchecked(self) -> anyhow::Result<Client> {
        match self {
            Device::Emulator(arch) => Ok(Emulator::new(arch).without_checker().client()),
            gpu => gpu.open(),
        }
    }
}

/// CubeCL refuses a GPU by panicking, perhaps on the device's own thread. Only a panic hook can get
/// the reason.
fn start(gpu: &cubecl::Device) -> anyhow::Result<Client> {
    let cause = Arc::new(OnceLock::new());
    let (usual_hook, noted) = (panic::take_hook(), Arc::clone(&cause));
    panic::set_hook(Box::new(move |panic| {
        noted.get_or_init(|| panic.payload_as_str().unwrap_or_default().to_owned());
    }));
    let client = panic::catch_unwind(panic::AssertUnwindSafe(|| gpu.client()));
    panic::set_hook(usual_hook);
    client.map_err(|_| {
        anyhow!(
            "CubeCL refused it: {}",
            cause.get().map_or("", String::as_str)
        )
    })
}

/// The error that the device's matrix instructions may give a sum of small integers.
///
/// RDNA 3's WMMA is off by a few units in the last place at each step of K. A misplaced operand
/// changes such a sum by 1 or more, which is far above this tolerance.
pub(crate) fn integer_tolerance(client: &Client) -> f64 {
    // CubeCL's `cmma` also runs on the chips of that family which have no `Arch`.
    match client.properties().identity.fingerprint.contains("_gfx11") {
        true => 1.0 / 64.0,
        false => 0.0,
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&match self {
            Device::Hip(index) => format!("hip:{index}"),
            Device::Cuda(index) => format!("cuda:{index}"),
            Device::Emulator(arch) => format!("emu:{arch}"),
        })
    }
}

impl FromStr for Device {
    type Err = anyhow::Error;

    /// Ignores letter case.
    fn from_str(text: &str) -> anyhow::Result<Self> {
        let lower = text.to_ascii_lowercase();
        let (kind, detail) = lower.split_once(':').unwrap_or((&lower, "0"));
        match (kind, detail.parse()) {
            ("hip", Ok(index)) => Ok(Device::Hip(index)),
            ("cuda", Ok(index)) => Ok(Device::Cuda(index)),
            ("emu", Err(_)) => Ok(Device::Emulator(detail.parse()?)),
            _ => bail!(
                "unknown device `{text}`; use hip[:N], cuda[:N] or emu:ARCH, such as emu:gfx942"
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_reads_back_as_its_device() {
        let emulators = Arch::ALL.map(Device::Emulator);
        for device in emulators
            .into_iter()
            .chain([Device::Hip(3), Device::Cuda(0)])
        {
            assert_eq!(device.to_string().parse::<Device>().unwrap(), device);
        }
        assert_eq!("HIP".parse::<Device>().unwrap(), Device::Hip(0));
    }

    #[test]
    fn a_bad_name_is_refused_with_the_good_ones() {
        for text in [
            "",
            "gpu",
            "emu",
            "hip:",
            "hip:-1",
            "cuda:65536",
            "emu:gfx9000",
        ] {
            let error = text.parse::<Device>().unwrap_err().to_string();
            assert!(error.contains("gfx942"), "`{text}`: {error}");
        }
    }

    #[test]
    fn an_absent_gpu_is_an_error_that_names_it() {
        for device in [Device::Hip(999), Device::Cuda(999)] {
            let error = device
                .open()
                .err()
                .expect("no machine has so many")
                .to_string();
            assert!(error.contains(&device.to_string()), "{error}");
        }
    }
}
