//! Warp specialisation. A workgroup's waves form two *teams*: producers that copy, and consumers
//! that compute.

#![allow(missing_docs, reason = "`#[cube]` adds a module with no docs")]

use cubecl::{
    ir::{
        OpInserter,
        attributes::{EntrypointAbiAttr, EntrypointInterface},
        settings::Dim3,
    },
    prelude::*,
    unexpanded,
};
use pliron::{context::Ptr, op::Op, value::Value};

use super::{
    Operation,
    build::{PerKernel, refuse},
    op, recount,
};
use crate::Workgroup;

/// The waves in a team of producers. Only a whole warpgroup can release registers.
pub(in crate::algebra) const PRODUCER_WAVES: usize = 4;
/// The registers of a CU, and the most that a lane can have.
const REGISTERS: [usize; 2] = [1 << 16, 248];
/// Registers are granted in multiples of this.
const GRANULE: usize = 8;
/// The fewest registers that a producer can keep.
const PRODUCER_REGISTERS: usize = 24;

/// How a plan with producers runs its workgroups.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::algebra) struct Teams {
    /// The workgroups that share a CU.
    pub resident: u8,
    /// The workgroups in a cluster.
    pub cluster: u8,
    /// The producer waves in which one lane issues copies.
    pub producers: u8,
}

impl Teams {
    /// The registers of a lane: when the kernel starts, then in a producer, and in one of the `consumers`.
    pub fn registers(self, consumers: Workgroup) -> [usize; 3] {
        let whole = |count: usize| count.min(REGISTERS[1]) / GRANULE * GRANULE;
        let (own, others) = (consumers.threads(), PRODUCER_WAVES * consumers.wave_size);
        let at_first = whole(REGISTERS[0] / usize::from(self.resident) / (own + others));
        let pool = at_first * (own + others);
        let consumer = whole(pool.saturating_sub(PRODUCER_REGISTERS * others) / own);
        [at_first, whole((pool - consumer * own) / others), consumer]
    }
}

/// Who runs the code that is being expanded.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(in crate::algebra) enum Role {
    #[default]
    Everyone,
    Producer,
    Consumers,
}

#[derive(Clone, Copy, Default)]
pub(in crate::algebra) struct Split {
    /// The teams and the consumers, if the kernel's plan has producers.
    pub planned: Option<(Teams, Workgroup)>,
    pub role: Role,
    /// The wave's number, in a form that the compiler knows to be the same in all its lanes. It then
    /// keeps the addresses for `wgmma` and tensor copies in scalar registers.
    pub wave: Option<Value>,
    /// A marker operation at the start of the consumers' code, once the expansion has reached it.
    pub start: Option<Ptr<pliron::operation::Operation>>,
}

impl PerKernel for Split {}

impl Split {
    pub fn of(scope: &Scope) -> Self {
        Split::with(scope, |it| *it)
    }

    /// The workgroups in the kernel's cluster.
    pub fn cluster(self) -> usize {
        self.planned.map_or(1, |(teams, _)| teams.cluster.into())
    }

    /// Gives the kernel the register limit and the cluster size of its plan.
    pub fn declare(scope: &Scope, teams: Teams, consumers: Workgroup) {
        if Split::with(scope, |it| it.planned.replace((teams, consumers))).is_some() {
            return;
        }
        let function = scope.state().entry_func;
        let before = scope.child(OpInserter::new_before_operation(function.get_operation()));
        let workgroups = teams.resident.into();
        if op::emit(&before, Operation::Resident { workgroups }, []).is_none() {
            let reason = "its plan has producers, but this device has no tensor copies; make the \
                          plan from the client that launches the kernel";
            refuse(scope, reason);
        }
        if let Some(abi) = function
            .get_entrypoint_abi(scope.ctx())
            .filter(|_| teams.cluster > 1)
        {
            let cluster = Some(Dim3::new_1d(teams.cluster.into()));
            function.set_entrypoint_abi(
                scope.ctx_mut(),
                EntrypointAbiAttr::new(abi.cube_dim, cluster),
            );
        }
    }
}

/// Splits the workgroup into producers and consumers (warp specialisation).
///
/// One producer lane runs `work`, or [one lane of each producer
/// wave](crate::Plan::with_four_producers) does. The producers then exit. Meanwhile the consumers,
/// which are the plan's own waves, run the rest of the kernel. They receive most of the producers'
/// registers.
///
/// The plan must have [producers](crate::Plan::with_producers). Call this once, outside any branch
/// or loop. Call it after you make the [`Barriers`](crate::Barriers), and before you use a window
/// or a tile. From then on, `sync_cube` waits only for the consumers, and `CUBE_DIM` and
/// `ABSOLUTE_POS` count only the consumers.
#[allow(unused_variables, reason = "only the expanded form runs")]
pub fn produce(work: impl FnOnce()) {
    unexpanded!()
}

#[doc(hidden)]
pub mod produce {
    use super::*;

    pub fn expand(scope: &Scope, work: impl FnOnce(&Scope)) {
        let Split {
            planned: Some((teams, consumers)),
            role: Role::Everyone,
            ..
        } = Split::of(scope)
        else {
            let reason = "`produce` needs a plan with producers, and may be called only once; see \
                          `Plan::with_producers`";
            return refuse(scope, reason);
        };
        if !is_outermost(scope) {
            return refuse(
                scope,
                "`produce` is called inside a branch or a loop; call it first",
            );
        }
        // Both kinds of copy, and the rest of the cluster, must see the barriers.
        op::emit(scope, Operation::FenceLds, []);
        sync_cube::expand(scope);
        if teams.cluster > 1 {
            op::emit(scope, Operation::SyncCluster, []);
        }
        let [at_first, of_producer, of_consumer] = teams.registers(consumers);
        let enter = |scope: &Scope, role: Role, threads: usize, count: usize| {
            let barrier = role as usize;
            op::emit(scope, Operation::EnterTeam { barrier, threads }, []);
            if of_consumer > at_first {
                let grows = count > at_first;
                op::emit(scope, Operation::SetRegisters { count, grows }, []);
            }
            Split::with(scope, |it| it.role = role);
        };
        let (first, wave) = (
            consumers.waves,
            wave_number::expand(scope, consumers.wave_size),
        );
        Split::with(scope, |it| it.wave = Some(wave.value(scope)));
        let is_producer = wave.__expand_ge_method(scope, &first.into());
        branch::if_expand(scope, is_producer, |scope| {
            enter(
                scope,
                Role::Producer,
                PRODUCER_WAVES * consumers.wave_size,
                of_producer,
            );
            let elected =
                |scope: &Scope| branch::if_expand(scope, plane_elect::expand(scope), work);
            match teams.producers {
                1 => branch::if_expand(
                    scope,
                    wave.__expand_eq_method(scope, &first.into()),
                    elected,
                ),
                _ => elected(scope),
            }
            branch::return_expand(scope);
        });
        enter(scope, Role::Consumers, consumers.threads(), of_consumer);
        let start = scope.const_bool(true).defining_op();
        Split::with(scope, |it| it.start = start);
        recount::from_here(scope);
    }
}

/// How many lanes run the work of [`produce`](crate::produce()): one, or
/// [four](crate::Plan::with_four_producers).
#[cube]
pub fn producer_count() -> comptime_type!(usize) {
    intrinsic!(|scope| (Split::of(scope).planned).map_or(1, |(teams, _)| teams.producers.into()))
}

#[cube]
fn wave_number(#[comptime] wave_size: usize) -> usize {
    plane_shuffle(UNIT_POS / wave_size as u32, 0u32) as usize
}

/// Whether `scope` is outside every branch and loop of the kernel.
pub(in crate::algebra) fn is_outermost(scope: &Scope) -> bool {
    let entry = scope.state().entry_func.get_entry_block(scope.ctx());
    scope.inserter().get_insertion_block(scope.ctx()) == Some(entry)
}
