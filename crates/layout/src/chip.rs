//! What a layout needs to know of a device.

use crate::{Arch, Family};

/// A device's architecture and wave size. A `wavetile::Target` dereferences to its chip, so you can
/// pass a target wherever a chip is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Chip {
    /// Its row in the table of architectures, if it has one.
    pub arch: Option<Arch>,
    /// Lanes in a wave.
    pub wave_size: usize,
    /// Whether kernels may use the architecture's own instructions.
    uses_instructions: bool,
}

impl Chip {
    /// A chip of `arch` at its usual wave size, for working with layouts where there is no device.
    pub const fn of(arch: Arch) -> Self {
        Self::new(Some(arch), arch.info().usual_wave_size, true)
    }

    /// A chip as a runtime reports it. Without `uses_instructions`, kernels stay portable.
    pub const fn new(arch: Option<Arch>, wave_size: usize, uses_instructions: bool) -> Self {
        Chip {
            arch,
            wave_size,
            uses_instructions,
        }
    }

    /// The architecture whose instructions wavetile may emit. With `None`, kernels use only
    /// portable code.
    ///
    /// The emulator and `wavetile-attach` always allow those instructions. CubeCL's GPU runtimes
    /// allow them when wavetile's feature for that runtime is on.
    pub fn instruction_set(&self) -> Option<Arch> {
        self.arch.filter(|_| self.uses_instructions)
    }

    /// The family of its [instruction set](Self::instruction_set).
    pub fn family(&self) -> Option<Family> {
        self.instruction_set().map(Arch::family)
    }
}
