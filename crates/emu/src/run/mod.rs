//! Runs a program over a grid, with workgroups in parallel.

mod barriers;
mod boxes;
mod checks;
mod cluster;
mod copies;
mod local;
mod masks;
mod memory;
mod probe;
mod product;
mod raw;
mod team;
mod team_checks;
mod tensor_map;
mod wave;
mod workgroup;

use std::sync::{
    OnceLock,
    atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed},
};

use rayon::prelude::*;

use self::cluster::Cluster;
pub(crate) use self::{raw::RawBytes, tensor_map::TensorMap};
use crate::{
    AccessKind, Fault, Thread, WaveAccess,
    check::{History, Owners},
    emulator::Settings,
    program::{Action, Program},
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
    /// Its description, if the argument is a tensor map.
    pub map: Option<TensorMap>,
}

/// One launch.
#[derive(Clone, Copy)]
pub(crate) struct Grid<'a> {
    pub program: &'a Program,
    pub settings: Settings,
    pub size: [u32; 3],
    pub buffers: &'a [Buffer<'a>],
    /// The scalars and the metadata.
    pub arguments: &'a [u8],
    /// The instruction number of a barrier or wait to leave out.
    pub skipped: Option<usize>,
}

/// The checker's state for a launch's buffers. Buffers that share an allocation use the entries of
/// the first of them.
struct GlobalShadow {
    owners: Vec<Owners>,
    /// Which entry of an index tensor each byte was stored through, if the launch scatters.
    indices: Vec<OnceLock<Owners>>,
    /// Only an allocation with more than one kind of access has one.
    histories: Vec<Option<History>>,
    /// For each workgroup, how much of its work it has released to the others.
    released: Vec<AtomicU32>,
}

#[derive(Default)]
pub(crate) struct Outcome {
    pub findings: Findings,
    pub lds_trace: Vec<WaveAccess>,
    pub global_trace: Vec<WaveAccess>,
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
                ..Outcome::default()
            };
        }
        let shadow = self.shadow_buffers(workgroups);
        let clusters = workgroups / self.program.cluster as u64;
        let workers = clusters.min(rayon::current_num_threads() as u64);
        // Giving each worker consecutive clusters keeps the workers off each other's cache lines.
        let batch = (clusters / (8 * workers.max(1))).clamp(1, 64);
        let (next, stopped) = (AtomicU64::new(0), AtomicBool::new(false));
        let work = |_| {
            let mut cluster = Cluster::new(self, &shadow);
            let mut first_faulty = u64::MAX;
            while !stopped.load(Relaxed)
                && let first = next.fetch_add(batch, Relaxed)
                && first < clusters
            {
                for index in first..clusters.min(first + batch) {
                    let finished = cluster.run(index);
                    let mut outcomes = cluster.workgroups.iter().map(|it| &it.outcome);
                    if outcomes.any(|it| !it.findings.is_empty()) {
                        first_faulty = first_faulty.min(index);
                    }
                    if !finished {
                        stopped.store(true, Relaxed);
                        break;
                    }
                }
            }
            let outcomes = cluster.workgroups.into_iter().map(|it| it.outcome);
            (first_faulty, Vec::from_iter(outcomes))
        };
        let mut shares: Vec<_> = (0..workers).into_par_iter().map(work).collect();
        shares.sort_by_key(|(first_faulty, _)| *first_faulty);

        let mut outcome = Outcome::default();
        for share in shares.into_iter().flat_map(|(_, outcomes)| outcomes) {
            outcome.findings.append(share.findings);
            outcome.lds_trace.extend(share.lds_trace);
        }
        if self.settings.checker && self.settings.unwritten_outputs && !stopped.into_inner() {
            self.report_unwritten(&shadow.owners, &mut outcome.findings);
        }
        outcome
    }

    /// Runs only the first workgroup, with the rest of its cluster.
    pub fn run_first(&self) -> Vec<Outcome> {
        let shadow = self.shadow_buffers(self.program.cluster as u64);
        let mut cluster = Cluster::new(self, &shadow);
        cluster.run(0);
        let workgroups = cluster.workgroups.into_iter();
        workgroups.map(|it| it.outcome).collect()
    }

    fn shadow_buffers(&self, workgroups: u64) -> GlobalShadow {
        let shadow = |(index, buffer): (usize, &Buffer)| {
            let is_used = self.settings.checker && buffer.first_alias == index;
            let has = |kind: &&AccessKind| {
                let mut arguments = self.buffers.iter().zip(&self.program.regions);
                arguments.any(|(alias, region)| alias.first_alias == index && region.has(**kind))
            };
            let kinds = [AccessKind::Read, AccessKind::Write, AccessKind::Atomic];
            let can_race = is_used && kinds.iter().filter(has).count() > 1;
            (
                Owners::new(if is_used { buffer.allocation_size } else { 0 }),
                can_race.then(|| History::new(buffer.allocation_size)),
            )
        };
        let (owners, histories) = self.buffers.iter().enumerate().map(shadow).unzip();
        let hands_over = self.program.has(|it| matches!(it, Action::DeviceFence));
        let released = 0..if hands_over { workgroups } else { 0 };
        GlobalShadow {
            owners,
            indices: self.buffers.iter().map(|_| OnceLock::new()).collect(),
            histories,
            released: released.map(|_| AtomicU32::new(0)).collect(),
        }
    }

    fn report_unwritten(&self, owners: &[Owners], findings: &mut Findings) {
        for (buffer, region) in self.buffers.iter().zip(&self.program.regions) {
            let is_only_read = region.has(AccessKind::Read) && !region.has(AccessKind::Write);
            // CubeCL marks every tensor map as mutable. If a buffer argument has the same bytes,
            // that buffer's mutability counts instead.
            let is_twin = |it: &Buffer| {
                it.map.is_none()
                    && (it.first_alias, it.origin) == (buffer.first_alias, buffer.origin)
            };
            let is_output = match buffer.map {
                Some(_) => region.has(AccessKind::Write) && !self.buffers.iter().any(is_twin),
                None => buffer.is_mutable,
            };
            if !is_output || is_only_read || region.has(AccessKind::Atomic) {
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

    /// The thread with this index in the whole launch.
    fn launch_thread(&self, index: u32) -> Thread {
        let threads = self.program.threads() as u32;
        self.thread((index / threads).into(), (index % threads) as usize)
    }
}

/// Makes `bytes` relative to `origin`.
fn relative(bytes: std::ops::Range<usize>, origin: usize) -> std::ops::Range<u64> {
    (bytes.start - origin) as u64..(bytes.end - origin) as u64
}
