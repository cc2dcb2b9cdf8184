//! Tracks which threads accessed each nibble of an allocation that a launch both reads and writes.
//!
//! The lanes of a wave run in lockstep, and a barrier orders the waves of a workgroup. Two
//! workgroups are ordered only by a release and an acquire. The first workgroup calls
//! `sync_storage` and then makes an atomic access. The second makes an atomic access and then calls
//! `sync_storage`. In a kernel with teams, the [`Order`] of a cluster orders its threads.

use std::{
    ops::Range,
    sync::atomic::{AtomicU32, Ordering::SeqCst},
};

use super::{
    granules::{Granules, extend_first},
    nibbles::{Part, in_bytes},
    order::Order,
    pages::{Cursor, PAGE, Pages, by_page},
};
use crate::AccessKind::{self, Atomic, Read, Write};

/// One access. The default value means no access.
#[derive(Clone, Copy, Default)]
struct Stamp {
    /// The thread's index in the launch.
    thread: u32,
    /// One more than the number of barriers that the thread's workgroup had passed. In a kernel
    /// with teams, this is the time of the thread's wave.
    phase: u32,
}

/// The latest access of one kind, and the earlier access that is most likely to race. That earlier
/// access is by another workgroup if possible, or else by another wave.
type Touch = [Stamp; 2];

/// The accesses to a page, for each [`AccessKind`] that has occurred.
type Touches = [Option<Granules<Touch>>; 3];

pub(crate) struct History(Pages<Touches>);

impl History {
    pub fn new(bytes: usize) -> Self {
        History(Pages::new(2 * bytes))
    }
}

/// The kinds of access that `kind` races with. Two stores are a fault in any order, and
/// [`Owners`](super::Owners) finds those.
fn rivals(kind: AccessKind) -> [AccessKind; 2] {
    match kind {
        Read => [Write, Atomic],
        Write => [Read, Atomic],
        Atomic => [Write, Read],
    }
}

/// A workgroup's progress, which decides which accesses are ordered before its own.
#[derive(Clone, Copy)]
pub(crate) struct Clock<'a> {
    workgroup: u32,
    threads: u32,
    wave_size: u32,
    phase: u32,
    /// The phase that started at the workgroup's latest `sync_storage`, or 0.
    fenced: u32,
    pub made_atomic: bool,
    has_acquired: bool,
    /// For each workgroup, the phase before which its accesses have been released to other
    /// workgroups. This is empty if the kernel has no `sync_storage`.
    released: &'a [AtomicU32],
    /// Only in a kernel with teams.
    order: Option<&'a Order>,
    /// Whether the current access may stay in flight until the kernel ends.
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

    /// Records that a team leaves a barrier at `time`. `made_atomic` says whether any thread of
    /// this workgroup at the barrier had made an atomic access.
    pub fn leave_barrier(&mut self, time: u32, made_atomic: bool) {
        (self.phase, self.made_atomic) = (time, made_atomic);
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

    /// Call this before the atomic access, because another workgroup may see that access at once.
    pub fn atomic(&mut self) {
        self.made_atomic = true;
        if let Some(released) = self.released.get(self.workgroup as usize) {
            released.fetch_max(self.fenced, SeqCst);
        }
    }

    /// The index in this workgroup of the stamp's thread, or `None` if it belongs to another
    /// workgroup.
    #[inline(always)]
    fn own(&self, stamp: Stamp) -> Option<u32> {
        let thread = stamp.thread.wrapping_sub(self.workgroup * self.threads);
        (thread < self.threads).then_some(thread)
    }

    /// Whether the kernel has teams, and `earlier` is an access of this cluster that is ordered
    /// before `thread`.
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

    /// Whether `earlier` is unordered with the current access by `thread` of this workgroup.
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
    /// Records an access by `thread` of the clock's workgroup. Returns the first bytes that race,
    /// and the access that they race with.
    #[inline(always)]
    pub fn access(
        &mut self,
        history: &'a History,
        clock: &Clock<'_>,
        (bytes, part): (Range<usize>, Part),
        (thread, kind): (u32, AccessKind),
    ) -> Option<(Range<usize>, Rival)> {
        let mut found = None;
        for (page, share) in by_page(part.of(bytes)) {
            let touches = self.0.page(&history.0, page, Touches::default);
            for rival in rivals(kind) {
                let Some(granules) = &touches[rival as usize] else {
                    continue;
                };
                for (nibbles, touch) in granules.within(share.clone()) {
                    if let Some(stamp) = touch.iter().find(|&&stamp| clock.races(stamp, thread)) {
                        let nibbles = page * PAGE + nibbles.start..page * PAGE + nibbles.end;
                        extend_first(&mut found, nibbles, (stamp.thread, rival));
                    }
                }
            }
            let own = touches[kind as usize].get_or_insert_with(|| Granules::new(PAGE));
            for touch in own.cover(&share).0 {
                *touch = clock.touched(*touch, thread);
            }
        }
        in_bytes(found)
    }
}
