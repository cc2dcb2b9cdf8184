//! Transfers of 4-bit elements that may share a byte with those of another lane, or of another tensor.
//!
//! A lane shifts its run of elements so that it lines up with the 32-bit words of memory. If the
//! run fills a whole word, the lane writes that word with an ordinary store. In a word that it
//! fills only partly, the lane replaces just its own nibbles, with atomics. Every other lane that
//! shares the word does the same. Here, each digit is the lane that owns a nibble:
//!
//! ```text
//! words    |. . . 0 0 0 0 0|0 0 0 0 0 0 0 0|0 0 0 1 1 1 1 1|
//! stored      atomically       as usual        atomically
//! ```

use cubecl::{
    ir::dialect::atomic::{AtomicAndOp, AtomicOrOp},
    prelude::*,
};
use pliron::value::Value;

use super::{Run, Transfer, realigned::keep_low_bits};
use crate::algebra::{
    arch::{self, Operation, build::refuse, op},
    emit::{
        emitter::{Condition, Emitter},
        index::Index,
        word::Word,
        words::{self, NIBBLES, WORD},
    },
    memory::edge::Cover,
};

/// A word of memory that a run may touch.
struct Touched {
    /// Its offset in bytes.
    offset: Index,
    /// The bits that belong to the run and are inside the view.
    mask: Value,
}

impl Transfer {
    /// Returns the words that `run` may touch, and the bit at which the run starts in the first
    /// word. Where `wanted` is false, the masks of all the words are empty.
    fn touched(
        &self,
        emitter: &Emitter<'_>,
        run: &Run,
        wanted: Condition,
    ) -> (Vec<Touched>, Value) {
        if self.memory.widest() < WORD {
            let reason = "a view of 4-bit elements in LDS must start at a multiple of 4 bytes";
            refuse(emitter.scope, reason);
        }
        let (length, skip) = (run.registers.len(), emitter.rem(run.offset, NIBBLES));
        let wanted = emitter.both(wanted, self.covers(emitter, Cover::Any, run, 0..length));
        let bits = |nibbles| emitter.as_word(emitter.mul(nibbles, 4.into()));
        let [first, end] = self.inside_of(emitter, run);
        let end = emitter.select_index(wanted, end, 0.into());
        let [first, end] = [first, end].map(|it| bits(emitter.add(skip, it)));
        let start = emitter.and(run.offset, !(NIBBLES - 1));
        let word = |number: usize| {
            let before = |bit: Value| {
                let (all, place) = (u32::MAX.into(), (8 * WORD * number) as u32);
                Word::new(
                    emitter,
                    keep_low_bits::expand(emitter.scope, all, bit.into(), place),
                )
            };
            Touched {
                offset: emitter.div(start.plus(number * NIBBLES), 2),
                mask: (before(end) & !before(first)).value,
            }
        };
        let count = (skip.facts().max + length).div_ceil(NIBBLES);
        ((0..count).map(word).collect(), bits(skip))
    }

    pub(super) fn load_nibbles(&self, emitter: &Emitter<'_>) -> Vec<Value> {
        let (format, zero) = (self.view.format, Word::new(emitter, 0));
        let mut elements = Vec::new();
        for run in &self.runs {
            let (touched, skip) = self.touched(emitter, run, Condition::Always);
            let load = |word: &Touched| {
                let is_wanted = Word::new(emitter, word.mask).is_above(0);
                let load = |emitter: &Emitter<'_>| self.load_part(emitter, word);
                zero.with(emitter.choose(is_wanted, 1, load, |_| vec![zero.value])[0]) & word.mask
            };
            let loaded = Vec::from_iter(touched.iter().map(load));
            // The next word is shifted in two steps, because a shift by 32 is undefined.
            let shifted = |number: usize| match loaded.get(number + 1) {
                Some(&next) => (loaded[number] >> skip) | (next << 1 << (zero.with(31) - skip)),
                None => loaded[number] >> skip,
            };
            let count = words::count(format, run.registers.len());
            let own = Vec::from_iter((0..count).map(|number| shifted(number).value));
            let places = run.registers.iter().enumerate();
            elements.extend(places.map(|(place, &it)| (it, words::element(format, &own, place))));
        }
        elements.sort_unstable_by_key(|element| element.0);
        let nibbles = Vec::from_iter(elements.into_iter().flat_map(|element| element.1));
        words::pack_elements(emitter.scope, format, &nibbles)
    }

    pub(super) fn store_nibbles(&self, emitter: &Emitter<'_>, tile: &[Value]) {
        let (stores, zero) = (self.placement.stores(emitter), Word::new(emitter, 0));
        for run in &self.runs {
            let (touched, skip) = self.touched(emitter, run, stores);
            let registers = run.registers.iter().copied();
            let own = words::picked(emitter.scope, self.view.format, tile, registers);
            let word_at = |number: usize| own.get(number).map_or(zero, |&it| zero.with(it));
            for (number, word) in touched.iter().enumerate() {
                let carried = word_at(number.wrapping_sub(1)) >> 1 >> (zero.with(31) - skip);
                let (bits, mask) = ((word_at(number) << skip) | carried, zero.with(word.mask));
                let whole = |emitter: &Emitter<'_>| {
                    let address = self.memory.address(emitter, word.offset);
                    self.memory.store(emitter, address, WORD, &[bits.value]);
                };
                let may_fill = run.registers.len() >= NIBBLES;
                let fills = if may_fill {
                    mask.is_above(u32::MAX - 1)
                } else {
                    Condition::Never
                };
                let (is_wanted, kept) = (mask.is_above(0), (bits & mask).value);
                emitter.branch(fills, whole, |emitter| {
                    emitter.when(is_wanted, |emitter| self.store_part(emitter, word, kept));
                });
            }
        }
    }

    /// Loads a word of which only the masked bits are used. The emulator is given the mask so that
    /// it does not check the other bytes, which may be uninitialised, owned by another lane, or
    /// beyond the end of the buffer.
    fn load_part(&self, emitter: &Emitter<'_>, word: &Touched) -> Vec<Value> {
        let address = self.memory.address(emitter, word.offset);
        self.emulated(emitter, Operation::LoadPart, address, &[word.mask])
            .unwrap_or_else(|| self.memory.load(emitter, address, WORD))
    }

    /// Replaces the masked bits of a word with `bits`.
    fn store_part(&self, emitter: &Emitter<'_>, word: &Touched, bits: Value) {
        let (scope, address) = (emitter.scope, self.memory.address(emitter, word.offset));
        if self
            .emulated(emitter, Operation::StorePart, address, &[word.mask, bits])
            .is_some()
        {
            return;
        }
        let cell = self
            .memory
            .pointer(emitter, address, Atomic::<u32>::__expand_as_type(scope));
        let others = (!Word::new(emitter, word.mask)).value;
        scope.register(&AtomicAndOp::new(scope.ctx_mut(), cell, others));
        scope.register(&AtomicOrOp::new(scope.ctx_mut(), cell, bits));
    }

    /// On the emulator, emits `operation` on the word at `address` and returns its results. On any
    /// other device, returns `None`.
    fn emulated(
        &self,
        emitter: &Emitter<'_>,
        operation: Operation,
        address: Index,
        words: &[Value],
    ) -> Option<Vec<Value>> {
        let scope = emitter.scope;
        arch::is_emulated(scope).then_some(())?;
        let first = self
            .memory
            .pointer(emitter, address, u8::__expand_as_type(scope));
        op::emit(
            scope,
            operation,
            [&[first], words].concat().into_iter().map(Into::into),
        )
    }
}
