//! Makes the warpgroups of a team take turns at one stretch of code.

use cubecl::{ir::OpInserter, prelude::*, unexpanded};
use pliron::value::Value;

use super::{
    Operation,
    build::PerKernel,
    op,
    team::{PRODUCER_WAVES, Role, Split},
};

/// Warpgroup `n` waits for its turn at the hardware barrier `FIRST_BARRIER + n`. The teams use the
/// lower barriers.
const FIRST_BARRIER: usize = Role::Consumers as usize + 1;

/// Runs `work` on one warpgroup of the [consumers](crate::produce()) at a time, in order (ping-pong
/// scheduling). In a kernel without producers, it just runs `work`. It changes no result, and
/// orders no memory access.
///
/// Warpgroups that run in lockstep all need the matrix cores at once, and then all leave them idle.
/// If they take turns at their other work, one warpgroup does that work while the others multiply.
///
/// All the consumers must reach each call. `work` must not wait for another warpgroup, so it must
/// contain no barrier and no reduction across waves. Either mistake can hang a GPU, and the
/// emulator reports both.
#[allow(unused_variables, reason = "only the expanded form runs")]
pub fn in_turns<T>(work: impl FnOnce() -> T) -> T {
    unexpanded!()
}

#[doc(hidden)]
pub mod in_turns {
    use super::*;

    pub fn expand<T>(scope: &Scope, work: impl FnOnce(&Scope) -> T) -> T {
        let Some([own, next]) = barriers(scope) else {
            return work(scope);
        };
        op::emit(scope, Operation::AwaitTurn, [own.into()]);
        let result = work(scope);
        op::emit(scope, Operation::PassTurn, [next.into()]);
        result
    }
}

/// The barrier of the running warpgroup and that of the next, once the kernel has them.
#[derive(Default)]
struct Barriers(Option<[Value; 2]>);

impl PerKernel for Barriers {}

/// The first call also inserts code at the start of the consumers, which gives the first warpgroup
/// its first turn.
fn barriers(scope: &Scope) -> Option<[Value; 2]> {
    let split = Split::of(scope);
    let (start, groups) = (split.start?, split.planned?.1.waves / PRODUCER_WAVES);
    (groups > 1).then_some(())?;
    Barriers::with(scope, |it| it.0).or_else(|| {
        let scope = &scope.child(OpInserter::new_before_operation(start));
        let (own, next) = of_group::expand(scope, split.wave?.into(), groups);
        let barriers = [own, next].map(|it| it.value(scope));
        let is_last = next.__expand_lt_method(scope, &own);
        branch::if_expand(scope, is_last, |scope| {
            op::emit(scope, Operation::PassTurn, [barriers[1].into()]);
        });
        Barriers::with(scope, |it| it.0 = Some(barriers));
        Some(barriers)
    })
}

#[cube]
fn of_group(wave: usize, #[comptime] groups: usize) -> (u32, u32) {
    let group = wave / PRODUCER_WAVES;
    (
        (group + FIRST_BARRIER) as u32,
        ((group + 1) % groups + FIRST_BARRIER) as u32,
    )
}
