//! Passes the runtime numbers of an argument to a kernel. CubeCL takes many numbers in one call for
//! about the host time of a single one.

use cubecl::{ir::ElemType, prelude::*, std::FastDivmodExpand};

/// The most numbers that are gathered before they are passed on.
const BATCH: usize = 16;

/// Adds `usize` parameters to a launch, in order. Dropping it passes on the last of them.
pub(super) struct Scalars<'a> {
    launcher: &'a mut KernelLauncher,
    /// The bytes in the kernel's `usize`.
    size: usize,
    bytes: [u8; BATCH * size_of::<u64>()],
    filled: usize,
}

impl<'a> Scalars<'a> {
    pub fn new(launcher: &'a mut KernelLauncher) -> Self {
        Scalars {
            size: launcher.settings.address_type.size(),
            launcher,
            bytes: [0; _],
            filled: 0,
        }
    }

    /// Passes a number, which the kernel reads with [`number`]. A number that does not fit the
    /// kernel's `usize` means that the launch has another address type than its plan, and such a
    /// launch is rejected.
    pub fn push(&mut self, number: usize) {
        if self.filled + size_of::<u64>() > self.bytes.len() {
            self.flush();
        }
        // The next number overwrites any bytes beyond `size`.
        let word = (number as u64).to_le_bytes();
        self.bytes[self.filled..][..word.len()].copy_from_slice(&word);
        self.filled += self.size;
    }

    /// Passes a divisor, which the kernel reads with [`divisor`]. Division then takes a
    /// multiplication, an addition and a shift, by the method of Granlund and Montgomery. A divisor
    /// of 0 counts as 1.
    pub fn push_divisor(&mut self, divisor: usize) {
        let divisor = divisor.max(1);
        let power = divisor.next_power_of_two();
        let excess = ((power - divisor) as u128) << (8 * self.size);
        self.push(divisor);
        self.push((excess / divisor as u128) as usize + 1);
        self.push(power.ilog2() as usize);
    }

    fn flush(&mut self) {
        let bytes = &self.bytes[..std::mem::take(&mut self.filled)];
        if !bytes.is_empty() {
            self.launcher.register_scalar_raw(bytes, ElemType::Index);
        }
    }
}

impl Drop for Scalars<'_> {
    fn drop(&mut self) {
        self.flush();
    }
}

/// The kernel's next parameter, from [`Scalars::push`].
pub(super) fn number(builder: &mut KernelBuilder) -> NativeExpand<usize> {
    <usize as LaunchArg>::expand(&(), builder)
}

/// The kernel's next parameters, from [`Scalars::push_divisor`].
pub(super) fn divisor(builder: &mut KernelBuilder) -> FastDivmodExpand<usize> {
    let [divisor, multiplier, shift] = [(); 3].map(|()| number(builder));
    FastDivmodExpand::Fast {
        divisor,
        multiplier,
        shift_right: u32::__expand_cast_from(&builder.scope, shift),
    }
}
