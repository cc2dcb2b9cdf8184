//! Moves a window's elements between memory and registers, in the widest accesses that are safe.

mod aligned;
mod atomic;
mod buffer;
mod direct;
mod hardware;
mod interleaved;
mod matrices;
mod nibbles;
mod overlapped;
mod pairs;
mod realigned;
mod rows;

use std::ops::Range;

use pliron::value::Value;

pub(in crate::algebra) use atomic::Combine;
pub(in crate::algebra) use overlapped::Ownership;
pub(in crate::algebra) use rows::RowCopy;

use super::{
    edge::{Cover, Edges},
    placement::Placement,
    space::{Memory, Space},
    view::ViewExpand,
};
use crate::{
    Axis, Digit, Distribution, Swizzle,
    algebra::{
        arch::{self, Operation, op},
        emit::{
            emitter::{Condition, Emitter},
            index::Index,
            words::{self, Byte, WORD},
        },
    },
};

/// The index that lies `by` so many rows and columns from `origin`.
fn moved(emitter: &Emitter<'_>, origin: &[Index], by: [Index; 2]) -> Vec<Index> {
    let mut index = origin.to_vec();
    for (coordinate, by) in index.iter_mut().skip(origin.len() - 2).zip(by) {
        *coordinate = emitter.add(*coordinate, by);
    }
    index
}

/// Registers of one lane that are neighbours in memory.
#[derive(Clone)]
struct Run {
    registers: Vec<usize>,
    /// Of the first, in bytes. That of a 4-bit element counts nibbles.
    offset: Index,
    /// Whether it is neither padding nor in a row whose index is out of range.
    is_data: Condition,
}

/// One load or store of a window.
#[derive(Clone)]
pub(in crate::algebra) struct Transfer {
    memory: Memory,
    view: ViewExpand,
    /// The index of the window's first element. It is empty for the runs of a [`RowCopy`], which
    /// belong to no window.
    origin: Vec<Index>,
    placement: Placement,
    pub edges: Edges,
    /// The bytes in an element.
    size: usize,
    /// The axis that runs lie along, and whether one can end where the next begins.
    axis: Axis,
    is_contiguous: bool,
    runs: Vec<Run>,
    /// The widest access that the runs allow, and the widest that their offsets are aligned for.
    widest: usize,
    aligned: usize,
    share: Option<overlapped::Share>,
    /// The same transfer in bytes, if it has 4-bit elements that all move in pairs.
    pairs: Option<Box<pairs::Pairs>>,
}

impl Transfer {
    pub fn new(
        emitter: &Emitter<'_>,
        view: &ViewExpand,
        origin: &[Index],
        distribution: Distribution,
    ) -> Self {
        let placement = Placement::new(emitter, distribution);
        let size = view.format.bytes();
        let index_of = |register| moved(emitter, origin, placement.position(register));
        let mut groups = distribution.longest_runs(|axis| view.has_runs(axis));
        let axis = groups.axis;
        if groups.length() > 1 && !view.is_contiguous(axis) {
            let limit = |run: &Vec<usize>| view.run_limit(emitter, axis, &index_of(run[0]));
            let limits = groups.registers.iter().filter_map(limit);
            let length = limits.fold(groups.length(), num_integer::gcd);
            let shorter = groups.registers.iter().flat_map(|run| run.chunks(length));
            groups.registers = shorter.map(<[usize]>::to_vec).collect();
        }
        let widest = groups.widest(size, view.memory.widest());
        let entries = view.entries(emitter, origin, &placement);
        let run = |registers: Vec<usize>| {
            let entry = entries.as_ref().map(|entries| entries[registers[0]]);
            let (offset, is_data) = view.locate_by(emitter, &index_of(registers[0]), entry);
            Run {
                registers,
                offset,
                is_data,
            }
        };
        let runs: Vec<_> = groups.registers.into_iter().map(run).collect();
        Transfer {
            memory: view.memory,
            view: view.clone(),
            origin: origin.to_vec(),
            edges: view.edges(emitter, origin, distribution.shape()),
            aligned: runs
                .iter()
                .fold(widest, |width, run| width.min(run.offset.alignment())),
            placement,
            size,
            axis,
            is_contiguous: view.is_contiguous(axis),
            runs,
            widest,
            share: None,
            pairs: pairs::Pairs::of(emitter, view, origin, distribution).map(Box::new),
        }
    }

    /// The tile's words. Elements outside the view are zero.
    pub fn load(&self, emitter: &Emitter<'_>) -> Vec<Value> {
        if let Some(pairs) = &self.pairs {
            return pairs.load(emitter);
        } else if self.view.format.is_packed() {
            return self.load_nibbles(emitter);
        } else if let Some(words) = self.load_interleaved(emitter) {
            return words;
        }
        // The bank model assumes that a window's loads from LDS are not realigned, and the checker
        // assumes that a realigned run is contiguous in memory.
        let may_realign = match self.memory.space {
            Space::Global { .. } => true,
            Space::Lds { swizzle, .. } => self.origin.is_empty() && swizzle == Swizzle::NONE,
        };
        let loaded = match may_realign && self.gains_by_realigning() {
            true => super::instructions::overfetch(
                emitter.scope,
                || self.load_realigned(emitter),
                || self.used_bytes(emitter),
            ),
            false => self.load_aligned(emitter),
        };
        let mut bytes: Vec<_> = self.tile_bytes().zip(loaded).collect();
        bytes.sort_unstable_by_key(|&(number, _)| number);
        words::pack(
            emitter.scope,
            &bytes.into_iter().map(|(_, byte)| byte).collect::<Vec<_>>(),
        )
    }

    pub fn store(&self, emitter: &Emitter<'_>, tile: &[Value]) {
        if let Some(pairs) = &self.pairs {
            return pairs.store(emitter, [None; 2], tile);
        } else if self.view.format.is_packed() {
            return self.store_nibbles(emitter, tile);
        }
        let bytes: Vec<Byte> = self
            .tile_bytes()
            .map(|number| words::byte(tile, number))
            .collect();
        let stores = self.placement.stores(emitter);
        self.note_scatter(emitter);
        match self.realigning_lanes() {
            Some(lanes) => self.store_realigned(emitter, stores, lanes, &bytes),
            None => emitter.when(stores, |emitter| self.store_aligned(emitter, &bytes)),
        }
    }

    /// Tells the emulator's checker which index each stored byte goes through, if the view is indexed.
    fn note_scatter(&self, emitter: &Emitter<'_>) {
        if arch::is_emulated(emitter.scope)
            && let Some(entries) = (self.view).entry_offsets(emitter, &self.origin, &self.placement)
        {
            for (run, [start, count]) in self.runs.iter().zip(self.used_bytes(emitter)) {
                let operands = [start, count, emitter.as_word(entries[run.registers[0]])];
                op::emit(emitter.scope, Operation::Scatter, operands.map(Into::into));
            }
        }
    }

    /// The lanes that pass bytes to each other in a store, if it realigns.
    fn realigning_lanes(&self) -> Option<(Digit, usize)> {
        let is_global = matches!(self.memory.space, Space::Global { .. });
        self.neighbours()
            .filter(|_| is_global && self.gains_by_realigning())
    }

    /// Stores the first `count` bytes of an aligned `chunk`, which are not all of its bytes. It
    /// takes one store for each bit of `count`, since every store of part of a sector is slow.
    fn store_prefix(
        &self,
        emitter: &Emitter<'_>,
        offset: Index,
        chunk: &[Value],
        count: Index,
        width: usize,
    ) {
        let steps = (self.narrowest().ilog2()..width.ilog2()).map(|bit| 1 << bit);
        for step in steps.rev() {
            let before = emitter.and(count, width - 2 * step);
            let words = words::skip_bytes(emitter, chunk, before, width, step.div_ceil(WORD));
            emitter.when(
                emitter.less(0.into(), emitter.and(count, step)),
                |emitter| {
                    (self.memory).store(emitter, emitter.add(offset, before), step, &words);
                },
            );
        }
    }

    /// Two half-width accesses cost less than realigning one.
    fn gains_by_realigning(&self) -> bool {
        self.widest >= WORD && self.aligned * 2 < self.widest
    }

    fn run_bytes(&self) -> usize {
        self.runs[0].registers.len() * self.size
    }

    /// The tile's byte numbers in the order of memory, run after run.
    fn tile_bytes(&self) -> impl Iterator<Item = usize> + '_ {
        let registers = self.runs.iter().flat_map(|run| &run.registers);
        registers.flat_map(|register| register * self.size..(register + 1) * self.size)
    }

    /// The access that suits any one element.
    fn narrowest(&self) -> usize {
        self.size.min(self.aligned)
    }

    /// Whether all or any of the `bytes` of `run` are inside the view, and are not padding.
    fn covers(
        &self,
        emitter: &Emitter<'_>,
        cover: Cover,
        run: &Run,
        bytes: Range<usize>,
    ) -> Condition {
        self.covers_within(emitter, &self.edges, cover, run, bytes)
    }

    /// The same, for some of its `edges`.
    fn covers_within(
        &self,
        emitter: &Emitter<'_>,
        edges: &Edges,
        cover: Cover,
        run: &Run,
        bytes: Range<usize>,
    ) -> Condition {
        let registers = [bytes.start, bytes.end - 1].map(|byte| run.registers[byte / self.size]);
        let inside = self.placement.covers(emitter, edges, cover, registers);
        emitter.both(inside, run.is_data)
    }
}
