//! Hopper's barriers in LDS (`mbarrier`), and the checks on their phases.
//!
//! The hardware counts an arrival or a copy in whichever phase is current, and a wait gives only a
//! phase's parity. So each of these is correct only if it falls in the same phase however the teams
//! are scheduled.

use std::mem::take;

use super::{memory::Place, workgroup::Workgroup};
use crate::{
    AccessKind, Fault, LdsBarrier, Wait, WaitCause,
    check::{Event, Knowledge},
    lanes::Reg,
    program::POINTER_ROWS,
};

const BYTES: usize = 8;
/// The most arrivals, and the most bytes, that a phase can wait for.
const MOST: u32 = (1 << 20) - 1;

/// A thread that arrives or starts a copy, with its wave's vector clock.
pub(super) struct Caller {
    pub event: Event,
    pub knows: Knowledge,
}

#[derive(Default)]
struct Phase {
    arrivals: u32,
    expected: u64,
    copied: u64,
    /// The latest arrival, the latest that expected bytes, and the latest copy.
    arrival: Event,
    expectation: Option<Event>,
    copy: Option<Event>,
    /// The vector clock that a wave merges when it waits for this phase.
    knows: Knowledge,
}

pub(super) struct Barrier {
    place: Place,
    pub agent: u16,
    init: Event,
    arrivals: u32,
    /// How many phases have ended, which is the number of the current phase.
    ended: u32,
    present: Phase,
    previous: Phase,
    /// Each wave's latest wait for the previous phase.
    waits: Vec<Event>,
    /// Each wave's latest arrival from another workgroup.
    visits: Vec<Event>,
}

/// Keeps only the latest event of each wave.
fn note(events: &mut Vec<Event>, event: Event) {
    events.retain(|it| it.agent != event.agent);
    events.push(event);
}

impl Barrier {
    /// The write of a copy that `caller` starts now.
    pub fn copy_by(&self, caller: &Caller) -> Event {
        Event {
            time: self.ended + 1,
            agent: self.agent,
            thread: caller.event.thread,
        }
    }

    fn has_passed(&self, parity: u32) -> bool {
        self.ended % 2 != parity % 2
    }
}

impl Workgroup<'_> {
    pub(super) fn caller(&mut self, thread: usize) -> Caller {
        Caller {
            event: self.order.now(thread),
            knows: self.order.publish(thread),
        }
    }

    pub(super) fn locate_barrier(&self, pointer: &[Reg], thread: usize) -> Result<Place, Fault> {
        self.locate_in_lds(pointer, thread, [BYTES; 2], AccessKind::Atomic)
    }

    fn name_barrier(&self, place: Place) -> Box<LdsBarrier> {
        let region = &self.grid.program.regions[place.region];
        Box::new(LdsBarrier {
            workgroup: self.grid.position(self.index),
            memory: region.memory.clone(),
            offset: (place.offset - region.lds.start) as u64,
        })
    }

    /// The barrier that counts the bytes of a `copy`.
    pub(super) fn barrier_of(&self, copy: Event) -> Box<LdsBarrier> {
        let barrier = self.barriers.iter().find(|it| it.agent == copy.agent);
        self.name_barrier(barrier.expect("a copy has a barrier here").place)
    }

    fn check_count(&self, thread: Event, count: u32, least: u32, what: &str) -> Result<(), Fault> {
        match (least..=MOST).contains(&count) {
            true => Ok(()),
            false => Err(Fault::Misuse {
                thread: self.doer(thread),
                reason: format!("a phase waits for {least} to {MOST} {what}, not {count}"),
            }),
        }
    }

    pub(super) fn init_barriers(&mut self, ins: &[Reg]) -> Result<(), Fault> {
        for thread in Vec::from_iter(self.masks.active()) {
            let place = self.locate_barrier(ins, thread)?;
            let (init, arrivals) = (self.order.now(thread), self.rows[ins[POINTER_ROWS]][thread]);
            self.check_count(init, arrivals, 1, "arrivals")?;
            let agent = self.order.agent_of_barrier(self.barriers.len());
            self.barriers.push(Barrier {
                place,
                agent: agent.ok_or_else(|| Fault::unsupported("so many barriers in LDS"))?,
                init,
                arrivals,
                ended: 0,
                present: Phase::default(),
                previous: Phase::default(),
                waits: Vec::new(),
                visits: Vec::new(),
            });
        }
        Ok(())
    }

    fn barrier_at(&self, place: Place, user: Event) -> Result<usize, Fault> {
        let mut barriers = self.barriers.iter();
        let found = barriers.rposition(|it| it.place.offset == place.offset);
        found.ok_or_else(|| Fault::NotABarrier {
            barrier: self.name_barrier(place),
            thread: self.doer(user),
        })
    }

    /// The number of the barrier at `place`. Checks that `caller`, or its copy, may use it.
    pub(super) fn find_barrier(
        &mut self,
        place: Place,
        caller: &Caller,
        is_copy: bool,
    ) -> Result<usize, Fault> {
        let number = self.barrier_at(place, caller.event)?;
        let (init, thread) = (self.barriers[number].init, self.doer(caller.event));
        if !caller.knows.has_seen(init) || is_copy && !caller.knows.has_fenced(init) {
            self.report(Fault::BarrierNotVisible {
                barrier: self.name_barrier(place),
                thread,
                initialiser: self.doer(init),
            });
        }
        Ok(number)
    }

    /// Counts one arrival from any workgroup of the cluster. The arrival may add `bytes` to what
    /// the phase expects. Returns whether it ended the phase.
    pub(super) fn arrive(
        &mut self,
        place: Place,
        caller: &Caller,
        bytes: Option<u32>,
    ) -> Result<bool, Fault> {
        let number = self.find_barrier(place, caller, false)?;
        self.check_count(caller.event, bytes.unwrap_or(0), 0, "bytes")?;
        let barrier = &self.barriers[number];
        let rival = if barrier.present.arrivals >= barrier.arrivals {
            Some((barrier.ended, barrier.present.arrival))
        } else if caller.knows.time_of(barrier.agent) < barrier.ended {
            Some((barrier.ended - 1, barrier.previous.arrival))
        } else {
            None
        };
        if let Some((phase, other)) = rival {
            self.report(Fault::SurplusArrival {
                barrier: self.name_barrier(place),
                phase,
                arrivals: barrier.arrivals,
                thread: self.doer(caller.event),
                other: self.doer(other),
            });
        }
        let is_visit = self.is_neighbour(caller);
        let barrier = &mut self.barriers[number];
        if is_visit {
            note(&mut barrier.visits, caller.event);
        }
        let phase = &mut barrier.present;
        (phase.arrivals, phase.arrival) = (phase.arrivals + 1, caller.event);
        phase.expected += u64::from(bytes.unwrap_or(0));
        phase.expectation = bytes.map(|_| caller.event).or(phase.expectation);
        Ok(self.settle(number, caller))
    }

    fn is_neighbour(&self, caller: &Caller) -> bool {
        usize::from(caller.event.thread) / self.grid.program.threads() != self.order.rank
    }

    /// Counts the bytes of a copy, and returns whether they ended the phase. `is_ordered` says
    /// whether the copy is ordered after the last use of its LDS.
    pub(super) fn count_copy(
        &mut self,
        number: usize,
        caller: &Caller,
        bytes: usize,
        is_ordered: bool,
    ) -> bool {
        let barrier = &self.barriers[number];
        // The copy's intended phase has ended without it. A copy from another workgroup may instead
        // be too early for the next phase, and that fault has already been reported.
        if (is_ordered || !self.is_neighbour(caller))
            && caller.knows.time_of(barrier.agent) < barrier.ended
            && barrier.present.expectation.is_none()
        {
            let copied = barrier.previous.copied + barrier.present.copied + bytes as u64;
            self.report(self.byte_count(barrier, &barrier.previous, copied, caller.event));
        }
        let barrier = &mut self.barriers[number];
        barrier.present.copied += bytes as u64;
        barrier.present.copy = Some(barrier.copy_by(caller));
        self.settle(number, caller)
    }

    fn byte_count(&self, barrier: &Barrier, phase: &Phase, copied: u64, copy: Event) -> Fault {
        Fault::ByteCount {
            barrier: self.name_barrier(barrier.place),
            expected: phase.expected,
            copied,
            expecter: self.doer(phase.expectation.unwrap_or(phase.arrival)),
            copier: self.doer(copy),
        }
    }

    /// Ends the current phase if it now has all its arrivals and bytes. Returns whether the phase
    /// ended.
    fn settle(&mut self, number: usize, caller: &Caller) -> bool {
        let barrier = &mut self.barriers[number];
        let phase = &mut barrier.present;
        phase.knows.learn(&caller.knows);
        if phase.arrivals != barrier.arrivals || phase.copied != phase.expected {
            return false;
        }
        barrier.ended += 1;
        phase.knows.learn(&barrier.previous.knows);
        phase.knows.set_time(barrier.agent, barrier.ended);
        barrier.previous = take(phase);
        // An unordered wait for the previous phase could have come after this point, and would then
        // never return.
        let (waits, barrier) = (take(&mut barrier.waits), &self.barriers[number]);
        let mut waits = waits.into_iter();
        if let Some(wait) = waits.find(|&it| !barrier.previous.knows.has_seen(it)) {
            self.report(self.wrong_phase(barrier, wait, barrier.ended % 2));
        }
        true
    }

    fn wrong_phase(&self, barrier: &Barrier, wait: Event, parity: u32) -> Fault {
        Fault::WrongPhase {
            barrier: self.name_barrier(barrier.place),
            parity,
            phase: barrier.ended - 1,
            waiter: self.doer(wait),
            ender: self.doer(barrier.previous.arrival),
        }
    }

    /// The barrier and the parity that each active thread waits for, without repeats within a wave.
    fn waits(&self, ins: &[Reg]) -> Result<Vec<(Place, usize, u32)>, Fault> {
        let wave_size = self.grid.settings.wave_size;
        let mut threads = Vec::from_iter(self.masks.active());
        threads.dedup_by(|&mut a, &mut b| {
            a / wave_size == b / wave_size
                && ins.iter().all(|&it| self.rows[it][a] == self.rows[it][b])
        });
        let wait = |thread| {
            let place = self.locate_barrier(ins, thread)?;
            let number = self.barrier_at(place, self.order.now(thread))?;
            Ok((place, number, self.rows[ins[POINTER_ROWS]][thread] % 2))
        };
        threads.into_iter().map(wait).collect()
    }

    /// Reports a wait if the barrier has already passed the only phase that the wave could be
    /// waiting for.
    fn check_parity(&mut self, thread: usize, number: usize, parity: u32) {
        let barrier = &self.barriers[number];
        let known = self.order.knowledge(thread).time_of(barrier.agent);
        if barrier.ended > known + u32::from(known % 2 == parity) {
            self.report(self.wrong_phase(barrier, self.order.now(thread), parity));
        }
    }

    /// Returns whether the phases that the active threads wait for have all ended.
    pub(super) fn await_phases(&mut self, ins: &[Reg]) -> Result<bool, Fault> {
        let waits = self.waits(ins)?;
        let has_passed = |&(_, it, parity): &(_, usize, _)| self.barriers[it].has_passed(parity);
        if !waits.iter().all(has_passed) {
            return Ok(false);
        }
        for (place, number, parity) in waits {
            let caller = self.caller(place.thread);
            self.find_barrier(place, &caller, false)?;
            self.check_parity(place.thread, number, parity);
            let barrier = &mut self.barriers[number];
            self.order.learn(place.thread, &barrier.previous.knows);
            note(&mut barrier.waits, self.order.now(place.thread));
        }
        Ok(true)
    }

    /// A mask of the whole waves that have a thread whose phase has not ended.
    pub(super) fn blocked_waves(&self, ins: &[Reg]) -> Result<Vec<u32>, Fault> {
        let wave_size = self.grid.settings.wave_size;
        let mut mask = vec![0; self.masks.words().len()];
        for (place, number, parity) in self.waits(ins)? {
            if !self.barriers[number].has_passed(parity) {
                let wave = mask.iter_mut().skip(place.thread / wave_size * wave_size);
                wave.take(wave_size).for_each(|word| *word = u32::MAX);
            }
        }
        Ok(mask)
    }

    /// Describes a wait that will never return, and reports what is known of the cause.
    pub(super) fn endless_wait(&mut self, ins: &[Reg]) -> Result<Wait, Fault> {
        let mut waits = self.waits(ins)?.into_iter();
        let stuck = waits.find(|&(_, number, parity)| !self.barriers[number].has_passed(parity));
        let (place, number, parity) = stuck.expect("the team is blocked");
        self.check_parity(place.thread, number, parity);
        let (barrier, phase) = (&self.barriers[number], &self.barriers[number].present);
        let cause = WaitCause::Phase {
            barrier: self.name_barrier(place),
            phase: barrier.ended,
            arrivals: [phase.arrivals, barrier.arrivals],
            bytes: [phase.copied, phase.expected],
        };
        if let Some(copy) = phase.copy.filter(|_| phase.arrivals == barrier.arrivals) {
            self.report(self.byte_count(barrier, phase, phase.copied, copy));
        }
        let thread = self.thread(place.thread);
        Ok(Wait { thread, cause })
    }

    /// Reports the copies and arrivals that may come after this workgroup has ended. `knows` is the
    /// workgroup's vector clock at its end.
    pub(super) fn check_barriers_at_end(&mut self, knows: &Knowledge) {
        for barrier in take(&mut self.barriers) {
            let copy = barrier.present.copy.or(barrier.previous.copy);
            if let Some(copy) = copy.filter(|&it| !knows.has_seen(it)) {
                self.report(Fault::EndDuringCopy {
                    barrier: self.name_barrier(barrier.place),
                    copier: self.doer(copy),
                });
            }
            if let Some(&visit) = barrier.visits.iter().find(|&&it| !knows.has_seen(it)) {
                self.report(Fault::EndBeforeArrival {
                    barrier: self.name_barrier(barrier.place),
                    thread: self.doer(visit),
                });
            }
        }
    }
}
