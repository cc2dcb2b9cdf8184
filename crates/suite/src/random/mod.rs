//! Seeded random kernels, whose results are compared on a device, on the emulator and on the host.

mod host;
mod kernel;

use anyhow::{Result, bail};
use cubecl::prelude::*;
use fastrand::Rng;
use wavetile::{Arch, Format, Target, target::RuntimeKind};
use wavetile_emu::Emulator;

use crate::{
    Case, Outcome,
    case::case,
    instructions::harness::{results, upload},
};

pub(crate) fn cases() -> Vec<Case> {
    vec![case!(
        random_kernels_give_the_bits_of_emu_sm_90_and_of_the_host
    )]
}

const KERNELS: u64 = 8;
const WORKGROUPS: usize = 4;
const WORKGROUP_SIZE: usize = 256;
const THREADS: usize = WORKGROUPS * WORKGROUP_SIZE;
/// The words that each thread starts with.
const INPUTS: usize = 4;
const CONVERSIONS_IN_A_KERNEL: usize = 12;

/// Computes one word from three. The operands are first brought into the range in which the result is
/// defined on every device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Operation {
    Lane(Lane),
    Wave(Wave),
    Convert(Format, Format),
}

macro_rules! listed {
    ($name:ident: $($variant:ident)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        enum $name { $($variant),* }

        impl $name {
            const ALL: &[$name] = &[$($name::$variant),*];
        }
    };
}

listed! { Lane:
    Add Sub Mul MulHigh Div Rem SignedDiv SignedRem SaturatingAdd SaturatingSub
    And Or Xor Not ShiftLeft ShiftRight SignedShiftRight
    Min Max SignedMin SignedMax SelectLess SelectSignedLess
    CountOnes LeadingZeros TrailingZeros ReverseBits
    WideMul WideDiv ByteAdd ExtendByte ExtendHalf
    UnsignedToFloat SignedToFloat FloatToSigned DivergentLoop
}

listed! { Wave:
    Sum Product Min SignedMax InclusiveSum ExclusiveSum Any All Ballot Elect
    Broadcast Shuffle ShuffleXor ShuffleUp ShuffleDown
}

/// An operation on three of the values so far, which are the inputs and then each step's result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Step {
    operation: Operation,
    operands: [usize; 3],
}

/// A mask to AND a random word with, and a number to add afterwards. The result is never NaN, because
/// the bits of a converted NaN are unspecified. Values of wide formats also end up near the range of
/// the narrow formats.
fn taming(format: Format) -> [u32; 2] {
    match format {
        Format::F32 => [0x8fff_ffff, 0x3800_0000],
        Format::Bf16 => [0x8fff_8fff, 0x3800_3800],
        Format::F16 => [0xfbff_fbff, 0],
        Format::E4m3 => [0xf7f7_f7f7, 0],
        Format::E5m2 => [0xfbfb_fbfb, 0],
        _ => [0xfefe_fefe, 0x0101_0101],
    }
}

/// Every lane and wave operation once, and some conversions, in a random order.
fn random_steps(random: &mut Rng, target: &Target) -> Vec<Step> {
    let mut operations: Vec<_> = Lane::ALL.iter().copied().map(Operation::Lane).collect();
    operations.extend(Wave::ALL.iter().copied().map(Operation::Wave));
    // CubeCL's C++ for `plane_elect` calls `__activemask`, which hipRTC 6.3 does not declare.
    if target.runtime == RuntimeKind::Hip || target.arch.is_some_and(Arch::is_amd) {
        operations.retain(|&operation| operation != Operation::Wave(Wave::Elect));
    }
    let mut format = || Format::ALL[random.usize(..Format::ALL.len())];
    operations.extend((0..CONVERSIONS_IN_A_KERNEL).map(|_| Operation::Convert(format(), format())));
    random.shuffle(&mut operations);
    let step = |(number, operation)| {
        // One operand is always an input. Otherwise later values would lose most of their random bits.
        let mut operands =
            [INPUTS, INPUTS + number, INPUTS + number].map(|end| random.usize(..end));
        operands.swap(0, random.usize(..2));
        Step {
            operation,
            operands,
        }
    };
    operations.into_iter().enumerate().map(step).collect()
}

/// Half of the results are uniformly random. The others lie at or near a power of two or its negation.
fn random_word(random: &mut Rng) -> u32 {
    let near_a_power = (1u32 << random.u32(..32)).wrapping_add_signed(random.i32(-1..=1));
    match random.u8(..4) {
        0 => near_a_power,
        1 => near_a_power.wrapping_neg(),
        _ => random.u32(..),
    }
}

/// Each step's result in each thread.
fn on_device(client: &Client, inputs: &[u32], steps: &[Step]) -> Result<Vec<u32>> {
    let (count, size) = (
        CubeCount::new_1d(WORKGROUPS as u32),
        CubeDim::new_1d(WORKGROUP_SIZE as u32),
    );
    results(client, steps.len() * THREADS, |output| {
        kernel::run_steps::launch(
            client,
            count,
            size,
            upload(client, inputs),
            output,
            steps.to_vec(),
        );
    })
}

/// The emulator takes the device's wave size, so that the comparison holds on wave64 too.
fn random_kernels_give_the_bits_of_emu_sm_90_and_of_the_host(client: &Client) -> Result<Outcome> {
    let target = Target::of(client)?;
    let wave_size = target.wave_size;
    let emulator = Emulator::new(Arch::Sm90).with_wave_size(wave_size).client();
    for seed in 0..KERNELS {
        let mut random = Rng::with_seed(seed);
        let steps = random_steps(&mut random, &target);
        let inputs: Vec<u32> = (0..INPUTS * THREADS)
            .map(|_| random_word(&mut random))
            .collect();
        let values = host::run_steps(&inputs, &steps, wave_size);
        let found = on_device(client, &inputs, &steps)?;
        let emulated = on_device(&emulator, &inputs, &steps)?;
        for (at, &expected) in values[inputs.len()..].iter().enumerate() {
            if [found[at], emulated[at]] != [expected; 2] {
                let (
                    Step {
                        operation,
                        operands,
                    },
                    thread,
                ) = (steps[at / THREADS], at % THREADS);
                bail!(
                    "seed {seed}, thread {thread}: {operation:?} of {:x?} is {:#x} on the device, \
                     {:#x} on emu:sm_90 and {expected:#x} on the host",
                    operands.map(|operand| values[operand * THREADS + thread]),
                    found[at],
                    emulated[at],
                );
            }
        }
    }
    Ok(Outcome::Passed)
}
