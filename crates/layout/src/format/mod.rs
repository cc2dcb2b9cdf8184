//! The element formats.

mod fields;
mod value;

use std::{fmt, str::FromStr};

use crate::Error;

/// How an element is stored. A format means the same bits on every device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// bfloat16.
    Bf16,
    /// OCP e4m3: up to 448, no infinity.
    E4m3,
    /// OCP e5m2: up to 57344, with infinity.
    E5m2,
    /// MI300's e4m3: up to 240, one NaN, no infinity and no negative zero.
    E4m3Fnuz,
    /// MI300's e5m2: up to 57344, one NaN, no infinity and no negative zero.
    E5m2Fnuz,
    /// The scale of an MX block: byte `e` is 2^(e - 127), and `FF` is NaN. Conversion to it drops
    /// the sign and rounds up.
    E8m0,
    /// A signed 8-bit integer.
    I8,
    /// An unsigned 8-bit integer.
    U8,
    /// A signed 32-bit integer.
    I32,
    /// An unsigned 32-bit integer.
    U32,
    /// A signed 64-bit integer, for indices. In arithmetic it saturates to the range of i32.
    I64,
    /// The 4-bit float of MXFP4 and NVFP4: 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with a sign. It has no
    /// infinity and no NaN. Conversion to it always saturates, and turns NaN into 6 of either sign.
    E2m1,
    /// A signed 4-bit integer, from -8 to 7.
    I4,
    /// An unsigned 4-bit integer, from 0 to 15.
    U4,
}

/// What a value too large for an fp8 format becomes. f16 and bf16 always overflow to infinity.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Overflow {
    /// The largest finite value of its sign.
    #[default]
    Saturate,
    /// Infinity in e5m2, and NaN in the other three.
    NonFinite,
}

impl Format {
    /// The seven float formats for data that take at least one byte. The scale format
    /// [`Format::E8m0`] is not included.
    pub const ALL: [Format; 7] = [
        Format::F32,
        Format::F16,
        Format::Bf16,
        Format::E4m3,
        Format::E5m2,
        Format::E4m3Fnuz,
        Format::E5m2Fnuz,
    ];

    /// The integer formats that take at least one byte.
    pub const INTEGERS: [Format; 5] = [
        Format::I8,
        Format::U8,
        Format::I32,
        Format::U32,
        Format::I64,
    ];

    /// The formats with two elements in a byte. The element at an even offset is the low nibble.
    pub const PACKED: [Format; 3] = [Format::E2m1, Format::I4, Format::U4];

    /// The size of one element, in bits.
    pub const fn bits(self) -> usize {
        match self {
            Format::I64 => 64,
            Format::F32 | Format::I32 | Format::U32 => 32,
            Format::F16 | Format::Bf16 => 16,
            Format::E4m3 | Format::E5m2 | Format::E4m3Fnuz | Format::E5m2Fnuz | Format::E8m0 => 8,
            Format::I8 | Format::U8 => 8,
            Format::E2m1 | Format::I4 | Format::U4 => 4,
        }
    }

    /// The size of one element, rounded up to whole bytes. It is 1 for a [packed](Self::PACKED)
    /// format, so use [`bytes_for`](Self::bytes_for) for the size of a tensor.
    pub const fn bytes(self) -> usize {
        self.bits().div_ceil(8)
    }

    /// Whether two of its elements share a byte.
    pub const fn is_packed(self) -> bool {
        self.bits() < 8
    }

    /// 2 for a [packed](Self::PACKED) format, and 1 for any other.
    pub const fn per_byte(self) -> usize {
        8_usize.div_ceil(self.bits())
    }

    /// The elements in the widest access, of 16 bytes.
    pub const fn per_vector(self) -> usize {
        8 * crate::WIDEST_ACCESS / self.bits()
    }

    /// The bytes that hold `count` neighbouring elements, from the start of a byte.
    pub const fn bytes_for(self, count: usize) -> usize {
        count.saturating_mul(self.bytes()).div_ceil(self.per_byte())
    }

    /// Whether its elements are integers.
    pub const fn is_integer(self) -> bool {
        self.integer_range().is_some()
    }

    /// The name that the command line uses.
    pub const fn name(self) -> &'static str {
        match self {
            Format::F32 => "f32",
            Format::F16 => "f16",
            Format::Bf16 => "bf16",
            Format::E4m3 => "e4m3",
            Format::E5m2 => "e5m2",
            Format::E4m3Fnuz => "e4m3fnuz",
            Format::E5m2Fnuz => "e5m2fnuz",
            Format::E8m0 => "e8m0",
            Format::I8 => "i8",
            Format::U8 => "u8",
            Format::I32 => "i32",
            Format::U32 => "u32",
            Format::I64 => "i64",
            Format::E2m1 => "e2m1",
            Format::I4 => "i4",
            Format::U4 => "u4",
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Format {
    type Err = Error;

    /// Takes the name of one of [`Format::ALL`] or `e2m1`, in any letter case.
    fn from_str(text: &str) -> Result<Self, Error> {
        let floats = || Format::ALL.into_iter().chain([Format::E2m1]);
        floats()
            .find(|format| format.name().eq_ignore_ascii_case(text))
            .ok_or_else(|| Error::unknown_name("type", text, floats()))
    }
}
