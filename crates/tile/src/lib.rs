//! Tile windows and LDS primitives for CubeCL kernels, correct on both wave32 and wave64.
//!
//! On the host, a [`Descriptor`] says where elements lie, a [`Distribution`] says which lane holds
//! which element, and a [`Plan`] checks both against the device and sizes the launch. In a kernel,
//! a [`View`] gives a [`Window`], which loads and stores a [`Tile`].
//!
//! These pages say wave, lane, workgroup and LDS for CubeCL's plane, unit, cube and shared memory.

#[macro_use]
mod kernel_type;

/// The layers of the tile algebra, each of which uses only those before it: `arch`, `emit`,
/// `memory`, `tile` and `host`. What they share among themselves is `pub(in crate::algebra)`, so
/// `blocks` can use only the public API.
#[path = "."]
mod algebra {
    pub mod arch;
    pub mod emit;
    pub mod host;
    pub mod memory;
    pub mod tile;
}
mod blocks;

pub use algebra::{
    arch::{Target, produce, producer_count, refuse},
    host::{
        Assume, Element, Grid, GridArg, GridExpand, LdsArg, Memo, Memoized, Origins, OriginsExpand,
        Plan, TensorMapArgument, TensorView, ViewArg,
    },
    memory::{
        Barriers, BarriersExpand, Lds, LdsExpand, Origin, OriginExpand, TensorMap, TensorMapExpand,
        View, ViewExpand,
    },
    tile::{
        Fragments, FragmentsExpand, Indexed, IndexedExpand, PendingCopy, PendingCopyExpand,
        PendingProduct, PendingProductExpand, Product, Reduction, Tile, TileExpand, TileOrScalar,
        TileOrScalarExpand, TileOrView, Window, WindowExpand, sync_operands,
    },
};
pub use blocks::{
    epilogue::{
        Activation, Epilogue, EpilogueArg, EpilogueExpand, EpilogueSpec, Output, PendingEpilogue,
        PendingEpilogueExpand,
    },
    pipeline::{
        Pipeline, PipelineArg, PipelineExpand, PipelineSpec, PipelineTile, PipelineTileExpand,
        Schedule, Stage, StageExpand, Staging, Step, StepExpand, Steps, StepsExpand, Tiles,
        TilesExpand, Tiling,
    },
    ring::{Ring, RingExpand},
};
pub use float8;
pub use half;
pub use num_traits;
pub use wavetile_layout::{
    Accumulator, Arch, Axis, Banks, Descriptor, Digit, Distribution, Error, Extent, Family, Format,
    Layout, LdsAccess, LdsLayout, MAX_RANK, Mode, Overflow, Route, SECTOR, Swizzle, WIDEST_ACCESS,
    Workgroup, atom::Operand,
};

/// Descriptors: where each element of a tensor lies.
pub mod descriptor {
    pub use wavetile_layout::{Descriptor, Extent, MAX_RANK};
}

/// Distributions: which wave, lane and register holds each element of a tile.
pub mod distribution {
    pub use wavetile_layout::{Accumulator, Axis, Digit, Distribution, Workgroup};
}

/// The element formats, and exact conversion among them.
pub mod format {
    pub use wavetile_layout::{Format, Overflow};

    pub use crate::algebra::{
        host::{Dtype, Element},
        tile::convert_words,
    };
}

/// Hardware instructions, each with its lowerings and a portable equivalent.
///
/// A function here picks its path from the device's properties as the kernel is expanded. The
/// hardware path puts a [`HardwareOp`](isa::HardwareOp) in the kernel, which both of CubeCL's back
/// ends lower and the emulator executes.
pub mod isa {
    pub use wavetile_layout::atom::{
        CopyInstruction, CopyKind, GroupInstruction, LaneMove, MatrixInstruction, MatrixProperties,
        ScaledInstruction,
    };

    pub use crate::algebra::{
        arch::{
            HardwareOp, Instruction, InstructionAttr, Operation, Work, approximate_exp2,
            approximate_reciprocal, approximate_tanh, has, in_turns, keep_order, schedule,
        },
        emit::{exchange_lanes, max_halves, permute_bytes, shift_bytes},
        memory::{
            Chunk, HalfChunk, await_copies, commit_copies, load_matrices, load_transposed,
            start_copy, sync_lds,
        },
        tile::{MxOperands, matrix_multiply},
    };
}

/// Layouts of tiles in LDS, the model of their bank conflicts, and the solver that chooses them.
pub mod lds {
    pub use wavetile_layout::lds::{
        Addresses, BankProperties, BankRule, Banks, Boxes, Conflicts, Direction, InstructionCost,
        LdsAccess, LdsInstructions, LdsLayout, Swizzle,
    };
}

pub mod quant;

/// The properties that a device reports, together with its row of the architecture table.
pub mod target {
    pub use wavetile_layout::{Arch, ArchInfo, Chip, Family, Fp8Family};

    pub use crate::algebra::arch::{
        ATTACHED_FINGERPRINT, EMULATOR_FINGERPRINT, RuntimeKind, Target, for_compiler, run_as,
    };
}
