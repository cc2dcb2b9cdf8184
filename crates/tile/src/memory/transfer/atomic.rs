//! Stores that combine with what memory holds, one element at a time.

use cubecl::{
    ir::dialect::{atomic::AtomicUMaxOp, bitwise::BitwiseAndOp},
    prelude::*,
};
use pliron::value::Value;

use super::Transfer;
use crate::algebra::{
    arch::build::refuse,
    emit::{emitter::Emitter, words::WORD},
    memory::edge::Cover,
};

impl Transfer {
    /// Magnitudes order as their bits do, so the integer maximum serves, and keeps NaN.
    pub fn store_max(&self, emitter: &Emitter<'_>, tile: &[Value]) {
        if self.narrowest() < WORD {
            return refuse(
                emitter.scope,
                "`store_max` needs a view of f32 that is aligned to 4 bytes",
            );
        }
        let stores = self.placement.stores(emitter);
        for run in &self.runs {
            for (first, &register) in (0..).step_by(WORD).zip(&run.registers) {
                let inside = self.covers(emitter, Cover::All, run, first..first + WORD);
                let wanted = emitter.both(stores, inside);
                emitter.when(wanted, |emitter| {
                    let scope = emitter.scope;
                    let address = self.memory.address(emitter, run.offset.plus(first));
                    let cell = Atomic::<u32>::__expand_as_type(scope);
                    let cell = self.memory.pointer(emitter, address, cell);
                    let mask = emitter.word(u32::MAX >> 1);
                    let magnitude = emitter.binary(BitwiseAndOp::new, tile[register], mask);
                    scope.register(&AtomicUMaxOp::new(scope.ctx_mut(), cell, magnitude));
                });
            }
        }
    }
}
