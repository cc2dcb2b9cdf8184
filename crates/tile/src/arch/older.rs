//! Running an NVIDIA GPU as an older chip, to test that chip's paths on real hardware.

use std::sync::OnceLock;

use cubecl::{
    config::{CubeClRuntimeConfig, RuntimeConfig},
    ir::DeviceProperties,
};

use super::{Operation, RuntimeKind, Target};
use crate::{Arch, Error};

/// The chip that this process's NVIDIA GPUs run as. It is fixed before the first kernel is planned,
/// since a kernel's JIT key need not name its target.
static OLDER: OnceLock<Option<Arch>> = OnceLock::new();

/// Makes every NVIDIA GPU in this process run the kernels of the older chip `arch`, within that
/// chip's LDS limit. This is for tests: it checks the logic of those kernels, but not the older
/// chip's rounding or speed. Pass the `properties` of a client.
///
/// Call it before any other use of wavetile on an NVIDIA GPU. It returns an error if it is called
/// later than that, if the GPU lacks `arch`'s instructions or LDS, or if the process caches
/// compiled kernels on disk.
pub fn run_as(properties: &DeviceProperties, arch: Arch) -> Result<(), Error> {
    Target::as_reported(properties)?.check_runs_as(arch)?;
    // The field exists only if CubeCL is built with that cache, and this crate cannot test for that
    // feature.
    if format!("{:?}", CubeClRuntimeConfig::get().compilation).contains(" cache: true") {
        let reason = "CubeCL's cache on disk would mix the two chips' kernels; turn off \
                      `compilation.cache`";
        return refuse(arch, reason.into());
    }
    if *OLDER.get_or_init(|| Some(arch)) != Some(arch) {
        let reason = "this process may already have built another chip's kernels; call `run_as` \
                      first, for one chip";
        return refuse(arch, reason.into());
    }
    Ok(())
}

/// What [`run_as`] chose. From here on it cannot change.
pub(super) fn chosen() -> Option<Arch> {
    *OLDER.get_or_init(|| None)
}

fn refuse(arch: Arch, reason: String) -> Result<(), Error> {
    Err(Error::RunAs { arch, reason })
}

impl Target {
    pub(super) fn check_runs_as(&self, older: Arch) -> Result<(), Error> {
        let lacks = |own: Arch| {
            // Each generation keeps the instructions of those before it, except Hopper's own.
            let has_warpgroups = |arch| Operation::FenceLds.exists_on(arch);
            own.compute_capability() < older.compute_capability()
                || has_warpgroups(older) && !has_warpgroups(own)
        };
        let (lds, needed) = (self.lds_limit, older.info().lds_per_workgroup);
        let reason = match self.instruction_set() {
            _ if self.runtime != RuntimeKind::Cuda || older.is_amd() => {
                "only an NVIDIA GPU can run as another chip, and only as one of NVIDIA's".into()
            }
            None => "it takes the portable path, since it is not in wavetile's table, or it is on \
                     CubeCL's runtime and the `cuda` feature is off"
                .into(),
            Some(own) if lacks(own) => format!("{own} lacks some of its instructions"),
            Some(own) if lds < needed => format!("{own} has {lds} bytes of LDS, not {needed}"),
            Some(_) => return Ok(()),
        };
        refuse(older, reason)
    }
}
