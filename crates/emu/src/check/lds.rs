//! Tracks which waves accessed each nibble of a workgroup's LDS since the last barrier.
//!
//! Two accesses race if no barrier lies between them, whichever came first. The result therefore
//! does not depend on the order in which the waves run.

use std::ops::Range;

use super::{
    granules::{Granules, extend_first},
    nibbles::{Part, in_bytes, whole_bytes},
};
use crate::{
    AccessKind::{self, Atomic, Read, Write},
    program::MAX_THREADS,
};

/// One access, with its phase in the high bits and its thread in the low bits. The phase is one
/// more than the number of earlier barriers. 0 means no access.
type Stamp = u32;
const THREADS: Stamp = MAX_THREADS as Stamp;

/// The latest access of one kind, and the latest by another wave or in another phase. Two are
/// enough: if two waves made an access in this phase, any wave differs from at least one of them.
type Touch = [Stamp; 2];

/// A touch for each [`AccessKind`].
type Cell = [Touch; 3];

/// The kinds of access that `kind` races with.
#[inline(always)]
fn rivals(kind: AccessKind) -> &'static [AccessKind] {
    match kind {
        Read => &[Write, Atomic],
        Write => &[Write, Read, Atomic],
        Atomic => &[Write, Read],
    }
}

/// An atomic access counts as a write, so it may be the first access to its bytes.
#[inline(always)]
fn is_unwritten(cell: &Cell) -> bool {
    cell[Write as usize][0] | cell[Atomic as usize][0] == 0
}

fn is_unread(cell: &Cell) -> bool {
    let phase = |kind: AccessKind| cell[kind as usize][0] / THREADS;
    phase(Write) > phase(Read).max(phase(Atomic))
}

#[derive(PartialEq)]
pub(crate) enum LdsFault {
    Race { thread: usize, kind: AccessKind },
    Unwritten,
}

pub(crate) struct LdsShadow {
    cells: Granules<Cell>,
    /// The stamp of thread 0 in this phase.
    now: Stamp,
    wave_size: Stamp,
}

impl LdsShadow {
    pub fn new(bytes: usize, wave_size: usize) -> Self {
        LdsShadow {
            cells: Granules::new(2 * bytes),
            now: THREADS,
            wave_size: wave_size as Stamp,
        }
    }

    pub fn begin_workgroup(&mut self) {
        self.cells.reset();
        self.now = THREADS;
    }

    pub fn barrier(&mut self) {
        self.now = self
            .now
            .checked_add(THREADS)
            .unwrap_or_else(|| self.renumber());
    }

    /// Merges all past phases into two, which keeps as much of their order as the checks still
    /// need.
    #[cold]
    fn renumber(&mut self) -> Stamp {
        for cell in self.cells.all() {
            let unread = is_unread(cell);
            for stamp in cell
                .as_flattened_mut()
                .iter_mut()
                .filter(|stamp| **stamp != 0)
            {
                *stamp = THREADS + *stamp % THREADS;
            }
            cell[Write as usize][0] += if unread { THREADS } else { 0 };
        }
        3 * THREADS
    }

    /// Records an access, and returns the first range of its bytes that has a fault.
    #[inline(always)]
    pub fn access(
        &mut self,
        (bytes, part): (Range<usize>, Part),
        thread: usize,
        kind: AccessKind,
    ) -> Option<(Range<usize>, LdsFault)> {
        let (me, wave_size) = (self.now + thread as Stamp, self.wave_size);
        let races = move |other: Stamp| (other ^ me).wrapping_sub(wave_size) < THREADS - wave_size;
        let nibbles = part.of(bytes);
        let (cells, granule) = self.cells.cover(&nibbles);
        let mut found = None;
        for (index, cell) in cells.iter_mut().enumerate() {
            let mut is_faulty = kind == Read && is_unwritten(cell);
            for &rival in rivals(kind) {
                let [latest, other] = cell[rival as usize];
                is_faulty |= races(latest) | races(other);
            }
            if is_faulty {
                let start = nibbles.start + index * granule;
                extend_first(
                    &mut found,
                    start..start + granule,
                    describe(cell, kind, races),
                );
            }
            let [latest, other] = cell[kind as usize];
            cell[kind as usize] = [
                me,
                if latest ^ me < wave_size {
                    other
                } else {
                    latest
                },
            ];
        }
        in_bytes(found)
    }

    /// Marks `bytes` as unwritten.
    pub fn unwrite(&mut self, bytes: Range<usize>) {
        for cell in self.cells.cover(&Part::Whole.of(bytes)).0 {
            (cell[Write as usize], cell[Atomic as usize]) = Default::default();
        }
    }

    /// The ranges within `bytes` that were not read after their last write, each with a thread that
    /// wrote it.
    pub fn unread(&self, bytes: Range<usize>) -> impl Iterator<Item = (Range<usize>, usize)> {
        let stretches = self.cells.stretches(Part::Whole.of(bytes), is_unread);
        let stretches = stretches.into_iter().map(whole_bytes);
        stretches.filter(|it| !it.is_empty()).map(|stretch| {
            let writer = self.cells.at(2 * stretch.start)[Write as usize][0] % THREADS;
            (stretch, writer as usize)
        })
    }
}

#[cold]
fn describe(cell: &Cell, kind: AccessKind, races: impl Fn(Stamp) -> bool) -> LdsFault {
    let race = rivals(kind).iter().find_map(|&kind| {
        let stamp = cell[kind as usize]
            .into_iter()
            .find(|&stamp| races(stamp))?;
        let thread = (stamp % THREADS) as usize;
        Some(LdsFault::Race { thread, kind })
    });
    race.unwrap_or(LdsFault::Unwritten)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_past_survives_more_barriers_than_a_stamp_can_count() {
        let mut shadow = LdsShadow::new(48, 32);
        assert!(shadow.access((0..32, Part::Whole), 5, Write).is_none());
        shadow.barrier();
        assert!(shadow.access((0..16, Part::Whole), 40, Read).is_none());
        for _ in 0..Stamp::MAX / THREADS {
            shadow.barrier();
        }
        assert!(shadow.unread(0..48).eq([(16..32, 5)]));
        assert!(
            shadow.access((0..48, Part::Whole), 70, Read) == Some((32..48, LdsFault::Unwritten))
        );
        let race = LdsFault::Race {
            thread: 70,
            kind: Read,
        };
        assert!(shadow.access((0..32, Part::Whole), 0, Write) == Some((0..32, race)));
    }
}
