//! The Rust and CubeCL types that stand for each format.

use cubecl::ir::{ElemType, FloatKind, IntKind, UIntKind};

use crate::Format;

/// A Rust type whose bits are one of the formats. The FNUZ formats have no such type in the
/// ecosystem: name them by [`Format`] and pass bytes.
pub trait Element: Copy + 'static {
    /// The format of its bits.
    const FORMAT: Format;
}

macro_rules! elements {
    ($($ty:ty => $format:ident,)*) => {$(
        impl Element for $ty {
            const FORMAT: Format = Format::$format;
        }
    )*};
}

elements! {
    f32 => F32,
    half::f16 => F16,
    half::bf16 => Bf16,
    i8 => I8,
    u8 => U8,
    i32 => I32,
    u32 => U32,
    i64 => I64,
    float8::F8E4M3 => E4m3,
    float8::F8E5M2 => E5m2,
    cubecl_common::e4m3 => E4m3,
    cubecl_common::e5m2 => E5m2,
}

/// Translates between formats and CubeCL's element types.
pub trait Dtype: Sized {
    /// CubeCL's type for this format. It has none for the FNUZ formats.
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
            Format::E4m3Fnuz | Format::E5m2Fnuz => return None,
        })
    }

    fn from_dtype(dtype: ElemType) -> Option<Format> {
        Format::ALL
            .into_iter()
            .chain([Format::E8m0])
            .find(|format| format.dtype() == Some(dtype))
    }
}
