//! What cannot be asked of a device: one row of data for each architecture.

use std::{fmt, str::FromStr};

use crate::Error;

/// A GPU architecture that wavetile has a table row for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Arch {
    /// CDNA 2: MI200.
    Gfx90a,
    /// CDNA 3: MI300.
    Gfx942,
    /// CDNA 4: MI350 and MI355.
    Gfx950,
    /// RDNA 3.
    Gfx1100,
    /// RDNA 4.
    Gfx1201,
    /// AMD's wave32 data-centre chip.
    Gfx1250,
    /// NVIDIA Hopper: H100 and H200.
    Sm90,
}

/// The two families of 8-bit floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fp8Family {
    /// e4m3 and e5m2.
    Ocp,
    /// e4m3fnuz and e5m2fnuz.
    Fnuz,
}

/// The facts about one architecture. LDS sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct ArchInfo {
    /// The name that compilers use.
    pub name: &'static str,
    /// The wave size that compilers choose. Kernels ask the device through `wavetile::Target`.
    pub usual_wave_size: usize,
    /// The LDS of one CU, or of one WGP on RDNA.
    pub lds_per_cu: usize,
    /// The most LDS that one workgroup may use.
    pub lds_per_workgroup: usize,
    /// LDS is allocated in multiples of this.
    pub lds_granule: usize,
    /// The family that the chip's fp8 instructions read and write, if it has any.
    pub native_fp8: Option<Fp8Family>,
}

impl Arch {
    /// Every architecture in the table.
    pub const ALL: [Arch; 7] = [
        Arch::Gfx90a,
        Arch::Gfx942,
        Arch::Gfx950,
        Arch::Gfx1100,
        Arch::Gfx1201,
        Arch::Gfx1250,
        Arch::Sm90,
    ];

    /// This architecture's row of the table.
    pub const fn info(self) -> ArchInfo {
        use Fp8Family::{Fnuz, Ocp};
        let (name, usual_wave_size, cu_kib, workgroup_kib, lds_granule, native_fp8) = match self {
            Arch::Gfx90a => ("gfx90a", 64, 64, 64, 512, None),
            Arch::Gfx942 => ("gfx942", 64, 64, 64, 512, Some(Fnuz)),
            Arch::Gfx950 => ("gfx950", 64, 160, 160, 1280, Some(Ocp)),
            Arch::Gfx1100 => ("gfx1100", 32, 128, 64, 1024, None),
            Arch::Gfx1201 => ("gfx1201", 32, 128, 64, 1024, Some(Ocp)),
            Arch::Gfx1250 => ("gfx1250", 32, 320, 320, 2048, Some(Ocp)),
            Arch::Sm90 => ("sm_90", 32, 228, 227, 128, Some(Ocp)),
        };
        ArchInfo {
            name,
            usual_wave_size,
            lds_per_cu: cu_kib * 1024,
            lds_per_workgroup: workgroup_kib * 1024,
            lds_granule,
            native_fp8,
        }
    }

    /// Whether AMD makes it.
    pub const fn is_amd(self) -> bool {
        !matches!(self, Arch::Sm90)
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.info().name)
    }
}

impl FromStr for Arch {
    type Err = Error;

    /// Takes a name such as `gfx942`, in any letter case. Features after a colon are ignored.
    fn from_str(text: &str) -> Result<Self, Error> {
        let name = text.split_once(':').map_or(text, |(name, _)| name);
        Arch::ALL
            .into_iter()
            .find(|arch| arch.info().name.eq_ignore_ascii_case(name))
            .ok_or_else(|| Error::unknown_name("architecture", text, Arch::ALL))
    }
}
