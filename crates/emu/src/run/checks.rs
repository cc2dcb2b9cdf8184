//! Records a workgroup's accesses in the shadow memories, and turns the conflicts into faults.

use super::{memory::Place, relative, team_checks::Maker, workgroup::Workgroup};
use crate::{
    Access, AccessKind, Fault,
    check::{Claimer, LdsFault, Owners, Part, Reading, Recorder, Unfinished, Visit},
    lanes::{Reg, get},
    program::POINTER_ROWS,
};

impl Workgroup<'_> {
    #[inline(never)]
    pub(super) fn check_lds(&mut self, bytes: usize, part: Part, kind: AccessKind) {
        // With a constant kind, each loop tests only the kinds of access that can race with it.
        match kind {
            _ if self.team_shadow.is_some() => {
                self.check_team_lds(bytes, part, kind, Maker::Thread)
            }
            AccessKind::Read => self.check_lds_as(bytes, part, AccessKind::Read),
            AccessKind::Write => self.check_lds_as(bytes, part, AccessKind::Write),
            AccessKind::Atomic => self.check_lds_as(bytes, part, AccessKind::Atomic),
        }
        if kind != AccessKind::Read {
            self.check_unfinished(bytes);
        }
    }

    #[inline(always)]
    fn check_lds_as(&mut self, bytes: usize, part: Part, kind: AccessKind) {
        let Some(shadow) = &mut self.lds_shadow else {
            return;
        };
        let who = |thread| self.grid.thread(self.index, thread);
        for place in &self.places {
            let touched = place.offset..place.offset + bytes;
            let Some((bytes, fault)) = shadow.access((touched, part), place.thread, kind) else {
                continue;
            };
            let region = &self.grid.program.regions[place.region];
            let copier = (self.async_shadow.as_ref()).and_then(|it| it.copier_of(bytes.start));
            let (memory, bytes) = (region.memory.clone(), relative(bytes, region.lds.start));
            let thread = who(place.thread);
            self.outcome.findings.push(match fault {
                LdsFault::Unwritten if let Some(copier) = copier => Fault::ReadDuringCopy {
                    memory,
                    bytes,
                    reader: thread,
                    copier: who(copier),
                },
                LdsFault::Unwritten => Fault::UnwrittenLds {
                    memory,
                    bytes,
                    thread,
                },
                LdsFault::Race {
                    thread: rival,
                    kind: rival_kind,
                } => Fault::LdsRace {
                    memory,
                    bytes,
                    first: Access {
                        thread: who(rival),
                        kind: rival_kind,
                    },
                    second: Access { thread, kind },
                },
            });
        }
    }

    #[inline(never)]
    fn check_stores(&mut self, bytes: usize, part: Part) {
        let (grid, threads) = (self.grid, self.grid.program.threads() as u32);
        let mut claimer = Claimer::default();
        for place in &self.places {
            let buffer = &grid.buffers[place.region];
            let me = self.index as u32 * threads + place.thread as u32;
            let start = buffer.origin + place.offset;
            let clash = claimer.claim(
                &self.global.owners[buffer.first_alias],
                (start..start + bytes, part),
                me,
            );
            if let Some((bytes, owner)) = clash
                && !grid.program.allows_overlapping_stores
            {
                self.outcome.findings.push(Fault::OverlappingStores {
                    memory: grid.program.regions[place.region].memory.clone(),
                    bytes: relative(bytes, buffer.origin),
                    first: grid.launch_thread(owner.min(me)),
                    second: grid.launch_thread(owner.max(me)),
                });
            }
        }
    }

    /// Checks writes to LDS against the copies and products that are in flight.
    fn check_unfinished(&mut self, bytes: usize) {
        let Some(shadow) = &mut self.async_shadow else {
            return;
        };
        let who = |thread| self.grid.thread(self.index, thread);
        for place in &self.places {
            let written = place.offset..place.offset + bytes;
            if self.lds_shadow.is_some() {
                shadow.write(written.clone(), place.thread);
            }
            let Some((bytes, unfinished)) = shadow.user_of(written) else {
                continue;
            };
            let region = &self.grid.program.regions[place.region];
            let (memory, bytes) = (region.memory.clone(), relative(bytes, region.lds.start));
            let writer = who(place.thread);
            self.outcome.findings.push(match unfinished {
                Unfinished::Product(reader) => Fault::WriteDuringProduct {
                    memory,
                    bytes,
                    writer,
                    reader: who(reader),
                },
                Unfinished::Store(storer) => Fault::WriteDuringStore {
                    memory,
                    bytes,
                    writer,
                    storer: who(storer),
                },
                Unfinished::Copy(copier) => Fault::WriteDuringCopy {
                    memory,
                    bytes,
                    writer,
                    copier: who(copier),
                },
            });
        }
    }

    /// Checks that a product may start to read `bytes` at each of the places.
    pub(super) fn check_operand(&mut self, bytes: usize) {
        self.check_lds_as(bytes, Part::Whole, AccessKind::Read);
        self.check_team_lds(bytes, Part::Whole, AccessKind::Read, Maker::Product);
        let Some(shadow) = &mut self.async_shadow else {
            return;
        };
        for &Place {
            thread,
            region,
            offset,
        } in &self.places
        {
            let (region, bytes) = (&self.grid.program.regions[region], offset..offset + bytes);
            shadow.products.push(Reading {
                thread,
                bytes: bytes.clone(),
            });
            if self.lds_shadow.is_some()
                && let Some((bytes, writer)) = shadow.unfenced(bytes)
            {
                self.outcome.findings.push(Fault::UnfencedProduct {
                    memory: region.memory.clone(),
                    bytes: relative(bytes, region.lds.start),
                    writer: self.grid.thread(self.index, writer),
                    reader: self.grid.thread(self.index, thread),
                });
            }
        }
    }

    pub(super) fn finish_products(&mut self) {
        if let Some(shadow) = &mut self.async_shadow {
            let ended = (shadow.products).extract_if(.., |it| self.masks.is_active(it.thread));
            let ended = ended.collect();
            self.end_readings(ended);
        }
    }

    /// These reads lasted until now, so a later write by another wave still needs a barrier. Any
    /// earlier write has already been reported.
    pub(super) fn end_readings(&mut self, ended: Vec<Reading>) {
        for Reading { thread, bytes } in ended {
            if let Some(shadow) = &mut self.lds_shadow {
                shadow.access((bytes, Part::Whole), thread, AccessKind::Read);
            } else if let Some(shadow) = &mut self.team_shadow {
                let visit = Visit::by(&self.order, thread, AccessKind::Read, false);
                shadow.access(&self.order, (bytes, Part::Whole), visit);
            }
        }
    }

    pub(super) fn fence_lds(&mut self) {
        if self.grid.program.has_teams {
            let leaders = self.masks.leaders(self.grid.settings.wave_size);
            leaders.for_each(|thread| self.order.fence(thread));
        } else if let Some(shadow) = &mut self.async_shadow {
            shadow.fence(self.masks.active());
        }
    }

    /// A `prefix` holds how many bytes of its access each thread touches.
    pub(super) fn check_global(
        &mut self,
        bytes: usize,
        part: Part,
        prefix: Option<Reg>,
        kind: AccessKind,
    ) {
        match kind {
            AccessKind::Write => self.check_stores(bytes, part),
            AccessKind::Atomic => self.clock.atomic(),
            AccessKind::Read => {}
        }
        let history = |place: &Place| {
            let allocation = self.grid.buffers[place.region].first_alias;
            self.global.histories[allocation].as_ref()
        };
        if self.global.histories.iter().all(Option::is_none) {
            return;
        }
        let mut recorder = Recorder::default();
        let order = self.grid.program.has_teams.then_some(&self.order);
        let clock = self.clock.with_order(order);
        for place in &self.places {
            let Some(history) = history(place) else {
                continue;
            };
            let (thread, origin) = (place.thread, self.grid.buffers[place.region].origin);
            let bytes = prefix.map_or(bytes, |reg| bytes.min(self.rows[reg][thread] as usize));
            let touched = origin + place.offset..origin + place.offset + bytes;
            let race = recorder.access(history, &clock, (touched, part), (thread as u32, kind));
            if let Some((bytes, (rival, rival_kind))) = race {
                let second = self.access(thread, kind);
                self.outcome.findings.push(Fault::GlobalRace {
                    memory: self.grid.program.regions[place.region].memory.clone(),
                    bytes: relative(bytes, origin),
                    first: Access {
                        thread: self.grid.launch_thread(rival),
                        kind: rival_kind,
                    },
                    second,
                });
            }
        }
    }

    /// Checks, as a load, the bytes that the kernel uses of some wider loads.
    pub(super) fn check_used_bytes(&mut self, ins: &[Reg]) {
        if self.global.histories.iter().all(Option::is_none) {
            return;
        }
        self.place_stretches(ins);
        self.check_global(
            usize::MAX,
            Part::Whole,
            Some(ins[POINTER_ROWS]),
            AccessKind::Read,
        );
    }

    /// The same check for loads from LDS.
    pub(super) fn check_used_lds(&mut self, ins: &[Reg]) {
        self.place_stretches(ins);
        let counts = self.rows[ins[POINTER_ROWS]].clone();
        let mut places = std::mem::take(&mut self.places);
        for place in &mut places {
            place.offset += self.grid.program.regions[place.region].lds.start;
        }
        for alike in places.chunk_by(|a, b| counts[a.thread] == counts[b.thread]) {
            self.places = alike.to_vec();
            self.check_lds(
                counts[alike[0].thread] as usize,
                Part::Whole,
                AccessKind::Read,
            );
        }
    }

    /// Checks that no other index of a scatter refers to the bytes that it stores. One thread may
    /// store both rows, so the check compares indices and not threads.
    pub(super) fn check_scatter(&mut self, ins: &[Reg]) {
        if self.grid.program.allows_overlapping_stores {
            return;
        }
        self.place_stretches(ins);
        let mut claimer = Claimer::default();
        for place in &self.places {
            let buffer = &self.grid.buffers[place.region];
            let [count, index] = [0, 1].map(|it| self.rows[ins[POINTER_ROWS + it]][place.thread]);
            // The store itself reports any bytes beyond the buffer.
            let [start, end] = [place.offset, place.offset.saturating_add(count as usize)]
                .map(|offset| buffer.origin + offset.min(buffer.bytes.len()));
            let owners = self.global.indices[buffer.first_alias]
                .get_or_init(|| Owners::new(buffer.allocation_size));
            if let Some((bytes, _)) = claimer.claim(owners, (start..end, Part::Whole), index) {
                self.outcome.findings.push(Fault::RepeatedIndex {
                    memory: self.grid.program.regions[place.region].memory.clone(),
                    bytes: relative(bytes, buffer.origin),
                    thread: self.grid.thread(self.index, place.thread),
                });
            }
        }
    }

    /// Fills `places` from a pointer and a count, leaving out the threads whose count is 0.
    fn place_stretches(&mut self, ins: &[Reg]) {
        let count = ins[POINTER_ROWS];
        let users = self.masks.active().filter(|&it| self.rows[count][it] != 0);
        self.places.clear();
        self.places.extend(users.map(|thread| Place {
            thread,
            region: self.rows[ins[0]][thread] as usize,
            offset: get(&self.rows, &ins[1..POINTER_ROWS], thread) as usize,
        }));
    }
}
