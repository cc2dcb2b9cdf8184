//! What the emulator keeps on request: launches, LDS accesses, and what each barrier prevents.

use std::{fmt, ops::Range, sync::Arc};

use cubecl::{CompilationError, CubeDim, CubeKernel, define_kernel};
use cubecl_server::kernel::KernelDefinition;
use wavetile::Arch;

use crate::{AccessKind, Fault, runtime::Replay};

/// A launch that was recorded.
#[derive(Clone)]
#[non_exhaustive]
pub struct Launch {
    /// The kernel, with its compile-time arguments.
    pub kernel: Arc<dyn CubeKernel>,
    /// The architecture that it was launched on.
    pub arch: Arch,
    /// The lanes in a wave there.
    pub wave_size: usize,
    /// The threads of a workgroup along each axis.
    pub cube_dim: CubeDim,
    /// The workgroups along each axis.
    pub cube_count: [u32; 3],
    pub(crate) replay: Replay,
}

impl Launch {
    /// Expands the kernel again, into the form that a CubeCL compiler takes.
    pub fn definition(&self) -> Result<KernelDefinition, CompilationError> {
        define_kernel(&*self.kernel)
    }

    /// Its scalars, and the lengths and strides of its tensors, as CubeCL packs them.
    pub fn info(&self) -> &[u8] {
        &self.replay.arguments
    }

    /// The byte range of each of its buffers within that buffer's allocation.
    pub fn buffers(&self) -> &[Range<u64>] {
        &self.replay.buffers
    }

    /// Runs only the first workgroup, and returns its memory accesses. The run has the launch's own
    /// scalars and buffer lengths, with zeros in every buffer. It stops after about `steps`
    /// operations, summed over its waves, so a large launch takes no longer than a small one.
    pub fn trace(&self, steps: u64) -> Result<Trace, Fault> {
        self.replay.trace(self, steps)
    }
}

impl fmt::Debug for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Launch")
            .field("kernel", &self.kernel.name())
            .field("cube_dim", &self.cube_dim)
            .field("cube_count", &self.cube_count)
            .finish()
    }
}

/// One LDS instruction, as one wave executed it.
pub type LdsAccess = WaveAccess;

/// One memory instruction, as one wave executed it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WaveAccess {
    /// Identifies the instruction within the kernel. The number is the same in every wave and every
    /// loop iteration.
    pub instruction: usize,
    /// The wave within its workgroup.
    pub wave: usize,
    /// Whether it was a load, a store or an atomic.
    pub kind: AccessKind,
    /// The bytes that each lane moved.
    pub width: usize,
    /// Each lane's byte address in the workgroup's LDS or in a buffer's allocation, or `None` if
    /// the lane was inactive or absent.
    pub addresses: Vec<Option<usize>>,
}

/// The accesses that [`Launch::trace`] recorded.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Trace {
    /// The accesses to LDS, in order.
    pub lds: Vec<WaveAccess>,
    /// The accesses to global memory, in order.
    pub global: Vec<WaveAccess>,
    /// The [number](WaveAccess::instruction) of each LDS instruction of the kernel, reached or not.
    pub lds_instructions: Vec<usize>,
    /// The instruction numbers that each loop of the kernel spans.
    pub(crate) loops: Vec<Range<usize>>,
    /// Whether the workgroup reached its end within the steps that it was given.
    pub finished: bool,
}

impl Trace {
    /// Whether an access lies in a loop of the kernel.
    pub fn is_in_loop(&self, access: &WaveAccess) -> bool {
        self.loops.iter().any(|it| it.contains(&access.instruction))
    }
}

/// A kind of barrier or wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SyncKind {
    /// A barrier of the whole workgroup, or of a team.
    Barrier,
    /// A wait for asynchronous copies.
    CopyWait,
    /// A wait for `wgmma`.
    ProductWait,
    /// The fence between writes to LDS and `wgmma` or a tensor copy.
    Fence,
    /// A wait for a phase of a barrier in LDS.
    PhaseWait,
    /// A wait for tensor stores to read their LDS.
    StoreWait,
    /// A barrier of the whole cluster.
    ClusterBarrier,
}

/// One barrier or wait of a kernel, and the result of a launch without it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SyncPoint {
    /// The kernel's name.
    pub kernel: String,
    /// Its place among the kernel's barriers and waits, counted from 0 in the order of the code.
    pub number: usize,
    /// The kind of barrier or wait.
    pub kind: SyncKind,
    /// The checker's first fault without it, or `None` if this launch did not need it.
    pub fault: Option<Fault>,
}
