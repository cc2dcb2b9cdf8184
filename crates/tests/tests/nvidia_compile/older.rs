//! Real NVIDIA GPUs are identified by their fingerprints, and are only treated as chips whose
//! instructions they support.
//!
//! This test is here because it needs the `cuda` feature, and a process in which no real GPU is open.

use anyhow::{Result, ensure};
use cubecl::ir::DeviceProperties;
use wavetile::{
    Arch::{self, Gfx942, Sm80, Sm86, Sm89, Sm90, Sm100, Sm120},
    Target,
    target::run_as,
};
use wavetile_emu::Emulator;

/// What `cubecl-cuda` reports for a GPU like `arch`, whose compute capability is `version`.
fn gpu(arch: Arch, version: u32) -> DeviceProperties {
    let mut properties = Emulator::new(arch).client().properties().clone();
    properties.identity.fingerprint = format!("ptx_sm{version}");
    properties
}

fn refused(properties: &DeviceProperties, older: Arch, reason: &str) -> Result<()> {
    let result = run_as(properties, older).map_err(|error| error.to_string());
    ensure!(
        result.as_ref().is_err_and(|it| it.contains(reason)),
        "as {older}: {result:?}"
    );
    Ok(())
}

pub fn check() -> Result<()> {
    let h100 = gpu(Sm90, 90);
    refused(&gpu(Sm80, 80), Sm89, "sm_80 lacks some of its instructions")?;
    refused(&h100, Sm120, "sm_90 lacks some")?;
    refused(&gpu(Sm100, 100), Sm90, "sm_100 lacks some")?;
    refused(
        &gpu(Sm86, 86),
        Sm80,
        "sm_86 has 101376 bytes of LDS, not 166912",
    )?;
    refused(&gpu(Sm120, 120), Sm100, "sm_120 has 101376 bytes")?;
    refused(&gpu(Sm86, 75), Sm80, "portable path")?;
    refused(&h100, Gfx942, "only as one of NVIDIA's")?;
    refused(
        Emulator::new(Sm90).client().properties(),
        Sm80,
        "only an NVIDIA GPU",
    )?;

    run_as(&h100, Sm89)?;
    let target = Target::from_properties(&h100)?;
    let found = (
        target.instruction_set(),
        target.lds_limit,
        target.has_tensor_copies,
    );
    ensure!(found == (Some(Sm89), 101_376, false), "{target:?}");
    refused(&h100, Sm80, "another chip's kernels")?;
    // A second GPU of the process must not be given instructions that it lacks.
    ensure!(Target::from_properties(&gpu(Sm80, 80)).is_err());
    Ok(())
}
