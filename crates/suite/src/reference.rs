//! Conversion on the host, one element at a time in f64. It shares nothing with the kernels, and
//! is itself tested against `ml_dtypes`.
//!
//! A four-bit element takes a whole byte here. [`packed`] gives the bytes that a device holds.

use anyhow::{bail, ensure};
use wavetile::{Format, Overflow};

/// A format's definition. Codes are given without a sign.
struct Definition {
    fraction_bits: i32,
    /// The exponent of the smallest normal value.
    least_exponent: i32,
    largest: u32,
    infinity: Option<u32>,
    /// Whether the code of -0 means NaN.
    fnuz: bool,
    /// The sign bit. E8M0 has no sign, no zero and no subnormals.
    sign: u32,
}

impl Definition {
    fn of(format: Format) -> Self {
        let (fraction_bits, least_exponent, largest, infinite, fnuz) = match format {
            Format::F32 => (23, -126, 0x7f7f_ffff, true, false),
            Format::F16 => (10, -14, 0x7bff, true, false),
            Format::Bf16 => (7, -126, 0x7f7f, true, false),
            Format::E4m3 => (3, -6, 0x7e, false, false),
            Format::E5m2 => (2, -14, 0x7b, true, false),
            Format::E4m3Fnuz => (3, -7, 0x7f, false, true),
            Format::E5m2Fnuz => (2, -15, 0x7f, false, true),
            Format::E2m1 => (1, 0, 0x7, false, false),
            Format::E8m0 => (0, -127, 0xfe, false, false),
            _ => panic!("{format} is not a float format"),
        };
        let infinity = infinite.then_some(largest + 1);
        let sign = u32::from(format != Format::E8m0) << (format.bits() - 1);
        Definition {
            fraction_bits,
            least_exponent,
            largest,
            infinity,
            fnuz,
            sign,
        }
    }

    fn nan(&self) -> u32 {
        match self.sign {
            0 => 0xff,
            sign if self.fnuz => sign,
            sign => sign | (sign - 1),
        }
    }

    fn is_nan(&self, code: u32) -> bool {
        match self.fnuz {
            true => code == self.sign,
            false => code & !self.sign > self.infinity.unwrap_or(self.largest),
        }
    }

    fn value(&self, code: u32) -> f64 {
        if self.is_nan(code) {
            return f64::NAN;
        }
        let fields = code & !self.sign;
        let one = 1 << self.fraction_bits;
        let (exponent, significand) = match fields / one {
            field if self.sign == 0 => (self.least_exponent + field as i32, 1),
            0 => (self.least_exponent, fields),
            field => (self.least_exponent + field as i32 - 1, one + fields % one),
        };
        let magnitude = match Some(fields) == self.infinity {
            true => f64::INFINITY,
            false => f64::from(significand) * 2f64.powi(exponent - self.fraction_bits),
        };
        if code == fields {
            magnitude
        } else {
            -magnitude
        }
    }

    fn code(&self, value: f64, saturate: bool) -> u32 {
        if value.is_nan() || (self.sign == 0 && value.is_infinite()) {
            return self.nan();
        }
        if self.sign == 0 {
            let reaches = |&code: &u32| self.value(code) >= value.abs();
            return (0..self.largest).find(reaches).unwrap_or(self.largest);
        }
        // Treat infinity as a huge finite value, which overflows like any other.
        let magnitude = value.abs().min(1e300);
        let exponent = ((magnitude.to_bits() >> 52) as i32 - 1023).max(self.least_exponent);
        let significand = (magnitude / 2f64.powi(exponent - self.fraction_bits)).round_ties_even();
        let binade = (exponent - self.least_exponent) as u64;
        let fields = match (binade << self.fraction_bits) + significand as u64 {
            0 if self.fnuz => return 0,
            finite if finite <= self.largest.into() => finite as u32,
            _ if saturate => self.largest,
            _ => match self.infinity {
                Some(infinity) => infinity,
                None => return self.nan(),
            },
        };
        if value.is_sign_negative() {
            self.sign | fields
        } else {
            fields
        }
    }
}

/// `elements` as they lie in memory: four-bit ones in pairs, with the first in the low nibble.
pub fn packed(elements: &[u8], format: Format) -> Vec<u8> {
    let pair = |pair: &[u8]| pair[0] | pair.get(1).map_or(0, |second| second << 4);
    match format.bits() {
        4 => elements.chunks(2).map(pair).collect(),
        _ => elements.to_vec(),
    }
}

/// The inverse of [`packed`].
pub fn unpacked(memory: &[u8], format: Format) -> Vec<u8> {
    match format.bits() {
        4 => memory.iter().flat_map(|it| [it & 15, it >> 4]).collect(),
        _ => memory.to_vec(),
    }
}

/// The code of each element of little-endian `bytes`.
pub fn codes(bytes: &[u8], format: Format) -> impl Iterator<Item = u32> + '_ {
    bytes
        .chunks_exact(format.bytes())
        .map(|element| match *element {
            [a, b, c, d] => u32::from_le_bytes([a, b, c, d]),
            [a, b] => u16::from_le_bytes([a, b]).into(),
            _ => element[0].into(),
        })
}

/// The little-endian bytes of `codes`.
pub fn bytes(codes: impl IntoIterator<Item = u32>, format: Format) -> Vec<u8> {
    let (mut bytes, size) = (Vec::new(), format.bytes());
    for code in codes {
        bytes.extend_from_slice(&code.to_le_bytes()[..size]);
    }
    bytes
}

/// The value of each element. Every format is exact in f32.
pub fn decode(bytes: &[u8], format: Format) -> Vec<f32> {
    let definition = Definition::of(format);
    codes(bytes, format)
        .map(|code| definition.value(code) as f32)
        .collect()
}

/// Converts `integer` to f64 with round-to-odd. If the conversion is inexact, the lowest bit is set
/// as a sticky bit. A later rounding to any format then gives the same result as rounding `integer`
/// itself.
fn rounded_to_odd(integer: i64) -> f64 {
    match integer.unsigned_abs() >> 53 {
        0 => integer as f64,
        _ => ((integer >> 11) | i64::from(integer & 0x7ff != 0)) as f64 * 2048.0,
    }
}

/// The value of each element of any format, with an i64 rounded to odd.
pub fn decode_exact(bytes: &[u8], format: Format) -> Vec<f64> {
    let value = |element: &[u8]| match (format, element) {
        (Format::I8, &[byte]) => byte.cast_signed().into(),
        (Format::I4, &[code]) => ((code << 4).cast_signed() >> 4).into(),
        (Format::U4 | Format::U8, &[byte]) => byte.into(),
        (Format::I32, &[a, b, c, d]) => i32::from_le_bytes([a, b, c, d]).into(),
        (Format::U32, &[a, b, c, d]) => u32::from_le_bytes([a, b, c, d]).into(),
        _ => rounded_to_odd(i64::from_le_bytes(
            element.try_into().expect("it is an i64"),
        )),
    };
    match format.is_integer() {
        true => bytes.chunks_exact(format.bytes()).map(value).collect(),
        false => decode(bytes, format).into_iter().map(f64::from).collect(),
    }
}

/// Each value rounded once to `format`.
pub fn encode(values: &[f32], format: Format, overflow: Overflow) -> Vec<u8> {
    let values: Vec<_> = values.iter().copied().map(f64::from).collect();
    encode_exact(&values, format, overflow)
}

/// As [`encode`], for values that f32 may not hold. Rust's casts saturate, and turn NaN into 0.
pub fn encode_exact(values: &[f64], format: Format, overflow: Overflow) -> Vec<u8> {
    let whole = values.iter().map(|value| value.round_ties_even());
    match format {
        Format::I4 => whole
            .map(|it| (it as i8).clamp(-8, 7).cast_unsigned() & 15)
            .collect(),
        Format::U4 => whole.map(|it| (it as u8).min(15)).collect(),
        Format::I8 => whole.map(|it| (it as i8).cast_unsigned()).collect(),
        Format::U8 => whole.map(|it| it as u8).collect(),
        Format::I32 => whole.flat_map(|it| (it as i32).to_le_bytes()).collect(),
        Format::U32 => whole.flat_map(|it| (it as u32).to_le_bytes()).collect(),
        Format::I64 => whole.flat_map(|it| (it as i64).to_le_bytes()).collect(),
        _ => {
            let definition = Definition::of(format);
            let saturate = format == Format::E2m1
                || overflow == Overflow::Saturate && format.fp8_family().is_some();
            let code = |&value| definition.code(value, saturate);
            bytes(values.iter().map(code), format)
        }
    }
}

/// What a conversion of `bytes` must give, apart from the sign and payload of a new NaN.
pub fn convert(bytes: &[u8], from: Format, to: Format, overflow: Overflow) -> Vec<u8> {
    if from == to {
        return bytes.to_vec();
    }
    encode_exact(&decode_exact(bytes, from), to, overflow)
}

/// `elements` with each NaN in the form that [`encode`] gives it.
pub fn with_one_nan(elements: &[u8], format: Format) -> Vec<u8> {
    let definition = Definition::of(format);
    let one_nan = |code| {
        if definition.is_nan(code) {
            definition.nan()
        } else {
            code
        }
    };
    bytes(codes(elements, format).map(one_nan), format)
}

/// Fails with the first element that differs. Any NaN equals any other.
pub fn ensure_same(found: &[u8], expected: &[u8], format: Format) -> anyhow::Result<()> {
    if found == expected {
        return Ok(());
    }
    ensure!(
        found.len() == expected.len(),
        "{} bytes, not {}",
        found.len(),
        expected.len()
    );
    if format.is_integer() {
        let first = found.iter().zip(expected).take_while(|(a, b)| a == b);
        let index = first.count() / format.bytes();
        let [was, should] = [found, expected].map(|it| decode_exact(it, format)[index]);
        bail!("{format} element {index} is {was}, not {should}");
    }
    let definition = Definition::of(format);
    for (index, (found, expected)) in codes(found, format)
        .zip(codes(expected, format))
        .enumerate()
    {
        if found != expected && !(definition.is_nan(found) && definition.is_nan(expected)) {
            let [was, should] = [found, expected].map(|code| definition.value(code));
            bail!("{format} element {index} is {found:#x} ({was}), not {expected:#x} ({should})");
        }
    }
    Ok(())
}
