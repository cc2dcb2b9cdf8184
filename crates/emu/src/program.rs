//! A compiled kernel: a flat list of instructions, each of which a whole workgroup or team executes.
//!
//! A pointer is three registers: the number of a region of memory, and a 64-bit byte offset.

use cubecl::ir::attributes::BufferIOAttr;

use crate::{
    AccessKind, Memory, SyncKind,
    check::Part,
    hardware::WaveFn,
    lanes::{LaneFn, Reg},
    matrix::group::GroupProduct,
    moves::Sources,
};

pub(crate) const POINTER_ROWS: usize = 3;

/// The most threads in a workgroup.
pub(crate) const MAX_THREADS: usize = 1024;

pub(crate) struct Program {
    pub name: String,
    pub workgroup_size: [u32; 3],
    pub instructions: Vec<Instruction>,
    pub registers: usize,
    pub presets: Vec<(Reg, Preset)>,
    /// The buffers in the order of their arguments, then the LDS allocations.
    pub regions: Vec<Region>,
    pub lds_bytes: usize,
    pub allows_overlapping_stores: bool,
    /// The workgroups in a cluster. They are neighbours along x.
    pub cluster: usize,
    /// Whether it has clusters or any [`Action::Team`].
    pub has_teams: bool,
    /// The registers that each thread starts with, if the kernel bounds them.
    pub entry_registers: Option<usize>,
}

impl Program {
    pub fn threads(&self) -> usize {
        self.workgroup_size.iter().product::<u32>() as usize
    }

    pub fn has(&self, wanted: impl Fn(&Action) -> bool) -> bool {
        self.instructions.iter().any(|it| wanted(&it.action))
    }
}

pub(crate) struct Region {
    pub memory: Memory,
    /// The region's range in LDS. A buffer's address is known only at launch.
    pub lds: std::ops::Range<usize>,
    /// Which kinds of access the program has to a buffer, by [`AccessKind`].
    pub accessed: [bool; 3],
    /// For a tensor map, what the kernel declares that it does with the tensor.
    pub tensor_map: Option<BufferIOAttr>,
}

impl Region {
    pub fn has(&self, kind: AccessKind) -> bool {
        self.accessed[kind as usize]
    }
}

/// The contents of a register that no instruction writes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Preset {
    Constant(u32),
    /// Up to four bytes of the launch's scalars and metadata.
    Argument {
        offset: usize,
        bytes: usize,
    },
    /// The thread's index in its workgroup, divided by `step`, modulo `count`.
    Thread {
        step: u32,
        count: u32,
    },
    Workgroup {
        axis: usize,
    },
    GridSize {
        axis: usize,
    },
}

pub(crate) struct Instruction {
    pub action: Action,
    pub ins: Vec<Reg>,
    pub outs: Vec<Reg>,
}

/// Combines two values of one type, given as bits.
pub(crate) type Combine = fn(u64, u64) -> u64;

pub(crate) enum Action {
    Compute(LaneFn),
    /// Copies a register to a variable, in the active threads only.
    Assign,
    /// Reads a word of the launch's metadata at a byte offset.
    Metadata,
    /// Takes a byte offset, then a local array's registers, each of which holds `unit` bytes.
    ReadLocal {
        unit: usize,
    },
    /// Takes a byte offset and a value. Its outputs are all of a local array's registers.
    WriteLocal {
        unit: usize,
    },
    /// Takes a pointer, then any operands.
    Memory(MemoryAction),
    /// Takes a lane, mask or distance, then the registers to move.
    Shuffle(Shuffle),
    /// Takes one or two registers, and gives each lane the word that the lane's entry in `Sources`
    /// selects.
    MoveLanes(Box<Sources>),
    Wave(WaveAction),
    Copy(CopyAction),
    Team(TeamAction),
    Barrier,
    /// A barrier that orders nothing in global memory.
    LdsBarrier,
    /// Tells the checker that the barrier before it orders memory across the whole device.
    DeviceFence,
    /// `wgmma`. Takes a pointer to A or its words, a pointer to B, and any accumulators.
    StartProduct(Box<GroupProduct>),
    /// Tells the checker that the waves' products have stopped reading LDS.
    FinishProducts,
    /// Tells the checker that later products and tensor copies see the threads' writes to LDS.
    FenceLds,
    /// Takes a global pointer and a count, and tells the checker that those bytes were read.
    UseBytes {
        is_lds: bool,
    },
    /// Takes a global pointer, a count and the position of an index. Tells the checker that those
    /// bytes are stored through that index.
    Scatter,
    /// Tells the checker where a section of `in_turns` begins or ends. On a GPU the warpgroups run
    /// that section one at a time, but here they run it together.
    Turn {
        begins: bool,
    },
    Unreachable,
    /// Deactivates the threads whose condition is false. Each `skip` is the jump target when no
    /// thread stays active.
    If {
        skip: usize,
    },
    Else {
        skip: usize,
    },
    Loop,
    While {
        skip: usize,
    },
    Repeat {
        start: usize,
    },
    /// Closes an `If` or a `Loop`.
    End,
}

impl Action {
    /// What kind of barrier or wait it is, if it is one.
    pub fn sync_kind(&self) -> Option<SyncKind> {
        match self {
            Action::Barrier | Action::LdsBarrier => Some(SyncKind::Barrier),
            Action::Copy(CopyAction::Await { .. }) => Some(SyncKind::CopyWait),
            Action::FinishProducts => Some(SyncKind::ProductWait),
            Action::FenceLds => Some(SyncKind::Fence),
            Action::Team(TeamAction::AwaitPhase) => Some(SyncKind::PhaseWait),
            Action::Team(TeamAction::AwaitStores) => Some(SyncKind::StoreWait),
            Action::Team(TeamAction::SyncCluster) => Some(SyncKind::ClusterBarrier),
            _ => None,
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct MemoryAction {
    pub operation: MemoryOperation,
    pub is_lds: bool,
    /// Whether the race check ignores this access, and uses an [`Action::UseBytes`] instead.
    pub overfetches: bool,
    /// The bytes that each register holds.
    pub unit: usize,
    pub bytes: usize,
    pub part: Part,
    pub alignment: usize,
}

#[derive(Clone, Copy)]
pub(crate) enum MemoryOperation {
    Load,
    /// Loads only as many of its bytes as the operand says, and gives zeros for the rest.
    LoadPrefix,
    Store,
    /// Replaces the value with its combination with the operand, and gives the old one.
    Update(Combine),
    CompareExchange,
}

impl MemoryOperation {
    pub fn kind(self) -> AccessKind {
        match self {
            MemoryOperation::Load | MemoryOperation::LoadPrefix => AccessKind::Read,
            MemoryOperation::Store => AccessKind::Write,
            _ => AccessKind::Atomic,
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum CopyAction {
    /// Takes four words, which will be copied to the addresses of the LDS store just before this
    /// instruction.
    Start,
    Commit,
    Await {
        pending: usize,
    },
}

/// Each takes the operands of the [`Operation`](wavetile::isa::Operation) of its name. A `map` is the
/// number of an argument.
#[derive(Clone, Copy)]
pub(crate) enum TeamAction {
    Enter { barrier: usize, threads: usize },
    SetRegisters { count: usize, grows: bool },
    SyncCluster,
    InitBarrier,
    Arrive,
    ArriveInCluster,
    ExpectBytes,
    AwaitPhase,
    LoadBox { map: usize, workgroups: usize },
    StoreBox { map: usize },
    AwaitStores,
}

pub(crate) enum WaveAction {
    Reduce(Combine),
    /// An exclusive scan has a value for the first lane.
    Scan {
        combine: Combine,
        first: Option<u64>,
    },
    Ballot,
    Elect,
    Hardware(WaveFn),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Shuffle {
    Index,
    Xor,
    Up,
    Down,
}
