//! What both compile tests for AMD ask of a kernel, and how their trials end.

use anyhow::{Result, bail};
use libtest_mimic::{Completion, Failed};
use wavetile_inspect::{Error, compile::Disassembly};

/// Fails on any instruction that multiplies, adds and rounds to 16 bits in one step.
pub fn rounding_is_not_fused(code: &Disassembly) -> Result<()> {
    let is_fused = |name: &&str| name.contains("_mixlo_") || name.contains("_mixhi_");
    match code.mnemonics().find(is_fused) {
        Some(name) => bail!("{name} may lose the sign of zero"),
        None => Ok(()),
    }
}

/// A trial that lacks a tool is skipped, or fails if `WAVETILE_NO_SKIP` is set.
pub fn completion(result: Result<()>) -> Result<Completion, Failed> {
    let Err(error) = result else {
        return Ok(Completion::Completed);
    };
    match error.downcast_ref() {
        Some(lack @ Error::MissingTool(_)) if std::env::var_os("WAVETILE_NO_SKIP").is_none() => Ok(
            Completion::ignored_with(format!("{lack}; run scripts/setup-amd-compilers")),
        ),
        _ => Err(format!("{error:#}").into()),
    }
}
