//! Transfers of rows that may start at any address, in aligned full-width accesses.
//!
//! A *chunk* is an aligned access. A load fetches the chunks that its run touches and shifts the
//! bytes into place. In a store, each lane writes chunks that begin with the last bytes of the
//! lane before it. That leaves the head and the tail of the row, which together fill one chunk,
//! the *seam*; the row's lanes write it one element each.
//!
//! ```text
//! lanes      |  0 0 0 0 1 1 1 1 2 2 2 2  |
//! chunks   |. . 0 0|0 0 1 1|1 1 2 2|2 2 . .|
//! stored by    seam  lane 1  lane 2  seam
//! ```

use cubecl::{ir::dialect::bitwise::BitwiseXorOp, prelude::*};
use pliron::value::Value;

use super::{Run, Transfer};
use crate::{
    Digit,
    algebra::{
        emit::{
            emitter::{Condition, Emitter},
            index::Index,
            words::{self, Byte, WORD},
        },
        memory::{
            edge::{Cover, Edge, covers},
            space::Space,
        },
    },
};

/// With fewer lanes in a row, the seam would be most of it.
const FEWEST_NEIGHBOURS: usize = 4;

impl Transfer {
    /// The bytes of every run.
    pub(super) fn load_realigned(&self, emitter: &Emitter<'_>) -> Vec<Byte> {
        let (width, length) = (self.widest, self.run_bytes());
        let fetched = match self.memory.space {
            Space::Global { bytes } => self.fetch_from_buffer(emitter, bytes),
            Space::Lds { .. } => self.fetch_from_lds(emitter),
        };
        let mut bytes = Vec::new();
        for (run, chunks) in self
            .runs
            .iter()
            .zip(fetched.chunks((length + width) / WORD))
        {
            let skip = emitter.and(run.offset, width - 1);
            let shifted = words::skip_bytes(emitter, chunks, skip, width, length / WORD);
            let masked = self.zero_outside(emitter, run, shifted);
            bytes.extend((0..length).map(|number| words::byte(&masked, number)));
        }
        bytes
    }

    /// The chunks of every run. A run that is aligned after all fetches its last chunk twice, so
    /// that no load passes the end of the block.
    fn fetch_from_lds(&self, emitter: &Emitter<'_>) -> Vec<Value> {
        let (width, length) = (self.widest, self.run_bytes());
        let per_run = (length + width) / WORD;
        let run = |run: &Run| {
            let chunks = |emitter: &Emitter<'_>| {
                let floor = |offset| emitter.and(offset, !(width - 1));
                let starts = (0..length)
                    .step_by(width)
                    .map(|it| floor(run.offset).plus(it));
                let starts = starts.chain([floor(run.offset.plus(length - 1))]);
                let address = |start| self.memory.address(emitter, start);
                Vec::from_iter(starts.flat_map(|it| self.memory.load(emitter, address(it), width)))
            };
            emitter.choose(run.is_data, per_run, chunks, |it| vec![it.word(0); per_run])
        };
        self.runs.iter().flat_map(run).collect()
    }

    /// The chunks of every run, from a buffer of `buffer_bytes` in global memory.
    fn fetch_from_buffer(&self, emitter: &Emitter<'_>, buffer_bytes: Index) -> Vec<Value> {
        let (width, length) = (self.widest, self.run_bytes());
        let floor = |offset| emitter.and(offset, !(width - 1));
        let end = floor(buffer_bytes);
        // Whether the chunks at all these offsets are whole. The offset of a masked row may be
        // anything, so adding to it could wrap.
        let are_whole = |emitter: &Emitter<'_>, offset: &dyn Fn(&Run) -> Index| {
            let furthest = self
                .runs
                .iter()
                .map(offset)
                .reduce(|a, b| emitter.max(a, b));
            let limit = emitter.saturating_sub(end, length.into());
            emitter.less(furthest.expect("a lane has a register"), limit)
        };
        // A masked row often lies beyond the buffer, and must not send its lane down the slow path.
        // Leaving such rows out takes registers, so it is done only if the plain test fails.
        let without_masked = |emitter: &Emitter<'_>| {
            let offset = |run: &Run| {
                let is_wanted = self.covers(emitter, Cover::Any, run, 0..length);
                emitter.select_index(is_wanted, run.offset, 0.into())
            };
            are_whole(emitter, &offset)
        };
        let is_fast = emitter.or_else(are_whole(emitter, &|run| run.offset), without_masked);
        let zero = emitter.word(0);
        let per_run = (length + width) / WORD;
        let starts: Vec<_> = self.runs.iter().map(|run| floor(run.offset)).collect();
        let load = |emitter: &Emitter<'_>, address| self.memory.load(emitter, address, width);
        let fetch = |emitter: &Emitter<'_>, chunk: &dyn Fn(&Emitter<'_>, Index) -> Vec<Value>| {
            let run = |(run, start): (&Run, &Index)| {
                let chunks = |emitter: &Emitter<'_>| {
                    (0..=length)
                        .step_by(width)
                        .flat_map(|first| chunk(emitter, start.plus(first)))
                        .collect()
                };
                let is_wanted = self.covers(emitter, Cover::Any, run, 0..length);
                emitter.choose(is_wanted, per_run, chunks, |_| vec![zero; per_run])
            };
            self.runs.iter().zip(&starts).flat_map(run).collect()
        };
        // Every load is issued before any is used.
        emitter.choose(
            is_fast,
            self.runs.len() * per_run,
            |emitter| fetch(emitter, &load),
            |emitter| {
                let last = self.load_last_chunk(emitter, end, buffer_bytes);
                fetch(emitter, &|emitter, address| {
                    let is_whole = emitter.less(address, end);
                    emitter.choose(
                        is_whole,
                        last.len(),
                        |it| load(it, address),
                        |_| last.clone(),
                    )
                })
            },
        )
    }

    /// For each run, a pointer to the bytes of it that are inside the view, and their number.
    pub(super) fn used_bytes(&self, emitter: &Emitter<'_>) -> Vec<[Value; 2]> {
        let byte = u8::__expand_as_type(emitter.scope);
        let used = |run: &Run| {
            let [first, end] = (self.inside_of(emitter, run))
                .map(|element| emitter.mul(element, self.size.into()));
            let any = self.covers(emitter, Cover::Any, run, 0..self.run_bytes());
            let count = emitter.select_index(any, emitter.saturating_sub(end, first), 0.into());
            let start = self.memory.address(emitter, emitter.add(run.offset, first));
            [
                self.memory.pointer(emitter, start, byte),
                emitter.as_word(count),
            ]
        };
        self.runs.iter().map(used).collect()
    }

    /// The first element of `run` that is inside the edges along it, and the end of those that are.
    pub(super) fn inside_of(&self, emitter: &Emitter<'_>, run: &Run) -> [Index; 2] {
        let (along, elements) = (self.axis.index(), Index::from(run.registers.len()));
        let position = self.placement.position(run.registers[0])[along];
        let within = |bound| emitter.min(emitter.saturating_sub(bound, position), elements);
        self.edges[along].map_or([0.into(), elements], |edge| {
            [edge.first, edge.end].map(within)
        })
    }

    /// The buffer may end within a chunk; this reads only what is there.
    fn load_last_chunk(&self, emitter: &Emitter<'_>, start: Index, end: Index) -> Vec<Value> {
        let unit = self.narrowest();
        let mut bytes = Vec::new();
        for first in (0..self.widest).step_by(unit) {
            let word = emitter.choose(
                emitter.less(start.plus(first + unit - 1), end),
                1,
                |emitter| self.memory.load(emitter, start.plus(first), unit),
                |emitter| vec![emitter.word(0)],
            );
            bytes.extend((0..unit).map(|number| words::byte(&word, number)));
        }
        words::pack(emitter.scope, &bytes)
    }

    /// A run that lies wholly outside is zero already; this clears the ends of one that is cut.
    fn zero_outside(&self, emitter: &Emitter<'_>, run: &Run, words: Vec<Value>) -> Vec<Value> {
        let (along, elements) = (self.axis.index(), run.registers.len());
        let position = self.placement.position(run.registers[0])[along];
        let ends = [position, position.plus(elements - 1)];
        let [any, whole] =
            [Cover::Any, Cover::All].map(|cover| covers(emitter, self.edges[along], cover, ends));
        let Some(edge) = self.edges[along].filter(|_| any != whole) else {
            return words;
        };
        let cut = |emitter: &Emitter<'_>| {
            let scope = emitter.scope;
            // The words with only the elements before `bound`.
            let before = |words: &[Value], bound| -> Vec<Value> {
                let left = emitter.saturating_sub(bound, position);
                let bits = emitter.as_word(emitter.mul(left, (8 * self.size).into()));
                let kept = |(&word, first): (&Value, u32)| {
                    keep_low_bits::expand(scope, word.into(), bits.into(), first).value(scope)
                };
                let firsts = (0..).step_by(8 * WORD);
                words.iter().zip(firsts).map(kept).collect()
            };
            let kept = before(&words, edge.end);
            if !edge.has_start() {
                return kept;
            }
            let without = |(&word, head)| emitter.binary(BitwiseXorOp::new, word, head);
            let heads = before(&kept, edge.first);
            kept.iter().zip(heads).map(without).collect()
        };
        emitter.choose(whole, words.len(), |_| words.clone(), cut)
    }

    /// The lane digit that counts runs lying end to end, if enough do.
    pub(super) fn neighbours(&self) -> Option<(Digit, usize)> {
        let wave_size = self.placement.distribution.workgroup().wave_size;
        self.placement
            .digits
            .iter()
            .copied()
            .find(|&(digit, distance)| {
                self.is_contiguous
                    && distance < wave_size
                    && digit.size >= FEWEST_NEIGHBOURS
                    && digit == Digit::along(self.axis, digit.size, self.runs[0].registers.len())
            })
    }

    pub(super) fn store_realigned(
        &self,
        emitter: &Emitter<'_>,
        stores: Condition,
        neighbours: (Digit, usize),
        bytes: &[Byte],
    ) {
        let (width, length) = (self.widest, self.run_bytes());
        let (lanes, distance) = (neighbours.0.size, neighbours.1);
        let wave_size = self.placement.distribution.workgroup().wave_size;
        let place = self.placement.value(emitter, neighbours);
        let lane = emitter.and(self.placement.thread, wave_size - 1);
        let first = emitter.and(lane, !((lanes - 1) * distance));
        let behind = emitter.rem(place.plus(lanes - 1), lanes);
        let previous = emitter.add(first, emitter.mul(behind, distance.into()));
        let [first, previous] = [first, previous].map(|lane| emitter.as_word(lane));
        let shuffle = |emitter: &Emitter<'_>, words: &[Value], lane: Value| -> Vec<Value> {
            let scope = emitter.scope;
            let word =
                |&word: &Value| plane_shuffle::expand::<u32>(scope, word.into(), lane.into());
            words.iter().map(|it| word(it).value(scope)).collect()
        };

        let packed = words::pack(emitter.scope, bytes);
        for (run, own) in self.runs.iter().zip(packed.chunks(length / WORD)) {
            // From the start of the run to the next chunk.
            let gap = emitter.and(emitter.sub(0.into(), run.offset), width - 1);
            let mut joined = shuffle(emitter, &own[(length - width) / WORD..], previous);
            joined.extend(own);
            let chunks = words::skip_bytes(emitter, &joined, gap, width, own.len());

            let position = self.placement.position(run.registers[0]);
            let across = self.axis.other().index();
            let line = [position[across]; 2];
            let wanted = emitter.both(
                emitter.both(stores, run.is_data),
                covers(emitter, self.edges[across], Cover::All, line),
            );
            let bytes = |elements| emitter.mul(elements, self.size.into());
            let row = Row {
                transfer: self,
                offset: run.offset,
                along: bytes(position[self.axis.index()]),
                edge: self.edges[self.axis.index()].map(|edge| edge.map(bytes)),
            };
            for (number, chunk) in chunks.chunks(width / WORD).enumerate() {
                let start = emitter.sub(gap.plus(number * width), width.into());
                let is_body = match self.share {
                    Some(share) => {
                        let begins = emitter.sub(row.offset, row.along);
                        share.has(emitter, begins, emitter.add(row.along, start))
                    }
                    None => emitter.less(0.into(), if number == 0 { place } else { 1.into() }),
                };
                emitter.when(emitter.both(wanted, is_body), |emitter| {
                    row.store_chunk(emitter, start, chunk);
                });
            }
            // Where tiles overlap, only the head of the whole row is left.
            let has_seam = self.share.map_or(Condition::Always, |it| it.is_first);
            emitter.when(has_seam, |emitter| {
                let head = self.share.map(|_| Edge::until(gap));
                let edge = Edge::intersection(emitter, row.edge, head);
                let seam = shuffle(emitter, &chunks[..width / WORD], first);
                emitter.when(wanted, |emitter| {
                    Row { edge, ..row }.store_seam(emitter, gap, (place, lanes), &seam);
                });
            });
        }
    }
}

/// The word that begins at bit `first` of a run, with all but the run's first `bits` cleared.
#[cube]
pub(super) fn keep_low_bits(word: u32, bits: u32, #[comptime] first: u32) -> u32 {
    // In two steps, since a shift by all 32 bits is undefined.
    let half = (clamp(bits, first, comptime!(first + 32)) - first) >> 1;
    word & !(0xffff_ffffu32 << half << half)
}

/// The memory around one run. Distances from the run's start are in bytes, and wrap if negative.
struct Row<'a> {
    transfer: &'a Transfer,
    offset: Index,
    /// Where the run starts in the tile's row, and which bytes of that row are inside the view.
    along: Index,
    edge: Option<Edge>,
}

impl Row<'_> {
    fn inside(&self, emitter: &Emitter<'_>, distance: Index) -> Condition {
        self.covers(emitter, Cover::All, [distance; 2])
    }

    /// Whether all or any of the bytes from one distance to another are inside the view.
    fn covers(&self, emitter: &Emitter<'_>, cover: Cover, [low, high]: [Index; 2]) -> Condition {
        let Some(edge) = self.edge else {
            return Condition::Always;
        };
        let [for_end, for_first] = cover.ends(low, high);
        let place = |distance| emitter.add(self.along, distance);
        let from_first = match edge.has_start() {
            true => emitter.less(edge.first, place(for_first).plus(1)),
            false => Condition::Always,
        };
        emitter.both(emitter.less(place(for_end), edge.end), from_first)
    }

    fn store(&self, emitter: &Emitter<'_>, distance: Index, width: usize, words: &[Value]) {
        self.transfer
            .memory
            .store(emitter, emitter.add(self.offset, distance), width, words);
    }

    fn store_chunk(&self, emitter: &Emitter<'_>, start: Index, chunk: &[Value]) {
        let (width, unit) = (self.transfer.widest, self.transfer.narrowest());
        let ends = [start, start.plus(width - 1)];
        let elements = |emitter: &Emitter<'_>| {
            if let Some(edge) = self.edge.filter(|it| !it.has_start()) {
                let count = emitter.sub(edge.end, emitter.add(self.along, start));
                let offset = emitter.add(self.offset, start);
                return (self.transfer).store_prefix(emitter, offset, chunk, count, width);
            }
            for first in (0..width).step_by(unit) {
                emitter.when(self.inside(emitter, start.plus(first)), |emitter| {
                    let bytes: Vec<_> = (first..first + unit)
                        .map(|n| words::byte(chunk, n))
                        .collect();
                    self.store(
                        emitter,
                        start.plus(first),
                        unit,
                        &words::pack(emitter.scope, &bytes),
                    );
                });
            }
        };
        emitter.branch(
            self.covers(emitter, Cover::All, ends),
            |emitter| self.store(emitter, start, width, chunk),
            |emitter| emitter.when(self.covers(emitter, Cover::Any, ends), elements),
        );
    }

    /// The seam holds the row's tail, and then its head of `gap` bytes.
    fn store_seam(
        &self,
        emitter: &Emitter<'_>,
        gap: Index,
        (place, lanes): (Index, usize),
        seam: &[Value],
    ) {
        let (width, unit) = (self.transfer.widest, self.transfer.narrowest());
        let length = self.transfer.run_bytes();
        for round in (0..width).step_by(lanes * unit) {
            let number = emitter.mul(place, unit.into()).plus(round);
            let from_row = emitter.rem(
                emitter.add(number, gap).plus(lanes * length - width),
                lanes * length,
            );
            let distance = emitter.sub(from_row, emitter.mul(place, length.into()));
            let wanted = emitter.both(
                emitter.less(number, width.into()),
                self.inside(emitter, distance),
            );
            emitter.when(wanted, |emitter| {
                self.store(
                    emitter,
                    distance,
                    unit,
                    &words::skip_bytes(emitter, seam, number, width, 1),
                );
            });
        }
    }
}
