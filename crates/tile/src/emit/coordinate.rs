//! Coordinates of windows: whether one can be negative, and which grid it comes from.
//!
//! A kernel's `usize` wraps, so `row - 1` is a huge number when `row` is 0. A coordinate whose
//! highest bit is set counts as negative, since no view is that long.

use std::collections::HashMap;

use cubecl::{
    ir::{
        ContextExt,
        dialect::{
            OperationPtrExt,
            bitwise::ShiftRightOp,
            math::{IAddOp, IMulOp, ISubOp, UDivOp},
        },
    },
    prelude::*,
};
use pliron::value::Value;

use super::{
    emitter::{Condition, Emitter},
    index::{Facts, Index},
};
use crate::algebra::arch::build::PerKernel;

/// How the tiles of a grid lie along one axis, in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::algebra) struct Spacing {
    /// The length of a tile.
    pub tile: usize,
    /// The distance to the next tile, which is less than `tile` where they overlap.
    pub step: usize,
}

/// The numbers of a kernel that are never negative. Those that come from a grid have its spacing.
#[derive(Default)]
struct Coordinates(HashMap<Value, Option<Spacing>>);

impl PerKernel for Coordinates {}

/// What is known of the numbers that the user's code was given, such as an origin's row.
#[derive(Default)]
struct Given(HashMap<Value, Facts>);

impl PerKernel for Given {}

/// The facts that `value` had when it was [returned](Index::give) to the user's code.
pub(super) fn noted_facts(scope: &Scope, value: Value) -> Option<Facts> {
    Given::with(scope, |given| given.0.get(&value).copied())
}

impl Spacing {
    pub fn overlaps(self) -> bool {
        self.step < self.tile
    }

    /// The spacing in a tensor that has one element for each `block` of elements.
    pub fn per_block(self, scope: &Scope, block: usize) -> Option<Spacing> {
        let Spacing { tile, step } = self;
        if step < tile && !step.is_multiple_of(block) {
            crate::algebra::arch::build::refuse(
                scope,
                format!(
                    "overlapping tiles that lie {step} apart cut blocks of {block}; overlap them \
                     by whole blocks"
                ),
            );
        }
        step.is_multiple_of(block).then(|| Spacing {
            tile: tile.div_ceil(block),
            step: step / block,
        })
    }
}

impl Index {
    /// A coordinate from the user's code.
    pub fn coordinate(scope: &Scope, number: NativeExpand<usize>) -> Self {
        Index::of(scope, number).outside_if_wrapped(scope)
    }

    /// Converts the index for the user's code. [`Index::of`] later recovers all the facts about it.
    pub fn give(self, scope: &Scope) -> NativeExpand<usize> {
        Given::with(scope, |given| given.0.extend(self.variable));
        Emitter::new(scope).expand(self)
    }

    /// The same number, which the caller knows to be a multiple of the power of two `alignment`.
    pub fn aligned_to(self, alignment: usize) -> Self {
        match self.variable {
            Some((value, facts)) if self.constant == 0 => {
                let bits = facts.bits & !(alignment - 1);
                Index::variable(value, Facts { bits, ..facts })
            }
            _ => self,
        }
    }

    /// The same number, which the caller knows to be no more than `most`.
    pub fn at_most(self, most: usize) -> Self {
        match self.variable {
            Some((value, facts)) if self.constant == 0 && most < facts.max => {
                Index::variable(value, Facts::new(facts.zeros(), most))
            }
            _ => self,
        }
    }

    /// Whether it comes from an axis along which the tiles of a grid overlap.
    pub fn is_on_overlapping_grid(self, scope: &Scope) -> bool {
        self.spacing(scope).is_some_and(Spacing::overlaps)
    }

    /// Records that its runtime part is never negative. With a `spacing`, that part is also a
    /// multiple of the spacing's step.
    pub fn note_non_negative(self, scope: &Scope, spacing: Option<Spacing>) {
        if let Some((value, _)) = self.variable {
            Coordinates::with(scope, |known| {
                let noted = known.0.entry(value).or_default();
                *noted = noted.or(spacing);
            });
        }
    }

    /// The spacing of its grid, if it is a grid coordinate plus any offset.
    pub fn spacing(self, scope: &Scope) -> Option<Spacing> {
        spacing_in(scope, self.variable?.0, Facts::DEPTH)
    }

    /// Whether it is a grid's coordinate, with no offset.
    pub fn is_on_grid(self, scope: &Scope) -> bool {
        let own = self
            .variable
            .and_then(|(value, _)| spacing_in(scope, value, 0));
        own.is_some() && self.constant == 0
    }

    /// Whether it may be negative, as far as the known facts show.
    pub fn may_be_negative(self, scope: &Scope) -> bool {
        let least = least_negative(scope);
        let is_proved = |(value, facts): (Value, Facts)| {
            facts.max < least || is_non_negative(scope, value, Facts::DEPTH)
        };
        self.constant >= least || !self.variable.is_none_or(is_proved)
    }
}

/// The spacing of a grid, if `value` is one of that grid's coordinates plus any offsets.
fn spacing_in(scope: &Scope, value: Value, depth: usize) -> Option<Spacing> {
    if let Some(noted) = Coordinates::with(scope, |known| known.0.get(&value).copied()) {
        return noted;
    }
    let (op, ctx) = (value.defining_op().filter(|_| depth > 0)?, scope.ctx());
    let terms = match (op.as_op::<IAddOp>(ctx), op.as_op::<ISubOp>(ctx)) {
        (Some(_), _) => 2,
        (_, Some(_)) => 1,
        _ => 0,
    };
    let operand = |number| op.deref(scope.ctx()).get_operand(number);
    (0..terms).find_map(|number| spacing_in(scope, operand(number), depth - 1))
}

pub(in crate::algebra) fn least_negative(scope: &Scope) -> usize {
    1 << (8 * scope.ctx().address_type().size() - 1)
}

fn is_non_negative(scope: &Scope, value: Value, depth: usize) -> bool {
    let is_noted = Coordinates::with(scope, |known| known.0.contains_key(&value));
    if is_noted || Facts::of(scope, value, 1).max < least_negative(scope) {
        return true;
    }
    let Some(op) = value.defining_op().filter(|_| depth > 0) else {
        return false;
    };
    let ctx = scope.ctx();
    let keeps_sign = op.as_op::<IAddOp>(ctx).is_some()
        || op.as_op::<IMulOp>(ctx).is_some()
        || op.as_op::<UDivOp>(ctx).is_some()
        || op.as_op::<ShiftRightOp>(ctx).is_some();
    let operand = |number| op.deref(scope.ctx()).get_operand(number);
    keeps_sign && (0..2).all(|number| is_non_negative(scope, operand(number), depth - 1))
}

impl Emitter<'_> {
    pub fn is_negative(&self, coordinate: Index) -> Condition {
        match coordinate.may_be_negative(self.scope) {
            true => self.less((least_negative(self.scope) - 1).into(), coordinate),
            false => Condition::Never,
        }
    }

    /// Whether a tile of `length` that starts at `start` straddles coordinate 0. A tile whose start
    /// is a multiple of its length never does. If such a start is negative, the whole tile is
    /// outside the view, which the unsigned comparison with the far edge detects.
    pub fn starts_before_zero(&self, start: Index, length: usize) -> Condition {
        match start.alignment() < length {
            true => self.is_negative(start),
            false => Condition::Never,
        }
    }

    /// `coordinate / divisor`, rounded towards minus infinity if the coordinate `is_negative`.
    pub fn floor_div(&self, coordinate: Index, divisor: usize, is_negative: Condition) -> Index {
        let quotient = self.div(coordinate, divisor);
        if divisor == 1 || is_negative == Condition::Never {
            return quotient;
        }
        let negated = |number| self.sub(0.into(), number);
        let below = negated(self.div(negated(coordinate).plus(divisor - 1), divisor));
        self.select_index(is_negative, below, quotient)
    }

    /// Whether `divisor` divides `coordinate`.
    pub fn is_multiple(&self, coordinate: Index, divisor: usize) -> Condition {
        let varying = coordinate.varying();
        let spacing = varying
            .spacing(self.scope)
            .filter(|_| varying.is_on_grid(self.scope));
        let step = spacing.map_or(1, |it| it.step);
        if varying.known().is_some()
            || varying.alignment().is_multiple_of(divisor)
            || step.is_multiple_of(divisor)
        {
            return match (coordinate.constant.cast_signed().unsigned_abs()) % divisor {
                0 => Condition::Always,
                _ => Condition::Never,
            };
        }
        let negated = self.sub(0.into(), coordinate);
        let magnitude = self.select_index(self.is_negative(coordinate), negated, coordinate);
        self.less(self.rem(magnitude, divisor), 1.into())
    }
}
