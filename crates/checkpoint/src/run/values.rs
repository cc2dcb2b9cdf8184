//! The values of stored elements, on the host.

use std::{array, borrow::Cow, sync::LazyLock};

use half::{f16, slice::HalfFloatSliceExt};
use wavetile::Format;

/// The most elements that [`decode_into`] takes at once.
pub const CHUNK: usize = 128;

/// The greatest magnitude that still rounds to a finite value of `format`.
pub fn overflow_limit(format: Format) -> f64 {
    let largest = f64::from(format.largest());
    let step = 2_f64.powi(largest.log2() as i32 - format.mantissa_bits() as i32);
    // A tie goes to the even code, and only e4m3's largest value has one.
    match format {
        Format::E4m3 => largest + step / 2.0,
        _ => (largest + step / 2.0).next_down(),
    }
}

/// Unpacks the elements so that each takes at least one byte, as the other functions here expect.
/// An odd number of four-bit elements gets one extra element at the end.
pub fn unpacked(bytes: &[u8], format: Format) -> Cow<'_, [u8]> {
    match format.per_byte() {
        1 => bytes.into(),
        _ => Vec::from_iter(bytes.iter().map(|byte| [byte & 0xF, byte >> 4]))
            .into_flattened()
            .into(),
    }
}

/// The value of each code of a format of one byte or less.
fn table(format: Format) -> &'static [f32; 256] {
    use Format::{E2m1, E4m3, E4m3Fnuz, E5m2, E5m2Fnuz, E8m0, I4, I8};
    const FORMATS: [Format; 8] = [E4m3, E5m2, E4m3Fnuz, E5m2Fnuz, E8m0, E2m1, I4, I8];
    static TABLES: LazyLock<[[f32; 256]; 8]> = LazyLock::new(|| {
        let value = |format: Format, code: u8| match format {
            I8 => f32::from(code.cast_signed()),
            I4 => f32::from((code << 4).cast_signed() >> 4),
            _ => format.value_of(code.into()).unwrap_or(f32::NAN),
        };
        FORMATS.map(|format| array::from_fn(|code| value(format, code as u8)))
    });
    &TABLES[FORMATS.iter().take_while(|&&it| it != format).count()]
}

/// Fills `values`, which are at most [`CHUNK`], from as many elements.
#[inline(always)]
pub fn decode_into(bytes: &[u8], format: Format, values: &mut [f32]) {
    #[inline(always)]
    fn each<const SIZE: usize, T>(bytes: &[u8], out: &mut [T], value: impl Fn([u8; SIZE]) -> T) {
        for (out, &element) in out.iter_mut().zip(bytes.as_chunks().0) {
            *out = value(element);
        }
    }
    match format {
        Format::F32 => each(bytes, values, f32::from_le_bytes),
        Format::Bf16 => each(bytes, values, |it| {
            f32::from_bits(u32::from(u16::from_le_bytes(it)) << 16)
        }),
        Format::F16 => {
            let halves = &mut [f16::ZERO; CHUNK][..values.len()];
            each(bytes, halves, f16::from_le_bytes);
            halves.convert_to_f32_slice(values);
        }
        _ => {
            let table = table(format);
            each(bytes, values, |[code]| table[usize::from(code)]);
        }
    }
}

pub fn decode(bytes: &[u8], format: Format) -> Vec<f32> {
    let mut values = vec![0.0; bytes.len() / format.bytes()];
    for (bytes, values) in bytes
        .chunks(CHUNK * format.bytes())
        .zip(values.chunks_mut(CHUNK))
    {
        decode_into(bytes, format, values);
    }
    values
}

#[cfg(test)]
mod tests {
    use wavetile::Overflow;
    use wavetile_suite::reference;

    use super::*;

    #[test]
    fn every_code_has_the_value_that_the_reference_gives() {
        let bytes: Vec<_> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
        for format in Format::ALL.into_iter().chain([Format::E8m0]) {
            let expected = reference::decode(&bytes, format);
            for (found, expected) in decode(&bytes, format).into_iter().zip(expected) {
                assert!(
                    found == expected || (found.is_nan() && expected.is_nan()),
                    "{format}"
                );
            }
        }
    }

    #[test]
    fn the_limit_parts_the_values_that_overflow_from_those_that_round() {
        for format in Format::ALL.into_iter().filter(|&it| it != Format::F32) {
            let near = overflow_limit(format) as f32;
            for value in [near.next_down(), near, near.next_up()] {
                let code = reference::encode(&[value], format, Overflow::NonFinite);
                let overflows = !reference::decode(&code, format)[0].is_finite();
                assert_eq!(
                    f64::from(value) > overflow_limit(format),
                    overflows,
                    "{format} {value}"
                );
            }
        }
    }
}
