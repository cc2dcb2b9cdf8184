//! Random permutations that are large enough for every kernel of a conversion.

use anyhow::Result;
use libtest_mimic::Trial;
use wavetile_suite::{Device, check_random_permutations};

pub fn trials() -> Vec<Trial> {
    crate::trials![large_random_permutations_are_converted]
}

/// The suite has only a few of these, since CI also compiles each of its kernels for AMD.
fn large_random_permutations_are_converted() -> Result<()> {
    for (device, first) in Device::BOTH_WAVE_SIZES.into_iter().zip([0, 16]) {
        check_random_permutations(&device.open()?, first..first + 16)?;
    }
    Ok(())
}
