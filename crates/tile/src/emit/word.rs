//! Integer expressions on 32-bit registers, written with Rust's operators as a kernel is expanded.

use std::ops::{Add, BitAnd, BitOr, Mul, Not, Shl, Shr, Sub};

use cubecl::prelude::*;

use crate::{
    Arch,
    algebra::arch::{Operation, op},
};

/// One 32-bit register of each lane. Arithmetic wraps.
#[derive(Clone, Copy)]
pub(crate) struct Word<'a> {
    scope: &'a Scope,
    value: NativeExpand<u32>,
}

/// A word, or a constant that stands for one.
pub(crate) trait Operand: Copy {
    fn value(self) -> NativeExpand<u32>;
}

impl Operand for u32 {
    fn value(self) -> NativeExpand<u32> {
        self.into()
    }
}

impl Operand for Word<'_> {
    fn value(self) -> NativeExpand<u32> {
        self.value
    }
}

/// `byte` in all four bytes of a word.
pub(crate) const fn each_byte(byte: u32) -> u32 {
    byte * 0x0101_0101
}

/// `half` in both halves of a word.
pub(crate) const fn each_half(half: u32) -> u32 {
    half * 0x0001_0001
}

impl<'a> Word<'a> {
    /// Reads `value` once, even if it is a variable.
    pub(crate) fn new(scope: &'a Scope, value: NativeExpand<u32>) -> Self {
        let value = value.read_value(scope).into();
        Word { scope, value }
    }

    /// Another word of the same kernel.
    pub(crate) fn with(self, other: impl Operand) -> Self {
        let value = other.value();
        Word { value, ..self }
    }

    pub(crate) fn min(self, other: impl Operand) -> Self {
        Word::new(
            self.scope,
            min::expand(self.scope, self.value, other.value()),
        )
    }

    pub(crate) fn max(self, other: impl Operand) -> Self {
        Word::new(
            self.scope,
            max::expand(self.scope, self.value, other.value()),
        )
    }

    /// The bits of `set` where this mask has ones, and of `clear` elsewhere.
    pub(crate) fn choose(self, set: impl Operand, clear: impl Operand) -> Self {
        (self & set) | (!self & clear)
    }

    /// `then` if this word is more than `limit`, else `otherwise`.
    pub(crate) fn if_above(self, limit: u32, then: impl Operand, otherwise: impl Operand) -> Self {
        let scope = self.scope;
        let above = self.value.__expand_gt_method(scope, &limit.into());
        Word::new(
            scope,
            select::expand(scope, above, then.value(), otherwise.value()),
        )
    }

    /// The product of `factor` and this word, read as an f32.
    pub(crate) fn times(self, factor: f32) -> Self {
        self.with_float(self.float().__expand_mul_method(self.scope, factor.into()))
    }

    /// `self * factor + addend`, with both words read as f32.
    pub(crate) fn times_plus(self, factor: f32, addend: impl Operand) -> Self {
        let addend = self.with(addend).float();
        self.with_float(fma::expand(self.scope, self.float(), factor.into(), addend))
    }

    fn float(self) -> NativeExpand<f32> {
        f32::__expand_reinterpret(self.scope, self.value)
    }

    fn with_float(self, value: NativeExpand<f32>) -> Self {
        Word::new(self.scope, u32::__expand_reinterpret(self.scope, value))
    }

    /// The architecture whose instructions this kernel may use.
    pub(crate) fn arch(self) -> Option<Arch> {
        crate::algebra::arch::instruction_set(self.scope)
    }

    /// Whether this kernel may use `operation`.
    pub(crate) fn has(self, operation: Operation) -> bool {
        crate::algebra::arch::host_of(self.scope, operation).is_some()
    }

    /// Emits `operation` on this word and `others`, if the kernel may use it.
    pub(crate) fn apply<const N: usize>(
        self,
        operation: Operation,
        others: &[Word<'a>],
    ) -> Option<[Self; N]> {
        let scope = self.scope;
        let operands = std::iter::once(&self).chain(others);
        let results = op::emit(scope, operation, operands.map(|word| word.value.expand))?;
        Some(std::array::from_fn(|i| Word::new(scope, results[i].into())))
    }
}

macro_rules! operators {
    ($($name:ident $method:ident $expand:ident,)*) => {$(
        impl<T: Operand> $name<T> for Word<'_> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                Word::new(self.scope, self.value.$expand(self.scope, other.value()))
            }
        }
    )*};
}

operators! {
    Add add __expand_add_method,
    Sub sub __expand_sub_method,
    Mul mul __expand_mul_method,
    BitAnd bitand __expand_bitand_method,
    BitOr bitor __expand_bitor_method,
    Shl shl __expand_shl_method,
    Shr shr __expand_shr_method,
}

impl Not for Word<'_> {
    type Output = Self;

    fn not(self) -> Self {
        Word::new(
            self.scope,
            self.value
                .__expand_bitxor_method(self.scope, u32::MAX.into()),
        )
    }
}
