//! Which threads touched each byte of an allocation that a launch both reads and writes.
//!
//! The lanes of a wave run in step, and a barrier orders the waves of a workgroup. Two workgroups
//! are ordered only by a handover: the first passes `sync_storage` and then makes an atomic access,
//! and the second makes an atomic access and then passes `sync_storage`. In a kernel with teams,
//! the threads of a cluster are ordered as their [`Order`] says.

use std::{
    ops::Range,
    sync::atomic::{AtomicU32, Ordering::SeqCst},
};

use super::{
    granules::{Granules, extend_first},
    order::Order,
    pages::{Cursor, PAGE, Pages, by_page},
};
use crate::AccessKind::{self, Atomic, Read, Write};

/// An access. The default is none.
#[derive(Clone, Copy, Default)]
struct Stamp {
    /// The thread's index in the launch.
    thread: u32,
    /// One more than the barriers that its workgroup had passed. With teams, it is its wave's time.
    phase: u32,
}

/// The latest access of one kind, and the earlier one that is most likely to race: one by another
/// workgroup if there is any, or else one by another wave.
type Touch = [Stamp; 2];

/// A page's touches of each [`AccessKind`] that it has had.
type Touches = [Option<Granules<Touch>>; 3];

pub(crate) struct History(Pages<Touches>);

impl History {
    pub fn new(bytes: usize) -> Self {
        History(Pages::new(bytes))
    }
}

/// The kinds of access that `kind` races with. Two stores are a fault whatever their order, which
/// [`Owners`](super::Owners) finds.
fn rivals(kind: AccessKind) -> [AccessKind; 2] {
    match kind {
        Read => [Write, Atomic],
        Write => [Read, Atomic],
        Atomic => [Write, Read],
    }
}

/// How far a workgroup has come, and so which accesses lie before its own.
#[derive(Clone, Copy)]
pub(crate) struct Clock<'a> {
    workgroup: u32,
    threads: u32,
    wave_size: u32,
    phase: u32,
    /// The phase that its latest `sync_storage` began, or 0.
    fenced: u32,
    made_atomic: bool,
    has_acquired: bool,
    /// For each workgroup, the phase before which it has handed over its accesses. It is empty if
    /// the kernel has no `sync_storage`.
    released: &'a [AtomicU32],
    /// Only in a kernel with teams.
    order: Option<&'a Order>,
    /// Whether the present access may last until the kernel ends.
    pub outlasts_kernel: bool,
}

impl<'a> Clock<'a> {
    pub fn new(threads: u32, wave_size: u32, released: &'a [AtomicU32]) -> Self {
        Clock {
            workgroup: 0,
            threads,
            wave_size,
            phase: 1,
            fenced: 0,
            made_atomic: false,
            has_acquired: false,
            released,
            order: None,
            outlasts_kernel: false,
        }
    }

    pub fn with_order(self, order: Option<&'a Order>) -> Self {
        Clock { order, ..self }
    }

    /// Notes the time at which a team left its latest barrier.
    pub fn set_phase(&mut self, time: u32) {
        self.phase = time;
    }

    pub fn begin_workgroup(&mut self, workgroup: u32) {
        let fresh = Clock::new(self.threads, self.wave_size, self.released);
        *self = Clock { workgroup, ..fresh };
    }

    pub fn barrier(&mut self) {
        self.phase = self.phase.checked_add(1).unwrap_or(1);
    }

    /// Notes that the latest barrier was a `sync_storage`.
    pub fn device_fence(&mut self) {
        self.fenced = self.phase;
        self.has_acquired = self.made_atomic;
    }

    /// Call it before the atomic access, which another workgroup may see at once.
    pub fn atomic(&mut self) {
        self.made_atomic = true;
        if let Some(released) = self.released.get(self.workgroup as usize) {
            released.fetch_max(self.fenced, SeqCst);
        }
    }

    /// The place of a stamp's thread in this workgroup, if it is one of this workgroup's.
    #[inline(always)]
    fn own(&self, stamp: Stamp) -> Option<u32> {
        let thread = stamp.thread.wrapping_sub(self.workgroup * self.threads);
        (thread < self.threads).then_some(thread)
    }

    /// Whether the kernel has teams, and `earlier` is an access of this cluster that `thread` knows.
    #[inline(always)]
    fn has_seen(&self, earlier: Stamp, thread: u32) -> bool {
        self.order.is_some_and(|order| {
            let first = self.workgroup - order.rank as u32;
            let rank = (earlier.thread / self.threads).wrapping_sub(first) as usize;
            let agent = || order.agent_of(rank, (earlier.thread % self.threads) as usize);
            let knows = order.knowledge(thread as usize);
            rank < order.cluster && earlier.phase <= knows.time_of(agent())
        })
    }

    /// Whether nothing puts `earlier` before what `thread` of this workgroup does now.
    #[inline(always)]
    fn races(&self, earlier: Stamp, thread: u32) -> bool {
        match self.own(earlier) {
            _ if earlier.phase == 0 => false,
            _ if self.has_seen(earlier, thread) => false,
            Some(_) if self.order.is_some() => true,
            Some(other) => earlier.phase == self.phase && other ^ thread >= self.wave_size,
            None if !self.has_acquired => true,
            None => {
                let workgroup = (earlier.thread / self.threads) as usize;
                earlier.phase >= self.released[workgroup].load(SeqCst)
            }
        }
    }

    /// `touch` after an access by `thread` of this workgroup.
    #[inline(always)]
    fn touched(&self, [latest, other]: Touch, thread: u32) -> Touch {
        let is_foreign = |stamp: Stamp| stamp.phase != 0 && self.own(stamp).is_none();
        let keeps_latest = is_foreign(latest) || !is_foreign(other) && self.races(latest, thread);
        let now = Stamp {
            thread: self.workgroup * self.threads + thread,
            phase: match self.order {
                None => self.phase,
                Some(_) if self.outlasts_kernel => u32::MAX,
                Some(order) => order.now(thread as usize).time,
            },
        };
        [now, if keeps_latest { latest } else { other }]
    }
}

/// An earlier access: its thread's index in the launch, and its kind.
type Rival = (u32, AccessKind);

#[derive(Default)]
pub(crate) struct Recorder<'a>(Cursor<'a, Touches>);

impl<'a> Recorder<'a> {
    /// Notes an access by `thread` of the clock's workgroup. Returns the first of its bytes that
    /// race, and with what.
    #[inline(always)]
    pub fn access(
        &mut self,
        history: &'a History,
        clock: &Clock<'_>,
        bytes: Range<usize>,
        (thread, kind): (u32, AccessKind),
    ) -> Option<(Range<usize>, Rival)> {
        let mut found = None;
        for (page, share) in by_page(bytes) {
            let touches = self.0.page(&history.0, page, Touches::default);
            for rival in rivals(kind) {
                let Some(granules) = &touches[rival as usize] else {
                    continue;
                };
                for (bytes, touch) in granules.within(share.clone()) {
                    if let Some(stamp) = touch.iter().find(|&&stamp| clock.races(stamp, thread)) {
                        let bytes = page * PAGE + bytes.start..page * PAGE + bytes.end;
                        extend_first(&mut found, bytes, (stamp.thread, rival));
                    }
                }
            }
            let own = touches[kind as usize].get_or_insert_with(|| Granules::new(PAGE));
            for touch in own.cover(&share).0 {
                *touch = clock.touched(*touch, thread);
            }
        }
        found
    }
}
