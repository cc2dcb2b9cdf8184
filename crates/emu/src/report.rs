//! The report of a launch that failed, and the threads and memory that its faults name.

use std::{fmt, mem::discriminant};

use crate::Fault;

/// A report shows this many faults of each kind, and counts the rest.
const SHOWN_OF_EACH_KIND: usize = 3;

/// One thread of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Thread {
    /// Its workgroup's position in the grid.
    pub workgroup: [u32; 3],
    /// Its wave within the workgroup.
    pub wave: u32,
    /// Its lane within the wave.
    pub lane: u32,
}

/// A piece of memory that a kernel can address. CubeCL gives names only to the kernels that are
/// declared with `debug_symbols`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant explains its fields")]
pub enum Memory {
    /// A buffer argument, counted from 0 among the kernel's buffers.
    Buffer { index: usize, name: Option<String> },
    /// An LDS allocation, counted from 0 in the order of declaration.
    Lds { index: usize, name: Option<String> },
    /// An array in a thread's registers.
    Local,
}

/// What an access does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AccessKind {
    /// A load.
    Read,
    /// A store.
    Write,
    /// Any atomic operation.
    Atomic,
}

/// One of the accesses in a memory fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    /// The thread that made the access.
    pub thread: Thread,
    /// Whether it was a load, a store or an atomic.
    pub kind: AccessKind,
}

/// A barrier in LDS (Hopper's `mbarrier`).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LdsBarrier {
    /// The position in the grid of the workgroup that has it.
    pub workgroup: [u32; 3],
    /// The LDS allocation that it lies in.
    pub memory: Memory,
    /// Its first byte in that allocation.
    pub offset: u64,
}

/// One wait in a deadlock, by a team or by some of its waves.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wait {
    /// The first thread that waits.
    pub thread: Thread,
    /// What it waits for.
    pub cause: WaitCause,
}

/// What a team waits for.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WaitCause {
    /// The end of a phase of a barrier in LDS.
    Phase {
        /// The barrier.
        barrier: Box<LdsBarrier>,
        /// The number of the phase, from 0.
        phase: u32,
        /// The number of arrivals so far, and the number that the phase needs.
        arrivals: [u32; 2],
        /// The number of bytes so far, and the number that the phase expects.
        bytes: [u64; 2],
    },
    /// The rest of its workgroup or team, at a `sync_cube`.
    WorkgroupBarrier,
    /// The rest of the cluster, at its barrier.
    ClusterBarrier,
}

/// Everything wrong with one launch.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// The kernel's name.
    pub kernel: String,
    /// The first few faults of each kind. There is at least one.
    pub faults: Vec<Fault>,
    /// The number of further faults that `faults` leaves out.
    pub omitted: u64,
}

/// Gathers faults in bounded memory.
#[derive(Debug, Default)]
pub(crate) struct Findings {
    faults: Vec<Fault>,
    omitted: u64,
}

impl Findings {
    pub fn push(&mut self, fault: Fault) {
        let alike = |other: &&Fault| discriminant(*other) == discriminant(&fault);
        if self.faults.iter().filter(alike).count() < SHOWN_OF_EACH_KIND {
            self.faults.push(fault);
        } else {
            self.omitted += 1;
        }
    }

    pub fn append(&mut self, later: Findings) {
        self.omitted += later.omitted;
        later.faults.into_iter().for_each(|fault| self.push(fault));
    }

    pub fn is_empty(&self) -> bool {
        self.faults.is_empty()
    }

    pub fn into_report(self, kernel: &str) -> Report {
        Report {
            kernel: kernel.to_owned(),
            faults: self.faults,
            omitted: self.omitted,
        }
    }
}

impl From<Fault> for Findings {
    fn from(fault: Fault) -> Self {
        Findings {
            faults: vec![fault],
            omitted: 0,
        }
    }
}

impl fmt::Display for Thread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (workgroup, wave, lane) = (self.workgroup, self.wave, self.lane);
        write!(f, "workgroup {workgroup:?} wave {wave} lane {lane}")
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, index, name) = match self {
            Memory::Buffer { index, name } => ("buffer", index, name),
            Memory::Lds { index, name } => ("LDS allocation", index, name),
            Memory::Local => return f.write_str("a local array"),
        };
        write!(f, "{kind} {index}")?;
        name.iter().try_for_each(|name| write!(f, " (`{name}`)"))
    }
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            AccessKind::Read => "a read",
            AccessKind::Write => "a write",
            AccessKind::Atomic => "an atomic access",
        };
        write!(f, "{kind} by {}", self.thread)
    }
}

impl fmt::Display for LdsBarrier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (offset, memory, workgroup) = (self.offset, &self.memory, self.workgroup);
        write!(
            f,
            "the barrier at byte {offset} of {memory} in workgroup {workgroup:?}"
        )
    }
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} waits for ", self.thread)?;
        match &self.cause {
            WaitCause::Phase {
                barrier,
                phase,
                arrivals: [arrived, needed],
                bytes: [copied, expected],
            } => write!(
                f,
                "phase {phase} of {barrier}, which has {arrived} of {needed} arrivals and {copied} \
                 of {expected} bytes"
            ),
            WaitCause::WorkgroupBarrier => f.write_str("other waves at a `sync_cube`"),
            WaitCause::ClusterBarrier => f.write_str("the rest of its cluster"),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "kernel `{}` failed:", self.kernel)?;
        for fault in &self.faults {
            write!(f, "\n  {fault}")?;
        }
        match self.omitted {
            0 => Ok(()),
            more => write!(f, "\n  and {more} more"),
        }
    }
}

impl std::error::Error for Report {}
