//! The ways in which atomics, wave reductions and scans combine two values.

use super::types::Class;
use crate::{lanes::Word, program::Combine};

macro_rules! typed {
    ($ty:ty, $f:expr) => {
        |a, b| Word::to_word($f(<$ty>::from_word(a), <$ty>::from_word(b)))
    };
}

macro_rules! float {
    ($name:expr, $ty:ty) => {
        match $name {
            "add" | "sum" => typed!($ty, |a, b| a + b),
            "sub" => typed!($ty, |a, b| a - b),
            "prod" => typed!($ty, |a, b| a * b),
            "min" => typed!($ty, <$ty>::min),
            "max" => typed!($ty, <$ty>::max),
            _ => return None,
        }
    };
}

/// Finds an operation by its stem. Bits above a 32-bit result are to be ignored.
pub(super) fn combine(name: &str, class: Class) -> Option<Combine> {
    Some(match (name, class) {
        ("load", _) => |old, _| old,
        ("exchange" | "store", _) => |_, new| new,
        (_, Class::F32) => float!(name, f32),
        (_, Class::F64) => float!(name, f64),
        ("add" | "sum", _) => u64::wrapping_add,
        ("sub", _) => u64::wrapping_sub,
        ("prod", _) => u64::wrapping_mul,
        ("and" | "all", _) => |a, b| a & b,
        ("or" | "any", _) => |a, b| a | b,
        ("xor", _) => |a, b| a ^ b,
        ("min", Class::I32) => typed!(i32, i32::min),
        ("max", Class::I32) => typed!(i32, i32::max),
        ("min", Class::I64) => typed!(i64, i64::min),
        ("max", Class::I64) => typed!(i64, i64::max),
        ("min", _) => u64::min,
        ("max", _) => u64::max,
        _ => return None,
    })
}
