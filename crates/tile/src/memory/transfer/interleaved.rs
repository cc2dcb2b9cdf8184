//! Loads from LDS in which four neighbouring lanes each need a different byte of the same words.
//!
//! NVIDIA's MMA instructions need this distribution for 4-bit operands. All four lanes load the
//! same whole vectors, which LDS broadcasts to them. Each lane then extracts its own bytes.

use pliron::value::Value;

use super::Transfer;
use crate::{
    Axis, Digit, Distribution,
    algebra::{
        arch::{self, Operation},
        emit::{emitter::Emitter, word::Word, words::WORD},
    },
};

impl Transfer {
    /// Loads the tile's words in this way. Returns `None` if the device, the view or the
    /// distribution does not suit it.
    pub(super) fn load_interleaved(&self, emitter: &Emitter<'_>) -> Option<Vec<Value>> {
        let (held, arch) = (
            self.placement.distribution,
            arch::instruction_set(emitter.scope)?,
        );
        let axis = Axis::BOTH
            .into_iter()
            .rfind(|&it| self.view.is_contiguous(it))?;
        let (mut lanes, in_word) = (held.lane_digits(), Digit::along(axis, WORD, 1));
        let suits = self.memory.lds_place().is_some()
            && !arch.is_amd()
            && self.size == 1
            && lanes.first() == Some(&in_word)
            && held.registers().is_multiple_of(WORD);
        suits.then_some(())?;
        lanes[0] = Digit::copies(WORD);
        let registers = [vec![in_word], held.register_digits()].concat();
        let whole = Distribution::new(&registers, &lanes, &held.wave_digits()).ok()?;
        let whole = Transfer::new(emitter, &self.view, &self.origin, whole);
        (whole.aligned >= 2 * WORD && whole.edges == [None; 2]).then_some(())?;

        let own = emitter.as_word(emitter.rem(self.placement.thread, WORD));
        let selector = Word::new(emitter, own) * 0x11 + 0x40;
        let two = |words: &[Value]| {
            let [low, high] = [words[0], words[1]].map(|it| selector.with(it));
            let picked = low.apply::<1>(Operation::PermuteBytes, &[high, selector]);
            picked.expect("every chip in the table has it")[0]
        };
        let four = |words: &[Value]| two(words).bytes(two(&words[2..]), [0, 1, 4, 5]).value;
        Some(whole.load(emitter).chunks(WORD).map(four).collect())
    }
}
