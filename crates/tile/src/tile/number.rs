//! Arithmetic on one element, which is the bits of an f32, an i32 or a u32.

use cubecl::prelude::*;

use crate::{
    Format,
    algebra::arch::{Operation, op},
};

/// The formats in which tiles compute, with the integers first.
const COMPUTED: [Format; 3] = [Format::I32, Format::U32, Format::F32];

/// The format in which a tile of `format` computes. An i64 is an index, and saturates to i32.
pub(super) fn computed(format: Format) -> Format {
    match format {
        Format::U32 => Format::U32,
        _ if format.is_integer() => Format::I32,
        _ => Format::F32,
    }
}

/// The first of the compute formats for which `is_exact` holds.
pub(super) fn first_exact(is_exact: impl Fn(Format) -> bool) -> Option<Format> {
    COMPUTED.into_iter().find(|&format| is_exact(format))
}

/// An operation on two elements whose result has their format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    Max,
    Min,
    And,
    Or,
}

/// A test of two elements. Only `NotEqual` holds if one is NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Comparison {
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    Equal,
    NotEqual,
}

#[cube]
pub(super) fn arithmetic(
    a: u32,
    b: u32,
    #[comptime] operation: Arithmetic,
    #[comptime] format: Format,
) -> u32 {
    if comptime!(format == Format::F32) {
        let (x, y) = (f32::reinterpret(a), f32::reinterpret(b));
        match operation {
            Arithmetic::Add => u32::reinterpret(x + y),
            Arithmetic::Subtract => u32::reinterpret(x - y),
            Arithmetic::Multiply => u32::reinterpret(x * y),
            Arithmetic::Divide => u32::reinterpret(x / y),
            Arithmetic::Max => u32::reinterpret(maximum(x, y)),
            Arithmetic::Min => select(x < y || x.is_nan(), a, b),
            Arithmetic::And => a & b,
            Arithmetic::Or => a | b,
        }
    } else {
        // Unsigned arithmetic wraps on every compiler, and gives an i32 the same bits.
        match operation {
            Arithmetic::Add => a + b,
            Arithmetic::Subtract => a - b,
            Arithmetic::Multiply => a * b,
            Arithmetic::Divide => quotient(a, b, format),
            Arithmetic::Max => select(compare(a, b, Comparison::Greater, format), a, b),
            Arithmetic::Min => select(compare(a, b, Comparison::Less, format), a, b),
            Arithmetic::And => a & b,
            Arithmetic::Or => a | b,
        }
    }
}

/// The greater of the two, or NaN if either is. Of +0 and -0 it may be either.
#[cube]
fn maximum(x: f32, y: f32) -> f32 {
    intrinsic!(|scope| {
        let operands = [x, y].map(|it| it.read_value(scope).into());
        match op::emit(scope, Operation::MaxFloats, operands) {
            Some(results) => results[0].into(),
            None => portable_maximum::expand(scope, x, y),
        }
    })
}

#[cube]
fn portable_maximum(x: f32, y: f32) -> f32 {
    select(x > y || x.is_nan(), x, y)
}

/// Rounds towards zero. Division by zero gives zero, because a loaded tile has zeros beyond its
/// edges.
#[cube]
fn quotient(a: u32, b: u32, #[comptime] format: Format) -> u32 {
    let unsigned = magnitude(a, format) / max(magnitude(b, format), 1u32);
    let is_negative = compare(a ^ b, 0u32, Comparison::Less, format);
    select(b == 0, 0u32, select(is_negative, 0u32 - unsigned, unsigned))
}

#[cube]
pub(super) fn negated(a: u32, #[comptime] format: Format) -> u32 {
    if comptime!(format == Format::F32) {
        u32::reinterpret(-f32::reinterpret(a))
    } else {
        0u32 - a
    }
}

/// The magnitude of an integer is unsigned, so `i32::MIN` gives 2^31.
#[cube]
fn magnitude(a: u32, #[comptime] format: Format) -> u32 {
    select(compare(a, 0u32, Comparison::Less, format), 0u32 - a, a)
}

/// The absolute value. `i32::MIN` saturates to `i32::MAX`.
#[cube]
pub(super) fn absolute(a: u32, #[comptime] format: Format) -> u32 {
    if comptime!(format == Format::F32) {
        u32::reinterpret(f32::reinterpret(a).abs())
    } else if comptime!(format == Format::I32) {
        min(magnitude(a, format), 0x7fff_ffffu32)
    } else {
        a
    }
}

#[cube]
pub(super) fn compare(
    a: u32,
    b: u32,
    #[comptime] comparison: Comparison,
    #[comptime] format: Format,
) -> bool {
    if comptime!(format == Format::F32) {
        compare_as::<f32>(a, b, comparison)
    } else if comptime!(format == Format::I32) {
        compare_as::<i32>(a, b, comparison)
    } else {
        compare_as::<u32>(a, b, comparison)
    }
}

#[cube]
fn compare_as<N: Numeric>(a: u32, b: u32, #[comptime] comparison: Comparison) -> bool {
    let (x, y) = (N::reinterpret(a), N::reinterpret(b));
    match comparison {
        Comparison::Less => x < y,
        Comparison::LessOrEqual => x <= y,
        Comparison::Greater => x > y,
        Comparison::GreaterOrEqual => x >= y,
        Comparison::Equal => x == y,
        Comparison::NotEqual => select(x == y, false, true),
    }
}

#[cube]
pub(super) fn chosen(mask: u32, then: u32, otherwise: u32) -> u32 {
    select(mask != 0, then, otherwise)
}
