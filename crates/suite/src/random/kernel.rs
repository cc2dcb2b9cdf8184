//! The steps of a random kernel, on a device.

use cubecl::prelude::*;
use wavetile::{Format, Overflow, format::convert_words};

use super::{INPUTS, Lane, Operation, Step, THREADS, Wave, taming};

#[cube(launch)]
pub(super) fn run_steps(inputs: &[u32], output: &mut [u32], #[comptime] steps: Vec<Step>) {
    let mut values = Sequence::<u32>::new();
    #[unroll]
    for input in 0..INPUTS {
        values.push(inputs[input * THREADS + ABSOLUTE_POS]);
    }
    #[unroll]
    for number in 0..comptime!(steps.len()) {
        let step = comptime!(steps[number]);
        let a = values[comptime!(step.operands[0])];
        let b = values[comptime!(step.operands[1])];
        let c = values[comptime!(step.operands[2])];
        let result = match comptime!(step.operation) {
            Operation::Lane(operation) => in_lane(a, b, c, operation),
            Operation::Wave(operation) => across_wave(a, b, operation),
            Operation::Convert(from, to) => convert(a, b, c, from, to),
        };
        output[number * THREADS + ABSOLUTE_POS] = result;
        values.push(result);
    }
}

#[cube]
fn in_lane(a: u32, b: u32, c: u32, #[comptime] operation: Lane) -> u32 {
    // After `a as i32`, CubeCL's LLVM back end treats `a` itself as signed, and widens it wrongly.
    let (x, y) = (i32::reinterpret(a), i32::reinterpret(b));
    match operation {
        Lane::Add => a + b,
        Lane::Sub => a - b,
        Lane::Mul => a * b,
        Lane::MulHigh => u32::mul_hi(a, b),
        Lane::Div => a / max(b, 1),
        Lane::Rem => a % max(b, 1),
        Lane::SignedDiv => u32::reinterpret(x / ((y & -2) | 2)),
        Lane::SignedRem => u32::reinterpret(x % ((y & -2) | 2)),
        Lane::SaturatingAdd => u32::saturating_add(a, b),
        Lane::SaturatingSub => u32::saturating_sub(a, b),
        Lane::And => a & b,
        Lane::Or => a | b,
        Lane::Xor => a ^ b,
        Lane::Not => !a,
        Lane::ShiftLeft => a << (b & 31),
        Lane::ShiftRight => a >> (b & 31),
        Lane::SignedShiftRight => u32::reinterpret(x >> (y & 31)),
        Lane::Min => min(a, b),
        Lane::Max => max(a, b),
        Lane::SignedMin => u32::reinterpret(min(x, y)),
        Lane::SignedMax => u32::reinterpret(max(x, y)),
        Lane::SelectLess => select(a < b, c, a),
        Lane::SelectSignedLess => select(x < y, c, a),
        Lane::CountOnes => a.count_ones(),
        Lane::LeadingZeros => a.leading_zeros(),
        Lane::TrailingZeros => a.trailing_zeros(),
        Lane::ReverseBits => a.reverse_bits(),
        Lane::WideMul => ((a as u64 * b as u64 + c as u64) >> (c & 63) as u64) as u32,
        Lane::WideDiv => ((((a as u64) << 32) | b as u64) / (c | 1) as u64) as u32,
        Lane::ByteAdd => (a as u8 + b as u8) as u32,
        Lane::ExtendByte => u32::reinterpret(i32::cast_from(x as i8)),
        Lane::ExtendHalf => u32::reinterpret(i32::cast_from(x as i16)),
        Lane::UnsignedToFloat => u32::reinterpret(a as f32),
        Lane::SignedToFloat => u32::reinterpret(x as f32),
        Lane::FloatToSigned => {
            u32::reinterpret(i32::cast_from(f32::reinterpret(tame(a, Format::F32))))
        }
        Lane::DivergentLoop => divergent_loop(a, b, c),
    }
}

#[cube]
fn divergent_loop(a: u32, b: u32, c: u32) -> u32 {
    let mut mixed = a;
    for turn in 0..b & 7 {
        mixed = mixed * 33 + turn;
        if (mixed ^ c) & 3 == 0 {
            break;
        }
    }
    // The next step may need the whole wave.
    sync_plane();
    mixed
}

#[cube]
fn across_wave(a: u32, b: u32, #[comptime] operation: Wave) -> u32 {
    let lane = UNIT_POS_PLANE;
    match operation {
        Wave::Sum => plane_sum(a),
        Wave::Product => plane_prod(a | 1),
        Wave::Min => plane_min(a),
        Wave::SignedMax => u32::reinterpret(plane_max(i32::reinterpret(a))),
        Wave::InclusiveSum => plane_inclusive_sum(a),
        Wave::ExclusiveSum => plane_exclusive_sum(a),
        Wave::Any => select(plane_any(a % 61 == 5), a, b),
        Wave::All => select(plane_all(a % 61 != 5), a, b),
        Wave::Ballot => {
            let votes = plane_ballot(a < b);
            votes.extract(0usize) + 3 * votes.extract(1usize)
        }
        Wave::Elect => plane_sum(select(plane_elect(), 1u32, 0u32)),
        Wave::Broadcast => plane_broadcast(a, 19u32),
        Wave::Shuffle => plane_shuffle(a, b % PLANE_DIM),
        Wave::ShuffleXor => plane_shuffle_xor(a, PLANE_DIM / 2 + 5),
        Wave::ShuffleUp => select(lane >= 7, plane_shuffle_up(a, 7), b),
        Wave::ShuffleDown => select(lane + 7 < PLANE_DIM, plane_shuffle_down(a, 7), b),
    }
}

#[cube]
fn tame(word: u32, #[comptime] format: Format) -> u32 {
    (word & comptime!(taming(format)[0])) + comptime!(taming(format)[1])
}

/// Fills one word with converted elements.
#[cube]
fn convert(a: u32, b: u32, c: u32, #[comptime] from: Format, #[comptime] to: Format) -> u32 {
    let mut words = Sequence::new();
    words.push(tame(a, from));
    words.push(tame(b, from));
    words.push(tame(c, from));
    words.push(tame(a ^ b, from));
    let converted = convert_words(
        &words,
        comptime!(4 / to.bytes()),
        from,
        to,
        Overflow::Saturate,
    );
    converted[0]
}
