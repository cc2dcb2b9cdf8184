//! What wavetile's own hardware instructions compute, quirks included.
//!
//! As on the hardware, AMD's fp8 conversion does not saturate and its median loses NaN. This tests
//! the library's code that corrects for those quirks.

use half::{bf16, f16};
use wavetile::{
    Format,
    isa::{Instruction, Operation},
    target::Fp8Family,
};

use crate::{
    lanes::{LaneFn, binary, ternary, unary},
    scaled,
};

/// Takes one wave's operand registers and fills its result registers. Each is a slice with a word
/// for each lane.
pub(crate) type WaveBody<'a> = dyn Fn(&[&[u32]], &mut [&mut [u32]]) + Send + Sync + 'a;
pub(crate) type WaveFn = Box<WaveBody<'static>>;

/// The functions that compute an instruction's results, in order, from one lane's operands. A pair
/// of registers is passed as one `u64`. An instruction that works across lanes has no such
/// functions.
#[allow(
    clippy::redundant_closure,
    reason = "a function passed by name is not inlined"
)]
pub(crate) fn lane_functions(instruction: Instruction) -> Vec<LaneFn> {
    let amd = instruction.arch.is_amd();
    vec![match instruction.operation {
        Operation::PermuteBytes if amd => ternary(
            #[inline(always)]
            |low, high, selector| v_perm(low, high, selector),
        ),
        Operation::PermuteBytes => ternary(
            #[inline(always)]
            |low, high, selector| prmt(low, high, selector),
        ),
        Operation::ShiftBytes => binary(|both: u64, bytes: u32| (both >> (bytes % 4 * 8)) as u32),
        Operation::MaxHalves => binary(|a, b| {
            join(
                halves(a)[0].max(halves(b)[0]),
                halves(a)[1].max(halves(b)[1]),
            )
        }),
        Operation::MaxMagnitudes => binary(|a: f32, b: f32| match a.is_nan() || b.is_nan() {
            true => u32::MAX >> 1,
            false => a.abs().max(b.abs()).to_bits(),
        }),
        Operation::MaxFloats => binary(|a: f32, b: f32| match a.is_nan() || b.is_nan() {
            true => u32::MAX >> 1,
            false => std::cmp::max_by(a, b, f32::total_cmp).to_bits(),
        }),
        Operation::RepeatHalf { is_high } => {
            unary(move |word: u32| (word >> (16 * u32::from(is_high)) & 0xffff) * 0x1_0001)
        }
        Operation::MaskAndFlip => ternary(|word: u32, mask: u32, bits: u32| (word & mask) ^ bits),
        Operation::MultiplyF16 => binary(|a, b| {
            let ([a_low, a_high], [b_low, b_high]) = (unpack_f16(a), unpack_f16(b));
            pack_f16([a_low * b_low, a_high * b_high])
        }),
        Operation::MultiplyAddHalves(format) => ternary(move |a: u32, b: u32, c: u32| {
            let half = |place: u32| {
                let [a, b, c] =
                    [a, b, c].map(|it| format.value_of(it >> place).unwrap_or_default());
                rounded_to_odd(f64::from(a).mul_add(b.into(), c.into()))
            };
            match format {
                Format::F16 => pack_f16([half(0), half(16)]),
                _ => join(
                    bf16::from_f32(half(0)).to_bits(),
                    bf16::from_f32(half(16)).to_bits(),
                ),
            }
        }),
        Operation::Median => ternary(|value: f32, low: f32, high: f32| value.max(low).min(high)),
        Operation::Pack(Format::F16) => binary(|low, high| pack_f16([low, high])),
        Operation::Pack(_) => binary(|low, high| {
            join(
                bf16::from_f32(low).to_bits(),
                bf16::from_f32(high).to_bits(),
            )
        }),
        Operation::UnpackF16 => unary(|pair| registers(unpack_f16(pair))),
        Operation::EncodeFp8(format) => {
            let fp8 = Fp8::new(format);
            binary(
                #[inline(always)]
                move |low, high| fp8.encode_four(floats(low), floats(high), !amd),
            )
        }
        Operation::EncodeFp8FromF16(format) => {
            let fp8 = Fp8::new(format);
            binary(
                #[inline(always)]
                move |low, high| fp8.encode_four(unpack_f16(low), unpack_f16(high), true),
            )
        }
        Operation::DecodeFp8(format) => {
            let fp8 = Fp8::new(format);
            let half = |which: usize| {
                unary(
                    #[inline(always)]
                    move |codes| registers(fp8.decode_two(halves(codes)[which])),
                )
            };
            return vec![half(0), half(1)];
        }
        Operation::DecodeE4m3ToF16 => {
            let fp8 = Fp8::new(Format::E4m3);
            let half =
                |which: usize| unary(move |codes| pack_f16(fp8.decode_two(halves(codes)[which])));
            return vec![half(0), half(1)];
        }
        Operation::DecodeE2m1(format) => return scaled::decode(format),
        Operation::EncodeE2m1 => scaled::encode(),
        Operation::Exp2 => unary(|x: f32| flush(x.exp2())),
        Operation::Reciprocal => unary(|x: f32| flush(flush(x).recip())),
        // The hardware guarantees only 11 bits, so a test must not get more.
        Operation::Tanh => unary(|x: f32| f16::from_f32(x.tanh() * 1024.0).to_f32() / 1024.0),
        Operation::Matrix(_)
        | Operation::ScaledMatrix(_)
        | Operation::LoadMatrices { .. }
        | Operation::LoadTransposed { .. }
        | Operation::MoveLanes(_)
        | Operation::StartCopy { .. }
        | Operation::AddFloats { .. }
        | Operation::BufferLoad { .. }
        | Operation::BufferStore { .. }
        | Operation::DirectLoad
        | Operation::AwaitLoads { .. }
        | Operation::LoadLds { .. }
        | Operation::AwaitLds
        | Operation::Opaque
        | Operation::SyncLds
        | Operation::FirstLane
        | Operation::Schedule { .. }
        | Operation::CommitCopies
        | Operation::StartGroupMatrix(_)
        | Operation::FinishGroupMatrix(_)
        | Operation::FenceLds
        | Operation::PrefetchMap
        | Operation::KeepOrder
        | Operation::Overfetch
        | Operation::UseBytes
        | Operation::Scatter
        | Operation::AwaitTurn
        | Operation::PassTurn
        | Operation::InitBarrier
        | Operation::Arrive
        | Operation::ArriveInCluster
        | Operation::ExpectBytes
        | Operation::AwaitPhase
        | Operation::LoadBox { .. }
        | Operation::StoreBox { .. }
        | Operation::AwaitStores
        | Operation::SyncCluster
        | Operation::EnterTeam { .. }
        | Operation::SetRegisters { .. }
        | Operation::Resident { .. }
        | Operation::LoadPart
        | Operation::StorePart
        | Operation::AwaitCopies { .. } => return Vec::new(),
    }]
}

/// An fp8 format, as a convert instruction treats it.
#[derive(Clone, Copy)]
pub(crate) struct Fp8 {
    mantissa_bits: u32,
    /// The f32 exponent field of the smallest normal value.
    least: u32,
    /// The code of the largest value. The next is NaN, or e5m2's infinity.
    largest: u32,
    fnuz: bool,
}

impl Fp8 {
    pub fn new(format: Format) -> Self {
        let (mantissa_bits, bias) = (format.mantissa_bits(), format.bias());
        Fp8 {
            mantissa_bits,
            least: 128 - bias,
            largest: (format.largest().to_bits() - ((127 - bias) << 23)) >> (23 - mantissa_bits),
            fnuz: format.fp8_family() == Some(Fp8Family::Fnuz),
        }
    }

    #[inline(always)]
    fn encode_four(self, [a, b]: [f32; 2], [c, d]: [f32; 2], saturate: bool) -> u32 {
        self.encode(a, saturate)
            | self.encode(b, saturate) << 8
            | self.encode(c, saturate) << 16
            | self.encode(d, saturate) << 24
    }

    #[inline(always)]
    fn encode(self, value: f32, saturate: bool) -> u32 {
        if value.is_nan() {
            return if self.fnuz { 0x80 } else { 0x7f };
        }
        let bits = value.to_bits();
        let (sign, exponent) = (bits >> 24 & 0x80, bits >> 23 & 0xff);
        let significand = bits & 0x7f_ffff | 1 << 23;
        let dropped = (23 - self.mantissa_bits + self.least.saturating_sub(exponent)).min(31);
        let rounded =
            (significand + (1 << (dropped - 1)) - 1 + (significand >> dropped & 1)) >> dropped;
        let fields = (exponent.saturating_sub(self.least) << self.mantissa_bits) + rounded;
        match fields.min(self.largest + u32::from(!saturate)) {
            0 if self.fnuz => 0,
            fields => sign | fields,
        }
    }

    #[inline(always)]
    fn decode_two(self, codes: u16) -> [f32; 2] {
        [self.decode(codes as u8), self.decode((codes >> 8) as u8)]
    }

    #[inline(always)]
    pub fn decode(self, code: u8) -> f32 {
        let fields = u32::from(code & 0x7f);
        let magnitude = match fields >> self.mantissa_bits {
            _ if self.fnuz && code == 0x80 => f32::NAN,
            _ if fields == 0x7c && fields > self.largest => f32::INFINITY,
            _ if fields > self.largest => f32::NAN,
            0 => fields as f32 * f32::from_bits((self.least - self.mantissa_bits) << 23),
            _ => f32::from_bits((fields << (23 - self.mantissa_bits)) + ((self.least - 1) << 23)),
        };
        if code < 0x80 { magnitude } else { -magnitude }
    }
}

/// One of the eight bytes of two words, or eight copies of its top bit.
#[inline(always)]
fn byte(low: u32, high: u32, index: u32, as_sign: bool) -> u32 {
    let byte = if index & 4 == 0 { low } else { high } >> (8 * (index & 3)) & 0xff;
    if as_sign { (byte >> 7) * 0xff } else { byte }
}

#[inline(always)]
fn v_perm(low: u32, high: u32, selector: u32) -> u32 {
    let mut word = 0;
    for place in 0..4 {
        let pick = selector >> (8 * place) & 0xff;
        let index = if pick < 8 { pick } else { 2 * pick + 1 };
        let picked = if pick < 12 {
            byte(low, high, index, pick >= 8)
        } else {
            u32::from(pick > 12) * 0xff
        };
        word |= picked << (8 * place);
    }
    word
}

#[inline(always)]
fn prmt(low: u32, high: u32, selector: u32) -> u32 {
    let mut word = 0;
    for place in 0..4 {
        let pick = selector >> (4 * place);
        word |= byte(low, high, pick, pick & 8 != 0) << (8 * place);
    }
    word
}

/// The swizzled address of the byte at `address` of LDS, in a Hopper box whose lines have `line`
/// bytes. The address's bits from 7 up are XORed into the index of the 16-byte chunk within the
/// line.
#[inline(always)]
pub(crate) fn swizzle(address: usize, line: usize) -> usize {
    address ^ (address >> 3 & (line - 16))
}

pub(crate) fn flush(value: f32) -> f32 {
    if value.is_subnormal() {
        0f32.copysign(value)
    } else {
        value
    }
}

pub(crate) fn halves(word: u32) -> [u16; 2] {
    [word as u16, (word >> 16) as u16]
}

pub(crate) fn join(low: u16, high: u16) -> u32 {
    u32::from(low) | u32::from(high) << 16
}

/// Unlike the conversion in `half`, this needs no call, so loops over it are vectorised.
#[inline(always)]
pub(crate) fn widen_f16(bits: u16) -> f32 {
    let (sign, fields) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7fff));
    let magnitude = match fields >> 10 {
        0 => (fields as f32 / (1 << 24) as f32).to_bits(),
        31 => fields << 13 | 0x7f80_0000 | u32::from(fields > 0x7c00) << 22,
        _ => (fields << 13) + ((127 - 15) << 23),
    };
    f32::from_bits(sign | magnitude)
}

#[inline(always)]
fn unpack_f16(pair: u32) -> [f32; 2] {
    let [low, high] = halves(pair);
    [widen_f16(low), widen_f16(high)]
}

fn pack_f16([low, high]: [f32; 2]) -> u32 {
    join(f16::from_f32(low).to_bits(), f16::from_f32(high).to_bits())
}

fn floats(registers: u64) -> [f32; 2] {
    [
        f32::from_bits(registers as u32),
        f32::from_bits((registers >> 32) as u32),
    ]
}

fn registers([low, high]: [f32; 2]) -> u64 {
    u64::from(low.to_bits()) | u64::from(high.to_bits()) << 32
}

/// Rounds to odd: the f32's last bit is set if it is inexact. A second rounding to a narrower
/// format then gives the same result as one rounding of `value`.
fn rounded_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    if !nearest.is_finite() || f64::from(nearest) == value {
        return nearest;
    }
    let is_beyond = f64::from(nearest).abs() > value.abs();
    f32::from_bits((nearest.to_bits() - u32::from(is_beyond)) | 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_f16_widens_as_the_half_crate_has_it() {
        for bits in 0..=u16::MAX {
            let expected = f16::from_bits(bits).to_f32();
            assert_eq!(widen_f16(bits).to_bits(), expected.to_bits(), "{bits:#x}");
        }
    }
}
