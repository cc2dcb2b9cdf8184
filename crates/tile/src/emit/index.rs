//! A kernel's `usize` value, with what is known of it at expansion.
//!
//! The constant part lets offsets fold into instructions. The known zero bits decide how wide an
//! access may be. The upper bound removes masks.

use cubecl::{
    ir::{
        ContextExt, ExpandValue,
        attributes::IndexAttr,
        dialect::{
            OperationPtrExt,
            bitwise::{BitwiseAndOp, ShiftLeftOp},
            general::CopyOp,
            math::{IAddOp, IMulOp, ISubOp, URemOp},
        },
    },
    prelude::*,
};
use pliron::{builtin::ops::ConstantOp, value::Value};

use super::coordinate::noted_facts;

/// What is known of a runtime number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::algebra) struct Facts {
    /// The bits that may be set.
    pub bits: usize,
    pub max: usize,
}

impl Facts {
    /// Addresses may have only 32 bits, so a value with a larger bound may have wrapped, and such a
    /// bound is useless.
    const TRUSTED: usize = u32::MAX as usize;

    /// How many operations the search for a value's facts follows backwards.
    pub const DEPTH: usize = 6;

    pub fn multiple_of(alignment: usize) -> Self {
        Facts::new(alignment.trailing_zeros(), usize::MAX)
    }

    pub fn exactly(value: usize) -> Self {
        Facts {
            bits: value,
            max: value,
        }
    }

    pub fn new(zeros: u32, max: usize) -> Self {
        let max = if max > Self::TRUSTED { usize::MAX } else { max };
        let below = usize::MAX.checked_shr(max.leading_zeros()).unwrap_or(0);
        Facts {
            bits: below & usize::MAX.checked_shl(zeros).unwrap_or(0),
            max,
        }
    }

    pub fn zeros(self) -> u32 {
        self.bits.trailing_zeros()
    }

    pub fn add(self, other: Facts) -> Self {
        let sum = Facts::new(
            self.zeros().min(other.zeros()),
            self.max.saturating_add(other.max),
        );
        match self.bits & other.bits {
            0 => Facts {
                bits: self.bits | other.bits,
                ..sum
            },
            _ => sum,
        }
    }

    pub fn mul(self, other: Facts) -> Self {
        let product = Facts::new(
            self.zeros() + other.zeros(),
            self.max.saturating_mul(other.max),
        );
        match other.bits.is_power_of_two() {
            true => Facts {
                bits: self.bits << other.zeros(),
                ..product
            },
            false => product,
        }
    }

    pub fn and(self, other: Facts) -> Self {
        let bits = self.bits & other.bits;
        Facts {
            bits,
            max: self.max.min(other.max).min(bits),
        }
    }

    /// Derives the facts from the operations that computed `value`, such as `k * 32` or `k % 2`.
    pub fn of(scope: &Scope, value: Value, depth: usize) -> Self {
        if let Some(facts) = noted_facts(scope, value).filter(|_| depth > 0) {
            return facts;
        }
        let (ctx, unknown) = (scope.ctx(), Facts::multiple_of(1));
        let Some(op) = value.defining_op().filter(|_| depth > 0) else {
            return unknown;
        };
        let operand = |number| Facts::of(scope, op.deref(ctx).get_operand(number), depth - 1);
        if let Some(number) = constant(scope, value) {
            Facts::exactly(number)
        } else if op.as_op::<CopyOp>(ctx).is_some() {
            operand(0)
        } else if op.as_op::<IAddOp>(ctx).is_some() {
            operand(0).add(operand(1))
        } else if op.as_op::<IMulOp>(ctx).is_some() {
            operand(0).mul(operand(1))
        } else if op.as_op::<BitwiseAndOp>(ctx).is_some() {
            operand(0).and(operand(1))
        } else if op.as_op::<URemOp>(ctx).is_some() && operand(1).max <= Self::TRUSTED {
            Facts::new(
                operand(0).zeros().min(operand(1).zeros()),
                operand(1).max.saturating_sub(1),
            )
        } else if op.as_op::<ShiftLeftOp>(ctx).is_some() {
            Facts::new(operand(0).zeros(), usize::MAX)
        } else {
            unknown
        }
    }
}

pub(super) fn constant(scope: &Scope, value: Value) -> Option<usize> {
    let ctx = scope.ctx();
    let op = value.defining_op()?.as_op::<ConstantOp>(ctx)?;
    let attribute = op.get_value(ctx);
    Some((*attribute).as_any().downcast_ref::<IndexAttr>()?.0)
}

/// Sign-extends a constant from the kernel's address width to the host's, so that -1 stays -1.
pub(super) fn sign_extended(scope: &Scope, number: usize) -> usize {
    let unused = usize::BITS as usize - 8 * scope.ctx().address_type().size();
    ((number << unused).cast_signed() >> unused).cast_unsigned()
}

/// A runtime number, if any, plus a constant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::algebra) struct Index {
    pub variable: Option<(Value, Facts)>,
    pub constant: usize,
}

impl From<usize> for Index {
    fn from(constant: usize) -> Self {
        Index {
            variable: None,
            constant,
        }
    }
}

impl Index {
    pub fn variable(value: Value, facts: Facts) -> Self {
        Index {
            variable: (facts.bits != 0).then_some((value, facts)),
            constant: 0,
        }
    }

    /// A number from the user's kernel. In `x + 1` or `x - 1`, the constant is kept apart.
    pub fn of(scope: &Scope, number: NativeExpand<usize>) -> Self {
        match number.expand {
            ExpandValue::Constant { value, .. } => sign_extended(scope, value.as_usize()).into(),
            _ => Self::of_value(scope, number.read_value(scope)),
        }
    }

    fn of_value(scope: &Scope, value: Value) -> Self {
        if let Some(number) = constant(scope, value) {
            return sign_extended(scope, number).into();
        }
        if let Some(facts) = noted_facts(scope, value) {
            return Index::variable(value, facts);
        }
        let ctx = scope.ctx();
        let split = value.defining_op().and_then(|op| {
            let subtracts = op.as_op::<ISubOp>(ctx).is_some();
            (subtracts || op.as_op::<IAddOp>(ctx).is_some()).then_some(())?;
            let [left, right] = [0, 1].map(|number| op.deref(ctx).get_operand(number));
            let term = sign_extended(scope, constant(scope, right)?);
            Some((left, if subtracts { term.wrapping_neg() } else { term }))
        });
        match split {
            Some((rest, term)) => Self::of_value(scope, rest).plus(term),
            None => Index::variable(value, Facts::of(scope, value, Facts::DEPTH)),
        }
    }

    pub fn known(self) -> Option<usize> {
        self.variable.is_none().then_some(self.constant)
    }

    pub fn plus(self, constant: usize) -> Self {
        Index {
            constant: self.constant.wrapping_add(constant),
            ..self
        }
    }

    /// The runtime part alone.
    pub fn varying(self) -> Self {
        Index {
            constant: 0,
            ..self
        }
    }

    pub fn facts(self) -> Facts {
        let constant = Facts::exactly(self.constant);
        self.variable
            .map_or(constant, |(_, facts)| facts.add(constant))
    }

    /// The largest power of two that is sure to divide it.
    pub fn alignment(self) -> usize {
        1 << self.facts().zeros().min(usize::BITS - 2)
    }

    /// Whether the runtime part and the constant share no bit, so that a bit operation can be
    /// applied to each separately.
    pub fn is_disjoint(self) -> bool {
        self.varying().facts().bits & self.constant == 0
    }
}
