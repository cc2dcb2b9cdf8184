//! Moving 16 bytes at a time from global memory to LDS, and from LDS to matrix operands.

#![allow(missing_docs, reason = "`#[cube]` adds a module with no docs")]

use cubecl::{ir::ExpandValue, prelude::*};
use pliron::value::Value;

use crate::algebra::{
    arch::{Operation, direct, has, is_emulated, op},
    emit::permute_bytes,
};

/// Sixteen aligned bytes in memory.
pub type Chunk = Vector<u32, Const<4>>;

/// Starts to copy the first `bytes` of `from`, in global memory, to `to`, in LDS, and fills the
/// rest of `to` with zeros. `bytes` is 0 to 16; with 0, `from` is not read.
///
/// `to` is unspecified until [`commit_copies()`] has put the copy in a group and [`await_copies()`]
/// has waited for that group. Other lanes also need a barrier before they read `to`. The copy is
/// `cp.async` on NVIDIA, and a load and a store elsewhere.
#[cube]
pub fn start_copy(to: &mut Chunk, from: &Chunk, bytes: u32) {
    if has(comptime!(Operation::StartCopy { cached: false })) {
        emit_copy(to, from, bytes, false);
    } else {
        let mut chunk = Chunk::new(0u32);
        if bytes > 0 {
            chunk = *from;
        }
        #[unroll]
        for word in 0..4usize {
            let start = word as u32 * 4;
            let kept = clamp(bytes, start, start + 4) - start;
            // In two steps, because a shift by 32 is undefined.
            let dropped = 0xffff_ffffu32 << (kept * 4) << (kept * 4);
            chunk.insert(word, chunk.extract(word) & (dropped ^ 0xffff_ffffu32));
        }
        *to = chunk;
    }
}

/// Makes one group of the copies that this lane has started since its last group.
#[cube]
pub fn commit_copies() {
    intrinsic!(|scope| {
        op::emit(scope, Operation::CommitCopies, []);
        direct::commit(scope);
    })
}

/// Waits until at most the latest `pending` of this lane's groups of copies are unfinished.
///
/// gfx950 counts loads instead of groups. On that chip, this call waits longer than necessary
/// unless all the kernel's groups have the same size and no branch lies between a copy and its
/// commit. A copy from outside a view writes zeros, so you need no branch to skip such a copy.
#[cube]
#[allow(unused_variables, reason = "they are used as the kernel is expanded")]
pub fn await_copies(#[comptime] pending: usize) {
    intrinsic!(|scope| {
        op::emit(scope, Operation::AwaitCopies { pending }, []);
        direct::wait(scope, pending);
    })
}

/// A barrier like `sync_cube` that orders accesses to LDS, but not those to global memory. Use it
/// while copies are in flight, because on gfx950 `sync_cube` waits for all of them.
#[cube]
pub fn sync_lds() {
    intrinsic!(
        |scope| if op::emit(scope, Operation::SyncLds, []).is_none() {
            sync_cube::expand(scope);
        }
    )
}

/// Loads `count` (1, 2 or 4) matrices of 8 x 8 16-bit elements from LDS, and returns a word of
/// each. It is `ldmatrix` on NVIDIA, and a load and shuffles elsewhere.
///
/// Lane `8 * m + r` passes row `r` of matrix `m`; the other lanes pass any row. Lane `l` gets two
/// elements of row `l / 4`, starting at column `2 * (l % 4)`. If `transposed`, rows and columns are
/// swapped in that rule. The whole wave must call this function. On wave64, each group of 32 lanes
/// acts independently.
#[cube]
pub fn load_matrices(
    row: &Chunk,
    #[comptime] count: usize,
    #[comptime] transposed: bool,
) -> Sequence<u32> {
    if comptime!(!matches!(count, 1 | 2 | 4)) {
        push_validation_error(comptime!(format!(
            "`load_matrices` loads 1, 2 or 4 matrices, not {count}"
        )));
    }
    let operation = comptime!(Operation::LoadMatrices { count, transposed });
    let mut words = Sequence::new();
    if has(operation) {
        emit_load::<Chunk>(row, &mut words, operation);
    } else {
        let held = *row;
        let lane = UNIT_POS_PLANE % 32;
        #[unroll]
        for matrix in 0..count {
            let first = UNIT_POS_PLANE - lane + matrix as u32 * 8;
            if transposed {
                let upper = first + lane % 4 * 2;
                let (low, high) = (
                    word_of(held, upper, lane / 8),
                    word_of(held, upper + 1, lane / 8),
                );
                let shift = lane / 4 % 2 * 16;
                words.push(permute_bytes(
                    low >> shift,
                    high >> shift,
                    comptime!([0, 1, 4, 5]),
                ));
            } else {
                words.push(word_of(held, first + lane / 4, lane % 4));
            }
        }
    }
    words
}

/// Word `index` of the chunk that `lane` holds.
#[cube]
fn word_of(held: Chunk, lane: u32, index: u32) -> u32 {
    let mut word = 0u32;
    #[unroll]
    for i in 0..4usize {
        word = select(
            index == i as u32,
            plane_shuffle(held.extract(i), lane),
            word,
        );
    }
    word
}

#[cube]
#[allow(unused_variables, reason = "they are used as the kernel is expanded")]
pub(in crate::algebra) fn emit_copy(
    to: &mut Chunk,
    from: &Chunk,
    bytes: u32,
    #[comptime] cached: bool,
) {
    intrinsic!(|scope| {
        let bytes = ExpandValue::from(bytes.read_value(scope));
        op::emit(
            scope,
            Operation::StartCopy { cached },
            [to.expand, from.expand, bytes],
        );
    })
}

#[cube]
#[allow(unused_variables, reason = "they are used as the kernel is expanded")]
pub(super) fn emit_load<T: CubePrimitive>(
    row: &T,
    words: &mut Sequence<u32>,
    #[comptime] operation: Operation,
) {
    intrinsic!(|scope| {
        for word in op::emit(scope, operation, [row.expand])
            .into_iter()
            .flatten()
        {
            words.__expand_push_method(scope, word.into());
        }
    })
}

/// Emits `loads` that fetch more bytes than the kernel uses. `used` gives a pointer and a
/// count for each range that the kernel does use. There must be at least one range.
///
/// Another thread may store to the surplus bytes, and the emulator's checker must not report that
/// as a race. On a GPU, only the loads are emitted.
pub(in crate::algebra) fn overfetch<T>(
    scope: &Scope,
    loads: impl FnOnce() -> T,
    used: impl FnOnce() -> Vec<[Value; 2]>,
) -> T {
    if !is_emulated(scope) {
        return loads();
    }
    op::emit(scope, Operation::Overfetch, []);
    let loaded = loads();
    for stretch in used() {
        op::emit(scope, Operation::UseBytes, stretch.map(Into::into));
    }
    loaded
}
