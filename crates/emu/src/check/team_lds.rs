//! Tracks the latest accesses to each nibble of LDS, in a kernel with teams, barriers in LDS or
//! tensor copies.
//!
//! Two accesses race unless the second one's wave has [seen](Knowledge::has_seen) the first. The
//! result therefore does not depend on the order in which the teams run.

use std::ops::Range;

use super::{
    granules::{extend_first, join},
    nibbles::{Part, in_bytes},
    order::{Event, Knowledge, Order},
};
use crate::AccessKind::{self, Atomic, Read, Write};

/// The log2 of the nibbles in a page. Boxes and the operands of `wgmma` are mostly whole pages.
const PAGE_SHIFT: u32 = 11;

/// A cell for each granule, with granules as large as the accesses to this page allow. A cell holds
/// the latest write, then each wave's latest read since that write, and then any atomic accesses in
/// the same way.
#[derive(Clone)]
struct Page {
    shift: u32,
    events: Vec<Event>,
}

#[derive(PartialEq)]
pub(crate) enum Conflict {
    Unwritten,
    /// This earlier access is not ordered before the current one.
    Unordered(Event, AccessKind),
    /// No fence has followed this write.
    Unfenced(Event),
}

/// One access to LDS.
#[derive(Clone, Copy)]
pub(crate) struct Visit<'a> {
    pub event: Event,
    pub knows: &'a Knowledge,
    pub kind: AccessKind,
    /// The wave within the workgroup. It does not matter for a write.
    pub wave: usize,
    /// Whether `wgmma` or a tensor copy makes the access. An earlier ordinary write then needs a
    /// fence.
    pub needs_fence: bool,
}

impl<'a> Visit<'a> {
    #[inline(always)]
    pub fn by(order: &'a Order, thread: usize, kind: AccessKind, needs_fence: bool) -> Self {
        Visit {
            event: order.now(thread),
            knows: order.knowledge(thread),
            kind,
            wave: order.wave_of(thread),
            needs_fence,
        }
    }
}

pub(crate) struct TeamShadow {
    pages: Vec<Page>,
    waves: usize,
    /// The events in a cell.
    width: usize,
}

impl TeamShadow {
    pub fn new(bytes: usize, waves: usize, has_atomics: bool) -> Self {
        let width = 1 + waves * (1 + usize::from(has_atomics));
        let page = Page {
            shift: PAGE_SHIFT,
            events: vec![Event::default(); width],
        };
        TeamShadow {
            pages: vec![page; (2 * bytes).div_ceil(1 << PAGE_SHIFT)],
            waves,
            width,
        }
    }

    pub fn begin_workgroup(&mut self) {
        for page in &mut self.pages {
            page.shift = PAGE_SHIFT;
            page.events.truncate(self.width);
            page.events.fill(Event::default());
        }
    }

    /// Calls `visit` with the cells of exactly these nibbles.
    #[inline(always)]
    fn cover(&mut self, nibbles: Range<usize>, mut visit: impl FnMut(Range<usize>, &mut [Event])) {
        let mut start = nibbles.start;
        while start < nibbles.end {
            let number = start >> PAGE_SHIFT;
            let (page, first) = (&mut self.pages[number], number << PAGE_SHIFT);
            let end = nibbles.end.min(first + (1 << PAGE_SHIFT));
            if (start | end).trailing_zeros() < page.shift {
                page.split((start | end).trailing_zeros(), self.width);
            }
            while start < end {
                let cell = &mut page.events[((start - first) >> page.shift) * self.width..];
                visit(start..start + (1 << page.shift), &mut cell[..self.width]);
                start += 1 << page.shift;
            }
        }
    }

    fn cell(&self, nibble: usize) -> &[Event] {
        let page = &self.pages[nibble >> PAGE_SHIFT];
        &page.events[((nibble % (1 << PAGE_SHIFT)) >> page.shift) * self.width..][..self.width]
    }

    /// Records an access, and returns the first range of its bytes that has a fault.
    #[inline(always)]
    pub fn access(
        &mut self,
        order: &Order,
        (bytes, part): (Range<usize>, Part),
        visit: Visit<'_>,
    ) -> Option<(Range<usize>, Conflict)> {
        let (waves, mut found) = (self.waves, None);
        self.cover(
            part.of(bytes),
            #[inline(always)]
            |granule, cell| {
                if let Some(conflict) = conflict(order, cell, waves, visit) {
                    extend_first(&mut found, granule, conflict);
                }
                let slot = match visit.kind {
                    Read => 1 + visit.wave,
                    Atomic => 1 + waves + visit.wave,
                    Write => {
                        cell.fill(Event::default());
                        0
                    }
                };
                cell[slot] = visit.event;
            },
        );
        in_bytes(found)
    }

    /// Marks `bytes` as unwritten.
    pub fn unwrite(&mut self, bytes: Range<usize>) {
        self.cover(Part::Whole.of(bytes), |_, cell| cell.fill(Event::default()));
    }

    /// The ranges within `bytes` that were not read after their last write, each with a write.
    pub fn unread(&self, bytes: Range<usize>) -> Vec<(Range<usize>, Event)> {
        let mut stretches = Vec::new();
        let is_unread = |nibble| {
            let cell = self.cell(nibble);
            cell[0].exists() && !cell[1..].iter().any(|it| it.exists())
        };
        for byte in bytes {
            if Part::Whole.of(byte..byte + 1).all(is_unread) {
                join(&mut stretches, byte..byte + 1);
            }
        }
        let with_write = |bytes: Range<usize>| (bytes.clone(), self.cell(2 * bytes.start)[0]);
        stretches.into_iter().map(with_write).collect()
    }
}

impl Page {
    #[cold]
    fn split(&mut self, shift: u32, width: usize) {
        let parts = 1 << (self.shift - shift);
        let cells = self.events.chunks(width);
        self.events = Vec::from_iter(cells.flat_map(|cell| cell.repeat(parts)));
        self.shift = shift;
    }
}

#[inline(always)]
fn conflict(order: &Order, cell: &[Event], waves: usize, visit: Visit<'_>) -> Option<Conflict> {
    let (write, (reads, atomics)) = (cell[0], cell[1..].split_at(waves));
    let unseen = |events: &[Event], kind: AccessKind| {
        let rivals = if kind == visit.kind && kind != Write {
            &[]
        } else {
            events
        };
        let event = rivals.iter().find(|&&it| !visit.knows.has_seen(it))?;
        Some(Conflict::Unordered(*event, kind))
    };
    let race = unseen(reads, Read)
        .or_else(|| unseen(atomics, Atomic))
        .or_else(|| unseen(&[write], Write));
    if race.is_some() {
        return race;
    }
    if visit.kind == Read && !write.exists() && !atomics.iter().any(|it| it.exists()) {
        return Some(Conflict::Unwritten);
    }
    if !visit.needs_fence {
        return None;
    }
    let mut writes = atomics.iter().copied().chain([write]);
    let unfenced = writes.find(|&it| !order.is_copy(it) && !visit.knows.has_fenced(it));
    unfenced.map(Conflict::Unfenced)
}
