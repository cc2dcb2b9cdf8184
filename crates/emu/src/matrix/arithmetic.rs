//! How each architecture's matrix instructions round, and what they do with subnormals.

use wavetile::{Arch, Family, Format};

use crate::{hardware::flush, lanes::vectorised};

#[derive(Clone, Copy)]
pub(crate) enum Arithmetic {
    /// Each product and each sum is rounded to f32.
    Plain,
    /// CDNA 2's arithmetic on this format. It is like `Plain`, but flushes subnormal inputs and
    /// results to zero. PyTorch's notes on numerical accuracy describe it.
    Flushing(Format),
    /// RDNA 3's arithmetic on this format, which applies [`add_pair`] to every two elements of K.
    Pairs(Format),
}

impl Arithmetic {
    /// For operands in `format`.
    pub fn of(arch: Arch, format: Format) -> Self {
        match arch.family() {
            Family::Cdna2 => Arithmetic::Flushing(format),
            Family::Rdna3 => Arithmetic::Pairs(format),
            _ => Arithmetic::Plain,
        }
    }

    /// Adds the product of two row-major matrices to `sums`, in the order of `k`. A row of `sums`
    /// is a multiple of 8 long, and `k` is even.
    pub fn multiply_add(self, sums: &mut [f32], left: &[f32], right: &[f32], k: usize) {
        match self {
            Arithmetic::Plain => add_in_order(sums, left, right, k),
            Arithmetic::Flushing(format) => {
                let least_normal = least_normal(format);
                let normal = |&x: &f32| if x.abs() < least_normal { 0.0 * x } else { x };
                let [left, right] = [left, right].map(|it| Vec::from_iter(it.iter().map(normal)));
                sums.iter_mut().for_each(|sum| *sum = flush(*sum));
                add_in_order(sums, &left, &right, k);
                sums.iter_mut().for_each(|sum| *sum = flush(*sum));
            }
            Arithmetic::Pairs(format) => add_in_pairs(sums, left, right, k, format),
        }
    }
}

fn add_in_order(sums: &mut [f32], left: &[f32], right: &[f32], k: usize) {
    let width = right.len() / k;
    vectorised(
        #[inline(always)]
        move || {
            for (sums, row) in sums.chunks_mut(width).zip(left.chunks(k)) {
                // Several vectors at once hide the latency of each one's additions.
                let (wide, rest) = sums.as_chunks_mut::<32>();
                add_columns(wide, row, right, [0, width]);
                add_columns(
                    rest.as_chunks_mut::<8>().0,
                    row,
                    right,
                    [width / 32 * 32, width],
                );
            }
        },
    );
}

/// Adds `row` times the columns of `right` from `first` on. Its rows are `width` long.
#[inline(always)]
fn add_columns<const N: usize>(
    sums: &mut [[f32; N]],
    row: &[f32],
    right: &[f32],
    [first, width]: [usize; 2],
) {
    for (block, sums) in sums.iter_mut().enumerate() {
        let mut held = *sums;
        for (step, &factor) in row.iter().enumerate() {
            let others = &right[step * width + first + block * N..][..N];
            for i in 0..N {
                held[i] += factor * others[i];
            }
        }
        *sums = held;
    }
}

fn least_normal(format: Format) -> f32 {
    f32::from_bits((128 - format.bias()) << 23)
}

/// The greatest power of two that is not above the magnitude of `value`, or 0 for 0.
#[inline(always)]
fn leading_bit(value: f64) -> f64 {
    f64::from_bits(value.to_bits() & f64::INFINITY.to_bits())
}

fn add_in_pairs(sums: &mut [f32], left: &[f32], right: &[f32], k: usize, format: Format) {
    // Only f16's subnormals survive `flush`. They are aligned as if they had f16's least normal
    // exponent.
    let least = f64::from(least_normal(format));
    let scale = |&value: &f64| {
        if value == 0.0 {
            0.0
        } else {
            leading_bit(value).max(least)
        }
    };
    let [left, right] =
        [left, right].map(|it| Vec::from_iter(it.iter().map(|&x| f64::from(flush(x)))));
    let [left_scales, right_scales] =
        [&left, &right].map(|it| Vec::from_iter(it.iter().map(scale)));
    let width = right.len() / k;
    vectorised(
        #[inline(always)]
        move || {
            for (row, sums) in sums.chunks_mut(width).enumerate() {
                for step in (0..k).step_by(2) {
                    let (at, columns) = (row * k + step, sums.len());
                    let (a, a_scales) = (
                        [left[at], left[at + 1]],
                        [left_scales[at], left_scales[at + 1]],
                    );
                    let (b0, b1) = (
                        &right[step * width..][..columns],
                        &right[(step + 1) * width..][..columns],
                    );
                    let b0_scales = &right_scales[step * width..][..columns];
                    let b1_scales = &right_scales[(step + 1) * width..][..columns];
                    for i in 0..columns {
                        let scale = (a_scales[0] * b0_scales[i]).max(a_scales[1] * b1_scales[i]);
                        sums[i] = add_pair(sums[i], [a[0] * b0[i], a[1] * b1[i]], scale);
                    }
                }
            }
        },
    );
}

/// Adds two exact products to a sum, as gfx1100 does. A product's scale is the product of its
/// factors' leading bits, and `scale` is the greater of the two scales.
///
/// The three terms are truncated to a common unit and added as integers. If a product's sign
/// differs from the sum's, the hardware negates it by inverting its bits, which subtracts one unit
/// too many. That is why sums of small integers are inexact. The rule was inferred from captures of
/// the hardware, in issue 12056 of ROCm/rocm-systems.
#[inline(always)]
fn add_pair(sum: f32, [first, second]: [f64; 2], scale: f64) -> f32 {
    let sum = f64::from(flush(sum));
    let unit = (scale / f64::from(1 << 24)).max(leading_bit(sum) / f64::from(1 << 26));
    // With three zeros there is no unit, and any will do.
    let unit = unit.max(1e-200).copysign(sum);
    let per_unit = unit.recip();
    let in_units = |term: f64| {
        let units = term * per_unit;
        units.trunc() - if units.is_sign_negative() { 1.0 } else { 0.0 }
    };
    let total = in_units(sum) + in_units(first) + in_units(second);
    let (rounded, exact) = (f64::from(total as f32) * unit, first + second + sum);
    let is_tiny = rounded.abs() < f32::MIN_POSITIVE.into();
    let finite = if is_tiny { 0.0 } else { rounded };
    (if exact.is_finite() { finite } else { exact }) as f32
}
