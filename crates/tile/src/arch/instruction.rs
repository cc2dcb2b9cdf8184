//! What each hardware instruction does, and which architectures have it.

use std::fmt;

use wavetile_layout::atom::{
    CopyInstruction, CopyKind, GroupInstruction, LaneMove, MatrixInstruction, ScaledInstruction,
    buffer_flags,
};

use crate::{Arch, Family, Format};

/// An operation as one architecture performs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Instruction {
    /// The architecture that the kernel was expanded for.
    pub arch: Arch,
    /// What it does.
    pub operation: Operation,
}

/// What an instruction does. Each variant's doc starts with its operands, in parentheses.
///
/// Operands and results are `u32` words unless they are called `f32`. A float in a word is its bit
/// pattern, and packed elements start at the least significant end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    /// `(low, high, selector)`: picks four of the eight bytes. `v_perm_b32` takes one selector byte
    /// for each result byte: 0 to 7, or 8 to 11 for the sign of byte 1, 3, 5 or 7. `prmt` takes one
    /// nibble for each: 0 to 7, plus 8 for that byte's sign.
    PermuteBytes,
    /// `(word)`: copies one half of the word to both halves. Packed f16 or bf16 arithmetic can do
    /// that for free.
    RepeatHalf {
        /// Which half.
        is_high: bool,
    },
    /// `(word, mask, bits)`: `(word & mask) ^ bits`. `ptxas` would take two instructions for two constants.
    MaskAndFlip,
    /// `(low, high, bytes)`: the four bytes that start at `bytes % 4`.
    ShiftBytes,
    /// `(a, b)`: the unsigned maximum of each half.
    MaxHalves,
    /// `(a, b)`: the greater magnitude of two floats, or NaN if either is.
    MaxMagnitudes,
    /// `(a, b)`: the greater of two f32 values, or NaN if either is. It takes +0 to be greater than -0.
    MaxFloats,
    /// `(a, b)`: the product of each f16 half.
    MultiplyF16,
    /// `(a, b, c)`: `a * b + c` in each half, which is f16 or bf16. It rounds once, and keeps subnormals.
    MultiplyAddHalves(Format),
    /// `(value, low, high)`: the median of three floats. It loses a NaN.
    Median,
    /// Two floats to a pair of f16 or bf16.
    Pack(Format),
    /// A pair of f16 to two floats.
    UnpackF16,
    /// Four floats to four fp8. NVIDIA saturates; AMD overflows to NaN or infinity.
    EncodeFp8(Format),
    /// Two pairs of f16 to four fp8, saturating.
    EncodeFp8FromF16(Format),
    /// Four fp8 to four floats.
    DecodeFp8(Format),
    /// Four e4m3 to two pairs of f16.
    DecodeE4m3ToF16,
    /// `(codes, scale)`: converts the four e2m1 codes in the word's first and last bytes to f32,
    /// f16 or bf16. The results are multiplied by the e8m0 in the exponent field of `scale`.
    DecodeE2m1(Format),
    /// `(four floats, scale)`: divides by a scale as in `DecodeE2m1`, and puts the e2m1 codes in a
    /// word's first and last bytes. The other two bytes are unspecified, and so is the code for NaN.
    EncodeE2m1,
    /// 2 to the power of an `f32`, approximately. Subnormal results are flushed to zero.
    Exp2,
    /// The reciprocal of an `f32`, approximately. Subnormals are flushed to zero.
    Reciprocal,
    /// The hyperbolic tangent of an `f32`, approximately.
    Tanh,
    /// A word from another lane, which must be active.
    MoveLanes(LaneMove),
    /// `(word)`: the same word. This emits no instruction, but stops the compiler from folding the
    /// word's producer into its user.
    Opaque,
    /// `(address of 8 aligned bytes in LDS)`: the two words that [`CopyKind::LoadTransposed`] gives.
    LoadTransposed {
        /// The bits in an element: 16 or 8.
        bits: usize,
    },
    /// The words of A, the words of B and the `f32` accumulators, to new accumulators.
    Matrix(MatrixInstruction),
    /// `(the operands of Matrix, scale of A, scale of B)`: a matrix product of MX codes. A scale is
    /// the low byte of its word.
    ScaledMatrix(ScaledInstruction),
    /// `(row address in LDS)`: a word from each of `count` 8 x 8 matrices of 16-bit elements.
    LoadMatrices {
        /// 1, 2 or 4.
        count: usize,
        /// Whether each matrix is transposed.
        transposed: bool,
    },
    /// `(address in LDS, global address, bytes)`: starts to copy `bytes`, and fills the rest of the
    /// 16 bytes with zeros.
    StartCopy {
        /// Whether it passes through the L1 cache.
        cached: bool,
    },
    /// `(global address, words)`: adds them to the f32 values there, each atomically. The address is
    /// aligned for all of them together.
    AddFloats {
        /// 2 or 4.
        count: usize,
    },
    /// Commits the lane's uncommitted copies as one group.
    CommitCopies,
    /// Waits for all but the lane's latest `pending` groups of copies.
    AwaitCopies {
        /// How many groups may stay in flight.
        pending: usize,
    },
    /// `(buffer, bound, scalar offset, vector offset)`: loads from the sum of the two offsets. It
    /// gives zeros if the vector offset is not less than the bound.
    ///
    /// Chips differ in whether they check the scalar offset, and in how they treat an access that
    /// is partly in range. Neither the scalar offset nor the end of an access may therefore exceed
    /// the bound.
    BufferLoad {
        /// 1, 2, 4, 8 or 16. Fewer than four fill the low bytes of one word.
        bytes: usize,
    },
    /// `(the operands of BufferLoad, words)`: stores the words, unless the vector offset is out of
    /// range. With 16 bytes, the scalar offset must be the constant 0. Otherwise the compiler may
    /// reuse the words' registers too early.
    BufferStore {
        /// As for a load.
        bytes: usize,
    },
    /// `(the operands of BufferLoad, address in LDS)`: starts to load 16 bytes, or zeros, straight
    /// into LDS. The whole wave passes one address, and lane `l` writes `16 * l` bytes after that address.
    DirectLoad,
    /// Waits for the wave's direct loads, which finish in order.
    AwaitLoads {
        /// How many of the latest loads may stay in flight. With `None` this emits no instruction,
        /// but the compiler still moves no memory access across it.
        outstanding: Option<usize>,
    },
    /// Waits for the wave's loads from LDS and its stores there, which a direct load could overtake.
    AwaitLds,
    /// `(address in LDS)`: a plain load, before which the compiler does not wait for direct loads.
    LoadLds {
        /// As for [`Operation::BufferLoad`].
        bytes: usize,
    },
    /// A barrier of the workgroup that orders only LDS, and leaves direct loads in flight.
    SyncLds,
    /// `(value)`: the first lane's value, in a scalar register.
    FirstLane,
    /// A hint for the compiler's scheduler, which emits no instruction. It asks for `count`
    /// instructions of one kind to come after those that the earlier hints asked for.
    Schedule {
        /// Which instructions.
        work: Work,
        /// How many.
        count: usize,
    },
    /// `(A, address of B in LDS, f32 accumulators)`: starts their product. A is its address in LDS,
    /// or the lane's words in the order of K. There are accumulators only if the instruction adds.
    StartGroupMatrix(GroupInstruction),
    /// `(the results of StartGroupMatrix)`: waits for the product, and gives the `f32` accumulators.
    FinishGroupMatrix(GroupInstruction),
    /// `(any f32 values)`: computes nothing, but the compiler moves no instruction across it, and
    /// computes the values before it.
    KeepOrder,
    /// Orders the lane's writes to LDS before any later `wgmma` or tensor copy.
    FenceLds,
    /// `(barrier, arrivals)`: makes the 8 bytes at an address in LDS a barrier in phase 0. A phase
    /// ends when it has had that many arrivals, and all the bytes that it expects.
    InitBarrier,
    /// `(barrier)`: one arrival.
    Arrive,
    /// `(barrier, workgroup)`: one arrival at the barrier with that address, in the given workgroup
    /// of the cluster.
    ArriveInCluster,
    /// `(barrier, bytes)`: makes the present phase expect more bytes, and then arrives.
    ExpectBytes,
    /// `(barrier, parity)`: waits until the parity of the current phase differs from `parity`.
    AwaitPhase,
    /// `(tensor map)`: starts to fetch the map, so that the first copy need not wait for it.
    PrefetchMap,
    /// `(address in LDS, barrier, tensor map, coordinates)`: starts to copy one box of a tensor to
    /// LDS, and then counts its bytes at the barrier. Elements outside the tensor arrive as zeros.
    LoadBox {
        /// How many coordinates there are. They are signed, and the contiguous axis comes first.
        rank: usize,
        /// With 1, it copies to its own workgroup. Otherwise it copies to the same addresses in
        /// each workgroup of a cluster of this size.
        workgroups: usize,
    },
    /// `(address in LDS, tensor map, coordinates)`: starts to copy one box from LDS to a tensor.
    /// Elements outside the tensor are left out, and no coordinate may be negative.
    StoreBox {
        /// How many coordinates there are. The contiguous axis comes first.
        rank: usize,
    },
    /// Waits until the lane's [`Operation::StoreBox`]es have read their LDS.
    AwaitStores,
    /// A barrier for all threads of the cluster. The only writes that it orders are those of
    /// [`Operation::InitBarrier`].
    SyncCluster,
    /// Makes a team of the whole waves that run it. They run independently of the other waves, and
    /// every later `sync_cube` waits for this team alone.
    EnterTeam {
        /// Which of the hardware's barriers the team uses, from 1.
        barrier: usize,
        /// The threads in the team.
        threads: usize,
    },
    /// `(barrier)`: a warpgroup waits at that hardware barrier until another has passed it the turn.
    AwaitTurn,
    /// `(barrier)`: a warpgroup arrives at that hardware barrier without waiting, which passes the
    /// turn on.
    PassTurn,
    /// Changes how many registers each lane has. Four waves must run it together.
    SetRegisters {
        /// The new number, a multiple of 8.
        count: usize,
        /// Whether the number grows. If it does, the instruction waits until other waves have
        /// released registers.
        grows: bool,
    },
    /// A hint for the compiler, which emits no instruction. It is placed before the kernel, and
    /// limits the registers so that `workgroups` fit on a CU.
    Resident {
        /// One or more.
        workgroups: usize,
    },
    /// A note for the emulator's checker, which is no instruction. The global loads from here to the
    /// next [`Operation::UseBytes`] fetch more bytes than the kernel uses.
    Overfetch,
    /// `(global address, bytes)`: a note for the checker of which overfetched bytes are used.
    UseBytes,
    /// `(global address, bytes, index's offset)`: a note for the checker that those bytes are stored
    /// through that entry of an index tensor.
    Scatter,
    /// `(address of a word's first byte, mask)`: the emulator's form of a load of that word. It reads
    /// only the nibbles that the mask covers.
    LoadPart,
    /// `(the operands of LoadPart, bits)`: the emulator's form of the two atomic operations that
    /// replace the masked bits.
    StorePart,
}

/// A kind of instruction, for [`schedule`](super::schedule()).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Work {
    /// MFMA or WMMA.
    Matrix,
    /// A load from global memory, to registers or to LDS.
    GlobalLoad,
    /// A load from LDS.
    LdsLoad,
    /// A store to LDS.
    LdsStore,
}

/// The type of a result.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Register {
    Word,
    Float,
}

/// The pattern of the operations that make up tensor copies and teams.
macro_rules! of_tensor_copies {
    () => {
        Self::InitBarrier
            | Self::Arrive
            | Self::ArriveInCluster
            | Self::ExpectBytes
            | Self::AwaitPhase
            | Self::PrefetchMap
            | Self::LoadBox { .. }
            | Self::StoreBox { .. }
            | Self::AwaitStores
            | Self::SyncCluster
            | Self::EnterTeam { .. }
            | Self::AwaitTurn
            | Self::PassTurn
            | Self::SetRegisters { .. }
            | Self::Resident { .. }
    };
}

impl Operation {
    /// Whether `arch` has this instruction.
    pub fn exists_on(self, arch: Arch) -> bool {
        let native = |format: Format| {
            format.fp8_family().is_some() && format.fp8_family() == arch.info().native_fp8
        };
        let copies = |kind| CopyInstruction::find(arch, kind).is_some();
        match self {
            Self::PermuteBytes
            | Self::ShiftBytes
            | Self::MultiplyF16
            | Self::UnpackF16
            | Self::Pack(Format::F16)
            | Self::Exp2
            | Self::Reciprocal
            | Self::Overfetch
            | Self::UseBytes
            | Self::LoadPart
            | Self::StorePart
            | Self::Scatter => true,
            Self::MultiplyAddHalves(format) => {
                matches!(format, Format::F16 | Format::Bf16) && !arch.is_amd()
            }
            Self::MoveLanes(how) => how.exists_in(arch.family()),
            Self::LoadTransposed { bits } => copies(CopyKind::LoadTransposed { bits }),
            Self::Matrix(instruction) => instruction.arch == Some(arch),
            Self::ScaledMatrix(instruction) => instruction.unscaled().arch == Some(arch),
            Self::StartGroupMatrix(group) | Self::FinishGroupMatrix(group) => group.arch == arch,
            Self::FenceLds | Self::KeepOrder | of_tensor_copies!() => {
                GroupInstruction::exists_on(arch)
            }
            Self::LoadMatrices { transposed, .. } => copies(CopyKind::LoadMatrices { transposed }),
            Self::StartCopy { .. } | Self::CommitCopies | Self::AwaitCopies { .. } => {
                copies(CopyKind::Asynchronous)
            }
            Self::AddFloats { .. } => matches!(arch.family(), Family::Hopper | Family::Blackwell),
            Self::MaxHalves => !matches!(arch.family(), Family::Ampere | Family::Ada),
            Self::BufferLoad { .. } | Self::BufferStore { .. } => buffer_flags(arch).is_some(),
            Self::DirectLoad
            | Self::AwaitLoads { .. }
            | Self::AwaitLds
            | Self::LoadLds { .. }
            | Self::SyncLds
            | Self::FirstLane => copies(CopyKind::Direct),
            Self::Median | Self::Opaque | Self::Schedule { .. } => arch.is_amd(),
            Self::Pack(format) => {
                format == Format::Bf16 && (arch.family() == Family::Cdna4 || !arch.is_amd())
            }
            Self::DecodeE2m1(format) => {
                matches!(format, Format::F32 | Format::F16 | Format::Bf16)
                    && Self::EncodeE2m1.exists_on(arch)
            }
            Self::EncodeE2m1 => arch.family() == Family::Cdna4,
            Self::EncodeFp8(format) => native(format),
            Self::DecodeFp8(format) => native(format) && arch.is_amd(),
            Self::EncodeFp8FromF16(format) => native(format) && !arch.is_amd(),
            Self::DecodeE4m3ToF16 => native(Format::E4m3) && !arch.is_amd(),
            Self::RepeatHalf { .. }
            | Self::MaskAndFlip
            | Self::MaxMagnitudes
            | Self::MaxFloats
            | Self::Tanh => !arch.is_amd(),
        }
    }

    /// How many results it has, and their type.
    pub(super) fn results(self) -> (usize, Register) {
        match self {
            Self::PermuteBytes
            | Self::ShiftBytes
            | Self::MaxHalves
            | Self::MultiplyF16
            | Self::MultiplyAddHalves(_)
            | Self::RepeatHalf { .. }
            | Self::MaskAndFlip
            | Self::LoadPart
            | Self::MaxMagnitudes
            | Self::Median
            | Self::FirstLane
            | Self::Opaque
            | Self::Pack(_)
            | Self::EncodeE2m1
            | Self::EncodeFp8(_)
            | Self::EncodeFp8FromF16(_) => (1, Register::Word),
            Self::UnpackF16 | Self::DecodeE4m3ToF16 => (2, Register::Word),
            Self::MoveLanes(LaneMove::Swap { .. }) | Self::LoadTransposed { .. } => {
                (2, Register::Word)
            }
            Self::MoveLanes(_) => (1, Register::Word),
            Self::DecodeFp8(_) => (4, Register::Word),
            Self::DecodeE2m1(format) => (format.bytes_for(4) / 4, Register::Word),
            Self::Exp2 | Self::Reciprocal | Self::Tanh | Self::MaxFloats => (1, Register::Float),
            Self::Matrix(instruction) => (instruction.accumulators(), Register::Float),
            Self::ScaledMatrix(scaled) => (scaled.unscaled().accumulators(), Register::Float),
            Self::LoadMatrices { count, .. } => (count, Register::Word),
            Self::BufferLoad { bytes } | Self::LoadLds { bytes } => {
                (bytes.div_ceil(4), Register::Word)
            }
            Self::StartGroupMatrix(group) | Self::FinishGroupMatrix(group) => {
                (group.accumulators(), Register::Float)
            }
            Self::StartCopy { .. }
            | Self::AddFloats { .. }
            | Self::CommitCopies
            | Self::AwaitCopies { .. }
            | Self::BufferStore { .. }
            | Self::DirectLoad
            | Self::AwaitLoads { .. }
            | Self::AwaitLds
            | Self::SyncLds
            | Self::Schedule { .. }
            | Self::Overfetch
            | Self::UseBytes
            | Self::Scatter
            | Self::StorePart
            | Self::FenceLds
            | Self::KeepOrder
            | of_tensor_copies!() => (0, Register::Word),
        }
    }

    /// Whether lanes exchange data in this operation, so that the whole wave must run it together.
    pub fn is_wave_wide(self) -> bool {
        matches!(
            self,
            Self::Matrix(_)
                | Self::ScaledMatrix(_)
                | Self::DirectLoad
                | Self::FirstLane
                | Self::LoadTransposed { .. }
                | Self::LoadMatrices { .. }
                | Self::StartGroupMatrix(_)
                | Self::FinishGroupMatrix(_)
        )
    }

    /// Whether it is part of tensor copies and teams, which only some back ends can compile.
    pub(super) fn needs_tensor_copies(self) -> bool {
        matches!(self, of_tensor_copies!())
    }

    pub(super) fn touches_memory(self) -> bool {
        self.needs_tensor_copies()
            || matches!(
                self,
                Self::LoadMatrices { .. }
                    | Self::StartCopy { .. }
                    | Self::AddFloats { .. }
                    | Self::CommitCopies
                    | Self::AwaitCopies { .. }
                    | Self::BufferLoad { .. }
                    | Self::BufferStore { .. }
                    | Self::DirectLoad
                    | Self::AwaitLoads { .. }
                    | Self::LoadLds { .. }
                    | Self::AwaitLds
                    | Self::SyncLds
                    | Self::StartGroupMatrix(_)
                    | Self::FinishGroupMatrix(_)
                    | Self::FenceLds
                    | Self::LoadTransposed { .. }
                    | Self::LoadPart
                    | Self::StorePart
            )
    }

    /// Whether a compiler may move, merge or drop it.
    pub(super) fn is_pure(self) -> bool {
        let is_note = matches!(self, Self::KeepOrder | Self::Schedule { .. });
        let reads_lanes = self.is_wave_wide() || matches!(self, Self::MoveLanes(_));
        !reads_lanes && !self.touches_memory() && !is_note
    }
}

impl fmt::Display for Instruction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} on {}", self.operation, self.arch)
    }
}
