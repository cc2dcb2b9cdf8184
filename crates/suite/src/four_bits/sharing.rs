//! Divides the variants of a case among the emulated chips, since each variant compiles its own kernel.

use anyhow::Result;
use cubecl::client::Client;
use wavetile::{Family, Target, target::RuntimeKind};

/// The `variants` that this device checks.
///
/// An emulator takes every fourth variant. Each variant then runs on three families: one CDNA family,
/// one other AMD family and one NVIDIA family. A GPU takes all variants, and so does any device if
/// `WAVETILE_EXHAUSTIVE` is set.
pub(super) fn share<T>(client: &Client, variants: impl IntoIterator<Item = T>) -> Result<Vec<T>> {
    let (target, variants) = (Target::of(client)?, Vec::from_iter(variants));
    let family = target.arch.map(|arch| arch.family());
    let turn = Family::ALL.iter().position(|&it| Some(it) == family);
    let takes_all = target.runtime != RuntimeKind::Emulator
        || std::env::var_os("WAVETILE_EXHAUSTIVE").is_some();
    let (Some(turn), false) = (turn, takes_all) else {
        return Ok(variants);
    };
    // A list of fewer than four variants repeats, so that every device has something to check.
    let period = variants.len().min(4);
    Ok(variants
        .into_iter()
        .skip(turn % period)
        .step_by(period)
        .collect())
}
