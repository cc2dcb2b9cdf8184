//! The overflow check of coordinates that a kernel computes from loaded indices.
//!
//! A loaded index can have any value. With 32-bit addresses, page 2^28 + 1 times 16 rows wraps to
//! row 16, which may well exist. Every number on the way from a loaded index to a coordinate
//! therefore gets a flag, which says whether it or a number before it has wrapped. A coordinate
//! whose flag is set is replaced by one that lies outside every view.
//!
//! A loop may use a variable before it assigns it, so the flags are added to the finished kernel.

use std::collections::{HashMap, HashSet};

use cubecl::{
    ir::{
        ContextExt, OpInserter,
        dialect::{
            OperationPtrExt,
            bitwise::{BitwiseAndOp, ShiftLeftOp},
            branch::RangeLoopOp,
            cmp::UMinOp,
            general::{BoolOrOp, SelectOp},
            math::{IAddOp, IMulOp, ISubOp, URemOp},
            memory::{DeclareVariableOp, LoadOp, StoreOp},
        },
        read_value,
    },
    prelude::*,
};
use pliron::{
    context::Ptr,
    linked_list::{ContainsLinkedList, LinkedList},
    operation::Operation,
    r#type::Typed,
    value::Value,
};

use super::{
    coordinate::{least_negative, noted_facts},
    emitter::{Condition, Emitter},
    index::{Index, constant},
    variable::before,
};
use crate::algebra::arch::build::PerKernel;

#[derive(Default)]
struct Loaded {
    indices: HashSet<Value>,
    coordinates: Vec<Value>,
    /// The number of [`OverflowCheck`]s that have not been dropped.
    owners: usize,
}

impl PerKernel for Loaded {}

impl Index {
    /// Notes that `value` was loaded from memory.
    pub fn note_loaded(scope: &Scope, value: Value) {
        Loaded::with(scope, |loaded| loaded.indices.insert(value));
    }

    /// The same coordinate. If it comes from a loaded index and has wrapped, the kernel will see a
    /// negative number with the same alignment, far from both 0 and the most negative number.
    pub fn outside_if_wrapped(self, scope: &Scope) -> Self {
        // A number from the library, such as a view's length, also guards accesses, so it must stay
        // as it is. A builtin cannot have wrapped, and its operation may be erased later.
        if let Some((value, _)) = self.variable
            && self.varying().may_be_negative(scope)
            && noted_facts(scope, value).is_none()
            && (value.defining_op()).is_none_or(|op| !operands(scope, op).is_empty())
        {
            Loaded::with(scope, |loaded| loaded.coordinates.push(value));
        }
        self
    }
}

/// Each view that is a kernel parameter owns one of these, and dropping the last one adds the check
/// to the kernel. CubeCL has no hook for the end of a kernel, but it drops the parameters after it
/// has expanded the body. A clone does nothing.
#[derive(Default)]
pub(in crate::algebra) struct OverflowCheck(Option<Box<Scope>>);

impl OverflowCheck {
    pub fn new(scope: &Scope) -> Self {
        Loaded::with(scope, |loaded| loaded.owners += 1);
        OverflowCheck(Some(Box::new(scope.child(OpInserter::default()))))
    }
}

impl Clone for OverflowCheck {
    fn clone(&self) -> Self {
        OverflowCheck(None)
    }
}

impl Drop for OverflowCheck {
    fn drop(&mut self) {
        let Some(scope) = self.0.as_ref().filter(|_| !std::thread::panicking()) else {
            return;
        };
        let finished = Loaded::with(scope, |loaded| {
            loaded.owners -= 1;
            (loaded.owners == 0).then(|| std::mem::take(loaded))
        });
        if let Some(loaded) = finished.filter(|it| !it.indices.is_empty()) {
            add_flags(scope, &loaded);
        }
    }
}

/// An operation that can wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    ShiftLeft,
}

/// How a number follows from its sources.
#[derive(Clone, Copy, PartialEq)]
enum Rule {
    Arithmetic(Arithmetic),
    /// It is one of two sources, as this condition says.
    Select(Value),
    /// It is the least of its sources, so it is bounded if any of them is.
    Least,
    /// It is a variable, and its sources are the numbers that are stored to it.
    Variable,
    Other,
}

/// A number or a variable that a coordinate is computed from.
struct Node {
    value: Value,
    rule: Rule,
    sources: Vec<Value>,
}

fn operands(scope: &Scope, op: Ptr<Operation>) -> Vec<Value> {
    op.deref(scope.ctx()).operands().collect()
}

/// Each store to `variable`, with the number that it stores.
fn stores(scope: &Scope, variable: Value) -> Vec<(Ptr<Operation>, Value)> {
    let ctx = scope.ctx();
    let users = variable.uses(ctx).into_iter().map(|it| it.user_op());
    let stores = users.filter(|op| op.as_op::<StoreOp>(ctx).is_some());
    stores.map(|op| (op, operands(scope, op)[1])).collect()
}

impl Node {
    fn of(scope: &Scope, value: Value) -> Self {
        let ctx = scope.ctx();
        let node = |rule, sources| Node {
            value,
            rule,
            sources,
        };
        let Some(op) = value.defining_op() else {
            // The counter of a loop follows from its start.
            let parent = value
                .defining_block()
                .and_then(|it| it.deref(ctx).get_parent_op(ctx));
            let start = parent.and_then(|op| Some(op.as_op::<RangeLoopOp>(ctx)?.start(ctx)));
            return node(Rule::Other, Vec::from_iter(start));
        };
        let operands = operands(scope, op);
        let is_variable = |it: Value| {
            (it.defining_op()).is_some_and(|op| op.as_op::<DeclareVariableOp>(ctx).is_some())
        };
        let keeps_high_bits = |&it: &Value| constant(scope, it) >= Some(least_negative(scope));
        // A remainder, or the low bits of a number, are in range whatever that number was.
        let is_reduced = op.as_op::<URemOp>(ctx).is_some()
            || op.as_op::<BitwiseAndOp>(ctx).is_some() && !operands.iter().any(keeps_high_bits);
        let kinds = [
            op.as_op::<IAddOp>(ctx).map(|_| Arithmetic::Add),
            op.as_op::<ISubOp>(ctx).map(|_| Arithmetic::Subtract),
            op.as_op::<IMulOp>(ctx).map(|_| Arithmetic::Multiply),
            op.as_op::<ShiftLeftOp>(ctx).map(|_| Arithmetic::ShiftLeft),
        ];
        let is_usize = |it: &Value| it.get_type(ctx) == usize::__expand_as_type(scope);
        if is_variable(value) {
            let stored = stores(scope, value).into_iter().map(|it| it.1);
            node(Rule::Variable, stored.collect())
        } else if is_reduced || op.as_op::<LoadOp>(ctx).is_some() && !is_variable(operands[0]) {
            node(Rule::Other, Vec::new())
        } else if op.as_op::<SelectOp>(ctx).is_some() {
            node(Rule::Select(operands[0]), operands[1..].into())
        } else if op.as_op::<UMinOp>(ctx).is_some() {
            node(Rule::Least, operands)
        } else {
            let kind = kinds
                .into_iter()
                .flatten()
                .find(|_| operands.iter().all(is_usize));
            node(kind.map_or(Rule::Other, Rule::Arithmetic), operands)
        }
    }
}

/// Adds each of the `nodes` that `belongs` to `set`, until no more do.
fn grown(
    mut set: HashSet<Value>,
    nodes: &[Node],
    belongs: impl Fn(&Node, &HashSet<Value>) -> bool,
) -> HashSet<Value> {
    let mut size = None;
    while size.replace(set.len()) != Some(set.len()) {
        for node in nodes.iter().rev() {
            if belongs(node, &set) {
                set.insert(node.value);
            }
        }
    }
    set
}

/// The nodes that may have wrapped. One that cannot wrap by itself loses its [`Rule::Arithmetic`].
fn flagged(scope: &Scope, loaded: &Loaded) -> Vec<Node> {
    let (mut pending, mut seen) = (loaded.coordinates.clone(), loaded.indices.clone());
    let mut nodes = Vec::new();
    while let Some(value) = pending.pop() {
        if seen.insert(value) {
            let node = Node::of(scope, value);
            pending.extend(&node.sources);
            nodes.push(node);
        }
    }
    let unbounded = grown(loaded.indices.clone(), &nodes, |node, set| {
        match node.rule {
            Rule::Least => node.sources.iter().all(|it| set.contains(it)),
            _ => node.sources.iter().any(|it| set.contains(it)),
        }
    });
    for node in &mut nodes {
        if matches!(node.rule, Rule::Arithmetic(_)) && !unbounded.contains(&node.value) {
            node.rule = Rule::Other;
        }
    }
    let flagged = grown(HashSet::new(), &nodes, |node, set| {
        matches!(node.rule, Rule::Arithmetic(_)) || node.sources.iter().any(|it| set.contains(it))
    });
    nodes.retain(|node| flagged.contains(&node.value));
    nodes
}

/// Keeps each flag in a variable, which the compiler turns into a register.
fn add_flags(scope: &Scope, loaded: &Loaded) {
    let (nodes, ctx) = (flagged(scope, loaded), scope.ctx());
    let entry = scope.state().entry_func.get_entry_block(ctx);
    let start = scope.child(OpInserter::new_at_block_start(entry));
    let declare = |node: &Node| {
        let variable = start.create_local_mut(bool::__expand_as_type(scope), None);
        (node.value, variable)
    };
    let flags: HashMap<_, _> = nodes.iter().map(declare).collect();
    let get = |scope: &Scope, value: Value| match flags.get(&value) {
        Some(&flag) => read_value(scope, flag),
        None => scope.const_bool(false),
    };
    let set = |scope: &Scope, value: Value, flag: Value| {
        scope.register(&StoreOp::new(scope.ctx_mut(), flags[&value], flag));
    };
    for node in nodes.iter().filter(|it| it.rule == Rule::Variable) {
        for (store, stored) in stores(scope, node.value) {
            let here = before(scope, store);
            set(&here, node.value, get(&here, stored));
        }
    }
    for &Node {
        value,
        rule,
        ref sources,
    } in &nodes
    {
        let next = match value.defining_op() {
            Some(op) => op.deref(ctx).get_next(),
            None => (value.defining_block()).and_then(|block| block.deref(ctx).get_head()),
        };
        let Some(next) = next else { continue };
        let (here, uses) = (before(scope, next), value.uses(ctx));
        let emitter = Emitter::new(&here);
        let inherited = sources.iter().map(|&it| get(&here, it));
        let mut causes = Vec::from_iter(inherited.filter(|_| rule != Rule::Variable));
        match rule {
            Rule::Arithmetic(kind) => causes.push(wraps(&emitter, kind, sources, value)),
            Rule::Select(first) => {
                causes = vec![emitter.select(Condition::When(first), causes[0], causes[1])];
            }
            _ => {}
        }
        let either = |a, b| emitter.binary(BoolOrOp::new, a, b);
        let flag = causes.into_iter().fold(here.const_bool(false), either);
        set(&here, value, flag);
        if loaded.coordinates.contains(&value) {
            let outside = emitter.value((least_negative(scope) / 2).wrapping_neg().into());
            let checked = emitter.select(Condition::When(flag), outside, value);
            for used in uses {
                value.replace_use_with(scope.ctx(), used, &checked);
            }
        }
    }
}

/// Whether `result` has wrapped. The operation is repeated in f32, which is inexact but cannot wrap.
fn wraps(emitter: &Emitter<'_>, kind: Arithmetic, operands: &[Value], result: Value) -> Value {
    let (scope, mut right) = (emitter.scope, operands[1]);
    if kind == Arithmetic::ShiftLeft {
        right = emitter.binary(ShiftLeftOp::new, scope.const_usize(1), right);
    }
    let is_wide = scope.ctx().address_type().size() > 4;
    let [left, right, found] =
        [operands[0], right, result].map(|it| signed::expand(scope, it.into(), is_wide));
    let (estimate, least) = (
        apply::expand(scope, left, right, kind),
        least_negative(scope),
    );
    differ_by::expand(scope, estimate, found, (least as f32).into()).read_value(scope)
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
