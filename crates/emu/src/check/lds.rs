//! Which waves touched each byte of a workgroup's LDS since the last barrier.
//!
//! Two accesses race if no barrier lies between them, whichever came first, so what is found does
//! not depend on the order in which waves run.

use std::ops::Range;

use super::granules::{Granules, extend_first};
use crate::AccessKind::{self, Atomic, Read, Write};

/// The latest accesses of one kind.
#[derive(Clone, Copy, Default)]
struct Touch {
    /// One more than the barriers before them, or 0 for never.
    phase: u32,
    /// Threads of two different waves, if there were two. Any wave then differs from one of them.
    threads: [u16; 2],
}

/// A touch for each [`AccessKind`].
type Cell = [Touch; 3];

#[derive(PartialEq)]
pub(crate) enum LdsFault {
    Race { thread: usize, kind: AccessKind },
    Unwritten,
}

pub(crate) struct LdsShadow {
    cells: Granules<Cell>,
    phase: u32,
    wave_size: u16,
}

impl LdsShadow {
    pub fn new(bytes: usize, wave_size: usize) -> Self {
        LdsShadow {
            cells: Granules::new(bytes),
            phase: 1,
            wave_size: wave_size as u16,
        }
    }

    pub fn begin_workgroup(&mut self) {
        self.cells.clear();
        self.phase = 1;
    }

    pub fn barrier(&mut self) {
        self.phase = self.phase.wrapping_add(1).max(1);
    }

    /// Notes an access. An atomic one counts as a write for later reads, and may be the first.
    #[inline]
    pub fn access(
        &mut self,
        bytes: Range<usize>,
        thread: usize,
        kind: AccessKind,
    ) -> Option<(Range<usize>, LdsFault)> {
        let (phase, thread, wave_size) = (self.phase, thread as u16, self.wave_size);
        let in_other_wave = |other: u16| other ^ thread >= wave_size;
        let rivals: &[AccessKind] = match kind {
            Read => &[Write, Atomic],
            Write => &[Write, Read, Atomic],
            Atomic => &[Write, Read],
        };
        let (cells, granule) = self.cells.cover(&bytes);
        let mut found = None;
        for (index, cell) in cells.iter_mut().enumerate() {
            let race = rivals.iter().find_map(|&kind| {
                let touch = Some(cell[kind as usize]).filter(|touch| touch.phase == phase)?;
                let thread = touch
                    .threads
                    .into_iter()
                    .find(|&other| in_other_wave(other))?
                    .into();
                Some(LdsFault::Race { thread, kind })
            });
            let unwritten =
                || kind == Read && cell[Write as usize].phase | cell[Atomic as usize].phase == 0;
            if let Some(fault) = race.or_else(|| unwritten().then_some(LdsFault::Unwritten)) {
                let start = bytes.start + index * granule;
                extend_first(&mut found, start..start + granule, fault);
            }
            let touch = &mut cell[kind as usize];
            if touch.phase != phase {
                *touch = Touch {
                    phase,
                    threads: [thread; 2],
                };
            } else if in_other_wave(touch.threads[0]) {
                touch.threads[1] = thread;
            }
        }
        found
    }

    /// The stretches of `bytes` that were not read after their last write, each with a writer.
    pub fn unread(&self, bytes: Range<usize>) -> impl Iterator<Item = (Range<usize>, usize)> {
        let is_unread = |cell: &Cell| {
            cell[Write as usize].phase > cell[Read as usize].phase.max(cell[Atomic as usize].phase)
        };
        self.cells
            .stretches(bytes, is_unread)
            .into_iter()
            .map(|stretch| {
                let writer = self.cells.at(stretch.start)[Write as usize].threads[0];
                (stretch, writer.into())
            })
    }
}
