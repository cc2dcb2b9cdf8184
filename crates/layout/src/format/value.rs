//! The number that an element's bits stand for, on the host.

use super::Format;

impl Format {
    /// Decodes the low bits of `bits` as a float of this format. f32 holds every such value
    /// exactly. An integer format gives `None`.
    ///
    /// ```
    /// # use wavetile_layout::Format;
    /// assert_eq!(Format::E4m3.value_of(0x7e), Some(448.0));
    /// assert_eq!(Format::E4m3Fnuz.value_of(0x7e), Some(224.0));
    /// ```
    pub fn value_of(self, bits: u32) -> Option<f32> {
        if self.is_integer() {
            return None;
        }
        let (width, fraction_bits) = (self.bits() as u32, self.mantissa_bits());
        let (bits, sign) = (bits & (u32::MAX >> (32 - width)), 1 << (width - 1));
        let (exponent, fraction) = (
            (bits & !sign) >> fraction_bits,
            bits & ((1 << fraction_bits) - 1),
        );
        let is_top = exponent == (sign - 1) >> fraction_bits;
        let power = |exponent: u32, less: u32| 2_f64.powi(exponent as i32 - less as i32);
        let magnitude = match self {
            Format::F32 | Format::Bf16 => return Some(f32::from_bits(bits << (32 - width))),
            Format::E8m0 if bits == 0xff => return Some(f32::NAN),
            Format::E8m0 => return Some(power(bits, self.bias()) as f32),
            Format::F16 | Format::E5m2 if is_top && fraction == 0 => f32::INFINITY,
            Format::F16 | Format::E5m2 if is_top => f32::NAN,
            Format::E4m3 if bits | sign == 0xff => f32::NAN,
            _ if self.is_fnuz() && bits == sign => f32::NAN,
            _ => {
                let significand = fraction | u32::from(exponent > 0) << fraction_bits;
                let step = power(exponent.max(1), self.bias() + fraction_bits);
                (f64::from(significand) * step) as f32
            }
        };
        Some(if bits < sign { magnitude } else { -magnitude })
    }
}
