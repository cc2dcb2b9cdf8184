//! The table of architectures: one row each, with the facts that a device cannot be queried for.

use std::{fmt, str::FromStr};

use crate::{Error, Family, Fp8Family};

/// Generates [`Arch`], the list of its values and their properties, from one row for each chip.
macro_rules! chips {
    ($(#[$doc:meta] $chip:ident: $name:literal, $family:ident, $lds:expr, $simd:expr, $barriers:literal, $card:expr;)*) => {
        /// A GPU architecture that wavetile has a table row for.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[non_exhaustive]
        pub enum Arch {
            $(#[$doc] $chip,)*
        }

        impl Arch {
            /// Every architecture in the table.
            pub const ALL: [Arch; [$($name),*].len()] = [$(Arch::$chip),*];

            /// This architecture's row of the table.
            pub const fn info(self) -> ArchInfo {
                match self {
                    $(Arch::$chip => const {
                        ArchInfo::new($name, Family::$family, $lds, $simd, $barriers, $card)
                    },)*
                }
            }
        }
    };
}

// After the family come: the KiB of LDS in a CU and in a workgroup; a SIMD's wave slots, vector
// registers and their granule; a CU's barriers; and the CUs and GiB of the first product named.
// AMD's limits are LLVM's, and NVIDIA's are those of the CUDA toolkit's occupancy calculator.
chips! {
    /// MI100.
    Gfx908:  "gfx908",  Cdna1,     [64, 64],   [10, 256, 4],   16, [120, 32];
    /// One die of an MI250X, and the other MI200s.
    Gfx90a:  "gfx90a",  Cdna2,     [64, 64],   [8, 512, 8],    16, [110, 64];
    /// MI300X, MI300A and MI325X.
    Gfx942:  "gfx942",  Cdna3,     [64, 64],   [8, 512, 8],    16, [304, 192];
    /// MI355X and MI350X.
    Gfx950:  "gfx950",  Cdna4,     [160, 160], [8, 512, 8],    16, [256, 288];
    /// Radeon PRO W6800, and RX 6800 to 6950.
    Gfx1030: "gfx1030", Rdna2,     [128, 64],  [16, 1024, 16], 32, [30, 32];
    /// Radeon PRO W7900 and RX 7900.
    Gfx1100: "gfx1100", Rdna3,     [128, 64],  [16, 1536, 24], 32, [48, 48];
    /// Radeon RX 7800 XT and RX 7700.
    Gfx1101: "gfx1101", Rdna3,     [128, 64],  [16, 1536, 24], 32, [30, 16];
    /// Radeon RX 7600.
    Gfx1102: "gfx1102", Rdna3,     [128, 64],  [16, 1024, 16], 32, [16, 8];
    /// Radeon 780M, in Ryzen 7040 and 8040.
    Gfx1103: "gfx1103", Rdna3,     [128, 64],  [16, 1024, 16], 32, [6, 16];
    /// Radeon 890M, in Strix Point.
    Gfx1150: "gfx1150", Rdna3,     [128, 64],  [16, 1024, 16], 32, [8, 16];
    /// Radeon 8060S, in Strix Halo.
    Gfx1151: "gfx1151", Rdna3,     [128, 64],  [16, 1536, 24], 32, [20, 96];
    /// Radeon RX 9060 XT.
    Gfx1200: "gfx1200", Rdna4,     [128, 64],  [16, 1536, 24], 32, [16, 16];
    /// Radeon AI PRO R9700 and RX 9070.
    Gfx1201: "gfx1201", Rdna4,     [128, 64],  [16, 1536, 24], 32, [32, 32];
    /// MI455X, as AMD's own emulator (rocjitsu) counts it.
    Gfx1250: "gfx1250", Gfx125,    [320, 320], [16, 1024, 16], 16, [256, 432];
    /// A100 and A30.
    Sm80:    "sm_80",   Ampere,    [164, 163], [16, 512, 8],   32, [108, 80];
    /// GeForce RTX 3090, the other RTX 30s, A10 and A40.
    Sm86:    "sm_86",   Ampere,    [100, 99],  [12, 512, 8],   16, [82, 24];
    /// GeForce RTX 4090, the other RTX 40s, L4 and L40.
    Sm89:    "sm_89",   Ada,       [100, 99],  [12, 512, 8],   24, [128, 24];
    /// H100 SXM and H200.
    Sm90:    "sm_90",   Hopper,    [228, 227], [16, 512, 8],   32, [132, 80];
    /// B200.
    Sm100:   "sm_100",  Blackwell, [228, 227], [16, 512, 8],   32, [148, 180];
    /// GeForce RTX 5090 and the other RTX 50s.
    Sm120:   "sm_120",  Blackwell, [100, 99],  [12, 512, 8],   24, [170, 32];
}

/// The facts about one architecture. LDS sizes are in bytes. On RDNA, a CU here is a WGP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct ArchInfo {
    /// The name that compilers use.
    pub name: &'static str,
    /// Its instruction set.
    pub family: Family,
    /// The wave size that compilers choose. Kernels ask the device through `wavetile::Target`.
    pub usual_wave_size: usize,
    /// The LDS of one CU.
    pub lds_per_cu: usize,
    /// The most LDS that one workgroup may use.
    pub lds_per_workgroup: usize,
    /// The allocation granularity of LDS.
    pub lds_granule: usize,
    /// The family that the chip's fp8 instructions read and write, if it has any.
    pub native_fp8: Option<Fp8Family>,
    /// The number of dies with their own L2 cache, in the architecture's largest product.
    pub chiplets: usize,
    /// The bytes in a line of the first cache that vector loads go through.
    pub cache_line: usize,
    /// The most waves on one SIMD. A CU has four SIMDs.
    pub wave_slots: usize,
    /// The vector registers per lane in one SIMD, at the usual wave size. The SIMD's waves share
    /// them. CDNA 1 also has the same number of AGPRs, in a separate register file.
    pub vgprs: usize,
    /// A wave's vector registers are allocated in multiples of this.
    pub vgpr_granule: usize,
    /// The most workgroups on one CU that need a barrier. On NVIDIA every workgroup takes one.
    pub barriers: usize,
    /// The CUs of a typical product, which the emulator reports. Kernels ask the device.
    pub typical_compute_units: usize,
    /// The GiB of memory of that product.
    pub typical_gibibytes: usize,
}

impl ArchInfo {
    const fn new(
        name: &'static str,
        family: Family,
        [cu_kib, workgroup_kib]: [usize; 2],
        [wave_slots, vgprs, vgpr_granule]: [usize; 3],
        barriers: usize,
        [typical_compute_units, typical_gibibytes]: [usize; 2],
    ) -> Self {
        let shared = family.row();
        ArchInfo {
            name,
            family,
            usual_wave_size: shared.usual_wave_size,
            lds_per_cu: cu_kib * 1024,
            lds_per_workgroup: workgroup_kib * 1024,
            lds_granule: shared.lds_granule,
            native_fp8: shared.native_fp8,
            chiplets: shared.chiplets,
            cache_line: shared.cache_line,
            wave_slots,
            vgprs,
            vgpr_granule,
            barriers,
            typical_compute_units,
            typical_gibibytes,
        }
    }
}

impl Arch {
    /// Its instruction set.
    pub const fn family(self) -> Family {
        self.info().family
    }

    /// Whether AMD makes it.
    pub const fn is_amd(self) -> bool {
        self.family().is_amd()
    }

    /// The number of an NVIDIA architecture, such as 90 for sm_90.
    pub fn compute_capability(self) -> Option<u32> {
        self.info().name.strip_prefix("sm_")?.parse().ok()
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
