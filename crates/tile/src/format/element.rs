//! The Rust and CubeCL types that stand for each format.

use cubecl::ir::{ElemType, FloatKind};

use super::Format;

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
    float8::F8E4M3 => E4m3,
    float8::F8E5M2 => E5m2,
    cubecl_common::e4m3 => E4m3,
    cubecl_common::e5m2 => E5m2,
}

impl Format {
    /// CubeCL's type for this format. It has none for the FNUZ formats.
    pub const fn dtype(self) -> Option<ElemType> {
        Some(ElemType::Float(match self {
            Format::F32 => FloatKind::F32,
            Format::F16 => FloatKind::F16,
            Format::Bf16 => FloatKind::BF16,
            Format::E4m3 => FloatKind::E4M3,
            Format::E5m2 => FloatKind::E5M2,
            Format::E8m0 => FloatKind::UE8M0,
            Format::E4m3Fnuz | Format::E5m2Fnuz => return None,
        }))
    }

    /// The format of one of CubeCL's types, if it has one.
    pub fn from_dtype(dtype: ElemType) -> Option<Format> {
        Format::ALL
            .into_iter()
            .chain([Format::E8m0])
            .find(|format| format.dtype() == Some(dtype))
    }
}
