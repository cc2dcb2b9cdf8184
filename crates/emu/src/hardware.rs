//! Executes wavetile's own hardware operations, as the hardware does.

use cubecl::ir::prelude::{Context, Operation, Ptr};
use wavetile::Arch;

/// Takes one wave's operand registers and fills its result registers. Each is a slice with a word
/// for each lane. A vector is one register for each element, and a 64-bit value is two.
pub(crate) type WaveFn = Box<dyn Fn(&[&[u32]], &mut [&mut [u32]]) + Send + Sync>;

/// Takes one lane's operand registers and gives its result. It must accept any bits.
pub(crate) type WordFn = Box<dyn Fn(&[u32]) -> u32 + Send + Sync>;

/// How an operation is executed.
#[allow(dead_code, reason = "an architecture need not have both forms")]
pub(crate) enum Behaviour {
    Lane(WordFn),
    /// Needs every lane of the wave to be present and active.
    Wave(WaveFn),
}

/// The behaviour of `op` on this device, or `None` if the device has no such operation.
pub(crate) fn behaviour(
    _ctx: &Context,
    _op: Ptr<Operation>,
    _arch: Arch,
    _wave_size: usize,
) -> Option<Behaviour> {
    None
}
