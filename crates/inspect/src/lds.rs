//! The LDS report: the resources that each kernel of a binary uses, and how many of its workgroups
//! fit.

use std::path::Path;

use serde::Serialize;
use wavetile::Arch;

use crate::{
    Error,
    binary::{self, Kernel},
    occupancy::{Limit, Usage, occupancy},
};

/// Early gfx1250 silicon truncates M0, the base of `ds_*_addtid_b32`, to 16 bits.
const M0_REACH: usize = 1 << 16;

/// The settings of a launch that a binary does not contain.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Launch {
    /// Bytes of dynamic LDS. If unknown, occupancy is an upper bound.
    pub dynamic_lds: Option<usize>,
    /// Threads in a workgroup. If unknown, the kernel's declared maximum is assumed.
    pub workgroup_size: Option<usize>,
}

/// One kernel's line of the report. Sizes are in bytes. For a target that wavetile does not know,
/// the fields that depend on its limits are `None`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct KernelLds {
    /// The processor, such as `gfx942`.
    pub target: String,
    /// The features that it was built for, such as `:xnack-`; empty if it runs with any.
    pub features: String,
    /// The kernel's name.
    pub kernel: String,
    /// Lanes in a wave.
    pub wave_size: usize,
    /// Threads in a workgroup.
    pub workgroup_size: usize,
    /// Whether `workgroup_size` is the kernel's declared maximum, because the launch's size is
    /// unknown.
    pub workgroup_size_assumed: bool,
    /// The LDS that the kernel's descriptor asks for.
    pub static_lds: usize,
    /// The LDS that the launch adds, or `None` if unknown.
    pub dynamic_lds: Option<usize>,
    /// The known LDS, rounded up to the target's granule.
    pub allocated_lds: Option<usize>,
    /// Vector registers, accumulator registers included.
    pub vgprs: usize,
    /// Accumulator registers.
    pub agprs: usize,
    /// Scalar registers.
    pub sgprs: usize,
    /// Scratch memory per lane.
    pub scratch: usize,
    /// Workgroups resident at once on one `unit`.
    pub workgroups_per_cu: Option<usize>,
    /// `CU`, or `WGP` on RDNA.
    pub unit: Option<&'static str>,
    /// Waves on the fullest SIMD.
    pub waves_per_simd: Option<usize>,
    /// The resource that limits the occupancy.
    pub limited_by: Option<Limit>,
    /// Whether unknown dynamic LDS could lower the occupancy.
    pub upper_bound: bool,
    /// Whether the occupancy rests on assumed entries of the architecture table.
    pub table_assumed: bool,
    /// Warnings about limits that this launch exceeds.
    pub warnings: Vec<String>,
}

impl KernelLds {
    /// Reports on one kernel under one launch.
    pub fn new(kernel: &Kernel, launch: Launch) -> Self {
        let arch = kernel.target.parse::<Arch>().ok();
        let usage = Usage {
            wave_size: kernel.wave_size,
            workgroup_size: launch.workgroup_size.unwrap_or(kernel.max_workgroup_size),
            lds: (kernel.static_lds).saturating_add(launch.dynamic_lds.unwrap_or(0)),
            vgprs: kernel.vgprs.max(kernel.requested_vgprs),
            sgprs: kernel.sgprs,
            cu_mode: kernel.cu_mode,
        };
        let mut fit = arch.map(|arch| occupancy(arch, &usage));
        let mut warnings = arch.map_or(Vec::new(), |arch| lds_warnings(arch, usage.lds));
        if usage.workgroup_size > kernel.max_workgroup_size {
            warnings.push(format!(
                "cannot launch with {} threads: it was compiled for at most {}",
                usage.workgroup_size, kernel.max_workgroup_size
            ));
            if let Some(fit) = &mut fit {
                (fit.workgroups, fit.waves_per_simd, fit.limit) = (0, 0, Limit::WorkgroupSize);
            }
        }
        KernelLds {
            target: kernel.target.clone(),
            features: kernel.features.clone(),
            kernel: kernel.name.clone(),
            wave_size: kernel.wave_size,
            workgroup_size: usage.workgroup_size,
            workgroup_size_assumed: launch.workgroup_size.is_none(),
            static_lds: kernel.static_lds,
            dynamic_lds: launch.dynamic_lds,
            allocated_lds: fit.map(|fit| fit.allocated_lds),
            vgprs: kernel.vgprs,
            agprs: kernel.agprs,
            sgprs: kernel.sgprs,
            scratch: kernel.scratch,
            workgroups_per_cu: fit.map(|fit| fit.workgroups),
            unit: fit.map(|fit| fit.unit),
            waves_per_simd: fit.map(|fit| fit.waves_per_simd),
            limited_by: fit.map(|fit| fit.limit),
            upper_bound: launch.dynamic_lds.is_none(),
            table_assumed: fit.is_some_and(|fit| fit.assumed),
            warnings,
        }
    }
}

/// The warnings for a workgroup that takes `lds` bytes on `arch`.
pub(crate) fn lds_warnings(arch: Arch, lds: usize) -> Vec<String> {
    let mut warnings = Vec::new();
    let limit = arch.info().lds_per_workgroup;
    if lds > limit {
        warnings.push(format!(
            "cannot launch with {lds} bytes of LDS: a workgroup on {arch} may have {limit}"
        ));
    }
    if arch.family() == wavetile::Family::Gfx125 && lds > M0_REACH {
        warnings.push(format!(
            "{lds} bytes of LDS reach past the 16-bit M0 of early gfx1250 (A0), where \
             ds_*_addtid_b32 misses all above {M0_REACH}"
        ));
    }
    warnings
}

/// Reports on every kernel of a file (see [`binary::kernels`]), or on those named `kernel`.
pub fn report(path: &Path, kernel: Option<&str>, launch: Launch) -> Result<Vec<KernelLds>, Error> {
    let kernels = binary::kernels_in_file(path)?;
    let wanted = kernel.map(|name| name.strip_suffix(".kd").unwrap_or(name));
    let rows: Vec<_> = (kernels.iter())
        .filter(|kernel| wanted.is_none_or(|name| kernel.name == name))
        .map(|kernel| KernelLds::new(kernel, launch))
        .collect();
    match wanted {
        Some(name) if rows.is_empty() => {
            let known = kernels.iter().map(|kernel| kernel.name.as_str());
            Err(Error::missing_kernel(name, known))
        }
        _ => Ok(rows),
    }
}
