//! Indices that a kernel loads from memory, and the coordinates that it computes from them.
//!
//! A loaded index can have any value. With 32-bit addresses, page 2^28 + 1 times 16 rows wraps to
//! row 16, which may well exist. The kernel therefore repeats in f32 the sums and products that
//! lead from a loaded index to a coordinate. The f32 estimate is inexact, but cannot wrap. A
//! coordinate that is far from its estimate is replaced by one that lies outside every view.

use std::collections::HashMap;

use cubecl::{
    ir::{
        ContextExt,
        dialect::{
            OperationPtrExt,
            bitwise::ShiftLeftOp,
            math::{IAddOp, IMulOp, ISubOp},
        },
    },
    prelude::*,
};
use pliron::value::Value;

use super::{
    coordinate::least_negative,
    emitter::{Condition, Emitter},
    index::Index,
};
use crate::algebra::arch::build::PerKernel;

/// How many operations the search for a loaded index follows backwards from a coordinate.
const DEPTH: usize = 8;

/// Each loaded index, and each coordinate that has been checked, with its value before the check.
#[derive(Default)]
struct Loaded(HashMap<Value, Value>);

impl PerKernel for Loaded {}

/// An operation that can wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    ShiftLeft,
}

impl Index {
    /// Notes that `value` was loaded from memory.
    pub fn note_loaded(scope: &Scope, value: Value) {
        Loaded::with(scope, |loaded| loaded.0.insert(value, value));
    }

    /// Returns the coordinate unchanged, unless it was computed from a loaded index and has
    /// wrapped. In that case the result is a negative number with the same alignment, far from both
    /// 0 and the most negative number.
    pub fn outside_if_wrapped(self, scope: &Scope) -> Self {
        let least = least_negative(scope);
        let Some((value, _)) = self.variable.filter(|&(value, facts)| {
            Loaded::with(scope, |loaded| !loaded.0.is_empty())
                && facts.max >= least
                && last_step(scope, value, DEPTH).is_some()
        }) else {
            return self;
        };
        let [estimate, found] = [DEPTH, 0].map(|depth| estimate(scope, value, depth));
        let has_wrapped = differ_by::expand(scope, estimate, found, (least as f32).into());
        let checked = Emitter::new(scope).select_index(
            Condition::When(has_wrapped.read_value(scope)),
            (least / 2).wrapping_neg().into(),
            self.varying(),
        );
        let entry = checked.variable.map(|(checked, _)| (checked, value));
        Loaded::with(scope, |loaded| loaded.0.extend(entry));
        checked.plus(self.constant)
    }
}

/// What `value` was before [`Index::outside_if_wrapped`], if it comes from there.
pub(super) fn before_check(scope: &Scope, value: Value) -> Value {
    Loaded::with(scope, |loaded| loaded.0.get(&value).copied()).unwrap_or(value)
}

/// The operation that made `value` and its operands, if one of those comes from a loaded index.
fn last_step(scope: &Scope, value: Value, depth: usize) -> Option<(Arithmetic, [Value; 2])> {
    let (op, ctx) = (value.defining_op().filter(|_| depth > 0)?, scope.ctx());
    let kinds = [
        op.as_op::<IAddOp>(ctx).map(|_| Arithmetic::Add),
        op.as_op::<ISubOp>(ctx).map(|_| Arithmetic::Subtract),
        op.as_op::<IMulOp>(ctx).map(|_| Arithmetic::Multiply),
        op.as_op::<ShiftLeftOp>(ctx).map(|_| Arithmetic::ShiftLeft),
    ];
    let kind = kinds.into_iter().flatten().next()?;
    let operands = [0, 1].map(|number| op.deref(ctx).get_operand(number));
    is_derived(scope, value, depth).then_some((kind, operands))
}

/// Whether `value` is a loaded index, or comes from one by at most `depth` operations of any kind.
fn is_derived(scope: &Scope, value: Value, depth: usize) -> bool {
    let operands = || -> Vec<Value> {
        let op = value.defining_op().filter(|_| depth > 0);
        op.map_or_else(Vec::new, |op| op.deref(scope.ctx()).operands().collect())
    };
    Loaded::with(scope, |loaded| loaded.0.contains_key(&value))
        || operands()
            .into_iter()
            .any(|it| is_derived(scope, it, depth - 1))
}

/// `value` as a signed number, with up to `depth` of its last operations done in f32.
fn estimate(scope: &Scope, value: Value, depth: usize) -> NativeExpand<f32> {
    let Some((kind, [left, mut right])) = last_step(scope, value, depth) else {
        return signed::expand(scope, value.into(), scope.ctx().address_type().size() > 4);
    };
    if kind == Arithmetic::ShiftLeft {
        right = Emitter::new(scope).binary(ShiftLeftOp::new, scope.const_usize(1), right);
    }
    let [left, right] = [left, right].map(|operand| estimate(scope, operand, depth - 1));
    apply::expand(scope, left, right, kind)
}

#[cube]
fn signed(number: usize, #[comptime] is_wide: bool) -> f32 {
    if is_wide {
        f32::cast_from(i64::reinterpret(u64::cast_from(number)))
    } else {
        f32::cast_from(i32::reinterpret(u32::cast_from(number)))
    }
}

#[cube]
fn apply(left: f32, right: f32, #[comptime] kind: Arithmetic) -> f32 {
    if comptime!(kind == Arithmetic::Add) {
        left + right
    } else if comptime!(kind == Arithmetic::Subtract) {
        left - right
    } else {
        left * right
    }
}

#[cube]
fn differ_by(a: f32, b: f32, distance: f32) -> bool {
    (a - b).abs() > distance
}
