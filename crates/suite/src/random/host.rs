//! The steps of a random kernel, in plain Rust.

use wavetile::{Format, Overflow};

use super::{Lane, Operation, Step, THREADS, Wave, taming};
use crate::reference;

/// The inputs and then each step's results, as rows of a word for each thread.
pub(super) fn run_steps(inputs: &[u32], steps: &[Step], wave_size: usize) -> Vec<u32> {
    let mut values = inputs.to_vec();
    for step in steps {
        let [a, b, c] = step
            .operands
            .map(|row| values[row * THREADS..][..THREADS].to_vec());
        values.extend((0..THREADS).map(|at| match step.operation {
            Operation::Lane(operation) => in_lane(operation, a[at], b[at], c[at]),
            Operation::Wave(operation) => {
                let [a, b] = [&a, &b].map(|row| &row[at - at % wave_size..][..wave_size]);
                across_wave(operation, a, b, at % wave_size)
            }
            Operation::Convert(from, to) => convert([a[at], b[at], c[at], a[at] ^ b[at]], from, to),
        }));
    }
    values
}

fn in_lane(operation: Lane, a: u32, b: u32, c: u32) -> u32 {
    let (x, y) = (a as i32, b as i32);
    let [wide_a, wide_b, wide_c] = [a, b, c].map(u64::from);
    match operation {
        Lane::Add => a.wrapping_add(b),
        Lane::Sub => a.wrapping_sub(b),
        Lane::Mul => a.wrapping_mul(b),
        Lane::MulHigh => ((wide_a * wide_b) >> 32) as u32,
        Lane::Div => a / b.max(1),
        Lane::Rem => a % b.max(1),
        Lane::SignedDiv => (x / (y & -2 | 2)) as u32,
        Lane::SignedRem => (x % (y & -2 | 2)) as u32,
        Lane::SaturatingAdd => a.saturating_add(b),
        Lane::SaturatingSub => a.saturating_sub(b),
        Lane::And => a & b,
        Lane::Or => a | b,
        Lane::Xor => a ^ b,
        Lane::Not => !a,
        Lane::ShiftLeft => a.wrapping_shl(b),
        Lane::ShiftRight => a.wrapping_shr(b),
        Lane::SignedShiftRight => x.wrapping_shr(b) as u32,
        Lane::Min => a.min(b),
        Lane::Max => a.max(b),
        Lane::SignedMin => x.min(y) as u32,
        Lane::SignedMax => x.max(y) as u32,
        Lane::SelectLess => [a, c][usize::from(a < b)],
        Lane::SelectSignedLess => [a, c][usize::from(x < y)],
        Lane::CountOnes => a.count_ones(),
        Lane::LeadingZeros => a.leading_zeros(),
        Lane::TrailingZeros => a.trailing_zeros(),
        Lane::ReverseBits => a.reverse_bits(),
        Lane::WideMul => (wide_a * wide_b + wide_c).wrapping_shr(c) as u32,
        Lane::WideDiv => ((wide_a << 32 | wide_b) / (wide_c | 1)) as u32,
        Lane::ByteAdd => a.wrapping_add(b) & 0xff,
        Lane::ExtendByte => (x << 24 >> 24) as u32,
        Lane::ExtendHalf => (x << 16 >> 16) as u32,
        Lane::UnsignedToFloat => (a as f32).to_bits(),
        Lane::SignedToFloat => (x as f32).to_bits(),
        Lane::FloatToSigned => f32::from_bits(tame(a, Format::F32)) as i32 as u32,
        Lane::DivergentLoop => {
            let until_equal = |mixed: u32, turn| match mixed.wrapping_mul(33).wrapping_add(turn) {
                last if last % 4 == c % 4 => Err(last),
                next => Ok(next),
            };
            (0..b % 8)
                .try_fold(a, until_equal)
                .unwrap_or_else(|last| last)
        }
    }
}

fn across_wave(operation: Wave, a: &[u32], b: &[u32], lane: usize) -> u32 {
    let words = || a.iter().copied();
    let sum = |lanes| words().take(lanes).fold(0, u32::wrapping_add);
    let has_five = || words().any(|word| word % 61 == 5);
    match operation {
        Wave::Sum => sum(a.len()),
        Wave::Product => words().map(|word| word | 1).fold(1, u32::wrapping_mul),
        Wave::Min => words().fold(u32::MAX, u32::min),
        Wave::SignedMax => words().map(u32::cast_signed).fold(i32::MIN, i32::max) as u32,
        Wave::InclusiveSum => sum(lane + 1),
        Wave::ExclusiveSum => sum(lane),
        Wave::Any => [b, a][usize::from(has_five())][lane],
        Wave::All => [a, b][usize::from(has_five())][lane],
        Wave::Ballot => {
            let votes: u64 = (0..a.len()).map(|at| u64::from(a[at] < b[at]) << at).sum();
            (votes as u32).wrapping_add((3 * (votes >> 32)) as u32)
        }
        Wave::Elect => 1,
        Wave::Broadcast => a[19],
        Wave::Shuffle => a[b[lane] as usize % a.len()],
        Wave::ShuffleXor => a[lane ^ (a.len() / 2 + 5)],
        Wave::ShuffleUp => lane.checked_sub(7).map_or(b[lane], |from| a[from]),
        Wave::ShuffleDown => *a.get(lane + 7).unwrap_or(&b[lane]),
    }
}

fn tame(word: u32, format: Format) -> u32 {
    let [mask, addend] = taming(format);
    (word & mask) + addend
}

fn convert(words: [u32; 4], from: Format, to: Format) -> u32 {
    let bytes = words.map(|word| tame(word, from).to_le_bytes());
    let elements = &bytes.as_flattened()[..4 / to.bytes() * from.bytes()];
    bytemuck::pod_read_unaligned(&reference::convert(elements, from, to, Overflow::Saturate))
}
