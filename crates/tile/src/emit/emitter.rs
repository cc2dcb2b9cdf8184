//! The expression builder. It emits arithmetic, instructions and branches, with constant folding
//! and common subexpression elimination. [`Word`](super::word::Word) gives it Rust's operators.

use std::{any::TypeId, cell::RefCell, collections::HashMap};

use cubecl::{
    ir::{
        ContextExt,
        dialect::{
            bitwise::{BitwiseAndOp, BitwiseXorOp, ShiftLeftOp, ShiftRightOp},
            cmp::{ULessThanOp, UMaxOp, UMinOp},
            general::{BoolAndOp, SelectOp},
            math::{IAddOp, IMulOp, ISubOp, UDivOp},
        },
    },
    prelude::*,
};
use pliron::{builtin::op_interfaces::OneResultInterface, context::Context, value::Value};

use super::index::{Facts, Index};
use crate::{
    Workgroup,
    algebra::arch::{Operation, op, team::Split},
};

/// A condition that may be known at expansion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::algebra) enum Condition {
    Always,
    Never,
    When(Value),
}

#[derive(PartialEq, Eq, Hash)]
enum Key {
    Number(usize),
    Word(u32),
    Thread,
    Operation(TypeId, Value, Value),
    Instruction(Operation, Vec<Value>),
}

/// Emits into one scope. Inside a branch it also reuses what the enclosing scopes computed.
pub(in crate::algebra) struct Emitter<'a> {
    pub scope: &'a Scope,
    outer: Option<&'a Emitter<'a>>,
    emitted: RefCell<HashMap<Key, Vec<Value>>>,
    /// The runtime factor and the constant factor of each product by a constant, so that a further
    /// constant factor can be folded in.
    products: RefCell<HashMap<Value, (Index, usize)>>,
}

impl<'a> Emitter<'a> {
    pub fn new(scope: &'a Scope) -> Self {
        Emitter {
            scope,
            outer: None,
            emitted: RefCell::default(),
            products: RefCell::default(),
        }
    }

    fn find(&self, key: &Key) -> Option<Vec<Value>> {
        let own = self.emitted.borrow().get(key).cloned();
        own.or_else(|| self.outer?.find(key))
    }

    fn once(&self, key: Key, emit: impl FnOnce() -> Value) -> Value {
        self.find(&key).map(|found| found[0]).unwrap_or_else(|| {
            let value = emit();
            self.emitted.borrow_mut().insert(key, vec![value]);
            value
        })
    }

    /// The results of a pure hardware instruction, if the kernel may use it.
    pub fn instruction(&self, operation: Operation, operands: Vec<Value>) -> Option<Vec<Value>> {
        let key = Key::Instruction(operation, operands.clone());
        self.find(&key).or_else(|| {
            let results = op::emit(self.scope, operation, operands.into_iter().map(Into::into))?;
            self.emitted.borrow_mut().insert(key, results.clone());
            Some(results)
        })
    }

    /// A pure operation on two values.
    pub fn binary<O: OneResultInterface + 'static>(
        &self,
        operation: fn(&mut Context, Value, Value) -> O,
        a: Value,
        b: Value,
    ) -> Value {
        self.once(Key::Operation(TypeId::of::<O>(), a, b), || {
            self.scope
                .register_with_result(&operation(self.scope.ctx_mut(), a, b))
        })
    }

    /// A `u32` constant.
    pub fn word(&self, bits: u32) -> Value {
        self.once(Key::Word(bits), || {
            NativeExpand::<u32>::from(bits).value(self.scope)
        })
    }

    fn number(&self, number: usize) -> Value {
        let unused = usize::BITS as usize - 8 * self.scope.ctx().address_type().size();
        let number = number << unused >> unused;
        self.once(Key::Number(number), || self.scope.const_usize(number))
    }

    /// The thread's number in a workgroup of `threads`.
    pub fn thread(&self, threads: usize) -> Index {
        let scope = self.scope;
        let thread = || usize::__expand_cast_from(scope, UNIT_POS::expand(scope)).value(scope);
        Index::variable(self.once(Key::Thread, thread), Facts::new(0, threads - 1))
    }

    /// The wave's number in its `workgroup`.
    pub fn wave(&self, workgroup: Workgroup) -> Index {
        match Split::of(self.scope).wave {
            Some(wave) => Index::variable(wave, Facts::new(0, workgroup.waves - 1)),
            None => self.div(self.thread(workgroup.threads()), workgroup.wave_size),
        }
    }

    /// The workgroup's place along the first axis of the launch.
    pub fn workgroup(&self) -> Index {
        let number = usize::__expand_cast_from(self.scope, CUBE_POS_X::expand(self.scope));
        Index::variable(number.value(self.scope), Facts::multiple_of(1))
    }

    pub fn value(&self, index: Index) -> Value {
        match (index.variable, index.constant) {
            (None, constant) => self.number(constant),
            (Some((value, _)), 0) => value,
            (Some((value, _)), constant) => self.binary(IAddOp::new, value, self.number(constant)),
        }
    }

    /// Converts an index for the user's kernel. A constant stays a constant, so it can still be
    /// folded.
    pub fn expand(&self, index: Index) -> NativeExpand<usize> {
        index
            .known()
            .map_or_else(|| self.value(index).into(), Into::into)
    }

    pub fn as_word(&self, index: Index) -> Value {
        u32::__expand_cast_from(self.scope, self.expand(index)).value(self.scope)
    }

    fn apply<O: OneResultInterface + 'static>(
        &self,
        operation: fn(&mut Context, Value, Value) -> O,
        a: Index,
        b: Index,
        facts: Facts,
    ) -> Index {
        match facts.bits {
            0 => 0.into(),
            _ => Index::variable(self.binary(operation, self.value(a), self.value(b)), facts),
        }
    }

    pub fn add(&self, a: Index, b: Index) -> Index {
        match (a.variable, b.variable) {
            (_, None) => a.plus(b.constant),
            (None, _) => b.plus(a.constant),
            (Some((_, x)), Some((_, y))) => self
                .apply(IAddOp::new, a.varying(), b.varying(), x.add(y))
                .plus(a.constant.wrapping_add(b.constant)),
        }
    }

    /// `a - b`, which may wrap.
    pub fn sub(&self, a: Index, b: Index) -> Index {
        match (a.known(), b.known()) {
            (Some(a), Some(b)) => a.wrapping_sub(b).into(),
            (_, Some(0)) => a,
            _ => self.apply(
                ISubOp::new,
                a,
                b,
                Facts::multiple_of(a.alignment().min(b.alignment())),
            ),
        }
    }

    pub fn saturating_sub(&self, a: Index, b: Index) -> Index {
        self.sub(a, self.min(a, b))
    }

    pub fn mul(&self, a: Index, b: Index) -> Index {
        match (a.known(), b.known()) {
            (Some(a), Some(b)) => a.wrapping_mul(b).into(),
            (Some(_), None) => self.mul(b, a),
            (None, Some(1)) => a,
            (None, Some(factor)) => self
                .scaled(a.varying(), factor)
                .plus(a.constant.wrapping_mul(factor)),
            (None, None) => self.apply(IMulOp::new, a, b, a.facts().mul(b.facts())),
        }
    }

    fn scaled(&self, varying: Index, factor: usize) -> Index {
        let facts = varying.facts().mul(Facts::exactly(factor));
        let mut products = self.products.borrow_mut();
        let earlier = varying.variable.and_then(|(value, _)| products.get(&value));
        let (base, factor) = earlier.map_or((varying, factor), |&(base, earlier)| {
            (base, earlier.wrapping_mul(factor))
        });
        let product = self.apply(IMulOp::new, base, factor.into(), facts);
        products.extend(product.variable.map(|(value, _)| (value, (base, factor))));
        product
    }

    pub fn and(&self, a: Index, mask: usize) -> Index {
        let varying = a.varying().facts();
        if !a.is_disjoint() {
            self.apply(
                BitwiseAndOp::new,
                a,
                mask.into(),
                a.facts().and(Facts::exactly(mask)),
            )
        } else if varying.bits & !mask == 0 {
            a.varying().plus(a.constant & mask)
        } else {
            let facts = varying.and(Facts::exactly(mask));
            self.apply(BitwiseAndOp::new, a.varying(), mask.into(), facts)
                .plus(a.constant & mask)
        }
    }

    /// Where `a` is known to have zero bits, the bits of `b` are added instead of XORed, so that
    /// they fold.
    pub fn xor(&self, a: Index, b: Index) -> Index {
        let flip = |a: Index, b: Index| {
            let bits = a.facts().bits | b.facts().bits;
            self.apply(
                BitwiseXorOp::new,
                a,
                b,
                Facts {
                    bits,
                    max: Facts::new(0, bits).max,
                },
            )
        };
        let shared = a.facts().bits & b.constant;
        match (a.known(), b.known()) {
            (Some(a), Some(b)) => (a ^ b).into(),
            (_, Some(b)) if shared == 0 => a.plus(b),
            (_, Some(b)) => flip(a, shared.into()).plus(b ^ shared),
            _ => flip(a, b),
        }
    }

    /// Left by `by`, or right if that is negative.
    pub fn shift(&self, a: Index, by: isize) -> Index {
        let (facts, distance) = (a.facts(), by.unsigned_abs());
        if by == 0 {
            a
        } else if let Some(a) = a.known() {
            if by > 0 { a << distance } else { a >> distance }.into()
        } else if a.constant != 0 && a.is_disjoint() {
            self.add(
                self.shift(a.varying(), by),
                self.shift(a.constant.into(), by),
            )
        } else if by > 0 {
            self.apply(
                ShiftLeftOp::new,
                a,
                distance.into(),
                facts.mul(Facts::exactly(1 << by)),
            )
        } else {
            let bounded = Facts::new(0, facts.max >> distance);
            let facts = Facts {
                bits: facts.bits >> distance,
                ..bounded
            };
            self.apply(ShiftRightOp::new, a, distance.into(), facts)
        }
    }

    pub fn div(&self, a: Index, divisor: usize) -> Index {
        match a.known() {
            Some(a) => (a / divisor).into(),
            None if divisor.is_power_of_two() => self.shift(a, -(divisor.ilog2() as isize)),
            None => self.apply(
                UDivOp::new,
                a,
                divisor.into(),
                Facts::new(0, a.facts().max / divisor),
            ),
        }
    }

    pub fn rem(&self, a: Index, divisor: usize) -> Index {
        if a.facts().max < divisor {
            return a;
        }
        if divisor.is_power_of_two() {
            return self.and(a, divisor - 1);
        }
        let whole = self.mul(self.div(a, divisor), divisor.into());
        match a.known() {
            Some(a) => (a % divisor).into(),
            None => self.apply(ISubOp::new, a, whole, Facts::new(0, divisor - 1)),
        }
    }

    pub fn min(&self, a: Index, b: Index) -> Index {
        let (x, y) = (a.facts(), b.facts());
        if a == b || b.known().is_some_and(|b| x.max <= b) {
            a
        } else if a.known().is_some_and(|a| y.max <= a) {
            b
        } else {
            self.apply(
                UMinOp::new,
                a,
                b,
                Facts::new(x.zeros().min(y.zeros()), x.max.min(y.max)),
            )
        }
    }

    pub fn max(&self, a: Index, b: Index) -> Index {
        let (x, y) = (a.facts(), b.facts());
        match (a.known(), b.known()) {
            (Some(0), _) => b,
            (_, Some(0)) => a,
            _ => {
                let facts = Facts::new(x.zeros().min(y.zeros()), x.max.max(y.max));
                self.apply(UMaxOp::new, a, b, facts)
            }
        }
    }

    pub fn less(&self, a: Index, b: Index) -> Condition {
        if b.known().is_some_and(|b| a.facts().max < b) {
            Condition::Always
        } else if b.known() == Some(0) || a.known().is_some_and(|a| a >= b.facts().max) {
            Condition::Never
        } else {
            Condition::When(self.binary(ULessThanOp::new, self.value(a), self.value(b)))
        }
    }

    pub fn both(&self, a: Condition, b: Condition) -> Condition {
        match (a, b) {
            (Condition::Never, _) | (_, Condition::Never) => Condition::Never,
            (Condition::Always, other) | (other, Condition::Always) => other,
            (Condition::When(a), Condition::When(b)) => {
                Condition::When(self.binary(BoolAndOp::new, a, b))
            }
        }
    }

    /// Whether `first` or `second` holds. The second is evaluated only where the first fails.
    pub fn or_else(
        &self,
        first: Condition,
        second: impl FnOnce(&Emitter<'_>) -> Condition,
    ) -> Condition {
        let second = |it: &Emitter<'_>| vec![it.select(second(it), it.word(1), it.word(0))];
        let holds = self.choose(first, 1, |it| vec![it.word(1)], second)[0];
        Condition::When(self.binary(ULessThanOp::new, self.word(0), holds))
    }

    pub fn select(&self, condition: Condition, then: Value, otherwise: Value) -> Value {
        match condition {
            Condition::Always => then,
            Condition::Never => otherwise,
            Condition::When(condition) => {
                let op = SelectOp::new(self.scope.ctx_mut(), condition, then, otherwise);
                self.scope.register_with_result(&op)
            }
        }
    }

    pub fn select_index(&self, condition: Condition, then: Index, otherwise: Index) -> Index {
        match condition {
            Condition::Always => then,
            Condition::Never => otherwise,
            Condition::When(_) => {
                let (x, y) = (then.facts(), otherwise.facts());
                let value = self.select(condition, self.value(then), self.value(otherwise));
                Index::variable(
                    value,
                    Facts {
                        bits: x.bits | y.bits,
                        max: x.max.max(y.max),
                    },
                )
            }
        }
    }

    pub fn branch(
        &self,
        condition: Condition,
        then: impl FnOnce(&Emitter<'_>),
        otherwise: impl FnOnce(&Emitter<'_>),
    ) {
        match condition {
            Condition::Always => then(self),
            Condition::Never => otherwise(self),
            Condition::When(value) => {
                branch::if_else_expand(self.scope, value.into(), |scope| then(&self.inner(scope)))
                    .or_else(self.scope, |scope| otherwise(&self.inner(scope)));
            }
        }
    }

    pub fn when(&self, condition: Condition, then: impl FnOnce(&Emitter<'_>)) {
        self.branch(condition, then, |_| {});
    }

    /// Emits a branch, and returns the `count` words that the taken side yields.
    pub fn choose(
        &self,
        condition: Condition,
        count: usize,
        then: impl FnOnce(&Emitter<'_>) -> Vec<Value>,
        otherwise: impl FnOnce(&Emitter<'_>) -> Vec<Value>,
    ) -> Vec<Value> {
        match condition {
            Condition::Always => then(self),
            Condition::Never => otherwise(self),
            Condition::When(_) => {
                let cells = super::words::cells(self.scope, count);
                self.branch(
                    condition,
                    |inner| super::words::assign(inner.scope, &cells, &then(inner)),
                    |inner| super::words::assign(inner.scope, &cells, &otherwise(inner)),
                );
                super::words::read(self.scope, &cells)
            }
        }
    }

    fn inner<'b>(&'b self, scope: &'b Scope) -> Emitter<'b> {
        Emitter {
            scope,
            outer: Some(self),
            emitted: RefCell::default(),
            products: RefCell::default(),
        }
    }
}
