//! How each architecture's matrix instructions round, and what they do with subnormals.

use wavetile::{Arch, Format};

use crate::{hardware::flush, lanes::vectorised};

/// The exponent of f16's smallest normal value.
const LEAST_F16_EXPONENT: i32 = half::f16::MIN_EXP - 1;

#[derive(Clone, Copy)]
pub(crate) enum Arithmetic {
    /// Each product and each sum is rounded to f32.
    Plain,
    /// gfx90a's, on this format: the same, but subnormal inputs and results are zero. PyTorch's
    /// notes on numerical accuracy describe it.
    Flushing(Format),
    /// gfx1100's, on this format: [`add_pair`] for every two steps of K.
    Pairs(Format),
}

impl Arithmetic {
    /// For operands in `format`.
    pub fn of(arch: Arch, format: Format) -> Self {
        match arch {
            Arch::Gfx90a => Arithmetic::Flushing(format),
            Arch::Gfx1100 => Arithmetic::Pairs(format),
            _ => Arithmetic::Plain,
        }
    }

    /// Adds the product of two row-major matrices to `sums`, in the order of `k`. A row of `sums`
    /// is a multiple of 8 long, and `k` is even.
    pub fn multiply_add(self, sums: &mut [f32], left: &[f32], right: &[f32], k: usize) {
        match self {
            Arithmetic::Plain => add_in_order(sums, left, right, k),
            Arithmetic::Flushing(format) => {
                let least_normal = power_of_two(1 - format.bias() as i32) as f32;
                let normal = |&x: &f32| if x.abs() < least_normal { 0.0 * x } else { x };
                let [left, right] = [left, right].map(|it| Vec::from_iter(it.iter().map(normal)));
                sums.iter_mut().for_each(|sum| *sum = flush(*sum));
                add_in_order(sums, &left, &right, k);
                sums.iter_mut().for_each(|sum| *sum = flush(*sum));
            }
            Arithmetic::Pairs(format) => {
                let factor = |&value: &f32| Factor::new(value, format);
                let [left, right] = [left, right].map(|it| Vec::from_iter(it.iter().map(factor)));
                let width = right.len() / k;
                for (sums, row) in sums.chunks_mut(width).zip(left.chunks(k)) {
                    for (pair, rows) in row.chunks(2).zip(right.chunks(2 * width)) {
                        for (column, sum) in sums.iter_mut().enumerate() {
                            let term = |i: usize| pair[i].times(rows[i * width + column]);
                            *sum = add_pair(*sum, [term(0), term(1)]);
                        }
                    }
                }
            }
        }
    }
}

fn add_in_order(sums: &mut [f32], left: &[f32], right: &[f32], k: usize) {
    let (sums, right) = (sums.as_chunks_mut::<8>().0, right.as_chunks::<8>().0);
    let width = right.len() / k;
    vectorised(
        #[inline(always)]
        move || {
            for (sums, row) in sums.chunks_mut(width).zip(left.chunks(k)) {
                for (column, sums) in sums.iter_mut().enumerate() {
                    let mut held = *sums;
                    for (step, &factor) in row.iter().enumerate() {
                        let others = right[step * width + column];
                        for i in 0..8 {
                            held[i] += factor * others[i];
                        }
                    }
                    *sums = held;
                }
            }
        },
    );
}

/// An exact value, with the exponent that gfx1100 aligns it by.
#[derive(Clone, Copy)]
struct Factor {
    value: f64,
    exponent: i32,
}

impl Factor {
    /// Far below any other exponent, so that a zero has no say in the alignment.
    const ZERO_EXPONENT: i32 = -450;

    /// Only f16 keeps its subnormals, and they are aligned as its smallest normal value is.
    fn new(value: f32, format: Format) -> Self {
        let value = flush(value);
        let own = (value.to_bits() >> 23 & 0xff) as i32 - 127;
        let exponent = match format {
            _ if value == 0.0 => Self::ZERO_EXPONENT,
            Format::F16 => own.max(LEAST_F16_EXPONENT),
            _ => own,
        };
        Factor {
            value: value.into(),
            exponent,
        }
    }

    fn times(self, other: Factor) -> Factor {
        Factor {
            value: self.value * other.value,
            exponent: self.exponent + other.exponent,
        }
    }
}

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

/// Adds two exact products to a sum, as gfx1100 does.
///
/// The three terms are cut to a common unit and added as integers. A product whose sign is not the
/// sum's is negated by inverting its bits, which takes away one unit too many. That is why small
/// integers come out inexact. The rule was inferred from captures of the hardware, in issue 12056
/// of ROCm/rocm-systems.
#[inline(always)]
fn add_pair(sum: f32, products: [Factor; 2]) -> f32 {
    let sum = Factor::new(sum, Format::F32);
    let exact = products[0].value + products[1].value + sum.value;
    if !exact.is_finite() {
        return exact as f32;
    }
    let unit = (products[0].exponent.max(products[1].exponent) - 24).max(sum.exponent - 26);
    let in_units = |term: Factor| {
        let units = (term.value.abs() * power_of_two(-unit)) as i32;
        let opposes = term.value.is_sign_negative() != sum.value.is_sign_negative();
        if opposes { !units } else { units }
    };
    let total = in_units(sum) + in_units(products[0]) + in_units(products[1]);
    let rounded = f64::from(total as f32) * power_of_two(unit).copysign(sum.value);
    match rounded.abs() < f32::MIN_POSITIVE.into() {
        true => 0.0,
        false => rounded as f32,
    }
}
