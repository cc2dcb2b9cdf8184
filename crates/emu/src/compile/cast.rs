//! Conversions between types, and reinterpretation of bits.

use cubecl::ir::FloatKind;
use cubecl_common::{e4m3, e5m2, ue8m0};
use half::{bf16, f16};

use super::{
    builder::Builder,
    types::{Class, Layout, Scalar},
};
use crate::lanes::{LaneFn, Reg, binary, unary};

/// The decoder and the encoder of a float narrower than f32.
fn codec(kind: FloatKind) -> Option<(LaneFn, LaneFn)> {
    macro_rules! codec {
        ($ty:ty) => {
            Some((
                unary(|bits: u32| <$ty>::from_bits(bits as _).to_f32()),
                unary(|value: f32| u32::from(<$ty>::from_f32(value).to_bits())),
            ))
        };
    }
    match kind {
        FloatKind::F16 => codec!(f16),
        FloatKind::BF16 => codec!(bf16),
        FloatKind::E4M3 => codec!(e4m3),
        FloatKind::E5M2 => codec!(e5m2),
        FloatKind::UE8M0 => codec!(ue8m0),
        _ => None,
    }
}

/// Rounds to odd, so that a second rounding to a narrower float gives what one rounding would.
fn to_odd_f32(value: f64) -> f32 {
    let nearest = value as f32;
    if f64::from(nearest) == value || value.is_nan() {
        return nearest;
    }
    let rounded_away = f64::from(nearest).abs() > value.abs();
    f32::from_bits((nearest.to_bits() - u32::from(rounded_away)) | 1)
}

/// Rounds a 64-bit integer to odd in the same way, before it is converted to f64.
fn to_odd_integer(bits: u64, magnitude: u64) -> u64 {
    let lost = if magnitude >> f64::MANTISSA_DIGITS == 0 {
        0
    } else {
        0x7ff
    };
    (bits | ((bits & lost) + lost)) & !lost
}

impl Builder {
    /// Widens a scalar from its stored type to the class that arithmetic uses.
    pub fn widen(&mut self, scalar: Scalar, value: &[Reg]) -> Vec<Reg> {
        let function = match scalar {
            Scalar::Int { bits, signed: true } if bits < 32 => {
                Some(unary(move |a: i32| a << (32 - bits) >> (32 - bits)))
            }
            Scalar::Float(kind) => codec(kind).map(|(decode, _)| decode),
            _ => None,
        };
        function.map_or_else(|| value.to_vec(), |function| self.compute(function, value))
    }

    /// Narrows a scalar from its arithmetic class to its stored type.
    pub fn narrow(&mut self, scalar: Scalar, value: &[Reg]) -> Vec<Reg> {
        let function = match scalar {
            Scalar::Int { bits, .. } if bits < 32 => Some(field(0, bits)),
            Scalar::Float(kind) => codec(kind).map(|(_, encode)| encode),
            _ => None,
        };
        function.map_or_else(|| value.to_vec(), |function| self.compute(function, value))
    }

    pub fn cast(&mut self, from: Scalar, to: Scalar, value: &[Reg]) -> Vec<Reg> {
        if from == to {
            return value.to_vec();
        }
        let wide = self.widen(from, value);
        let converted = match (to, from.class()) {
            (Scalar::Bool, Class::F32) => self.compute(unary(|a: f32| a != 0.0), &wide),
            (Scalar::Bool, Class::F64) => self.compute(unary(|a: f64| a != 0.0), &wide),
            (Scalar::Bool, class) => {
                let wide = self.convert(class, Class::U64, &wide);
                self.compute(unary(|a: u64| a != 0), &wide)
            }
            (Scalar::Float(_), class) if to.bytes() < 4 && class != Class::F32 => {
                let wide = match class {
                    Class::U64 => self.compute(unary(|a| to_odd_integer(a, a)), &wide),
                    Class::I64 => self.compute(
                        unary(|a: i64| to_odd_integer(a as u64, a.unsigned_abs())),
                        &wide,
                    ),
                    _ => wide,
                };
                let wide = self.convert(class, Class::F64, &wide);
                self.compute(unary(to_odd_f32), &wide)
            }
            (_, class) => self.convert(class, to.class(), &wide),
        };
        self.narrow(to, &converted)
    }

    /// A conversion from float to integer saturates, and turns NaN into zero, as on both AMD and
    /// NVIDIA.
    pub fn convert(&mut self, from: Class, to: Class, value: &[Reg]) -> Vec<Reg> {
        use Class::{F32, F64, I32, I64, U32, U64};
        let function = match (from, to) {
            (F32, F32) | (F64, F64) | (U64 | I64, U64 | I64) => return value.to_vec(),
            (U32 | I32 | U64 | I64, U32 | I32) => return vec![value[0]],
            (U32, U64 | I64) => return vec![value[0], self.word(0)],
            (I32, U64 | I64) => unary(|a: i32| i64::from(a)),
            (U64, F32) => unary(|a: u64| a as f32),
            (I64, F32) => unary(|a: i64| a as f32),
            (F64, F32) => unary(|a: f64| a as f32),
            (U32, F64) => unary(|a: u32| f64::from(a)),
            (I32, F64) => unary(|a: i32| f64::from(a)),
            (F32, F64) => unary(|a: f32| f64::from(a)),
            (U64, F64) => unary(|a: u64| a as f64),
            (I64, F64) => unary(|a: i64| a as f64),
            (F64, U32) => unary(|a: f64| a as u32),
            (F64, I32) => unary(|a: f64| a as i32),
            (F64, U64) => unary(|a: f64| a as u64),
            (F64, I64) => unary(|a: f64| a as i64),
            // An f64 holds any of these exactly.
            (U32 | I32, F32) | (F32, _) => {
                let exact = self.convert(from, F64, value);
                return self.convert(F64, to, &exact);
            }
        };
        self.compute(function, value)
    }

    /// The same bytes, spread over registers in the layout `to`.
    pub fn repack(&mut self, from: Layout, to: Layout, value: &[Reg]) -> Vec<Reg> {
        let (from_bits, to_bits) = (8 * from.unit as u32, 8 * to.unit as u32);
        if from_bits > to_bits {
            let shifts = (0..from_bits).step_by(to_bits as usize);
            let pieces = value
                .iter()
                .flat_map(|&reg| shifts.clone().map(move |at| (reg, at)));
            let extract = |(reg, shift)| self.compute(field(shift, to_bits), &[reg])[0];
            return pieces.map(extract).collect();
        }
        let join = |pieces: &[Reg]| {
            let append = binary(move |high: u32, low: u32| high << from_bits | low);
            let high_first = pieces.iter().copied().rev();
            high_first.reduce(|high, low| self.compute(append.clone(), &[high, low])[0])
        };
        value.chunks(to.unit / from.unit).filter_map(join).collect()
    }
}

fn field(shift: u32, bits: u32) -> LaneFn {
    let mask = (1 << bits) - 1;
    unary(move |word: u32| word >> shift & mask)
}
