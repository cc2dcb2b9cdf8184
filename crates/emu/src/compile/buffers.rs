//! Lowers AMD's buffer accesses and direct loads to LDS.

use super::{Compiler, Lowered, Node, memory::Pointer};
use crate::{
    lanes::{JUNK, Reg, binary, ternary},
    program::{Action, CopyAction, Preset},
};

/// The bytes of LDS that each lane of a direct load fills.
const DIRECT_BYTES: u32 = 16;

impl Compiler<'_> {
    /// The address of an access of `bytes`, and whether the lane makes the access at all.
    ///
    /// Only the vector offset is compared with the bound. Chips disagree about an access whose
    /// scalar offset or whose end is past the bound. Such an access gets an address far out of
    /// bounds, so that it is reported.
    fn buffer_address(
        &mut self,
        node: &Node,
        bytes: usize,
    ) -> Result<(Pointer, Reg), crate::Fault> {
        let offsets = [1, 2, 3].map(|operand| node.args[operand][0]);
        let is_made =
            ternary(|bound: u32, scalar: u32, vector: u32| vector < bound || scalar > bound);
        let offset = ternary(move |bound: u32, scalar: u32, vector: u32| {
            let offset = u64::from(scalar) + u64::from(vector);
            offset | u64::from(offset + bytes as u64 > bound.into()) << 40
        });
        let mut pointer = self.pointer(node, 0)?;
        pointer.regs.truncate(1);
        pointer.regs.extend(self.code.compute(offset, &offsets));
        Ok((pointer, self.code.compute(is_made, &offsets)[0]))
    }

    pub(super) fn buffer_load(&mut self, node: &Node, bytes: usize) -> Lowered {
        let (pointer, is_made) = self.buffer_address(node, bytes)?;
        let start = self.code.begin_if(is_made);
        let words = self.load(&pointer)?;
        self.code.end(start);
        Ok(self.zeroed_unless(is_made, &words))
    }

    pub(super) fn buffer_store(&mut self, node: &Node, bytes: usize) -> Lowered {
        let (pointer, is_made) = self.buffer_address(node, bytes)?;
        let start = self.code.begin_if(is_made);
        self.store(&pointer, &node.args[4..].concat())?;
        self.code.end(start);
        Ok(Vec::new())
    }

    /// Each load is a group of its own, since a wait counts instructions.
    pub(super) fn direct_load(&mut self, node: &Node, lanes: usize) -> Lowered {
        let words = self.buffer_load(node, DIRECT_BYTES as usize)?;
        let mut to = self.pointer(node, 4)?;
        let (step, count) = (1, lanes as u32);
        let lane = self.code.preset(Preset::Thread { step, count });
        let first = self.first_lane(to.regs[1]);
        let own = binary(|first: u32, lane: u32| first.wrapping_add(DIRECT_BYTES * lane));
        to.regs[1] = self.code.compute(own, &[first, lane])[0];
        self.send(&to, words)?;
        Ok(self
            .code
            .emit(Action::Copy(CopyAction::Commit), Vec::new(), 0))
    }

    /// The `words` where `condition` is not 0, and zeros elsewhere.
    pub(super) fn zeroed_unless(&mut self, condition: Reg, words: &[Reg]) -> Vec<Reg> {
        let keep = || binary(|word: u32, condition: u32| if condition > 0 { word } else { 0 });
        let kept = |&word| self.code.compute(keep(), &[word, condition]);
        words.iter().flat_map(kept).collect()
    }

    /// Writes junk at `to`. `words` replace the junk when the copy is awaited.
    pub(super) fn send(&mut self, to: &Pointer, words: Vec<Reg>) -> Lowered {
        let junk = vec![self.code.word(JUNK); words.len()];
        self.store(to, &junk)?;
        Ok(self.code.emit(Action::Copy(CopyAction::Start), words, 0))
    }
}
