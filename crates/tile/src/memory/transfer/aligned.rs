//! Transfers in accesses that the offsets are known to be aligned for.

use super::{Run, Transfer};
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
    address: Index,
    /// Whether all of it is inside the view, and whether any of it is.
    whole: Condition,
    any: Condition,
}

impl Transfer {
    /// The bytes of every run.
    pub(super) fn load_aligned(&self, emitter: &Emitter<'_>) -> Vec<Byte> {
        self.load_pieces(emitter, &self.all_pieces(emitter))
    }

    pub(super) fn store_aligned(&self, emitter: &Emitter<'_>, bytes: &[Byte]) {
        self.store_pieces(emitter, &self.all_pieces(emitter), bytes);
    }

    fn all_pieces(&self, emitter: &Emitter<'_>) -> Vec<Piece<'_>> {
        let pieces = |run| self.pieces(emitter, run, 0..self.run_bytes(), self.aligned);
        self.runs.iter().flat_map(pieces).collect()
    }

    /// A piece that an edge may cut, as single elements.
    fn elements<'a>(&self, emitter: &Emitter<'_>, piece: &Piece<'a>) -> Vec<Piece<'a>> {
        self.pieces(
            emitter,
            piece.run,
            piece.first..piece.first + piece.width,
            self.narrowest(),
        )
    }

    fn pieces<'a>(
        &self,
        emitter: &Emitter<'_>,
        run: &'a Run,
        bytes: std::ops::Range<usize>,
        width: usize,
    ) -> Vec<Piece<'a>> {
        let piece = |first| Piece {
            run,
            first,
            width,
            address: self.memory.address(emitter, run.offset.plus(first)),
            whole: self.covers(emitter, Cover::All, run, first..first + width),
            any: self.covers(emitter, Cover::Any, run, first..first + width),
        };
        bytes.step_by(width).map(piece).collect()
    }

    fn load_pieces(&self, emitter: &Emitter<'_>, pieces: &[Piece<'_>]) -> Vec<Byte> {
        let width = pieces[0].width;
        let count = width.div_ceil(WORD);
        let load = |emitter: &Emitter<'_>, piece: &Piece<'_>| {
            self.memory.load(emitter, piece.address, width)
        };
        let cut = |emitter: &Emitter<'_>, piece: &Piece<'_>| {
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
                        .flat_map(|piece| load(emitter, piece))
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

    fn store_pieces(&self, emitter: &Emitter<'_>, pieces: &[Piece<'_>], bytes: &[Byte]) {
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
                        self.memory.store(emitter, unit.0.address, width, words);
                    }
                }
            };
            let cut = |emitter: &Emitter<'_>| {
                for (piece, bytes) in group.iter().filter(|unit| unit.0.any != unit.0.whole) {
                    emitter.when(piece.any, |emitter| {
                        self.store_pieces(emitter, &self.elements(emitter, piece), bytes);
                    });
                }
            };
            emitter.branch(group[0].0.whole, whole, cut);
        }
    }
}
