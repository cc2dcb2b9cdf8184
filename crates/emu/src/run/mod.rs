//! Runs a program over a grid, with workgroups in parallel.

mod copies;
mod local;
mod masks;
mod memory;
mod raw;
mod wave;
mod workgroup;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use rayon::prelude::*;

pub(crate) use self::raw::RawBytes;
use self::workgroup::Workgroup;
use crate::{
    AccessKind, Fault, LdsAccess, Thread, check::Owners, emulator::Settings, program::Program,
    report::Findings,
};

/// A buffer argument.
pub(crate) struct Buffer<'a> {
    pub bytes: RawBytes<'a>,
    /// The first argument that lies in the same allocation.
    pub first_alias: usize,
    /// Where it starts in its allocation.
    pub origin: usize,
    pub allocation_size: usize,
    /// Whether the kernel's signature lets it be written.
    pub is_mutable: bool,
}

/// One launch.
pub(crate) struct Grid<'a> {
    pub program: &'a Program,
    pub settings: Settings,
    pub size: [u32; 3],
    pub buffers: &'a [Buffer<'a>],
    /// The scalars and the metadata.
    pub arguments: &'a [u8],
}

#[derive(Default)]
pub(crate) struct Outcome {
    pub findings: Findings,
    pub lds_trace: Vec<LdsAccess>,
}

impl Grid<'_> {
    pub fn run(&self) -> Outcome {
        let workgroups: u64 = self.size.iter().map(|&count| u64::from(count)).product();
        let (threads, limit) = (
            u128::from(workgroups) * self.program.threads() as u128,
            u32::MAX,
        );
        if self.settings.checker && threads > limit.into() {
            let findings = Fault::TooManyThreadsToCheck { threads, limit }.into();
            return Outcome {
                findings,
                lds_trace: Vec::new(),
            };
        }
        let owners = self.shadow_buffers();
        let workers = workgroups.min(rayon::current_num_threads() as u64);
        // Taking neighbours together keeps workers off each other's cache lines.
        let batch = (workgroups / (8 * workers.max(1))).clamp(1, 64);
        let (next, stopped) = (AtomicU64::new(0), AtomicBool::new(false));
        let work = |_| {
            let mut workgroup = Workgroup::new(self, &owners);
            let mut first_faulty = u64::MAX;
            while !stopped.load(Relaxed)
                && let first = next.fetch_add(batch, Relaxed)
                && first < workgroups
            {
                for index in first..workgroups.min(first + batch) {
                    let finished = workgroup.run(index);
                    if !workgroup.outcome.findings.is_empty() {
                        first_faulty = first_faulty.min(index);
                    }
                    if !finished {
                        stopped.store(true, Relaxed);
                        break;
                    }
                }
            }
            (first_faulty, workgroup.outcome)
        };
        let mut shares: Vec<_> = (0..workers).into_par_iter().map(work).collect();
        shares.sort_by_key(|(first_faulty, _)| *first_faulty);

        let mut outcome = Outcome::default();
        for (_, share) in shares {
            outcome.findings.append(share.findings);
            outcome.lds_trace.extend(share.lds_trace);
        }
        if self.settings.checker && self.settings.unwritten_outputs && !stopped.into_inner() {
            self.report_unwritten(&owners, &mut outcome.findings);
        }
        outcome
    }

    /// An entry for each buffer. Those that share an allocation use the first one's.
    fn shadow_buffers(&self) -> Vec<Owners> {
        let shadow = |(index, buffer): (usize, &Buffer)| {
            let is_used = self.settings.checker && buffer.first_alias == index;
            Owners::new(if is_used { buffer.allocation_size } else { 0 })
        };
        self.buffers.iter().enumerate().map(shadow).collect()
    }

    fn report_unwritten(&self, owners: &[Owners], findings: &mut Findings) {
        for (buffer, region) in self.buffers.iter().zip(&self.program.regions) {
            let is_only_read = region.has(AccessKind::Read) && !region.has(AccessKind::Write);
            if !buffer.is_mutable || is_only_read || region.has(AccessKind::Atomic) {
                continue;
            }
            let origin = buffer.origin;
            for gap in owners[buffer.first_alias].unclaimed(origin..origin + buffer.bytes.len()) {
                findings.push(Fault::UnwrittenOutput {
                    memory: region.memory.clone(),
                    bytes: relative(gap, origin),
                });
            }
        }
    }

    fn position(&self, workgroup: u64) -> [u32; 3] {
        let [x, y, _] = self.size.map(u64::from);
        [workgroup % x, workgroup / x % y, workgroup / x / y].map(|at| at as u32)
    }

    fn thread(&self, workgroup: u64, thread: usize) -> Thread {
        Thread {
            workgroup: self.position(workgroup),
            wave: (thread / self.settings.wave_size) as u32,
            lane: (thread % self.settings.wave_size) as u32,
        }
    }
}

/// Counts `bytes` from `origin`.
fn relative(bytes: std::ops::Range<usize>, origin: usize) -> std::ops::Range<u64> {
    (bytes.start - origin) as u64..(bytes.end - origin) as u64
}
