//! Tells whether two indices are the same expression, even if they were emitted separately.

use std::{
    collections::HashMap,
    hash::{DefaultHasher, Hash, Hasher},
};

use cubecl::{
    ir::dialect::{
        OperationPtrExt,
        general::CopyOp,
        math::{IAddOp, IMulOp, ISubOp},
        memory::{LoadOp, StoreOp},
    },
    prelude::*,
};
use pliron::{operation::Operation, value::Value};

use super::{
    carried::is_read_of,
    index::{Index, constant, sign_extended},
};
use crate::algebra::arch::build::PerKernel;

/// The fingerprint of each value that has been asked for. A later store does not change it.
#[derive(Default)]
struct Fingerprints(HashMap<Value, u64>);

impl PerKernel for Fingerprints {}

impl Index {
    /// Evaluates the index with each unknown replaced by a hash of its source. Equal sums and
    /// products therefore have equal fingerprints, and adding a number to an index adds that number
    /// to its fingerprint.
    pub fn fingerprint(self, scope: &Scope) -> u64 {
        let varying = self.variable.map_or(0, |it| fingerprint(scope, it.0));
        varying.wrapping_add(self.constant as u64)
    }
}

fn fingerprint(scope: &Scope, value: Value) -> u64 {
    Fingerprints::with(scope, |known| known.0.get(&value).copied()).unwrap_or_else(|| {
        let computed = computed(scope, value);
        Fingerprints::with(scope, |known| known.0.insert(value, computed));
        computed
    })
}

fn computed(scope: &Scope, value: Value) -> u64 {
    let Some(op) = value.defining_op() else {
        return hash(value);
    };
    let ctx = scope.ctx();
    let operands: Vec<_> = op.deref(ctx).operands().collect();
    if op.as_op::<LoadOp>(ctx).is_some() {
        let cell = operands[0];
        let users = cell.uses(ctx).into_iter().map(|it| it.user_op());
        let stored: Vec<_> = users
            .filter(|op| op.as_op::<StoreOp>(ctx).is_some())
            .map(|op| op.deref(ctx).get_operand(1))
            .filter(|&stored| !is_read_of(scope, stored, cell))
            .collect();
        match stored[..] {
            [] => {}
            [only] => return fingerprint(scope, only),
            _ => return hash((cell, stored.len())),
        }
    }
    let operands = Vec::from_iter(operands.into_iter().map(|it| fingerprint(scope, it)));
    match (constant(scope, value), &operands[..]) {
        (Some(number), _) => sign_extended(scope, number) as u64,
        (_, &[a]) if op.as_op::<CopyOp>(ctx).is_some() => a,
        (_, &[a, b]) if op.as_op::<IAddOp>(ctx).is_some() => a.wrapping_add(b),
        (_, &[a, b]) if op.as_op::<ISubOp>(ctx).is_some() => a.wrapping_sub(b),
        (_, &[a, b]) if op.as_op::<IMulOp>(ctx).is_some() => a.wrapping_mul(b),
        _ => {
            let attributes = format!("{:?}", op.deref(ctx).attributes);
            hash((Operation::get_opid(op, ctx), attributes, operands))
        }
    }
}

fn hash(key: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    key.hash(&mut hasher);
    hasher.finish()
}
