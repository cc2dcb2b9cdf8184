//! A kernel's `usize` value, with what is known of it at expansion.
//!
//! Knowing its constant part lets offsets fold into instructions, knowing its zero bits decides
//! how wide an access may be, and knowing its bound removes masks.

use cubecl::{
    ir::{
        ExpandValue,
        attributes::IndexAttr,
        dialect::{
            OperationPtrExt,
            bitwise::{BitwiseAndOp, ShiftLeftOp},
            general::CopyOp,
            math::{IAddOp, IMulOp, URemOp},
            memory::StoreOp,
        },
        read_value,
    },
    prelude::*,
};
use pliron::{builtin::ops::ConstantOp, value::Value};

/// What is known of a runtime number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Facts {
    /// The bits that may be set.
    pub bits: usize,
    pub max: usize,
}

impl Facts {
    /// No address type is narrower, so a bound above this may have wrapped and says nothing.
    const TRUSTED: usize = u32::MAX as usize;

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

    /// Reads them off the operations that made `value`, such as `k * 32` or `k % 2`.
    fn of(scope: &Scope, value: Value, depth: usize) -> Self {
        let (ctx, unknown) = (scope.ctx(), Facts::multiple_of(1));
        let Some(op) = value.defining_op().filter(|_| depth > 0) else {
            return unknown;
        };
        let operand = |number| Facts::of(scope, op.deref(ctx).get_operand(number), depth - 1);
        if let Some(constant) = op.as_op::<ConstantOp>(ctx) {
            let attribute = constant.get_value(ctx);
            let number = (*attribute).as_any().downcast_ref::<IndexAttr>().copied();
            number.map_or(unknown, |number| Facts::exactly(number.0))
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

/// A runtime number, if any, plus a constant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Index {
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

    /// A number from the user's kernel.
    pub fn of(scope: &Scope, number: NativeExpand<usize>) -> Self {
        if let ExpandValue::Constant { value, .. } = number.expand {
            return value.as_usize().into();
        }
        let value = number.read_value(scope);
        Index::variable(value, Facts::of(scope, value, 6))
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

    /// Whether its two parts share no bit, so that bit operations apply to each alone.
    pub fn is_disjoint(self) -> bool {
        self.varying().facts().bits & self.constant == 0
    }

    /// A new mutable variable that holds `value`, and will only ever hold multiples of `alignment`.
    pub fn mutable(scope: &Scope, value: Value, alignment: usize) -> Self {
        let cell = scope.create_local_mut(usize::__expand_as_type(scope), None);
        scope.register(&StoreOp::new(scope.ctx_mut(), cell, value));
        Index::variable(cell, Facts::multiple_of(alignment))
    }

    /// Stores to one that [`Index::mutable`] made.
    pub fn assign(self, scope: &Scope, value: Value) {
        let (cell, _) = self
            .variable
            .expect("only a `let mut` binding can be assigned to");
        scope.register(&StoreOp::new(scope.ctx_mut(), cell, value));
    }

    /// Its present value, if it is mutable.
    pub fn read(self, scope: &Scope) -> Self {
        let variable = self
            .variable
            .map(|(value, facts)| (read_value(scope, value), facts));
        Index { variable, ..self }
    }
}
