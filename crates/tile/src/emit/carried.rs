//! Detects a loop that narrows a tile's edges in every iteration.
//!
//! After `sum = &sum + tile`, the edges of `sum` are the intersection of its old edges and those of
//! `tile`. If the edges of `tile` differ between iterations, a partial last tile would put valid
//! partial sums beyond the edges of `sum`. This module traces a bound back through the emitted code
//! to see whether that can happen. A window may step after the assignment, so the check is repeated
//! at every later write.

use std::collections::{HashMap, HashSet};

use cubecl::{
    ir::dialect::{
        OperationPtrExt,
        general::CopyOp,
        memory::{LoadOp, StoreOp},
    },
    prelude::*,
};
use pliron::{basic_block::BasicBlock, context::Ptr, value::Value};

use crate::algebra::arch::build::{PerKernel, refuse};

type Block = Ptr<BasicBlock>;

/// The writes to a kernel's variables so far.
#[derive(Default)]
pub(super) struct Carried {
    /// The blocks that define a variable, numbered in the order of their first definitions.
    homes: HashMap<Block, usize>,
    /// The local memory of every variable, and whether it holds a bound.
    cells: HashMap<Value, bool>,
    /// The assignments that compute bounds from their own earlier values.
    watched: Vec<Assignment>,
    /// The first cell of some bounds, paired with each block that has overwritten those bounds with
    /// unrelated values.
    replaced: HashSet<(Value, Block)>,
}

impl PerKernel for Carried {}

/// New `values` for the bounds in `cells`.
pub(super) struct Assignment {
    pub home: Block,
    pub cells: Vec<Value>,
    pub values: Vec<Value>,
    /// The error to report if the loop narrows these bounds in every iteration.
    pub mistake: &'static str,
}

/// What an assignment does to some bounds.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::algebra) enum Change {
    None,
    /// Their new values are computed from the old, and from other bounds.
    Narrowed,
    Replaced,
}

/// What the values of an assignment are computed from.
#[derive(Default)]
struct Sources {
    own_cells: bool,
    changing: bool,
}

impl Carried {
    pub fn note_home(&mut self, home: Block) {
        let count = self.homes.len();
        self.homes.entry(home).or_insert(count);
    }

    pub fn note_cells(&mut self, cells: &[Value], are_bounds: bool) {
        self.cells.extend(cells.iter().map(|&it| (it, are_bounds)));
    }

    /// Checks an `assignment` in `block`, now and after each later write.
    pub fn watch(scope: &Scope, assignment: Assignment, block: Block) -> Change {
        let Assignment { cells, values, .. } = &assignment;
        let is_kept = |(&value, &cell)| is_read_of(scope, value, cell);
        if values.iter().zip(cells).filter(|&it| is_kept(it)).count() == cells.len() {
            return Change::None;
        }
        Self::checked(scope, |this| {
            let key = (assignment.cells[0], block);
            if !this.sources(scope, &assignment).own_cells {
                this.replaced.insert(key);
                return Change::Replaced;
            }
            if !this.replaced.contains(&key) {
                this.watched.push(assignment);
            }
            Change::Narrowed
        })
    }

    /// Makes a `change`, and then checks every watched assignment.
    pub fn checked<T>(scope: &Scope, change: impl FnOnce(&mut Self) -> T) -> T {
        // The context owns this state, and the checks read the context.
        let mut this = Self::with(scope, std::mem::take);
        let result = change(&mut this);
        let is_wrong = |it: &&Assignment| this.sources(scope, it).changing;
        if let Some(wrong) = this.watched.iter().find(is_wrong) {
            refuse(scope, wrong.mistake);
        }
        Self::with(scope, |state| *state = this);
        result
    }

    /// Whether `block` is known to lie outside the unfinished loops and branches of `home`. CubeCL
    /// attaches a loop or a branch to its parent only when they are complete.
    fn is_outside(&self, scope: &Scope, block: Option<Block>, home: Block) -> bool {
        let (ctx, limit) = (scope.ctx(), self.homes[&home]);
        std::iter::successors(block, |block| block.deref(ctx).get_parent_block(ctx))
            .any(|block| self.homes.get(&block).is_some_and(|&it| it <= limit))
    }

    fn sources(&self, scope: &Scope, assignment: &Assignment) -> Sources {
        let (ctx, mut sources) = (scope.ctx(), Sources::default());
        let is_outside = |block| self.is_outside(scope, block, assignment.home);
        let (mut pending, mut seen) = (assignment.values.clone(), HashSet::new());
        while let Some(value) = pending.pop() {
            if !seen.insert(value) || is_outside(value.get_defining_block(ctx)) {
                continue;
            }
            // A value with no operation is the counter of a loop.
            let Some(op) = value.defining_op() else {
                sources.changing = true;
                continue;
            };
            if op.as_op::<LoadOp>(ctx).is_none() {
                pending.extend(op.deref(ctx).operands());
                continue;
            }
            let cell = op.deref(ctx).get_operand(0);
            let users = cell.uses(ctx).into_iter().map(|it| it.user_op());
            let mut stored = users
                .filter(|op| op.as_op::<StoreOp>(ctx).is_some())
                .filter(|op| !is_outside(op.deref(ctx).get_parent_block()))
                .map(|op| op.deref(ctx).get_operand(1));
            match self.cells.get(&cell) {
                _ if assignment.cells.contains(&cell) => sources.own_cells = true,
                Some(true) => pending.extend(stored),
                Some(false) => sources.changing |= !stored.all(|it| is_read_of(scope, it, cell)),
                None => sources.changing = true,
            }
        }
        sources
    }
}

/// Whether `value` is a plain read of `cell`.
pub(super) fn is_read_of(scope: &Scope, value: Value, cell: Value) -> bool {
    let ctx = scope.ctx();
    value.defining_op().is_some_and(|op| {
        let operand = || op.deref(ctx).get_operand(0);
        match op.as_op::<CopyOp>(ctx) {
            Some(_) => is_read_of(scope, operand(), cell),
            None => op.as_op::<LoadOp>(ctx).is_some() && operand() == cell,
        }
    })
}
