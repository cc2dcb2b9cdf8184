//! gfx950's instructions on MX codes: the scaled converts of e2m1, and the scaled MFMA.
//!
//! The layouts of codes and scales are written as formulas, independently of the library's table.

use half::{bf16, f16};
use wavetile::{Format, isa::ScaledInstruction};

use crate::{
    hardware::{Fp8, WaveFn, join},
    lanes::{LaneFn, binary, ternary},
    matrix::places,
};

const E2M1: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
const LANES: usize = 64;
const BLOCK: usize = 32;

/// The value of the low nibble of `code`.
fn e2m1(code: u32) -> f32 {
    f32::from_bits(E2M1[code as usize & 7].to_bits() | (code & 8) << 28)
}

/// The value of the low byte of `code`.
fn e8m0(code: u32) -> f64 {
    match code & 0xff {
        0xff => f64::NAN,
        code => f64::from_bits(u64::from(code + 1023 - 127) << 52),
    }
}

/// `v_cvt_scalef32_pk_*_fp4`, on the first byte of a word and then on the last.
pub(crate) fn decode(format: Format) -> Vec<LaneFn> {
    let of_byte = |byte: u32| {
        let pair = move |codes: u32, scale: u32| {
            [0, 4].map(|at| (f64::from(e2m1(codes >> (8 * byte + at))) * e8m0(scale >> 23)) as f32)
        };
        match format {
            Format::F32 => binary(move |codes, scale| {
                let [low, high] = pair(codes, scale).map(|it| u64::from(it.to_bits()));
                low | high << 32
            }),
            _ => binary(move |codes, scale| {
                let [low, high] = pair(codes, scale).map(|it| match format {
                    Format::F16 => f16::from_f32(it).to_bits(),
                    _ => bf16::from_f32(it).to_bits(),
                });
                join(low, high)
            }),
        }
    };
    vec![of_byte(0), of_byte(3)]
}

/// `v_cvt_scalef32_pk_fp4_f32` twice. NaN becomes 0, as one of our sources says, which tests the
/// library's clamp before this instruction. The two middle bytes keep the bytes of the first float.
pub(crate) fn encode() -> LaneFn {
    ternary(|first: u64, last: u64, scale: u32| {
        let code = |bits: u32| {
            let magnitude = (f64::from(f32::from_bits(bits)) / e8m0(scale >> 23)).abs();
            let reaches = |&code: &usize| {
                let middle = f64::from(E2M1[code - 1] + E2M1[code]) / 2.0;
                magnitude > middle || magnitude == middle && code.is_multiple_of(2)
            };
            (1..8).filter(reaches).count() as u32 | bits >> 28 & 8
        };
        let byte = |pair: u64| code(pair as u32) | code((pair >> 32) as u32) << 4;
        byte(first) | first as u32 & 0xff_ff00 | byte(last) << 24
    })
}

/// The K of a lane's code `i`, in an operand of `rows` rows.
fn step(format: Format, rows: usize, lane: usize, i: usize) -> usize {
    match format {
        Format::E2m1 => lane / rows * 32 + i,
        // A lane has 16 bytes from each half of K.
        _ => i / 16 * (1024 / rows) + lane / rows * 16 + i % 16,
    }
}

/// The row-major values of the codes of A, or of the transpose of B.
fn gather(format: Format, [rows, depth]: [usize; 2], registers: &[&[u32]]) -> Vec<f32> {
    let fp8 = format.fp8_family().map(|_| Fp8::new(format));
    let mut matrix = vec![0.0; rows * depth];
    for lane in 0..LANES {
        for i in 0..BLOCK {
            let bit = i * format.bits();
            let code = registers[bit / 32][lane] >> (bit % 32);
            matrix[lane % rows * depth + step(format, rows, lane, i)] =
                fp8.map_or(e2m1(code), |it| it.decode(code as u8));
        }
    }
    matrix
}

/// `v_mfma_scale`. The sum of each block is scaled, and then added in f32. Lane `rows * b + r` has the
/// scale of block `b` of row `r`.
pub(crate) fn matrix_multiply(instruction: ScaledInstruction) -> WaveFn {
    let (unscaled, formats) = (instruction.unscaled(), instruction.formats());
    let [rows, _, depth] = unscaled.shape;
    Box::new(move |operands, results| {
        let (a, rest) = operands.split_at(formats[0].bits());
        let (b, rest) = rest.split_at(formats[1].bits());
        let (before, scales) = rest.split_at(results.len());
        let [a, b] = [(formats[0], a), (formats[1], b)]
            .map(|(format, registers)| gather(format, [rows, depth], registers));
        for (i, result) in results.iter_mut().enumerate() {
            for (lane, word) in result.iter_mut().enumerate() {
                let [row, column] = places::accumulator(unscaled, lane, i);
                let mut sum = f32::from_bits(before[i][lane]);
                for block in 0..depth / BLOCK {
                    let left = &a[row * depth + block * BLOCK..][..BLOCK];
                    let right = &b[column * depth + block * BLOCK..][..BLOCK];
                    let own: f32 = left.iter().zip(right).map(|(a, b)| a * b).sum();
                    let scale = e8m0(scales[0][rows * block + row])
                        * e8m0(scales[1][rows * block + column]);
                    sum += (f64::from(own) * scale) as f32;
                }
                *word = sum.to_bits();
            }
        }
    })
}
