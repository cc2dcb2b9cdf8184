//! Products by `wgmma`. Partial sums that have less precision than f32, or need a scale, are
//! *promoted*: added to separate f32 accumulators.

use cubecl::prelude::*;
use pliron::value::Value;

use super::factors::Factors;
use crate::{
    Axis, Operand,
    algebra::{
        arch::{Operation, group, op},
        emit::{emitter::Emitter, index::Index},
    },
    isa::GroupInstruction,
    lds::Boxes,
};

/// The most sums that a lane holds at once, which leaves it some registers for addresses.
const MOST_SUMS: usize = 224;

/// Adds a partial product to the accumulators in `sums`, each times its scale if there are any.
pub(super) fn promote(
    scope: &Scope,
    sums: &mut [Value],
    partial: &[Value],
    scales: Option<&[Value]>,
) {
    for (number, (sum, &term)) in sums.iter_mut().zip(partial).enumerate() {
        let [before, term] = [*sum, term].map(NativeExpand::<f32>::from);
        let after = match scales {
            Some(scales) => fma::expand::<f32>(scope, term, scales[number].into(), before),
            None => before.__expand_add_method(scope, term),
        };
        *sum = after.value(scope);
    }
}

/// A product whose last `wgmma` has been started.
#[derive(Clone)]
pub(super) struct Running {
    group: GroupInstruction,
    /// The accumulators. The running instruction writes these, unless there is a partial product.
    sums: Vec<Value>,
    /// The partial product that the running instruction writes, and the number of the first
    /// accumulator that it belongs to.
    partial: Option<(Vec<Value>, usize)>,
    /// One scale for each accumulator.
    scales: Option<Vec<Value>>,
}

impl Running {
    /// Starts to add the product of `factors`, times any `scales`, to `sums`. If the sums are zero,
    /// as `are_zeros` says, the first instruction overwrites them, so that no register has to be
    /// cleared.
    ///
    /// A product that needs promotion is computed in pieces, so that only one piece takes registers
    /// beside the accumulators. Every piece but the last is finished here.
    pub fn start(
        scope: &Scope,
        factors: &Factors,
        mut group: GroupInstruction,
        (sums, are_zeros): (Vec<Value>, bool),
        scales: Option<Vec<Value>>,
    ) -> Self {
        let (columns, per_repeat) = (group.columns, group.accumulators());
        let repeats = sums.len() / per_repeat;
        group.adds = group.promotion_interval().is_none() && scales.is_none();
        group.depth = group.promotion_interval().unwrap_or(group.depth);
        // The waves load and widen one line of A while the instruction multiplies the line before.
        if group.adds && group.a_in_registers && factors.has_work_on_a() {
            group.depth = Boxes::LINE / group.formats[0].bytes();
        }
        if !group.adds && sums.len() + per_repeat > MOST_SUMS && columns.is_multiple_of(16) {
            let is_whole_boxes = !group.transposed[1] || columns.is_multiple_of(128);
            group.columns /= if is_whole_boxes { 2 } else { 1 };
        }
        let emitter = Emitter::new(scope);
        let mut running = Running {
            group,
            sums,
            partial: None,
            scales,
        };
        for k in (0..factors.depth).step_by(group.depth) {
            let a = a_operands(&emitter, factors, group, repeats, k);
            if group.adds && k > 0 {
                running.sums = group::finish(scope, group, &running.sums);
            }
            for (repeat, a) in a.into_iter().enumerate() {
                for column in (0..columns).step_by(group.columns) {
                    let offset = group.offset(Operand::B, column, k);
                    let b = address(&emitter, factors, Operand::B, offset.into());
                    let first = repeat * per_repeat + column * per_repeat / columns;
                    running.add_piece(scope, [&a[..], &[b]].concat(), first, are_zeros && k == 0);
                }
            }
        }
        running
    }

    fn add_piece(
        &mut self,
        scope: &Scope,
        mut operands: Vec<Value>,
        first: usize,
        overwrites: bool,
    ) {
        if self.group.adds {
            let (own, mut group) = (
                &mut self.sums[first..][..self.group.accumulators()],
                self.group,
            );
            group.adds = !overwrites;
            operands.extend(own.iter().filter(|_| group.adds));
            own.copy_from_slice(&group::start(scope, group, &operands));
        } else {
            if self.partial.is_some() {
                self.promote_partial(scope);
                // Otherwise `ptxas` starts the next piece first, and spills to make room for both.
                op::emit(scope, Operation::KeepOrder, []);
            }
            self.partial = Some((group::start(scope, self.group, &operands), first));
        }
    }

    fn promote_partial(&mut self, scope: &Scope) {
        if let Some((started, first)) = self.partial.take() {
            let partial = group::finish(scope, self.group, &started);
            let scales = self.scales.as_ref().map(|scales| &scales[first..]);
            promote(scope, &mut self.sums[first..], &partial, scales);
        }
    }

    /// Waits, and gives the accumulators.
    pub fn finish(mut self, scope: &Scope) -> Vec<Value> {
        if self.group.adds {
            return group::finish(scope, self.group, &self.sums);
        }
        self.promote_partial(scope);
        self.sums
    }
}

/// For each repeat along M, the instruction's operands for the part of A that begins at `k`.
fn a_operands(
    emitter: &Emitter<'_>,
    factors: &Factors,
    group: GroupInstruction,
    repeats: usize,
    k: usize,
) -> Vec<Vec<Value>> {
    let scope = emitter.scope;
    if group.a_in_registers {
        let mut operands = vec![Vec::new(); repeats];
        for first in (k..k + group.depth).step_by(factors.slice.depth()) {
            let slice = factors.slice_from(scope, Operand::A, first);
            let ends = [slice.edges[Axis::Columns.index()], None];
            let words = factors.words(scope, Operand::A, &slice, ends);
            for (operand, own) in operands.iter_mut().zip(words.chunks(words.len() / repeats)) {
                operand.extend(own);
            }
        }
        return operands;
    }
    let workgroup = factors.slice.accumulators().workgroup();
    let own_group = emitter.div(emitter.wave(workgroup), group.waves());
    let stride = group.offset(Operand::A, group.shape()[0], 0);
    let repeat = |repeat: usize| {
        let block = own_group.plus(repeat * workgroup.waves / group.waves());
        let offset = emitter
            .mul(block, stride.into())
            .plus(group.offset(Operand::A, 0, k));
        vec![address(emitter, factors, Operand::A, offset)]
    };
    (0..repeats).map(repeat).collect()
}

fn address(emitter: &Emitter<'_>, factors: &Factors, operand: Operand, offset: Index) -> Value {
    let view = factors.sources[operand.index()].view();
    let memory = view.expect("the instruction reads it from LDS").memory;
    memory.chunk_before_swizzle(emitter, offset)
}
