//! The Rust and CubeCL types that stand for each format.

use std::convert::identity;

use cubecl::ir::{ElemType, FloatKind, IntKind, UIntKind};
use cubecl_common::{e4m3, e5m2};
use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

use crate::Format;

/// A Rust type whose bits are one of the formats.
///
/// The FNUZ formats and E8M0 have no such type. Make such a tensor from `u8` codes and
/// [`with_format`](crate::TensorView::with_format), and read it as `f32`.
pub trait Element: Copy + 'static {
    /// The format of its bits.
    const FORMAT: Format;

    /// Its bits, at the low end of a word.
    fn into_word(self) -> u64;

    /// The element whose bits are at the low end of `word`.
    fn from_word(word: u64) -> Self;
}

macro_rules! elements {
    ($($ty:ty => $format:ident, $into:expr, $from:expr;)*) => {$(
        impl Element for $ty {
            const FORMAT: Format = Format::$format;

            fn into_word(self) -> u64 {
                $into(self) as u64
            }

            fn from_word(word: u64) -> Self {
                $from(word as _)
            }
        }
    )*};
}

elements! {
    f32 => F32, f32::to_bits, f32::from_bits;
    f16 => F16, f16::to_bits, f16::from_bits;
    bf16 => Bf16, bf16::to_bits, bf16::from_bits;
    i8 => I8, i8::cast_unsigned, u8::cast_signed;
    u8 => U8, identity, identity::<u8>;
    i32 => I32, i32::cast_unsigned, u32::cast_signed;
    u32 => U32, identity, identity::<u32>;
    i64 => I64, i64::cast_unsigned, u64::cast_signed;
    F8E4M3 => E4m3, (|it: F8E4M3| it.to_bits()), F8E4M3::from_bits;
    F8E5M2 => E5m2, (|it: F8E5M2| it.to_bits()), F8E5M2::from_bits;
    e4m3 => E4m3, e4m3::to_bits, e4m3::from_bits;
    e5m2 => E5m2, e5m2::to_bits, e5m2::from_bits;
}

/// Translates between formats and CubeCL's element types.
pub trait Dtype: Sized {
    /// CubeCL's type for this format. It has none for the FNUZ formats, nor for single 4-bit elements.
    fn dtype(self) -> Option<ElemType>;

    /// The format of one of CubeCL's types, if it has one.
    fn from_dtype(dtype: ElemType) -> Option<Self>;
}

impl Dtype for Format {
    fn dtype(self) -> Option<ElemType> {
        Some(match self {
            Format::F32 => ElemType::Float(FloatKind::F32),
            Format::F16 => ElemType::Float(FloatKind::F16),
            Format::Bf16 => ElemType::Float(FloatKind::BF16),
            Format::E4m3 => ElemType::Float(FloatKind::E4M3),
            Format::E5m2 => ElemType::Float(FloatKind::E5M2),
            Format::E8m0 => ElemType::Float(FloatKind::UE8M0),
            Format::I8 => ElemType::Int(IntKind::I8),
            Format::I32 => ElemType::Int(IntKind::I32),
            Format::I64 => ElemType::Int(IntKind::I64),
            Format::U8 => ElemType::UInt(UIntKind::U8),
            Format::U32 => ElemType::UInt(UIntKind::U32),
            Format::E4m3Fnuz | Format::E5m2Fnuz | Format::E2m1 | Format::I4 | Format::U4 => {
                return None;
            }
        })
    }

    fn from_dtype(dtype: ElemType) -> Option<Format> {
        Format::ALL
            .into_iter()
            .chain([Format::E8m0])
            .chain(Format::INTEGERS)
            .find(|format| format.dtype() == Some(dtype))
    }
}
