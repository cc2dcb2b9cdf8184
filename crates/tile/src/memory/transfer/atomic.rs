//! Atomic stores, which combine a tile with the values already in memory. Each element is updated
//! atomically, but the tile as a whole is not.

use cubecl::{
    ir::dialect::{
        atomic::{AtomicFAddOp, AtomicIAddOp, AtomicUMaxOp},
        bitwise::BitwiseAndOp,
    },
    prelude::*,
};
use pliron::value::Value;

use super::{Ownership, Transfer};
use crate::{
    Format,
    algebra::{
        arch::{self, Operation, build::refuse, op},
        emit::{emitter::Emitter, index::Index, words::WORD},
        memory::{edge::Cover, space::access_type},
    },
};

/// How an atomic store combines an element with the one in memory.
#[derive(Clone, Copy)]
pub(in crate::algebra) enum Combine {
    Add,
    MaxMagnitude,
}

impl Combine {
    /// The name of the window method that does this, and the formats that it accepts.
    fn offer(self) -> (&'static str, &'static [Format]) {
        match self {
            Combine::Add => ("store_add", &[Format::F32, Format::I32, Format::U32]),
            Combine::MaxMagnitude => ("store_max", &[Format::F32]),
        }
    }
}

impl Transfer {
    /// Atomically combines the elements that the tile owns with those of a view of `format`.
    pub fn combine(
        mut self,
        emitter: &Emitter<'_>,
        how: Combine,
        format: Format,
        owned: [Option<Ownership>; 2],
        tile: &[Value],
    ) {
        let (method, formats) = how.offer();
        if !formats.contains(&format) || self.narrowest() < WORD {
            let names: Vec<_> = formats.iter().map(Format::to_string).collect();
            let (names, aligned) = (names.join(" or "), self.narrowest());
            let fault = match formats.contains(&format) {
                true => format!("is aligned to {aligned}; start it at a whole element"),
                false => format!("holds {format}; collect the result in f32, and then convert it"),
            };
            return refuse(
                emitter.scope,
                format!(
                    "`{method}` needs a view of {names} that is aligned to 4 bytes, but this one \
                     {fault}"
                ),
            );
        }
        self.keep_to_owned(emitter, owned);
        let stores = self.placement.stores(emitter);
        let together = Operation::AddFloats {
            count: self.aligned / WORD,
        };
        let has_vectors = matches!((how, format), (Combine::Add, Format::F32))
            && self.aligned > WORD
            && self.memory.lds_place().is_none()
            && arch::host_of(emitter.scope, together).is_some();
        let width = if has_vectors { self.aligned } else { WORD };
        for run in &self.runs {
            for (first, registers) in (0..).step_by(width).zip(run.registers.chunks(width / WORD)) {
                let inside = |emitter: &Emitter<'_>, cover, first, width| {
                    emitter.both(
                        stores,
                        self.covers(emitter, cover, run, first..first + width),
                    )
                };
                let one_by_one = |emitter: &Emitter<'_>| {
                    for (first, &register) in (first..).step_by(WORD).zip(registers) {
                        emitter.when(inside(emitter, Cover::All, first, WORD), |emitter| {
                            self.atomic(
                                emitter,
                                how,
                                format,
                                run.offset.plus(first),
                                tile[register],
                            );
                        });
                    }
                };
                if !has_vectors {
                    one_by_one(emitter);
                    continue;
                }
                let at_once = |emitter: &Emitter<'_>| {
                    let scope = emitter.scope;
                    let cells = (self.memory).pointer(
                        emitter,
                        run.offset.plus(first),
                        access_type(scope, width),
                    );
                    let float = |&it: &usize| {
                        f32::__expand_reinterpret::<u32>(scope, tile[it].into()).value(scope)
                    };
                    let operands =
                        Vec::from_iter([cells].into_iter().chain(registers.iter().map(float)));
                    op::emit(scope, together, operands.into_iter().map(Into::into));
                };
                let [whole, any] =
                    [Cover::All, Cover::Any].map(|it| inside(emitter, it, first, width));
                emitter.branch(whole, at_once, |emitter| {
                    if any != whole {
                        one_by_one(emitter);
                    }
                });
            }
        }
    }

    fn atomic(
        &self,
        emitter: &Emitter<'_>,
        how: Combine,
        format: Format,
        offset: Index,
        word: Value,
    ) {
        let (scope, address) = (emitter.scope, self.memory.address(emitter, offset));
        let cell = |of| self.memory.pointer(emitter, address, of);
        let integer = || cell(Atomic::<u32>::__expand_as_type(scope));
        match (how, format) {
            (Combine::Add, Format::F32) => {
                let cell = cell(Atomic::<f32>::__expand_as_type(scope));
                let value = f32::__expand_reinterpret::<u32>(scope, word.into()).value(scope);
                scope.register(&AtomicFAddOp::new(scope.ctx_mut(), cell, value));
            }
            (Combine::Add, _) => {
                let cell = integer();
                scope.register(&AtomicIAddOp::new(scope.ctx_mut(), cell, word));
            }
            // Non-negative floats are ordered like their bit patterns, so an integer maximum works.
            // NaN has the largest patterns, so it propagates.
            (Combine::MaxMagnitude, _) => {
                let (cell, mask) = (integer(), emitter.word(u32::MAX >> 1));
                let magnitude = emitter.binary(BitwiseAndOp::new, word, mask);
                scope.register(&AtomicUMaxOp::new(scope.ctx_mut(), cell, magnitude));
            }
        }
    }
}
