//! Runs `wgmma`: each wave reads the operands, and sums its own 16 rows.

use wavetile::WIDEST_ACCESS;

use super::{RawBytes, memory::Place, workgroup::Workgroup};
use crate::{
    AccessKind, Fault,
    hardware::swizzle,
    lanes::Reg,
    matrix::group::{GroupProduct, LINE},
    program::POINTER_ROWS,
};

impl Workgroup<'_> {
    #[inline(never)]
    pub(super) fn start_product(
        &mut self,
        product: &GroupProduct,
        ins: &[Reg],
        outs: &[Reg],
    ) -> Result<(), Fault> {
        let in_registers = product.group.a_in_registers;
        let (a, rest) = ins.split_at(match in_registers {
            true => product.words_of_a(),
            false => POINTER_ROWS,
        });
        let (b, before) = rest.split_at(POINTER_ROWS);
        // The waves nearly always share B, so it is decoded once.
        let mut shared = None;
        for (wave, leader) in self.active_waves() {
            let (number, thread) = (
                wave.start / self.grid.settings.wave_size,
                wave.start + leader,
            );
            let left = (!in_registers).then(|| self.read_operand(product, 0, a, thread));
            let (left, right) = (left.transpose()?, self.read_operand(product, 1, b, thread)?);
            let lds = RawBytes::of(&self.lds);
            let load = |address| {
                let mut words = [0; 4];
                lds.load::<4, 4>(address, |i, word| words[i] = word);
                words
            };
            shared.take_if(|(address, _)| *address != right);
            let (_, right) = shared.get_or_insert_with(|| (right, product.right(right, load)));
            let left = match left {
                Some(address) => product.left_in_lds(number, address, load),
                None => {
                    let share = |&reg: &Reg| &self.rows[reg][wave.clone()];
                    product.left_in_registers(&Vec::from_iter(a.iter().map(share)))
                }
            };
            let multiply = |before: &[&[u32]], results: &mut [&mut [u32]]| {
                product.multiply(&left, right, before, results)
            };
            self.hardware(&multiply, wave, leader, before, outs);
        }
        Ok(())
    }

    /// Checks the reads of `thread`'s wave, and returns the operand's address in LDS.
    fn read_operand(
        &mut self,
        product: &GroupProduct,
        side: usize,
        pointer: &[Reg],
        thread: usize,
    ) -> Result<usize, Fault> {
        let (starts, bytes, last_width) = product.boxes(side);
        let span = starts[starts.len() - 1] + bytes;
        let first = self.locate_in_lds(pointer, thread, [span, LINE], AccessKind::Read)?;
        let (whole, cut) = starts.split_at(starts.len() - usize::from(last_width < LINE));
        let whole = Vec::from_iter(whole.iter().map(|start| first.offset + start));
        // The vectors beyond the operand's last column may be unwritten.
        let lines = cut
            .iter()
            .flat_map(|start| (*start..start + bytes).step_by(LINE));
        let vectors = lines.flat_map(|line| (line..line + last_width).step_by(WIDEST_ACCESS));
        let vectors = Vec::from_iter(vectors.map(|it| swizzle(first.offset + it, LINE)));
        for (offsets, bytes) in [(whole, bytes), (vectors, WIDEST_ACCESS)] {
            if !offsets.is_empty() {
                self.places.clear();
                self.places
                    .extend(offsets.into_iter().map(|offset| Place { offset, ..first }));
                self.check_operand(bytes);
            }
        }
        Ok(first.offset)
    }
}
