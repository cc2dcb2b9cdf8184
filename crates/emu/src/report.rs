//! What went wrong in a launch, as typed values that print as sentences.

use std::{fmt, mem::discriminant, ops::Range};

use wavetile::Arch;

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

/// One party to a fault in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    /// Who made it.
    pub thread: Thread,
    /// What it did.
    pub kind: AccessKind,
}

/// One thing wrong with a launch. Byte ranges count from the start of their [`Memory`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message explains its variant and fields")]
pub enum Fault {
    #[error("the kernel refused its arguments: {message}")]
    Invalid { message: String },

    #[error("expanding the kernel panicked: {message}")]
    ExpansionPanicked { message: String },

    #[error("the emulator does not support {operation}")]
    Unsupported { operation: String },

    #[error("CubeCL cannot compile this kernel for {arch}: {reason}")]
    NotOnChip { arch: Arch, reason: String },

    #[error("the emulator's waves have 32 or 64 lanes, not {lanes}")]
    WaveSize { lanes: usize },

    #[error("the kernel needs {bytes} bytes of LDS, and a workgroup may use {limit}")]
    TooMuchLds { bytes: usize, limit: usize },

    #[error(
        "a workgroup of {size:?} threads does not fit: it needs from 1 to {limit} in all, and at \
         most {axis_limits:?} along the axes"
    )]
    WorkgroupSize {
        size: [u32; 3],
        limit: u32,
        axis_limits: [u32; 3],
    },

    #[error("a grid of {size:?} workgroups exceeds the device's {limit:?}")]
    GridTooLarge { size: [u32; 3], limit: [u32; 3] },

    #[error(
        "the checker follows up to {limit} threads, and the launch has {threads}; use \
         `without_checker`"
    )]
    TooManyThreadsToCheck { threads: u128, limit: u32 },

    #[error(
        "workgroup {workgroup:?} was stopped after {limit} steps; if its loops do end, raise the \
         limit with `with_step_limit`"
    )]
    StepLimit { workgroup: [u32; 3], limit: u64 },

    #[error("{thread} reached code that is marked unreachable")]
    Unreachable { thread: Thread },

    #[error("out of bounds: {access} of bytes {bytes:?} of {memory}, which has {size} bytes")]
    OutOfBounds {
        memory: Memory,
        bytes: Range<u64>,
        size: u64,
        access: Access,
    },

    #[error(
        "misaligned: {access} of bytes {bytes:?} of {memory} starts {excess} bytes past a \
         multiple of {alignment}"
    )]
    Misaligned {
        memory: Memory,
        bytes: Range<u64>,
        alignment: u64,
        excess: u64,
        access: Access,
    },

    #[error("race on bytes {bytes:?} of {memory}: no barrier between {first} and {second}")]
    LdsRace {
        memory: Memory,
        bytes: Range<u64>,
        first: Access,
        second: Access,
    },

    #[error("race on bytes {bytes:?} of {memory}: nothing orders {first} and {second}")]
    GlobalRace {
        memory: Memory,
        bytes: Range<u64>,
        first: Access,
        second: Access,
    },

    #[error(
        "race on bytes {bytes:?} of {memory}: {writer} wrote them, and {reader} started a product \
         on them with no fence between; use the stage's `sync` in place of `sync_cube`"
    )]
    UnfencedProduct {
        memory: Memory,
        bytes: Range<u64>,
        writer: Thread,
        reader: Thread,
    },

    #[error(
        "race on bytes {bytes:?} of {memory}: {writer} wrote them while a product that {reader} \
         started was reading them; put its `finish` and then a barrier before the write"
    )]
    WriteDuringProduct {
        memory: Memory,
        bytes: Range<u64>,
        writer: Thread,
        reader: Thread,
    },

    #[error(
        "race on bytes {bytes:?} of {memory}: {writer} wrote them while a copy that {copier} \
         started was still to arrive; put `await_copies` before the write"
    )]
    WriteDuringCopy {
        memory: Memory,
        bytes: Range<u64>,
        writer: Thread,
        copier: Thread,
    },

    #[error("{thread} read bytes {bytes:?} of {memory}, which nothing had written")]
    UnwrittenLds {
        memory: Memory,
        bytes: Range<u64>,
        thread: Thread,
    },

    #[error("bytes {bytes:?} of {memory} were stored by both {first} and {second}")]
    OverlappingStores {
        memory: Memory,
        bytes: Range<u64>,
        first: Thread,
        second: Thread,
    },

    #[error("only part of a workgroup reached a barrier: {arrived} did, and {missing} did not")]
    PartialBarrier { arrived: Thread, missing: Thread },

    #[error("{thread} shuffled from lane {source_lane}, which is inactive")]
    ShuffleFromInactiveLane { thread: Thread, source_lane: usize },

    #[error("{thread} shuffled from lane {source_lane}, which its wave does not have")]
    ShuffleFromAbsentLane { thread: Thread, source_lane: usize },

    #[error("nothing wrote bytes {bytes:?} of {memory}")]
    UnwrittenOutput { memory: Memory, bytes: Range<u64> },

    #[error("bytes {bytes:?} of {memory} were written, the first by {writer}, and never read")]
    UnreadLds {
        memory: Memory,
        bytes: Range<u64>,
        writer: Thread,
    },
}

impl Fault {
    pub(crate) fn unsupported(operation: impl Into<String>) -> Self {
        let operation = operation.into();
        Fault::Unsupported { operation }
    }
}

/// Everything wrong with one launch.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// The kernel's name.
    pub kernel: String,
    /// The first few faults of each kind. There is at least one.
    pub faults: Vec<Fault>,
    /// How many more there were.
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
