//! The occupancy of a traced launch, and the reasons why it may be only an upper bound.

use std::fmt;

use serde::Serialize;
use wavetile::{Arch, Family};

use crate::{
    lds::lds_warnings,
    occupancy::{Limit, Usage, occupancy},
};

/// `rocprofv3` rounds `SGPR_Count` and `LDS_Block_Size` up to multiples of these.
const SGPR_STEP: usize = 16;
const LDS_STEP: usize = 512;

/// What a row of the file says of its launch.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Traced {
    pub threads: usize,
    pub lds: usize,
    pub vgprs: usize,
    /// `None` if the file lacks the column.
    pub agprs: Option<usize>,
    pub sgprs: usize,
    /// Whether `rocpd convert` wrote the file. Its `lds` is exact, and includes dynamic LDS.
    pub from_rocpd: bool,
}

/// A reason why fewer workgroups may fit than the report says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Doubt {
    /// The launch's dynamic LDS was not given.
    DynamicLds,
    /// The file has no `Accum_VGPR_Count` on CDNA, or its `VGPR_Count` is 0.
    MissingVgprs,
    /// `rocprofv3` may have reported half of the vector registers.
    HalvedVgprs,
    /// The file rounds SGPRs and LDS up, and the unrounded counts might let more workgroups fit.
    RoundedCounts,
    /// On RDNA, fewer fit if the kernel was built with `-mcumode`.
    CuMode,
}

impl fmt::Display for Doubt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Doubt::DynamicLds => "dynamic LDS is unknown",
            Doubt::MissingVgprs => "the file does not count all of the vector registers",
            Doubt::HalvedVgprs => "rocprofv3 may report only half of this target's VGPRs",
            Doubt::RoundedCounts => "the file rounds SGPRs and LDS up, here across a limit",
            Doubt::CuMode => "the file does not say whether the kernel was built with -mcumode",
        })
    }
}

/// The modelled occupancy of a traced launch. Sizes are in bytes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct TracedOccupancy {
    /// Lanes in a wave. The file does not say, so this is the target's usual size.
    pub wave_size: usize,
    /// Whether the target has another wave size too, for which the figures do not hold.
    pub wave_size_assumed: bool,
    /// Threads in a workgroup.
    pub workgroup_size: usize,
    /// `LDS_Block_Size`, minus any dynamic LDS that it is known to include.
    pub static_lds: usize,
    /// The LDS that the launch adds, or `None` if unknown.
    pub dynamic_lds: Option<usize>,
    /// The known LDS, rounded up to the target's granule.
    pub allocated_lds: usize,
    /// Vector registers as the file counts them, accumulator registers included.
    pub vgprs: usize,
    /// Scalar registers as the file counts them.
    pub sgprs: usize,
    /// Workgroups resident at once on one `unit`.
    pub workgroups_per_cu: usize,
    /// `CU`, or `WGP` on RDNA.
    pub unit: &'static str,
    /// The resource that limits the occupancy.
    pub limited_by: Limit,
    /// Whether fewer workgroups may fit, for the reasons in `doubts`.
    pub upper_bound: bool,
    /// The reasons why the occupancy is only an upper bound.
    pub doubts: Vec<Doubt>,
    /// Whether the occupancy rests on assumed entries of the architecture table.
    pub table_assumed: bool,
    /// Warnings about limits that this launch exceeds.
    pub warnings: Vec<String>,
}

/// The least number that rounds up to `count`.
fn before_rounding(count: usize, step: usize) -> usize {
    match count % step {
        0 => count.saturating_sub(step - 1),
        _ => count,
    }
}

impl Traced {
    pub fn occupancy(self, arch: Arch, dynamic_lds: Option<usize>) -> TracedOccupancy {
        let (wave_size, dynamic) = (arch.info().usual_wave_size, dynamic_lds.unwrap_or(0));
        let [least_static, static_lds] = match self.from_rocpd {
            true => [self.lds.checked_sub(dynamic).unwrap_or(self.lds); 2],
            false => [before_rounding(self.lds, LDS_STEP), self.lds],
        };
        let stated = Usage {
            lds: static_lds.saturating_add(dynamic),
            vgprs: match arch.family() {
                // CDNA 1 has a separate register file for AGPRs.
                Family::Cdna1 => self.vgprs.max(self.agprs.unwrap_or(0)),
                _ => self.vgprs.saturating_add(self.agprs.unwrap_or(0)),
            },
            sgprs: self.sgprs,
            ..Usage::new(wave_size, self.threads)
        };
        // A bound must hold for the smallest kernel that the file could describe.
        let least = Usage {
            lds: least_static.saturating_add(dynamic),
            sgprs: before_rounding(self.sgprs, SGPR_STEP),
            ..stated
        };
        let (as_stated, at_most) = (occupancy(arch, &stated), occupancy(arch, &least));
        let (usage, fit) = match at_most.workgroups > as_stated.workgroups {
            true => (least, at_most),
            false => (stated, as_stated),
        };
        let cu_mode = true;
        let in_cu_mode = occupancy(arch, &Usage { cu_mode, ..usage });

        let has_agprs = arch.family().is_cdna();
        let missing = self.vgprs == 0 || (has_agprs && self.agprs.is_none());
        // A kernel's descriptor counts VGPRs in granules of 8 on gfx950 and of 16 on gfx1250.
        // Releases of `rocprofv3` that do not know the target assume granules of 4 and 8, and
        // report no AGPRs.
        let halved = match arch.family() {
            Family::Cdna4 => self.agprs.unwrap_or(0) == 0,
            family => family == Family::Gfx125,
        };
        let doubts: Vec<_> = [
            (Doubt::DynamicLds, dynamic_lds.is_none()),
            (Doubt::MissingVgprs, missing),
            (Doubt::HalvedVgprs, halved),
            (Doubt::RoundedCounts, as_stated.workgroups < fit.workgroups),
            (Doubt::CuMode, in_cu_mode.workgroups < fit.workgroups),
        ]
        .into_iter()
        .filter_map(|(doubt, applies)| applies.then_some(doubt))
        .collect();
        TracedOccupancy {
            wave_size,
            wave_size_assumed: arch.family().is_rdna(),
            workgroup_size: self.threads,
            static_lds,
            dynamic_lds,
            allocated_lds: fit.allocated_lds,
            vgprs: stated.vgprs,
            sgprs: stated.sgprs,
            workgroups_per_cu: fit.workgroups,
            unit: fit.unit,
            limited_by: fit.limit,
            upper_bound: !doubts.is_empty(),
            doubts,
            table_assumed: fit.assumed,
            warnings: lds_warnings(arch, usage.lds),
        }
    }
}
