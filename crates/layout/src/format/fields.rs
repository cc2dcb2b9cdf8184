//! The bit fields and the range of each format.

use super::Format;
use crate::Fp8Family;

impl Format {
    /// The bits of the fraction, without the implicit one.
    pub const fn mantissa_bits(self) -> u32 {
        match self {
            Format::F32 => 23,
            Format::F16 => 10,
            Format::Bf16 => 7,
            Format::E4m3 | Format::E4m3Fnuz => 3,
            Format::E5m2 | Format::E5m2Fnuz => 2,
            Format::E2m1 => 1,
            _ => 0,
        }
    }

    /// The exponent field of 1.0.
    pub const fn bias(self) -> u32 {
        match self {
            Format::F32 | Format::Bf16 | Format::E8m0 => 127,
            Format::F16 | Format::E5m2 => 15,
            Format::E5m2Fnuz => 16,
            Format::E4m3 => 7,
            Format::E4m3Fnuz => 8,
            Format::E2m1 => 1,
            _ => 0,
        }
    }

    /// The largest finite value.
    pub const fn largest(self) -> f32 {
        match self {
            Format::F32 => f32::MAX,
            Format::F16 => 65504.0,
            Format::Bf16 => f32::from_bits(0x7f7f_0000),
            Format::E4m3 => 448.0,
            Format::E4m3Fnuz => 240.0,
            Format::E5m2 | Format::E5m2Fnuz => 57344.0,
            Format::E8m0 => f32::from_bits(0x7f00_0000),
            Format::E2m1 => 6.0,
            Format::I4 => 7.0,
            Format::U4 => 15.0,
            Format::I8 => i8::MAX as f32,
            Format::U8 => u8::MAX as f32,
            Format::I32 => i32::MAX as f32,
            Format::U32 => u32::MAX as f32,
            Format::I64 => i64::MAX as f32,
        }
    }

    /// The least and the greatest value of an integer format.
    pub const fn integer_range(self) -> Option<(i64, i64)> {
        Some(match self {
            Format::I4 => (-8, 7),
            Format::U4 => (0, 15),
            Format::I8 => (i8::MIN as i64, i8::MAX as i64),
            Format::U8 => (0, u8::MAX as i64),
            Format::I32 => (i32::MIN as i64, i32::MAX as i64),
            Format::U32 => (0, u32::MAX as i64),
            Format::I64 => (i64::MIN, i64::MAX),
            _ => return None,
        })
    }

    /// Whether every value of `other` is exact in this format. If `other` is a float format, the
    /// result is true only for f32 and for `other` itself.
    pub fn holds(self, other: Format) -> bool {
        match (self.integer_range(), other.integer_range()) {
            (Some(own), Some(other)) => own.0 <= other.0 && other.1 <= own.1,
            (None, Some((_, greatest))) => {
                self != Format::E8m0 && greatest < 2 << self.mantissa_bits()
            }
            (_, None) => self == other || self == Format::F32,
        }
    }

    /// The family of an fp8 format.
    pub const fn fp8_family(self) -> Option<Fp8Family> {
        match self {
            Format::E4m3 | Format::E5m2 => Some(Fp8Family::Ocp),
            Format::E4m3Fnuz | Format::E5m2Fnuz => Some(Fp8Family::Fnuz),
            _ => None,
        }
    }

    /// For an fp8 format, the format with the same fields in the other family. Any other format is
    /// returned unchanged.
    ///
    /// A code that is finite in both families has twice the value in OCP that it has in FNUZ.
    pub const fn sibling(self) -> Format {
        match self {
            Format::E4m3 => Format::E4m3Fnuz,
            Format::E4m3Fnuz => Format::E4m3,
            Format::E5m2 => Format::E5m2Fnuz,
            Format::E5m2Fnuz => Format::E5m2,
            _ => self,
        }
    }

    /// Whether it is one of the two FNUZ formats.
    pub const fn is_fnuz(self) -> bool {
        matches!(self.fp8_family(), Some(Fp8Family::Fnuz))
    }

    /// The f32 bits of the smallest normal value.
    pub const fn smallest_normal_bits(self) -> u32 {
        (128 - self.bias()) << 23
    }
}
