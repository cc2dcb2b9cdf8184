//! The checks that both AMD compile tests apply to every kernel, and their handling of missing tools.

use anyhow::{Result, bail};
use libtest_mimic::{Completion, Failed};
use wavetile_inspect::{Error, compile::Disassembly};

/// Fails on any instruction that may give a wrong result on the hardware.
pub fn has_no_unsafe_instruction(code: &Disassembly) -> Result<()> {
    rounding_is_not_fused(code)?;
    wide_stores_have_no_scalar_offset(code)
}

/// CDNA 3 and 4 read the data of a wide store late, so the next instruction may already have
/// overwritten it. Up to version 22, LLVM inserts the necessary wait only if the store has no scalar
/// offset (its pull request 197267).
fn wide_stores_have_no_scalar_offset(code: &Disassembly) -> Result<()> {
    for instruction in code.instructions() {
        let is_wide = matches!(
            instruction.name(),
            "buffer_store_dwordx3" | "buffer_store_dwordx4"
        );
        let scalar_offset = instruction.text().split(", ").nth(3);
        if is_wide && !scalar_offset.is_some_and(|it| it.starts_with('0')) {
            bail!(
                "`{}` may store what a later instruction writes",
                instruction.text()
            );
        }
    }
    Ok(())
}

/// Fails on any instruction that multiplies, adds and rounds to 16 bits in one step.
fn rounding_is_not_fused(code: &Disassembly) -> Result<()> {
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
