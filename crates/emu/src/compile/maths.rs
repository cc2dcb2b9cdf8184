//! Arithmetic, comparisons and bit operations on one element, found by name.
//!
//! Where GPUs disagree (division by zero, a shift by the width or more) the result is junk.

use super::{
    builder::Builder,
    types::{Class, Scalar},
};
use crate::{
    Fault,
    lanes::{JUNK, LaneFn, Reg, binary, ternary, unary},
};

/// An operation's name without its dialect prefix, and without the type, which its operands already
/// give.
pub(super) fn stem(name: &str) -> String {
    let name = name.split_once('.').map_or(name, |(_, name)| name);
    let words = name.split('_');
    let words = words.filter(|word| !matches!(*word, "s" | "u" | "i" | "f" | "bool"));
    words.collect::<Vec<_>>().join("_")
}

macro_rules! comparison {
    ($name:expr, $ty:ty) => {
        match $name {
            "equal" => Some(binary(|a: $ty, b: $ty| a == b)),
            "less_than" => Some(binary(|a: $ty, b: $ty| a < b)),
            "less_than_or_equal" => Some(binary(|a: $ty, b: $ty| a <= b)),
            "not_equal" => Some(binary(|a: $ty, b: $ty| a != b)),
            _ => None,
        }
    };
}

macro_rules! integer {
    ($name:expr, $ty:ty, $signed:ty, $is_signed:expr) => {{
        const BAD: $ty = JUNK as $ty;
        let shift = |by: $ty| u32::try_from(by).unwrap_or(u32::MAX);
        Some(match ($name, $is_signed) {
            ("add", _) => binary(<$ty>::wrapping_add),
            ("sub", _) => binary(<$ty>::wrapping_sub),
            ("mul", _) => binary(<$ty>::wrapping_mul),
            ("neg", _) => unary(<$ty>::wrapping_neg),
            ("and", _) => binary(|a: $ty, b: $ty| a & b),
            ("or", _) => binary(|a: $ty, b: $ty| a | b),
            ("xor", _) => binary(|a: $ty, b: $ty| a ^ b),
            ("not", _) => unary(|a: $ty| !a),
            ("shl", _) => binary(move |a: $ty, b: $ty| a.checked_shl(shift(b)).unwrap_or(BAD)),
            ("shr", false) => binary(move |a: $ty, b: $ty| a.checked_shr(shift(b)).unwrap_or(BAD)),
            ("shr", true) => {
                binary(move |a: $signed, b: $ty| a.checked_shr(shift(b)).unwrap_or(BAD as _))
            }
            ("div", false) => binary(|a: $ty, b: $ty| a.checked_div(b).unwrap_or(BAD)),
            ("rem", false) => binary(|a: $ty, b: $ty| a.checked_rem(b).unwrap_or(BAD)),
            ("min", false) => binary(<$ty>::min),
            ("max", false) => binary(<$ty>::max),
            ("min", true) => binary(<$signed>::min),
            ("max", true) => binary(<$signed>::max),
            _ => return None,
        })
    }};
}

macro_rules! float {
    ($name:expr, $ty:ident) => {{
        // Of two zeros, the negative one is the lesser.
        let min = |a: $ty, b: $ty| match a == b {
            true => $ty::from_bits(a.to_bits() | b.to_bits()),
            false if a < b || b.is_nan() => a,
            false => b,
        };
        let max = move |a: $ty, b: $ty| -min(-a, -b);
        let or_nan = |a: $ty, b: $ty, value| {
            if a.is_nan() || b.is_nan() {
                $ty::NAN
            } else {
                value
            }
        };
        Some(match $name {
            "add" => binary(|a: $ty, b: $ty| a + b),
            "sub" => binary(|a: $ty, b: $ty| a - b),
            "mul" => binary(|a: $ty, b: $ty| a * b),
            "div" => binary(|a: $ty, b: $ty| a / b),
            "mod_floor" => binary(|a: $ty, b: $ty| a - b * (a / b).floor()),
            "fma" => ternary($ty::mul_add),
            "neg" => unary(|a: $ty| -a),
            "abs" => unary($ty::abs),
            "recip" => unary($ty::recip),
            "min" => binary(min),
            "max" => binary(max),
            "min_nan" => binary(move |a, b| or_nan(a, b, min(a, b))),
            "max_nan" => binary(move |a, b| or_nan(a, b, max(a, b))),
            "powi" => binary(|a: $ty, b: i32| libm::pow(a.into(), b.into()) as $ty),
            name => match (of_one_f64(name), of_two_f64(name)) {
                (Some(f), _) => unary(move |a: $ty| f(a.into()) as $ty),
                (_, Some(f)) => binary(move |a: $ty, b: $ty| f(a.into(), b.into()) as $ty),
                _ => return None,
            },
        })
    }};
}

fn of_one_f64(name: &str) -> Option<fn(f64) -> f64> {
    Some(match name {
        "exp" => libm::exp,
        "expm1" => libm::expm1,
        "log" => libm::log,
        "log1p" => libm::log1p,
        "sin" => libm::sin,
        "cos" => libm::cos,
        "tan" => libm::tan,
        "sinh" => libm::sinh,
        "cosh" => libm::cosh,
        "tanh" => libm::tanh,
        "arcsin" => libm::asin,
        "arccos" => libm::acos,
        "arctan" => libm::atan,
        "arcsinh" => libm::asinh,
        "arccosh" => libm::acosh,
        "arctanh" => libm::atanh,
        "erf" => libm::erf,
        "degrees" => f64::to_degrees,
        "radians" => f64::to_radians,
        "sqrt" => f64::sqrt,
        "rsqrt" => |a| a.sqrt().recip(),
        "round" => f64::round_ties_even,
        "floor" => f64::floor,
        "ceil" => f64::ceil,
        "trunc" => f64::trunc,
        _ => return None,
    })
}

fn of_two_f64(name: &str) -> Option<fn(f64, f64) -> f64> {
    Some(match name {
        "rem" => libm::fmod,
        "arc_tan2" => libm::atan2,
        "powf" => libm::pow,
        "hypot" => libm::hypot,
        "rhypot" => |a, b| libm::hypot(a, b).recip(),
        _ => return None,
    })
}

/// An operation whose result has its operands' class.
fn arithmetic(name: &str, class: Class) -> Option<LaneFn> {
    match class {
        Class::U32 | Class::I32 => integer!(name, u32, i32, class == Class::I32),
        Class::U64 | Class::I64 => integer!(name, u64, i64, class == Class::I64),
        Class::F32 => float!(name, f32),
        Class::F64 => float!(name, f64),
    }
}

/// An operation whose result is a boolean.
fn predicate(name: &str, class: Class) -> Option<LaneFn> {
    match (name, class) {
        ("is_nan", Class::F32) => Some(unary(f32::is_nan)),
        ("is_nan", Class::F64) => Some(unary(f64::is_nan)),
        ("is_inf", Class::F32) => Some(unary(f32::is_infinite)),
        ("is_inf", Class::F64) => Some(unary(f64::is_infinite)),
        (_, Class::U32) => comparison!(name, u32),
        (_, Class::I32) => comparison!(name, i32),
        (_, Class::U64) => comparison!(name, u64),
        (_, Class::I64) => comparison!(name, i64),
        (_, Class::F32) => comparison!(name, f32),
        (_, Class::F64) => comparison!(name, f64),
    }
}

/// An operation on an integer's `bits` bits whose result is a u32.
fn bit_count(name: &str) -> Option<fn(u64, u32) -> u32> {
    Some(match name {
        "count_ones" => |a, _| a.count_ones(),
        "leading_zeros" => |a, bits| a.leading_zeros().saturating_sub(64 - bits),
        "trailing_zeros" => |a, bits| a.trailing_zeros().min(bits),
        "find_first_set" => |a, _| if a == 0 { 0 } else { a.trailing_zeros() + 1 },
        _ => return None,
    })
}

/// The rarer integer operations, on the operands' true values. Results wrap to the type.
fn exact(name: &str, bits: u32, signed: bool) -> Option<LaneFn> {
    const BAD: i128 = JUNK as i128;
    let (f, saturates): (fn(i128, i128, u32) -> i128, bool) = match name {
        "saturating_add" => (|a, b, _| a + b, true),
        "saturating_sub" => (|a, b, _| a - b, true),
        "abs" => (|a, _, _| a.abs(), false),
        "div" => (|a, b, _| a.checked_div(b).unwrap_or(BAD), false),
        "rem" => (|a, b, _| a.checked_rem(b).unwrap_or(BAD), false),
        "mod_floor" => (
            |a, b, _| a.checked_rem(b).map_or(BAD, |r| (r + b) % b),
            false,
        ),
        "mul_hi" => (|a, b, bits| a.wrapping_mul(b) >> bits, false),
        "reverse_bits" => (|a, _, bits| a.reverse_bits() >> (128 - bits), false),
        "powi" => (|a, b, _| a.wrapping_pow(b as u32), false),
        _ => return None,
    };
    let least = if signed { -1i128 << (bits - 1) } else { 0 };
    let greatest = least + ((1 << bits) - 1);
    let value = move |a: u64| {
        if signed {
            i128::from(a as i64)
        } else {
            i128::from(a)
        }
    };
    Some(binary(move |a: u64, b: u64| {
        let result = f(value(a), value(b), bits);
        (if saturates {
            result.clamp(least, greatest)
        } else {
            result
        }) as u64
    }))
}

/// Quicker forms of the u32 operations that addressing and conversion use most.
fn quick(name: &str, constant: Option<u64>) -> Option<LaneFn> {
    Some(match (name, constant.map(|value| value as u32)) {
        ("shl", Some(by @ 0..32)) => unary(move |a: u32| a.wrapping_shl(by)),
        ("shr", Some(by @ 0..32)) => unary(move |a: u32| a.wrapping_shr(by)),
        ("div", Some(by)) if by.is_power_of_two() => quick("shr", Some(by.ilog2().into()))?,
        ("rem", Some(by)) if by.is_power_of_two() => unary(move |a: u32| a & by.wrapping_sub(1)),
        ("mul_hi", _) => binary(|a: u32, b: u32| ((u64::from(a) * u64::from(b)) >> 32) as u32),
        _ => return None,
    })
}

impl Builder {
    /// Applies the operation whose [`stem`] is `name` to elements of type `scalar`.
    pub fn apply(
        &mut self,
        name: &str,
        scalar: Scalar,
        args: &[&[Reg]],
    ) -> Result<Vec<Reg>, Fault> {
        match (name, args) {
            ("greater_than", &[a, b]) => return self.apply("less_than", scalar, &[b, a]),
            ("greater_than_or_equal", &[a, b]) => {
                return self.apply("less_than_or_equal", scalar, &[b, a]);
            }
            ("clamp" | "clamp_nan", &[value, low, high]) => {
                let below = self.apply(&name.replace("clamp", "min"), scalar, &[value, high])?;
                return self.apply(&name.replace("clamp", "max"), scalar, &[&below, low]);
            }
            ("not", &[a]) if scalar == Scalar::Bool => {
                return Ok(self.compute(unary(|a: bool| !a), a));
            }
            // CubeCL compares 8-bit floats by their bits.
            ("equal" | "not_equal", _)
                if matches!(scalar, Scalar::Float(_)) && scalar.bytes() == 1 =>
            {
                return self.apply(name, Scalar::U32, args);
            }
            ("dp4a", _) => return Ok(self.compute(ternary(dot_of_bytes), &args.concat())),
            ("add" | "sub" | "or" | "xor" | "shl" | "shr", &[a, b]) | ("add", &[b, a])
                if matches!(scalar, Scalar::Int { .. }) && self.value_of(b) == Some(0) =>
            {
                return Ok(a.to_vec());
            }
            (_, &[_, b]) if scalar == Scalar::U32 => {
                if let Some(function) = quick(name, self.value_of(b)) {
                    return Ok(self.compute(function, &args.concat()));
                }
            }
            _ => {}
        }
        if let (Some(count), &[value]) = (bit_count(name), args) {
            let bits = 8 * scalar.bytes() as u32;
            let value = self.cast(Scalar::unsigned(bits), Scalar::U64, value);
            return Ok(self.compute(unary(move |a: u64| count(a, bits)), &value));
        }

        let class = scalar.class();
        // An exponent is an i32 whatever its base is.
        let typed = if name == "powi" { 1 } else { args.len() };
        let mut wide: Vec<_> = args[..typed]
            .iter()
            .map(|arg| self.widen(scalar, arg))
            .collect();
        wide.extend(args[typed..].iter().map(|arg| arg.to_vec()));
        if let Some(function) = predicate(name, class) {
            return Ok(self.compute(function, &wide.concat()));
        }
        let result = if let Some(function) = arithmetic(name, class) {
            self.compute(function, &wide.concat())
        } else if let Scalar::Int { bits, signed } = scalar
            && let Some(function) = exact(name, bits, signed)
        {
            let second_class = if name == "powi" { Class::I32 } else { class };
            let mut ins = self.convert(class, Class::U64, &wide[0]);
            ins.extend(self.convert(second_class, Class::U64, &wide[wide.len() - 1]));
            let result = self.compute(function, &ins);
            self.convert(Class::U64, class, &result)
        } else {
            return Err(Fault::unsupported(format!("`{name}` on {scalar:?}")));
        };
        Ok(self.narrow(scalar, &result))
    }

    pub fn select(&mut self, condition: Reg, if_true: &[Reg], if_false: &[Reg]) -> Vec<Reg> {
        if let Some(condition) = self.value_of(&[condition]) {
            return if condition != 0 { if_true } else { if_false }.to_vec();
        }
        let choose = ternary(|condition: bool, a: u32, b: u32| if condition { a } else { b });
        let choose = |(&a, &b): (&Reg, &Reg)| match a == b {
            true => a,
            false => self.compute(choose.clone(), &[condition, a, b])[0],
        };
        if_true.iter().zip(if_false).map(choose).collect()
    }
}

fn dot_of_bytes(a: i32, b: i32, sum: i32) -> i32 {
    let pairs = a.to_le_bytes().into_iter().zip(b.to_le_bytes());
    pairs.fold(sum, |sum, (a, b)| {
        sum.wrapping_add(i32::from(a as i8) * i32::from(b as i8))
    })
}
