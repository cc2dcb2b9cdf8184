//! Transfers in accesses that the offsets are known to be aligned for.

use std::ops::Range;

use pliron::value::Value;

use super::{Run, Transfer, buffer::Buffer};
use crate::algebra::{
    emit::{
        emitter::{Condition, Emitter},
        index::Index,
        words::{self, Byte, WORD},
    },
    memory::edge::Cover,
};

/// One access.
struct Piece<'a> {
    run: &'a Run,
    /// Its first byte, counted within the run.
    first: usize,
    width: usize,
    /// Its address, or its vector offset in a buffer.
    address: Index,
    /// Whether all of it is inside the view, and whether any of it is.
    whole: Condition,
    any: Condition,
    /// The lanes that the hardware lets through, where that replaces a branch.
    mask: Condition,
}

/// A transfer, with its buffer if it has one.
struct Aligned<'a> {
    transfer: &'a Transfer,
    buffer: Option<Buffer<'a>>,
}

impl Transfer {
    /// The bytes of every run.
    pub(super) fn load_aligned(&self, emitter: &Emitter<'_>) -> Vec<Byte> {
        let aligned = Aligned::new(emitter, self);
        aligned.load_pieces(emitter, &aligned.all_pieces(emitter))
    }

    pub(super) fn store_aligned(&self, emitter: &Emitter<'_>, bytes: &[Byte]) {
        let aligned = Aligned::new(emitter, self);
        aligned.store_pieces(emitter, &aligned.all_pieces(emitter), bytes);
    }
}

impl<'a> Aligned<'a> {
    fn new(emitter: &Emitter<'_>, transfer: &'a Transfer) -> Self {
        let buffer = transfer.buffer(emitter);
        Aligned { transfer, buffer }
    }

    fn all_pieces(&self, emitter: &Emitter<'_>) -> Vec<Piece<'a>> {
        let transfer = self.transfer;
        let pieces = |run| self.pieces(emitter, run, 0..transfer.run_bytes(), transfer.aligned);
        transfer.runs.iter().flat_map(pieces).collect()
    }

    /// A piece that an edge may cut, as single elements.
    fn elements(&self, emitter: &Emitter<'_>, piece: &Piece<'a>) -> Vec<Piece<'a>> {
        let bytes = piece.first..piece.first + piece.width;
        self.pieces(emitter, piece.run, bytes, self.transfer.narrowest())
    }

    fn pieces(
        &self,
        emitter: &Emitter<'_>,
        run: &'a Run,
        bytes: Range<usize>,
        width: usize,
    ) -> Vec<Piece<'a>> {
        let transfer = self.transfer;
        let (edges, offset) = match &self.buffer {
            Some(buffer) => (&buffer.edges, buffer.offset(emitter, run)),
            None => (&transfer.edges, run.offset),
        };
        let piece = |first| {
            let address = transfer.memory.address(emitter, offset.plus(first));
            let [mut whole, mut any] = [Cover::All, Cover::Any]
                .map(|it| transfer.covers_within(emitter, edges, it, run, first..first + width));
            let mut mask = Condition::Always;
            if self.buffer.is_some() && whole == any {
                (mask, whole, any) = (whole, mask, mask);
            }
            Piece {
                run,
                first,
                width,
                address,
                whole,
                any,
                mask,
            }
        };
        bytes.step_by(width).map(piece).collect()
    }

    fn load(&self, emitter: &Emitter<'_>, piece: &Piece<'_>) -> Vec<Value> {
        match &self.buffer {
            Some(buffer) => buffer.load(emitter, piece.address, piece.width, piece.mask),
            None => (self.transfer.memory).load(emitter, piece.address, piece.width),
        }
    }

    fn store(&self, emitter: &Emitter<'_>, piece: &Piece<'_>, words: &[Value]) {
        match &self.buffer {
            Some(buffer) => buffer.store(emitter, piece.address, piece.width, piece.mask, words),
            None => (self.transfer.memory).store(emitter, piece.address, piece.width, words),
        }
    }

    fn load_pieces(&self, emitter: &Emitter<'_>, pieces: &[Piece<'a>]) -> Vec<Byte> {
        let width = pieces[0].width;
        let count = width.div_ceil(WORD);
        let cut = |emitter: &Emitter<'_>, piece: &Piece<'a>| {
            let zeros = |emitter: &Emitter<'_>| vec![emitter.word(0); count];
            let any = if piece.any == piece.whole {
                Condition::Never
            } else {
                piece.any
            };
            let elements = |emitter: &Emitter<'_>| {
                words::pack(
                    emitter.scope,
                    &self.load_pieces(emitter, &self.elements(emitter, piece)),
                )
            };
            emitter.choose(any, count, elements, zeros)
        };
        let mut bytes = Vec::new();
        for group in pieces.chunk_by(|a, b| a.whole == b.whole) {
            let loaded = emitter.choose(
                group[0].whole,
                group.len() * count,
                |emitter| {
                    group
                        .iter()
                        .flat_map(|piece| self.load(emitter, piece))
                        .collect()
                },
                |emitter| group.iter().flat_map(|piece| cut(emitter, piece)).collect(),
            );
            for piece in loaded.chunks(count) {
                bytes.extend((0..width).map(|number| words::byte(piece, number)));
            }
        }
        bytes
    }

    fn store_pieces(&self, emitter: &Emitter<'_>, pieces: &[Piece<'a>], bytes: &[Byte]) {
        let width = pieces[0].width;
        let mut units: Vec<_> = pieces.iter().zip(bytes.chunks(width)).collect();
        // One branch for each mask, since NVIDIA's compiler finds LDS afresh in every branch.
        units.sort_by_cached_key(|unit| pieces.iter().position(|it| it.whole == unit.0.whole));
        for group in units.chunk_by(|a, b| a.0.whole == b.0.whole) {
            let whole = |emitter: &Emitter<'_>| {
                // Packed together, so that the words of a transposition share their permutes.
                let joint = if width < WORD { 1 } else { group.len() };
                for part in group.chunks(joint) {
                    let bytes: Vec<_> = part.iter().flat_map(|unit| unit.1).copied().collect();
                    let packed = words::pack(emitter.scope, &bytes);
                    for (unit, words) in part.iter().zip(packed.chunks(width.div_ceil(WORD))) {
                        self.store(emitter, unit.0, words);
                    }
                }
            };
            let cut = |emitter: &Emitter<'_>| {
                for (piece, bytes) in group.iter().filter(|unit| unit.0.any != unit.0.whole) {
                    emitter.when(piece.any, |emitter| self.store_cut(emitter, piece, bytes));
                }
            };
            emitter.branch(group[0].0.whole, whole, cut);
        }
    }

    /// Stores the part of `piece` that is inside the view.
    fn store_cut(&self, emitter: &Emitter<'_>, piece: &Piece<'a>, bytes: &[Byte]) {
        let transfer = self.transfer;
        let has_start = transfer.edges.iter().flatten().any(|it| it.has_start());
        if has_start || self.buffer.is_some() || transfer.memory.lds_place().is_some() {
            return self.store_pieces(emitter, &self.elements(emitter, piece), bytes);
        }
        let [_, end] = transfer.inside_of(emitter, piece.run);
        let count = emitter.sub(emitter.mul(end, transfer.size.into()), piece.first.into());
        let chunk = words::pack(emitter.scope, bytes);
        transfer.store_prefix(emitter, piece.address, &chunk, count, piece.width);
    }
}
