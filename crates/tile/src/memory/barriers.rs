//! Barriers in LDS (`mbarrier`), which synchronise producer and consumer waves.

use cubecl::{ir::ExpandValue, prelude::*};
use pliron::value::Value;

use super::{arena, space::Memory};
use crate::algebra::{
    arch::{
        Operation,
        build::refuse,
        op,
        recount::Recount,
        team::{Role, Split, is_outermost},
    },
    emit::{emitter::Emitter, index::Index},
};

/// The bytes in a barrier.
const BYTES: usize = 8;
/// The most barriers in one set. A separate thread initialises each one.
const MOST: usize = 64;
/// The most arrivals that a phase can wait for.
const MOST_ARRIVALS: usize = (1 << 20) - 1;

kernel_type! {
    /// A numbered set of Hopper's `mbarrier`s, for a kernel with [producers](crate::produce()).
    ///
    /// A barrier goes through phases, numbered from 0. A phase ends when all its arrivals have
    /// happened, and all the bytes that it [expects](Self::expect) have been copied. Each lane that
    /// calls a method counts separately.
    ///
    /// These are the raw instructions, so a wrong count or phase can hang a GPU. The emulator
    /// reports such mistakes. [`Pipeline`](crate::Pipeline) handles the counts and phases for you,
    /// and works on every device.
    Barriers => BarriersExpand {
        memory: Memory,
        count: usize,
        _recount: Recount,
    }
}

impl IntoMut for BarriersExpand {
    fn into_mut(self, _: &Scope) -> Self {
        self
    }
}

#[cube]
impl Barriers {
    /// Makes `count` barriers. Each phase of each barrier waits for `arrivals` arrivals. Make the
    /// barriers before [`produce`](crate::produce()), and use them inside or after that call.
    pub fn new(#[comptime] count: usize, #[comptime] arrivals: usize) -> Barriers {
        intrinsic!(|scope| {
            let split = Split::of(scope);
            if split.planned.is_none() || split.role != Role::Everyone || !is_outermost(scope) {
                let reason = "barriers need a plan with producers, and are made before `produce`, \
                              outside any branch or loop; see `Plan::with_producers`";
                refuse(scope, reason);
            }
            if !(1..=MOST).contains(&count) || !(1..=MOST_ARRIVALS).contains(&arrivals) {
                let reason = format!(
                    "a set has 1 to {MOST} barriers, each with 1 to {MOST_ARRIVALS} arrivals, not \
                     {count} with {arrivals}"
                );
                refuse(scope, reason);
            }
            let memory = arena::small_block(scope, count.min(MOST) * BYTES);
            let barriers = BarriersExpand {
                memory,
                count,
                _recount: Recount::new(scope),
            };
            let emitter = Emitter::new(scope);
            let thread = emitter.thread(usize::MAX);
            emitter.when(emitter.less(thread, count.into()), |emitter| {
                let operands = [
                    barriers.pointer(emitter, thread),
                    emitter.word(arrivals as u32),
                ];
                op::emit(
                    emitter.scope,
                    Operation::InitBarrier,
                    operands.map(Into::into),
                );
            });
            barriers
        })
    }

    /// Arrives at barrier `number`. The expression must show at compile time that the number is in
    /// range, as `step % 4` does for a set of four.
    pub fn arrive(&self, number: usize) {
        intrinsic!(|scope| self.emit(scope, Operation::Arrive, number, None))
    }

    /// Arrives at barrier `number` of one `workgroup` of the cluster, which may be this one. The
    /// workgroup's number is taken modulo the size of the cluster.
    pub fn arrive_in(&self, number: usize, workgroup: usize) {
        intrinsic!(|scope| match Split::of(scope).cluster() {
            1 => self.emit(scope, Operation::Arrive, number, None),
            size => {
                let workgroup = Emitter::new(scope).rem(Index::of(scope, workgroup), size);
                self.emit(scope, Operation::ArriveInCluster, number, Some(workgroup));
            }
        })
    }

    /// Arrives at barrier `number`, and makes its phase wait for `bytes` of
    /// [tensor copies](crate::TensorMap::load) too.
    pub fn expect(&self, number: usize, bytes: usize) {
        intrinsic!(|scope| {
            let bytes = Index::of(scope, bytes);
            self.emit(scope, Operation::ExpectBytes, number, Some(bytes))
        })
    }

    /// Waits until `phase` of barrier `number` has ended. The hardware keeps only the lowest bit of
    /// a phase, so `phase` must be the current phase or the previous one. The phase before phase 0
    /// counts as ended.
    pub fn wait(&self, number: usize, phase: usize) {
        intrinsic!(|scope| {
            let parity = Emitter::new(scope).and(Index::of(scope, phase), 1);
            self.emit(scope, Operation::AwaitPhase, number, Some(parity))
        })
    }
}

impl BarriersExpand {
    fn pointer(&self, emitter: &Emitter<'_>, number: Index) -> Value {
        let address = emitter.mul(number, BYTES.into());
        (self.memory).pointer(emitter, address, u64::__expand_as_type(emitter.scope))
    }

    /// The address of a barrier that the user's code names.
    pub(super) fn address(&self, emitter: &Emitter<'_>, number: NativeExpand<usize>) -> Value {
        let (scope, count) = (emitter.scope, self.count);
        let number = Index::of(scope, number);
        if Split::of(scope).role == Role::Everyone {
            let reason = "a barrier is used before `produce`, which makes it visible to all waves";
            refuse(scope, reason);
        }
        if number.facts().max >= count {
            let reason = format!(
                "a barrier's number may be past the {count} of its set; write it as `number % {count}`"
            );
            refuse(scope, reason);
        }
        self.pointer(emitter, number)
    }

    fn emit(
        &self,
        scope: &Scope,
        operation: Operation,
        number: NativeExpand<usize>,
        word: Option<Index>,
    ) {
        let emitter = Emitter::new(scope);
        let operands = [
            Some(self.address(&emitter, number)),
            word.map(|it| emitter.as_word(it)),
        ];
        op::emit(
            scope,
            operation,
            operands.into_iter().flatten().map(ExpandValue::from),
        );
    }
}
