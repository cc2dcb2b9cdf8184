//! Asynchronous copies from global memory to LDS.

use cubecl::prelude::*;

use super::Transfer;
use crate::{
    WIDEST_ACCESS,
    algebra::{
        arch::{self, Operation},
        emit::{emitter::Emitter, index::Index},
        memory::{Chunk, edge::Cover, instructions::emit_copy, space::Space},
    },
};

impl Transfer {
    /// Starts asynchronous copies from this window to `to`. Returns false if they cannot be used.
    pub fn start_copies(&self, emitter: &Emitter<'_>, to: &Transfer) -> bool {
        let possible = arch::host_of(emitter.scope, Operation::StartCopy { cached: false })
            .is_some()
            && matches!(self.memory.space, Space::Global { .. })
            && (self.aligned, self.axis) == (WIDEST_ACCESS, to.axis)
            && self.edges[self.axis.index()]
                .is_none_or(|edge| edge.first.alignment() >= WIDEST_ACCESS / self.size)
            && to.is_whole_chunks_of_lds();
        if !possible {
            return false;
        }
        let copy = |emitter: &Emitter<'_>, cached| {
            for ((run, first), (target, into)) in self.chunks().zip(to.chunks()) {
                let bytes = emitter.as_word(self.bytes_inside(emitter, run, first));
                let from = self.chunk(emitter, run.offset.plus(first));
                let mut to = to.chunk(emitter, target.offset.plus(into));
                emit_copy::expand(emitter.scope, &mut to, &from, bytes.into(), cached);
            }
        };
        // Rows that start in the middle of a 32-byte sector load much faster with the cached form
        // of the copy.
        let across = (self.view.strided).axis(self.view.number_of(self.axis.other()));
        let pitch = across.last().map_or(0.into(), |part| part.stride);
        let cuts_sectors = emitter.less(0.into(), emitter.and(pitch, WIDEST_ACCESS));
        emitter.when(self.placement.stores(emitter), |emitter| {
            emitter.branch(
                cuts_sectors,
                |emitter| copy(emitter, true),
                |emitter| copy(emitter, false),
            );
        });
        true
    }

    /// Every 16-byte chunk, as its run and its byte offset within that run.
    fn chunks(&self) -> impl Iterator<Item = (&super::Run, usize)> {
        let firsts = (0..self.run_bytes()).step_by(WIDEST_ACCESS);
        (self.runs.iter()).flat_map(move |run| firsts.clone().map(move |first| (run, first)))
    }

    pub(super) fn is_whole_chunks_of_lds(&self) -> bool {
        matches!(self.memory.space, Space::Lds { .. })
            && self.aligned == WIDEST_ACCESS
            && self.edges == [None; 2]
    }

    pub(super) fn chunk(&self, emitter: &Emitter<'_>, offset: Index) -> NativeExpand<Chunk> {
        let address = self.memory.address(emitter, offset);
        self.memory
            .pointer(emitter, address, Chunk::__expand_as_type(emitter.scope))
            .into()
    }

    /// How many bytes of the chunk at byte `first` of `run` are inside the view.
    fn bytes_inside(&self, emitter: &Emitter<'_>, run: &super::Run, first: usize) -> Index {
        // `start_copies` has checked that the view never starts inside a chunk.
        let [any, all] = [Cover::Any, Cover::All]
            .map(|cover| self.covers(emitter, cover, run, first..first + WIDEST_ACCESS));
        let mut elements = Index::from(WIDEST_ACCESS / self.size);
        if let Some(edge) = self.edges[self.axis.index()]
            && any != all
        {
            let start = self.placement.position(run.registers[first / self.size]);
            elements = emitter.min(emitter.sub(edge.end, start[self.axis.index()]), elements);
        }
        emitter.select_index(any, emitter.mul(elements, self.size.into()), 0.into())
    }
}
