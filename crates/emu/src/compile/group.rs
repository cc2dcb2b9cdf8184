//! Lowers `wgmma`: each wave loads both operands from LDS, and sums its own 16 rows.

use half::{bf16, f16};
use wavetile::{Format, isa::GroupInstruction};

use super::{Compiler, Lowered, Node};
use crate::{
    hardware::WaveFn,
    lanes::binary,
    program::{Action, Preset, WaveAction},
};

const LANES: usize = 32;
const SIDE: usize = GroupInstruction::SIDE;
/// The bytes that a wave loads at once.
const SWEEP: usize = 16 * LANES;

impl Compiler<'_> {
    pub(super) fn group_matrix(&mut self, node: &Node, group: GroupInstruction) -> Lowered {
        let [lane, wave] = [(1, LANES), (LANES, GroupInstruction::WAVES)].map(|(step, count)| {
            self.code.preset(Preset::Thread {
                step: step as u32,
                count: count as u32,
            })
        });
        let mut ins = [vec![wave], node.args[2..].concat()].concat();
        for (operand, blocks) in [1, group.columns / SIDE].into_iter().enumerate() {
            for first in (0..blocks * GroupInstruction::BLOCK).step_by(SWEEP) {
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
    Box::new(move |operands, results| {
        let (sums, loaded) = operands[1..].split_at(group.accumulators());
        let along_k = |side: usize, line: usize| -> [f32; SIDE] {
            std::array::from_fn(|k| {
                let (down, across) = if group.transposed[side] {
                    (k, line % SIDE)
                } else {
                    (line % SIDE, k)
                };
                let byte = (side + line / SIDE) * GroupInstruction::BLOCK
                    + down * GroupInstruction::LINE
                    + 2 * across;
                let bits = (loaded[byte / SWEEP * 4 + byte / 4 % 4][byte / 16 % LANES]
                    >> (byte % 4 * 8)) as u16;
                match group.format {
                    Format::F16 => f16::from_bits(bits).to_f32(),
                    _ => bf16::from_bits(bits).to_f32(),
                }
            })
        };
        let top = 16 * operands[0][0] as usize;
        let rows: Vec<_> = (top..top + 16).map(|row| along_k(0, row)).collect();
        let columns: Vec<_> = (0..group.columns)
            .map(|column| along_k(1, column))
            .collect();
        for (register, result) in results.iter_mut().enumerate() {
            for (lane, word) in result.iter_mut().enumerate() {
                let row = &rows[lane / 4 + register / 2 % 2 * 8];
                let column = &columns[register / 4 * 8 + lane % 4 * 2 + register % 2];
                let before = f32::from_bits(sums[register][lane]);
                *word = row
                    .iter()
                    .zip(column)
                    .fold(before, |sum, (a, b)| sum + a * b)
                    .to_bits();
            }
        }
    })
}
