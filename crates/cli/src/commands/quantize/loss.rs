//! What quantising cost a tensor, measured on the host from the bytes that were written.

use std::ops::AddAssign;

use half::{bf16, f16};
use wavetile::{Format, quant::Scheme};
use wavetile_suite::reference::decode;

/// A block's amax over its scale may pass the bound by a rounding, which is no saturation.
const ROUNDING: f64 = 1.0 + 4.0 * f32::EPSILON as f64;

#[derive(Clone, Copy, Default)]
pub struct Loss {
    /// The sums of the squares of the errors and of the values, where the result is finite.
    errors: f64,
    values: f64,
    /// The elements that lay beyond the bound once they were scaled.
    pub saturated: usize,
    /// The elements that dequantise to NaN or infinity.
    pub not_finite: usize,
}

/// The value of each code of a one-byte format.
fn table(format: Format) -> [f64; 256] {
    let values = decode(&Vec::from_iter(0..=u8::MAX), format);
    std::array::from_fn(|code| values[code].into())
}

impl Loss {
    /// Of a stack of matrices of `lengths`, given its codes and the scales of its groups.
    pub fn of(
        (source, from): (&[u8], Format),
        codes: &[u8],
        scales: &[f32],
        [_, rows, columns]: [usize; 3],
        scheme: Scheme,
    ) -> Loss {
        let [height, width] = scheme.block().lengths();
        let (width, table) = (width.unwrap_or(columns), table(scheme.format()));
        let (size, bound) = (from.bytes(), f64::from(scheme.bound()) * ROUNDING);
        let mut loss = Loss::default();
        for (line, (source, codes)) in source
            .chunks(columns * size)
            .zip(codes.chunks(columns))
            .enumerate()
        {
            let band = height.map_or(0, |height| {
                line / rows * rows.div_ceil(height) + line % rows / height
            });
            let groups = source.chunks(width * size).zip(codes.chunks(width));
            for ((source, codes), &scale) in groups.zip(&scales[band * columns.div_ceil(width)..]) {
                let group = Group {
                    source,
                    codes,
                    table: &table,
                    scale: scale.into(),
                    bound,
                };
                loss += match from {
                    Format::F16 => group.loss(|bytes| f16::from_le_bytes(bytes).to_f32()),
                    Format::Bf16 => group.loss(|bytes| bf16::from_le_bytes(bytes).to_f32()),
                    _ => group.loss(f32::from_le_bytes),
                };
            }
        }
        loss
    }

    /// Of elements that kept their values.
    pub fn exact(not_finite: usize) -> Loss {
        Loss {
            not_finite,
            ..Loss::default()
        }
    }

    pub fn count_not_finite(bytes: &[u8], format: Format) -> usize {
        if format.bytes() > 1 {
            return decode(bytes, format)
                .iter()
                .filter(|value| !value.is_finite())
                .count();
        }
        let table = table(format);
        bytes
            .iter()
            .filter(|&&code| !table[usize::from(code)].is_finite())
            .count()
    }

    /// The root mean square of the errors, over that of the values.
    pub fn error(&self) -> f64 {
        if self.values > 0.0 {
            (self.errors / self.values).sqrt()
        } else {
            0.0
        }
    }

    /// Whether NaN or infinity took elements with it, which no error can measure.
    pub fn is_unmeasurable(&self) -> bool {
        self.not_finite > 0 || !self.errors.is_finite()
    }
}

/// Neighbours in a row that share a scale.
struct Group<'a> {
    source: &'a [u8],
    codes: &'a [u8],
    table: &'a [f64; 256],
    scale: f64,
    bound: f64,
}

impl Group<'_> {
    fn loss<const SIZE: usize>(&self, value: impl Fn([u8; SIZE]) -> f32) -> Loss {
        let mut loss = Loss::default();
        // Under a computed scale, a group is finite throughout or nowhere.
        if !self.scale.is_finite() {
            return Loss::exact(self.codes.len());
        }
        let limit = self.bound * self.scale;
        for (&bytes, &code) in self.source.as_chunks().0.iter().zip(self.codes) {
            let x = f64::from(value(bytes));
            let error = x - self.table[usize::from(code)] * self.scale;
            loss.errors += error * error;
            loss.values += x * x;
            loss.saturated += usize::from(x.abs() > limit);
        }
        loss
    }
}

impl AddAssign for Loss {
    fn add_assign(&mut self, other: Loss) {
        self.errors += other.errors;
        self.values += other.values;
        self.saturated += other.saturated;
        self.not_finite += other.not_finite;
    }
}
