//! Fast, approximate functions of an `f32`. Unlike conversions, they differ among devices.

#![allow(missing_docs, reason = "`#[cube]` adds a module with no docs")]

use std::f32::consts::{LN_2, LOG2_E};

use cubecl::prelude::*;

use super::{Operation, has, op};

/// 2 to the power of `x`, with a relative error under 2^-16. Results below 2^-126 may be zero.
#[cube]
pub fn approximate_exp2(x: f32) -> f32 {
    if has(Operation::Exp2) {
        apply(x, Operation::Exp2)
    } else {
        (x * LN_2).exp()
    }
}

/// `1 / x`, with a relative error under 2^-22. A subnormal operand or result may count as zero.
#[cube]
pub fn approximate_reciprocal(x: f32) -> f32 {
    if has(Operation::Reciprocal) {
        apply(x, Operation::Reciprocal)
    } else {
        1.0 / x
    }
}

/// The hyperbolic tangent of `x`, with an absolute error under 2^-11.
#[cube]
pub fn approximate_tanh(x: f32) -> f32 {
    if has(Operation::Tanh) {
        apply(x, Operation::Tanh)
    } else {
        1.0 - 2.0 * approximate_reciprocal(approximate_exp2(x * comptime!(2.0 * LOG2_E)) + 1.0)
    }
}

#[cube]
#[allow(unused_variables, reason = "they are used as the kernel is expanded")]
fn apply(x: f32, #[comptime] operation: Operation) -> f32 {
    intrinsic!(|scope| {
        let results = op::emit(scope, operation, [x.read_value(scope).into()]);
        results.expect("the caller asked for the instruction")[0].into()
    })
}
