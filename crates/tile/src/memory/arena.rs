//! The kernel's LDS arena. All the LDS that wavetile takes is declared and counted here.

use std::ops::Range;

use cubecl::{
    ir::{OpInserter, types::ArrayType},
    prelude::*,
};
use pliron::{linked_list::ContainsLinkedList, operation::Operation, value::Value};
use wavetile_layout::lds::Arena;

use super::space::{Memory, Space};
use crate::{
    Error, Swizzle, Target, WIDEST_ACCESS,
    algebra::arch::{
        self,
        build::{PerKernel, refuse},
        team::{Split, Teams, is_outermost},
    },
};

/// Two uses of the scratch region get separate bytes, which saves a barrier, as long as the region
/// stays within this size.
const SMALL: usize = 1024;

/// What a plan with producers sets aside for its barriers, and for the gap that aligns the next block.
pub(in crate::algebra) const SMALL_BLOCKS: usize = 1024;
/// The LDS that the driver reserves for each workgroup with producers.
const RESERVED: usize = 1024;
/// The scratch region may always take this many bytes, even if fewer workgroups then fit a CU.
const LEAST_SPARE: usize = 4096;

#[derive(Default)]
struct State {
    account: Option<Arena>,
    /// The array of the scratch region.
    scratch: Option<Value>,
    /// The bytes of the scratch region that some wave may still be reading.
    busy: Range<usize>,
    /// The bytes of all small blocks.
    small: usize,
}

impl PerKernel for State {}

/// Calls `visit` on the kernel's LDS arena.
fn account<T>(scope: &Scope, visit: impl FnOnce(&mut Arena) -> T) -> T {
    let limit = arch::target(scope).map_or(usize::MAX, |target| target.lds_limit);
    State::with(scope, |it| {
        visit(it.account.get_or_insert(Arena::new(limit)))
    })
}

fn take(scope: &Scope, take: impl FnOnce(&mut Arena) -> Result<(), Error>) {
    if let Err(error) = account(scope, take) {
        refuse(scope, error);
    }
}

fn declare(scope: &Scope, bytes: usize, alignment: usize) -> Value {
    let array = ArrayType::get(scope.ctx(), u8::__expand_as_type(scope), bytes.max(1));
    scope.create_shared(array, Some(alignment))
}

fn memory(array: Value, start: usize) -> Memory {
    Memory {
        array,
        space: Space::Lds {
            start: start.into(),
            swizzle: Swizzle::NONE,
            is_operand: false,
        },
    }
}

/// A block that lasts for the whole kernel.
pub(in crate::algebra) fn block(scope: &Scope, bytes: usize, alignment: usize) -> Memory {
    // An empty block is declared with one byte. With producers, `SMALL_BLOCKS` has room for that.
    let least = usize::from(Split::of(scope).planned.is_none());
    take(scope, |account| account.add_block(bytes.max(least)));
    // A realigning load reads all of the vector that the block ends in.
    let bytes = bytes
        .checked_next_multiple_of(WIDEST_ACCESS)
        .unwrap_or(bytes);
    memory(declare(scope, bytes, alignment), 0)
}

/// A block of a few bytes. Together these count as a multiple of [`SMALL_BLOCKS`].
pub(super) fn small_block(scope: &Scope, bytes: usize) -> Memory {
    let before = State::with(scope, |it| it.small);
    let after = before + bytes.next_multiple_of(WIDEST_ACCESS);
    State::with(scope, |it| it.small = after);
    let [before, after] = [before, after].map(|it| it.next_multiple_of(SMALL_BLOCKS));
    take(scope, |account| account.add_block(after - before));
    memory(declare(scope, bytes, WIDEST_ACCESS), 0)
}

/// The LDS that a workgroup can take, if all the resident workgroups of its `teams` are to fit a CU.
pub(in crate::algebra) fn budget(target: &Target, teams: Option<Teams>) -> usize {
    let share = teams
        .zip(target.arch)
        .map(|(teams, arch)| arch.info().lds_per_cu / usize::from(teams.resident) - RESERVED);
    share.unwrap_or(usize::MAX).min(target.lds_limit)
}

/// The most bytes that a caller should request from [`scratch`].
pub(in crate::algebra) fn room_for_scratch(scope: &Scope) -> usize {
    let teams = Split::of(scope).planned.map(|(teams, _)| teams);
    let forgone = arch::target(scope).map_or(0, |it| it.lds_limit - budget(&it, teams));
    let room = account(scope, |account| account.room_for_scratch());
    room.saturating_sub(forgone).max(LEAST_SPARE).min(room)
}

/// Scratch memory of `bytes`. The caller may write it at once, and must place its own barrier
/// before reading it. The memory is valid until the next call, which places a barrier if it must
/// reuse the same bytes.
pub(in crate::algebra) fn scratch(scope: &Scope, bytes: usize) -> Memory {
    let ctx = scope.ctx();
    let entry = scope.state().entry_func.get_entry_block(ctx);
    // Inside a loop, the previous use at run time may be one that comes later in the source.
    let is_outermost = is_outermost(scope);
    let (old, busy) = State::with(scope, |it| (it.scratch, it.busy.clone()));
    let before = account(scope, |account| *account);
    let room = before.scratch().max(SMALL).min(before.room_for_scratch());
    let free = match () {
        _ if !is_outermost => None,
        _ if busy.is_empty() || bytes <= busy.start => Some(0),
        _ => Some(busy.end).filter(|start| start + bytes <= room),
    };
    if free.is_none() {
        sync_cube::expand(scope);
    }
    let start = free.unwrap_or(0);
    let end = (start + bytes).next_multiple_of(WIDEST_ACCESS);
    take(scope, |account| account.grow_scratch(start + bytes));

    let array = old.filter(|_| end <= before.scratch()).unwrap_or_else(|| {
        // The declaration must come before any branch that is still open. CubeCL appends a loop or
        // a branch only when it is complete. The exception is the branch that holds the code after
        // a `terminate!()`.
        let mut operations = entry.deref(ctx).iter(ctx).rev();
        let end_of_entry = entry.deref(ctx).get_terminator(ctx);
        let last = operations.find(|&it| Some(it) != end_of_entry);
        let declaration = old.and_then(|it| it.defining_op());
        let place = declaration
            .or(last)
            .expect("a kernel starts with an operation");
        let array = declare(
            &scope.child(OpInserter::new_before_operation(place)),
            end,
            WIDEST_ACCESS,
        );
        if let Some((old, declaration)) = old.zip(declaration) {
            old.replace_all_uses_with(scope.ctx(), &array);
            Operation::erase(declaration, scope.ctx_mut());
        }
        array
    });
    State::with(scope, |it| {
        it.scratch = Some(array);
        // A branch may be skipped, and with it the barriers that would end an earlier use.
        it.busy = match is_outermost {
            true => start..end,
            false => 0..end.max(before.scratch()),
        };
    });
    memory(array, start)
}
