//! The matrix instructions: where their operands lie in a wave's registers.

mod arithmetic;
pub(crate) mod group;
pub(crate) mod places;
mod short_sums;

use wavetile::{Arch, Format, isa::MatrixInstruction};

pub(crate) use self::arithmetic::Arithmetic;
use self::short_sums::{ADA_STEP, ShortSums};
use crate::hardware::{Fp8, WaveFn, halves, join, widen_f16};

/// A matrix multiply-accumulate. If lanes that should hold copies of an element disagree, the
/// element becomes NaN.
pub(crate) fn matrix_multiply(arch: Arch, instruction: MatrixInstruction) -> WaveFn {
    let arithmetic = Arithmetic::of(arch, instruction.formats[0]);
    let [m, n, k] = instruction.shape;
    let [a_words, b_words] = instruction.operand_words();
    let (lanes, [a_format, b_format]) = (instruction.wave_size, instruction.formats);
    let a = Operand::new(a_format, lanes, a_words, |lane, element| {
        let [row, step] = places::operand(instruction, true, lane, element);
        row * k + step
    });
    let b = Operand::new(b_format, lanes, b_words, |lane, element| {
        let [column, step] = places::operand(instruction, false, lane, element);
        step * n + column
    });
    let c = Operand::new(Format::F32, lanes, m * n / lanes, |lane, element| {
        let [row, column] = places::accumulator(instruction, lane, element);
        row * n + column
    });
    Box::new(move |operands, results| {
        let (a_registers, rest) = operands.split_at(a_words);
        let (b_registers, c_registers) = rest.split_at(b_words);
        let (left, right) = (a.gather(a_registers, m * k), b.gather(b_registers, k * n));
        let mut sums = c.gather(c_registers, m * n);
        if instruction.has_short_sums() {
            ShortSums::<ADA_STEP>::new(&right, n, b_format)
                .multiply_add(&mut sums, &left, a_format);
        } else {
            arithmetic.multiply_add(&mut sums, &left, &right, k);
        }
        for (result, indices) in results.iter_mut().zip(c.indices.chunks(c.lanes)) {
            for (word, &index) in result.iter_mut().zip(indices) {
                *word = sums[index as usize].to_bits();
            }
        }
    })
}

/// The exchange within `ldmatrix`. Its operands are the four words of the row that a lane read.
pub(crate) fn spread_matrices(transposed: bool) -> WaveFn {
    Box::new(move |rows, results| {
        for (matrix, result) in results.iter_mut().enumerate() {
            let at =
                |row: usize, column: usize| halves(rows[column / 2][8 * matrix + row])[column % 2];
            for (lane, word) in result.iter_mut().enumerate() {
                let (line, first) = (lane / 4, lane % 4 * 2);
                *word = match transposed {
                    false => join(at(line, first), at(line, first + 1)),
                    true => join(at(first, line), at(first + 1, line)),
                };
            }
        }
    })
}

/// The value of each code of `format`, if it is an fp8 format.
fn fp8_values(format: Format) -> [f32; 256] {
    match format.fp8_family() {
        Some(_) => std::array::from_fn(|code| Fp8::new(format).decode(code as u8)),
        None => [f32::NAN; 256],
    }
}

/// How one matrix lies in a wave's registers.
struct Operand {
    format: Format,
    lanes: usize,
    /// For each of a lane's elements, its row-major index in every lane.
    indices: Vec<u32>,
    has_copies: bool,
    fp8_values: [f32; 256],
}

impl Operand {
    /// For `words` in each lane. `index` takes a lane and one of its elements to a row-major index.
    fn new(
        format: Format,
        lanes: usize,
        words: usize,
        index: impl Fn(usize, usize) -> usize,
    ) -> Self {
        let count = lanes * words * 4 / format.bytes();
        let indices = Vec::from_iter((0..count).map(|i| index(i % lanes, i / lanes) as u32));
        Operand {
            format,
            lanes,
            has_copies: indices.iter().all(|&index| index as usize + 1 < count),
            indices,
            fp8_values: fp8_values(format),
        }
    }

    fn gather(&self, registers: &[&[u32]], elements: usize) -> Vec<f32> {
        let mut matrix = vec![0.0; elements];
        self.each_value(registers, |index, value| matrix[index] = value);
        if self.has_copies {
            self.each_value(registers, |index, value| {
                if matrix[index] != value {
                    matrix[index] = f32::NAN;
                }
            });
        }
        matrix
    }

    #[inline(always)]
    fn each_value(&self, registers: &[&[u32]], mut visit: impl FnMut(usize, f32)) {
        for (element, indices) in self.indices.chunks(self.lanes).enumerate() {
            let byte = element * self.format.bytes();
            let words = indices.iter().zip(registers[byte / 4]);
            let codes = words.map(|(&index, word)| (index as usize, word >> (byte % 4 * 8)));
            match self.format {
                Format::F32 => codes.for_each(|(at, bits)| visit(at, f32::from_bits(bits))),
                Format::F16 => codes.for_each(|(at, bits)| visit(at, widen_f16(bits as u16))),
                Format::Bf16 => codes.for_each(|(at, bits)| visit(at, f32::from_bits(bits << 16))),
                _ => codes.for_each(|(at, bits)| visit(at, self.fp8_values[bits as usize & 0xff])),
            }
        }
    }
}
