//! Rust's operators for the [`Emitter`], on 32-bit registers.

use std::ops::{Add, BitAnd, BitOr, BitXor, Mul, Not, Shl, Shr, Sub};

use cubecl::{
    ir::dialect::{
        bitwise::{BitwiseAndOp, BitwiseOrOp, BitwiseXorOp, ShiftLeftOp, ShiftRightOp},
        cmp::{SMaxOp, SMinOp, UGreaterThanOp, UMaxOp, UMinOp},
        math::{FMulOp, IAddOp, IMulOp, ISubOp},
    },
    prelude::*,
};
use pliron::{builtin::op_interfaces::OneResultInterface, context::Context, value::Value};

use super::emitter::{Condition, Emitter};
use crate::{
    Arch,
    algebra::arch::{self, Operation},
};

/// One 32-bit register of each lane. Arithmetic wraps.
#[derive(Clone, Copy)]
pub(in crate::algebra) struct Word<'a> {
    emitter: &'a Emitter<'a>,
    pub value: Value,
}

/// A word, or a constant that stands for one.
pub(in crate::algebra) trait Operand: Copy {
    fn emit(self, emitter: &Emitter<'_>) -> Value;
}

impl Operand for u32 {
    fn emit(self, emitter: &Emitter<'_>) -> Value {
        emitter.word(self)
    }
}

impl Operand for Value {
    fn emit(self, _: &Emitter<'_>) -> Value {
        self
    }
}

/// The operand is read once, even if it is a variable.
impl Operand for NativeExpand<u32> {
    fn emit(self, emitter: &Emitter<'_>) -> Value {
        self.read_value(emitter.scope)
    }
}

impl Operand for Word<'_> {
    fn emit(self, _: &Emitter<'_>) -> Value {
        self.value
    }
}

/// `byte` in all four bytes of a word.
pub(in crate::algebra) const fn each_byte(byte: u32) -> u32 {
    byte * 0x0101_0101
}

/// `half` in both halves of a word.
pub(in crate::algebra) const fn each_half(half: u32) -> u32 {
    half * 0x0001_0001
}

impl<'a> Word<'a> {
    pub(in crate::algebra) fn new(emitter: &'a Emitter<'a>, value: impl Operand) -> Self {
        let value = value.emit(emitter);
        Word { emitter, value }
    }

    /// Another word of the same kernel.
    pub(in crate::algebra) fn with(self, other: impl Operand) -> Self {
        Word::new(self.emitter, other)
    }

    /// The same bits as another 32-bit type.
    fn bits_as<T: CubePrimitive>(self) -> NativeExpand<T> {
        T::__expand_reinterpret::<u32>(self.emitter.scope, self.value.into())
    }

    /// Another word of the same kernel, with the bits of `value`.
    fn with_bits<T: CubePrimitive>(self, value: NativeExpand<T>) -> Self {
        self.with(u32::__expand_reinterpret(self.emitter.scope, value))
    }

    /// `operation` on two words, which it reads as the type `T`.
    fn typed<T: CubePrimitive, O: OneResultInterface + 'static>(
        self,
        operation: fn(&mut Context, Value, Value) -> O,
        other: impl Operand,
    ) -> Self {
        let [a, b] = [self, self.with(other)].map(|it| it.bits_as::<T>().value(self.emitter.scope));
        self.with_bits::<T>(self.emitter.binary(operation, a, b).into())
    }

    fn unsigned<O: OneResultInterface + 'static>(
        self,
        operation: fn(&mut Context, Value, Value) -> O,
        other: impl Operand,
    ) -> Self {
        let other = self.with(other).value;
        self.with(self.emitter.binary(operation, self.value, other))
    }

    pub(in crate::algebra) fn min(self, other: impl Operand) -> Self {
        self.unsigned(UMinOp::new, other)
    }

    pub(in crate::algebra) fn max(self, other: impl Operand) -> Self {
        self.unsigned(UMaxOp::new, other)
    }

    /// This word as an i32, clamped between `low` and `high`.
    pub(in crate::algebra) fn clamp_signed(self, low: i32, high: i32) -> Self {
        self.typed::<i32, _>(SMaxOp::new, low.cast_unsigned())
            .typed::<i32, _>(SMinOp::new, high.cast_unsigned())
    }

    /// All ones if the top bit is set, else zero.
    pub(in crate::algebra) fn sign_mask(self) -> Self {
        self.with(0) - (self >> 31)
    }

    /// The bits of `set` where this mask has ones, and of `clear` elsewhere.
    pub(in crate::algebra) fn choose(self, set: impl Operand, clear: impl Operand) -> Self {
        (self & set) | (!self & clear)
    }

    /// `then` if this word is more than `limit`, else `otherwise`.
    pub(in crate::algebra) fn if_above(
        self,
        limit: u32,
        then: impl Operand,
        otherwise: impl Operand,
    ) -> Self {
        let (emitter, above) = (self.emitter, self.is_above(limit));
        let (then, otherwise) = (then.emit(emitter), otherwise.emit(emitter));
        self.with(emitter.select(above, then, otherwise))
    }

    /// `then` if this word is a NaN as an f32, else `otherwise`.
    pub(in crate::algebra) fn if_nan(self, then: impl Operand, otherwise: impl Operand) -> Self {
        let (emitter, scope) = (self.emitter, self.emitter.scope);
        let is_nan = Condition::When(
            self.bits_as::<f32>()
                .__expand_is_nan_method(scope)
                .read_value(scope),
        );
        self.with(emitter.select(is_nan, then.emit(emitter), otherwise.emit(emitter)))
    }

    /// Whether this word is more than `limit`.
    pub(in crate::algebra) fn is_above(self, limit: u32) -> Condition {
        let limit = self.emitter.word(limit);
        Condition::When(self.emitter.binary(UGreaterThanOp::new, self.value, limit))
    }

    /// The magnitude of this word as an f32, which most instructions take for free.
    pub(in crate::algebra) fn float_magnitude(self) -> Self {
        self.with_bits(
            self.bits_as::<f32>()
                .__expand_abs_method(self.emitter.scope),
        )
    }

    /// The product of `factor` and this word, read as an f32.
    pub(in crate::algebra) fn times(self, factor: f32) -> Self {
        self.typed::<f32, _>(FMulOp::new, factor.to_bits())
    }

    /// `self * factor + addend`, with both words read as f32.
    pub(in crate::algebra) fn times_plus(self, factor: f32, addend: impl Operand) -> Self {
        let [own, addend] = [self, self.with(addend)].map(Word::bits_as::<f32>);
        self.with_bits(fma::expand(self.emitter.scope, own, factor.into(), addend))
    }

    /// The bits of the f32 that is nearest to this unsigned integer.
    pub(in crate::algebra) fn nearest_float(self) -> Self {
        let integer = NativeExpand::<u32>::from(self.value);
        self.with_bits(f32::__expand_cast_from(self.emitter.scope, integer))
    }

    /// Where it is emitted.
    pub(super) fn scope(self) -> &'a Scope {
        self.emitter.scope
    }

    /// The architecture whose instructions this kernel may use.
    pub(in crate::algebra) fn arch(self) -> Option<Arch> {
        arch::instruction_set(self.emitter.scope)
    }

    /// Whether this kernel may use `operation`.
    pub(in crate::algebra) fn has(self, operation: Operation) -> bool {
        arch::host_of(self.emitter.scope, operation).is_some()
    }

    /// Emits `operation` on this word and `others`, if the kernel may use it.
    pub(in crate::algebra) fn apply<const N: usize>(
        self,
        operation: Operation,
        others: &[Word<'a>],
    ) -> Option<[Self; N]> {
        let operands = std::iter::once(&self).chain(others).map(|word| word.value);
        let results = self.emitter.instruction(operation, operands.collect())?;
        Some(std::array::from_fn(|i| self.with(results[i])))
    }
}

macro_rules! operators {
    ($($name:ident $method:ident $operation:ident,)*) => {$(
        impl<T: Operand> $name<T> for Word<'_> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.unsigned($operation::new, other)
            }
        }
    )*};
}

operators! {
    Add add IAddOp,
    Sub sub ISubOp,
    Mul mul IMulOp,
    BitAnd bitand BitwiseAndOp,
    BitOr bitor BitwiseOrOp,
    BitXor bitxor BitwiseXorOp,
    Shl shl ShiftLeftOp,
    Shr shr ShiftRightOp,
}

impl Not for Word<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self ^ u32::MAX
    }
}
