//! Operations across the lanes of a wave.

use std::{mem::take, ops::Range};

use super::workgroup::Workgroup;
use crate::{
    Fault,
    hardware::WaveBody,
    lanes::{JUNK, Reg, Row, get, set},
    moves::{MAX_LANES, Sources, ZERO},
    program::{Combine, MAX_THREADS, Shuffle, WaveAction},
};

/// A value for each lane that is present and active.
type Values = [Option<u64>; MAX_LANES];

fn merge(combine: Combine, a: Option<u64>, b: Option<u64>) -> Option<u64> {
    a.zip(b).map(|(a, b)| combine(a, b)).or(a).or(b)
}

/// Pairs neighbours first, as CubeCL's butterfly does, so that floats round alike.
fn reduce(combine: Combine, mut values: Values) -> Option<u64> {
    for level in (0..MAX_LANES.ilog2()).rev() {
        for lane in 0..1 << level {
            values[lane] = merge(combine, values[2 * lane], values[2 * lane + 1]);
        }
    }
    values[0]
}

/// Doubles the distance at each step, as CubeCL does.
fn inclusive_scan(combine: Combine, mut values: Values) -> Values {
    for distance in (0..MAX_LANES.ilog2()).map(|level| 1 << level) {
        for lane in (distance..MAX_LANES).rev() {
            values[lane] = merge(combine, values[lane], values[lane - distance]);
        }
    }
    values
}

impl Workgroup<'_> {
    /// The threads of each wave that has an active lane, and the first such lane.
    pub(super) fn active_waves(&self) -> Vec<(Range<usize>, usize)> {
        let (threads, wave_size) = (self.masks.words().len(), self.grid.settings.wave_size);
        let wave_of = |thread: usize| {
            let first = thread - thread % wave_size;
            (first..threads.min(first + wave_size), thread - first)
        };
        self.masks.leaders(wave_size).map(wave_of).collect()
    }

    #[inline(never)]
    pub(super) fn across_lanes(&mut self, action: &WaveAction, ins: &[Reg], outs: &[Reg]) {
        for (wave, leader) in self.active_waves() {
            let (first, mask) = (wave.start, &self.masks.words()[wave.clone()]);
            let values = || -> Values {
                std::array::from_fn(|lane| {
                    let is_active = mask.get(lane).is_some_and(|&word| word != 0);
                    is_active.then(|| get(&self.rows, ins, first + lane))
                })
            };
            match *action {
                WaveAction::Hardware(ref function) => {
                    self.hardware(function, wave, leader, ins, outs)
                }
                WaveAction::Reduce(combine) => {
                    let total = reduce(combine, values()).unwrap_or_default();
                    wave.for_each(|thread| set(&mut self.rows, outs, thread, total));
                }
                WaveAction::Scan {
                    combine,
                    first: start,
                } => {
                    let mut sums = inclusive_scan(combine, values());
                    if start.is_some() {
                        sums.rotate_right(1);
                        sums[0] = None;
                    }
                    for (thread, sum) in wave.zip(sums) {
                        set(
                            &mut self.rows,
                            outs,
                            thread,
                            sum.or(start).unwrap_or_default(),
                        );
                    }
                }
                WaveAction::Ballot => {
                    let votes = values().map(|vote| u64::from(vote.is_some_and(|vote| vote != 0)));
                    let bits = votes.iter().rev().fold(0, |bits, vote| bits << 1 | vote);
                    for (&reg, word) in outs.iter().zip([bits as u32, (bits >> 32) as u32, 0, 0]) {
                        self.rows[reg][wave.clone()].fill(word);
                    }
                }
                WaveAction::Elect => {
                    self.rows[outs[0]][wave].fill(0);
                    self.rows[outs[0]][first + leader] = 1;
                }
            }
        }
    }

    /// Whether `reader` may take a value from a lane of `wave`. If not, the checker reports a
    /// fault.
    #[inline]
    fn can_read_lane(&mut self, wave: &Range<usize>, reader: usize, source_lane: usize) -> bool {
        let is_present = source_lane < wave.len();
        let is_active = is_present && self.masks.words()[wave.start + source_lane] != 0;
        if !is_active && self.grid.settings.checker {
            let thread = self.thread(reader);
            self.outcome.findings.push(match is_present {
                true => Fault::ShuffleFromInactiveLane {
                    thread,
                    source_lane,
                },
                false => Fault::ShuffleFromAbsentLane {
                    thread,
                    source_lane,
                },
            });
        }
        is_active
    }

    #[inline(never)]
    pub(super) fn shuffle(&mut self, kind: Shuffle, ins: &[Reg], outs: &[Reg]) {
        let (threads, wave_size) = (self.grid.program.threads(), self.grid.settings.wave_size);
        let source_lane = |thread: usize, selector: u32| {
            let (lane, selector) = (thread & (wave_size - 1), selector as usize);
            match kind {
                Shuffle::Index => selector,
                Shuffle::Xor => lane ^ selector,
                Shuffle::Up => lane.wrapping_sub(selector),
                Shuffle::Down => lane + selector,
            }
        };
        // Scans shift past the edge of the wave and discard what they get, so that is no fault.
        let is_excused = |lane| lane >= wave_size && matches!(kind, Shuffle::Up | Shuffle::Down);

        // Each thread's source, or no thread at all.
        let mut sources = [u16::MAX; MAX_THREADS];
        let (mask, mut is_faulty) = (self.masks.words(), false);
        let readers = sources.iter_mut().zip(mask.iter().zip(&self.rows[ins[0]]));
        for (thread, (source, (&active, &selector))) in readers.enumerate() {
            let lane = source_lane(thread, selector);
            let from = thread & !(wave_size - 1) | lane;
            if lane < wave_size && mask.get(from).is_some_and(|&word| word != 0) {
                *source = from as u16;
            } else {
                is_faulty |= active != 0 && !is_excused(lane);
            }
        }
        if is_faulty {
            for thread in Vec::from_iter(self.masks.active()) {
                let lane = source_lane(thread, self.rows[ins[0]][thread]);
                let first = thread - thread % wave_size;
                if !is_excused(lane) {
                    self.can_read_lane(&(first..threads.min(first + wave_size)), thread, lane);
                }
            }
        }
        for (&from, &to) in ins[1..].iter().zip(outs) {
            let mut row = take(&mut self.rows[to]);
            let values = &self.rows[from][..];
            for (word, &source) in row.iter_mut().zip(&sources) {
                *word = *values.get(usize::from(source)).unwrap_or(&JUNK);
            }
            self.rows[to] = row;
        }
    }

    /// One of AMD's cross-lane moves. On the hardware, a lane cannot read a word from an inactive
    /// lane.
    #[inline(never)]
    pub(super) fn move_lanes(&mut self, sources: &Sources, ins: &[Reg], out: Reg) {
        let (threads, wave_size) = (self.masks.words().len(), self.grid.settings.wave_size);
        let (mut row, mut words) = (take(&mut self.rows[out]), [0; 1 << u8::BITS]);
        for first in (0..threads).step_by(wave_size) {
            let wave = first..threads.min(first + wave_size);
            for (&reg, words) in ins.iter().zip(words.chunks_mut(MAX_LANES)) {
                words[..wave.len()].copy_from_slice(&self.rows[reg][wave.clone()]);
            }
            for (word, &source) in row[wave.clone()].iter_mut().zip(sources) {
                *word = words[usize::from(source)];
            }
            let mask = self.masks.words()[wave.clone()].iter();
            if wave.len() == wave_size && mask.fold(u32::MAX, |all, word| all & word) != 0 {
                continue;
            }
            for (thread, &source) in wave.clone().zip(sources) {
                let reads = source != ZERO && self.masks.is_active(thread);
                if reads && !self.can_read_lane(&wave, thread, usize::from(source) % MAX_LANES) {
                    row[thread] = JUNK;
                }
            }
        }
        self.rows[out] = row;
    }

    /// A whole-wave instruction reads every lane, as a shuffle from each would.
    pub(super) fn hardware(
        &mut self,
        function: &WaveBody<'_>,
        wave: Range<usize>,
        leader: usize,
        ins: &[Reg],
        outs: &[Reg],
    ) {
        let mut lanes = 0..self.grid.settings.wave_size;
        let is_whole = lanes.all(|lane| self.can_read_lane(&wave, wave.start + leader, lane));
        let mut results: Vec<Row> = outs.iter().map(|&reg| take(&mut self.rows[reg])).collect();
        let mut shares: Vec<_> = results
            .iter_mut()
            .map(|row| &mut row[wave.clone()])
            .collect();
        if is_whole {
            let operands: Vec<_> = ins
                .iter()
                .map(|&reg| &self.rows[reg][wave.clone()])
                .collect();
            function(&operands, &mut shares);
        } else {
            shares.iter_mut().for_each(|share| share.fill(JUNK));
        }
        for (&reg, row) in outs.iter().zip(results) {
            self.rows[reg] = row;
        }
    }
}
