//! The checks of LDS in a kernel with teams, barriers in LDS or tensor copies.

use std::{mem::take, ops::Range};

use super::{memory::Place, relative, workgroup::Workgroup};
use crate::{
    Access,
    AccessKind::{self, Read, Write},
    Fault, Memory, Thread,
    check::{Conflict, Event, Knowledge, Part, Reading, Unfinished, Visit},
};

/// The kind of operation that makes an access to LDS.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Maker {
    Thread,
    Product,
    TensorCopy,
}

impl Workgroup<'_> {
    /// Keeps a fault that only the checker looks for.
    pub(super) fn report(&mut self, fault: Fault) {
        if self.grid.settings.checker {
            self.outcome.findings.push(fault);
        }
    }

    /// The thread of an event, in any workgroup of the cluster.
    pub(super) fn doer(&self, event: Event) -> Thread {
        let (thread, threads) = (usize::from(event.thread), self.grid.program.threads());
        let first = self.index - self.order.rank as u64;
        (self.grid).thread(first + (thread / threads) as u64, thread % threads)
    }

    /// The allocation that some bytes of LDS lie in, and where they lie in it.
    fn allocation_of(&self, bytes: Range<usize>) -> (Memory, Range<u64>) {
        let mut regions = self.grid.program.regions.iter();
        let region = regions.find(|it| it.lds.contains(&bytes.start));
        let region = region.expect("the access is in bounds");
        (region.memory.clone(), relative(bytes, region.lds.start))
    }

    /// Checks an access of `bytes` at each of the places.
    #[inline(never)]
    pub(super) fn check_team_lds(
        &mut self,
        bytes: usize,
        part: Part,
        kind: AccessKind,
        maker: Maker,
    ) {
        let Some(shadow) = &mut self.team_shadow else {
            return;
        };
        let mut found = Vec::new();
        for &Place { thread, offset, .. } in &self.places {
            let visit = Visit::by(&self.order, thread, kind, maker != Maker::Thread);
            if let Some(conflict) =
                shadow.access(&self.order, (offset..offset + bytes, part), visit)
            {
                found.push((conflict, thread));
            }
        }
        for (conflict, thread) in found {
            self.report(self.describe(conflict, self.access(thread, kind), maker));
        }
    }

    #[cold]
    fn describe(
        &self,
        (bytes, conflict): (Range<usize>, Conflict),
        second: Access,
        maker: Maker,
    ) -> Fault {
        let ((memory, bytes), thread) = (self.allocation_of(bytes), second.thread);
        let first = |event, kind| Access {
            thread: self.doer(event),
            kind,
        };
        match conflict {
            Conflict::Unwritten => Fault::UnwrittenLds {
                memory,
                bytes,
                thread,
            },
            Conflict::Unordered(event, kind)
                if (maker, second.kind) == (Maker::TensorCopy, Write) =>
            {
                Fault::EarlyRefill {
                    memory,
                    bytes,
                    copier: thread,
                    access: first(event, kind),
                }
            }
            Conflict::Unordered(copy, _) if self.order.is_copy(copy) => Fault::CopyNotAwaited {
                memory,
                bytes,
                access: second,
                copier: self.doer(copy),
                barrier: self.barrier_of(copy),
            },
            Conflict::Unordered(event, kind) => Fault::LdsRace {
                memory,
                bytes,
                first: first(event, kind),
                second,
            },
            Conflict::Unfenced(write) if maker == Maker::Product => Fault::UnfencedProduct {
                memory,
                bytes,
                writer: self.doer(write),
                reader: thread,
            },
            Conflict::Unfenced(write) => Fault::UnfencedCopy {
                memory,
                bytes,
                writer: self.doer(write),
                copier: thread,
            },
        }
    }

    /// Checks a tensor copy's write. `knows` is the vector clock of the issuing thread. Returns
    /// whether the write has no fault.
    pub(super) fn check_refill(
        &mut self,
        place: Place,
        bytes: usize,
        event: Event,
        knows: &Knowledge,
    ) -> bool {
        let (Some(shadow), Some(in_flight)) = (&mut self.team_shadow, &self.async_shadow) else {
            return true;
        };
        let visit = Visit {
            event,
            knows,
            kind: Write,
            wave: 0,
            needs_fence: true,
        };
        let bytes = place.offset..place.offset + bytes;
        let unfinished = in_flight.user_of(bytes.clone()).map(|(bytes, user)| {
            let (thread, kind) = match user {
                Unfinished::Product(thread) | Unfinished::Store(thread) => (thread, Read),
                Unfinished::Copy(thread) => (thread, Write),
            };
            (bytes, Conflict::Unordered(self.order.now(thread), kind))
        });
        let Some(conflict) = unfinished.or(shadow.access(&self.order, (bytes, Part::Whole), visit))
        else {
            return true;
        };
        let (thread, kind) = (self.doer(event), Write);
        self.report(self.describe(conflict, Access { thread, kind }, Maker::TensorCopy));
        false
    }

    /// Checks that a tensor copy may start to read `bytes` of LDS.
    pub(super) fn check_stored_box(&mut self, place: Place, bytes: usize) {
        self.places = vec![place];
        self.check_team_lds(bytes, Part::Whole, Read, Maker::TensorCopy);
        if let Some(shadow) = &mut self.async_shadow {
            let (thread, bytes) = (place.thread, place.offset..place.offset + bytes);
            shadow.stores.push(Reading { thread, bytes });
        }
    }

    pub(super) fn finish_stores(&mut self) {
        if let Some(shadow) = &mut self.async_shadow {
            let ended = (shadow.stores).extract_if(.., |it| self.masks.is_active(it.thread));
            let ended = ended.collect();
            self.end_readings(ended);
        }
    }

    /// Reports what may still use the workgroup's LDS when its last wave has ended.
    pub(super) fn check_end_of_teams(&mut self) {
        let mut knows = Knowledge::default();
        let waves = (0..self.grid.program.threads()).step_by(self.grid.settings.wave_size);
        self.order.pool(waves, &mut knows);
        self.check_barriers_at_end(&knows);
        let stores = self.async_shadow.as_mut().map(|it| take(&mut it.stores));
        for Reading { thread, bytes } in stores.into_iter().flatten() {
            let (memory, bytes) = self.allocation_of(bytes);
            self.report(Fault::EndDuringStore {
                memory,
                bytes,
                storer: self.thread(thread),
            });
        }
    }
}
