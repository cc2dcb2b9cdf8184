//! How many workgroups of a kernel fit on one CU, and what stops the next one.
//!
//! ```
//! use wavetile::Arch;
//! use wavetile_inspect::occupancy::{Limit, Usage, occupancy};
//!
//! let usage = Usage { lds: 68608, ..Usage::new(64, 256) };
//! let fit = occupancy(Arch::Gfx950, &usage);
//! assert_eq!((fit.allocated_lds, fit.workgroups, fit.limit), (69120, 2, Limit::Lds));
//! ```

use std::fmt;

use serde::{Serialize, Serializer};
use wavetile::{Arch, Family};

const SIMDS: usize = 4;
const MAX_THREADS: usize = 1024;
/// The scalar registers of a SIMD on CDNA. Other families give each wave slot its own.
const CDNA_SGPRS: usize = 800;
/// The most SGPRs that one wave can take, including the special registers.
const MOST_SGPRS: usize = 112;
/// The LDS that NVIDIA's system adds to each workgroup.
const RESERVED_LDS: usize = 1024;

/// The resources that one workgroup of a kernel uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    /// Lanes in a wave.
    pub wave_size: usize,
    /// Threads in the workgroup.
    pub workgroup_size: usize,
    /// Static and dynamic LDS together, in bytes.
    pub lds: usize,
    /// Vector registers per lane, AGPRs included. CDNA 1 has a separate register file for AGPRs, so
    /// there this is the greater of the two counts.
    pub vgprs: usize,
    /// Scalar registers per wave.
    pub sgprs: usize,
    /// On RDNA, whether the kernel was built with `-mcumode`, which confines each workgroup to
    /// one half of a WGP.
    pub cu_mode: bool,
}

impl Usage {
    /// A workgroup that takes no LDS and almost no registers.
    pub fn new(wave_size: usize, workgroup_size: usize) -> Self {
        Usage {
            wave_size,
            workgroup_size,
            lds: 0,
            vgprs: 0,
            sgprs: 0,
            cu_mode: false,
        }
    }
}

/// The resource that runs out first. In a tie, the one listed first is named.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    /// The workgroup is empty, or larger than the chip or the kernel allows.
    WorkgroupSize,
    /// Every wave slot is taken, so the occupancy is at its maximum.
    WaveSlots,
    /// LDS.
    Lds,
    /// Each workgroup of several waves takes one of the CU's barriers.
    Barriers,
    /// Vector registers.
    Vgprs,
    /// Scalar registers.
    Sgprs,
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Limit::WorkgroupSize => "workgroup size",
            Limit::WaveSlots => "wave slots",
            Limit::Lds => "LDS",
            Limit::Barriers => "barriers",
            Limit::Vgprs => "VGPRs",
            Limit::Sgprs => "SGPRs",
        })
    }
}

impl Serialize for Limit {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// The modelled occupancy of one kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Occupancy {
    /// The LDS of one workgroup, rounded up to the target's granule.
    pub allocated_lds: usize,
    /// Workgroups resident at once on one [`unit`](Self::unit). With 0, the kernel cannot launch.
    pub workgroups: usize,
    /// Waves on the fullest SIMD.
    pub waves_per_simd: usize,
    /// The resource that limits the occupancy.
    pub limit: Limit,
    /// `CU`, `WGP` on RDNA, or `SM`.
    pub unit: &'static str,
    /// Whether the target's register file and wave slots are assumed rather than documented.
    pub assumed: bool,
}

/// Models how many workgroups with this usage are resident at once.
pub fn occupancy(arch: Arch, usage: &Usage) -> Occupancy {
    let (info, family) = (arch.info(), arch.family());
    let reserved_lds = if arch.is_amd() { 0 } else { RESERVED_LDS };
    let allocated_lds = (usage.lds.saturating_add(reserved_lds))
        .checked_next_multiple_of(info.lds_granule)
        .unwrap_or(usize::MAX);
    let waves = usage.workgroup_size.div_ceil(usage.wave_size.max(1)).max(1);

    // A wave of twice the usual size uses twice as many vector registers.
    let width = (usage.wave_size / info.usual_wave_size).max(1);
    let granules = (usage.vgprs.max(1).saturating_mul(width)).div_ceil(info.vgpr_granule);
    let vgpr_waves = info.vgprs / info.vgpr_granule / granules;
    let sgpr_waves = match family.is_cdna() {
        true => CDNA_SGPRS / usage.sgprs.clamp(1, MOST_SGPRS),
        false => info.wave_slots,
    };

    let halves = if usage.cu_mode && family.is_rdna() {
        2
    } else {
        1
    };
    let fit =
        |supply: usize, demand: usize| (supply / halves).checked_div(demand).map(|n| n * halves);
    let launches = (1..=MAX_THREADS).contains(&usage.workgroup_size);
    let by_lds = if usage.lds > info.lds_per_workgroup {
        Some(0)
    } else {
        fit(info.lds_per_cu, allocated_lds)
    };
    let needs_barrier = waves > 1 || !arch.is_amd();
    let bounds = [
        (Limit::WorkgroupSize, (!launches).then_some(0)),
        (Limit::WaveSlots, fit(SIMDS * info.wave_slots, waves)),
        (Limit::Lds, by_lds),
        (Limit::Barriers, fit(info.barriers, needs_barrier.into())),
        (Limit::Vgprs, fit(SIMDS * vgpr_waves, waves)),
        (Limit::Sgprs, fit(SIMDS * sgpr_waves, waves)),
    ];
    let (limit, workgroups) = (bounds.into_iter())
        .filter_map(|(limit, count)| Some((limit, count?)))
        .min_by_key(|&(_, count)| count)
        .expect("wave slots always give a bound");
    Occupancy {
        allocated_lds,
        workgroups,
        waves_per_simd: (workgroups * waves).div_ceil(SIMDS),
        limit,
        unit: match family {
            _ if family.is_rdna() => "WGP",
            _ if family.is_amd() => "CU",
            _ => "SM",
        },
        assumed: family == Family::Gfx125,
    }
}
