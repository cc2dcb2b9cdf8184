//! Lowers `wgmma`: each wave loads both operands from LDS, and sums its own 16 rows.

use wavetile::{Format, isa::GroupInstruction};

use super::{Compiler, Lowered, Node};
use crate::{
    hardware::{WaveFn, widen_f16},
    lanes::binary,
    matrix::Arithmetic,
    program::{Action, Preset, ProductAction, WaveAction},
};

const LANES: usize = 32;
// These are spelled out here, so that the emulator is a witness against the library's table.
const WAVES: usize = 4;
/// The lines in a block, and the elements in a line. It is also M and K.
const SIDE: usize = 64;
/// The bytes in a line, and in a block.
const LINE: usize = 2 * SIDE;
const BLOCK: usize = SIDE * LINE;
/// The bytes that a wave loads at once.
const SWEEP: usize = 16 * LANES;

impl Compiler<'_> {
    pub(super) fn group_matrix(&mut self, node: &Node, group: GroupInstruction) -> Lowered {
        let [lane, wave] = [(1, LANES), (LANES, WAVES)].map(|(step, count)| {
            self.code.preset(Preset::Thread {
                step: step as u32,
                count: count as u32,
            })
        });
        let mut ins = [vec![wave], node.args[2..].concat()].concat();
        for (operand, blocks) in [1, group.columns / SIDE].into_iter().enumerate() {
            let bytes = blocks * BLOCK;
            for first in (0..bytes).step_by(SWEEP) {
                let swizzled = binary(move |start: u64, lane: u32| {
                    let address = start + first as u64 + 16 * u64::from(lane);
                    address ^ (address >> 3 & 0x70)
                });
                let mut pointer = self.pointer(node, operand)?;
                let offset = self
                    .code
                    .compute(swizzled, &[pointer.regs[1], pointer.regs[2], lane]);
                pointer.regs[1..].copy_from_slice(&offset);
                ins.extend(self.load(&pointer)?);
            }
            let start = Action::Product(ProductAction::Start { bytes });
            self.tell_checker(start, node.args[operand].clone());
        }
        Ok(self.code.emit(
            Action::Wave(WaveAction::Hardware(multiply(group))),
            ins,
            group.accumulators(),
        ))
    }
}

/// Its operands are the wave's place in its group, the accumulators, and what it loaded.
fn multiply(group: GroupInstruction) -> WaveFn {
    // The register, lane and shift of element `k` of a row of A (side 0) or a column of B (side 1).
    let place = |side: usize, line: usize, k: usize| {
        let (down, across) = if group.transposed[side] {
            (k, line % SIDE)
        } else {
            (line % SIDE, k)
        };
        let byte = (side + line / SIDE) * BLOCK + down * LINE + 2 * across;
        [
            byte / SWEEP * 4 + byte / 4 % 4,
            byte / 16 % LANES,
            byte % 4 * 8,
        ]
        .map(|number| number as u16)
    };
    let columns = group.columns;
    let a: Vec<_> = (0..SIDE * SIDE)
        .map(|i| place(0, i / SIDE, i % SIDE))
        .collect();
    let b: Vec<_> = (0..SIDE * columns)
        .map(|i| place(1, i % columns, i / columns))
        .collect();
    let accumulator = move |register: usize, lane: usize| {
        (lane / 4 + register / 2 % 2 * 8) * columns + register / 4 * 8 + lane % 4 * 2 + register % 2
    };
    Box::new(move |operands, results| {
        let (before, loaded) = operands[1..].split_at(group.accumulators());
        let gather = |places: &[[u16; 3]]| -> Vec<f32> {
            let codes = places.iter().map(|&[register, lane, shift]| {
                loaded[usize::from(register)][usize::from(lane)] >> shift
            });
            match group.formats[0] {
                Format::F16 => codes.map(|bits| widen_f16(bits as u16)).collect(),
                _ => codes.map(|bits| f32::from_bits(bits << 16)).collect(),
            }
        };
        let mut sums = vec![0.0; 16 * columns];
        for (register, words) in before.iter().enumerate() {
            for (lane, &word) in words.iter().enumerate() {
                sums[accumulator(register, lane)] = f32::from_bits(word);
            }
        }
        let rows = &a[16 * SIDE * operands[0][0] as usize..][..16 * SIDE];
        Arithmetic::Plain.multiply_add(&mut sums, &gather(rows), &gather(&b), SIDE);
        for (register, result) in results.iter_mut().enumerate() {
            for (lane, word) in result.iter_mut().enumerate() {
                *word = sums[accumulator(register, lane)].to_bits();
            }
        }
    })
}
