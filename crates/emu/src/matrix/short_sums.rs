//! Hopper's and Ada's sums of fp8 products, which keep fewer bits than f32.
//!
//! One step adds 32 exact products to a sum, or 16 on Ada. It truncates all its terms to 13 bits
//! below the greatest exponent, and adds them exactly. It then truncates the result to 13 bits
//! below the result's leading bit. A product's exponent is the sum of its factors' exponents.
//! Microsoft's MMA-Sim found this rule by experiment on both chips.

use wavetile::Format;

use crate::lanes::vectorised;

/// The K of one step of `wgmma`.
const HOPPER_STEP: usize = 32;
/// The K of one step of Ada's `mma.sync`. One instruction takes two steps.
pub(super) const ADA_STEP: usize = 16;
const FRACTION_BITS: i32 = 13;
/// The columns that are summed together.
const BLOCK: usize = 32;
/// The exponent that is used for zero. Its sum with any exponent is below [`LEAST_EXPONENT`].
const NO_EXPONENT: i8 = -60;
/// The exponent of a product of two subnormal e5m2 values.
const LEAST_EXPONENT: i8 = -28;

#[inline(always)]
fn exponent(value: f32) -> i32 {
    (value.to_bits() >> 23 & 0xff) as i32 - 127
}

#[inline(always)]
fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((exponent + 127) as u32) << 23)
}

/// The exponents by which fp8 `values` are aligned. A subnormal has the exponent of the least
/// normal value.
fn exponents(values: &[f32], format: Format) -> Vec<i8> {
    let (least, most) = (1 - format.bias() as i32, 16);
    let of = |&value: &f32| match value == 0.0 {
        true => NO_EXPONENT,
        false => exponent(value).max(least).min(most) as i8,
    };
    values.iter().map(of).collect()
}

/// A row-major matrix B, prepared for many products.
pub(crate) struct ShortSums<const STEP: usize = HOPPER_STEP> {
    columns: usize,
    /// For each block of columns, all of K.
    values: Vec<[f32; BLOCK]>,
    exponents: Vec<i8>,
}

impl<const STEP: usize> ShortSums<STEP> {
    pub fn new(right: &[f32], columns: usize, format: Format) -> Self {
        let mut values = Vec::new();
        for first in (0..columns).step_by(BLOCK) {
            for row in right.chunks(columns) {
                let (mut block, count) = ([0.0; BLOCK], BLOCK.min(columns - first));
                block[..count].copy_from_slice(&row[first..][..count]);
                values.push(block);
            }
        }
        ShortSums {
            columns,
            exponents: exponents(values.as_flattened(), format),
            values,
        }
    }

    /// Adds the product of a row-major `left` and B to `sums`.
    pub fn multiply_add(&self, sums: &mut [f32], left: &[f32], format: Format) {
        let steps = self.values.len() / self.columns.div_ceil(BLOCK) / STEP;
        let left_exponents = exponents(left, format);
        let (a, a_exponents) = (
            left.as_chunks::<STEP>().0,
            left_exponents.as_chunks::<STEP>().0,
        );
        let b = self.values.as_chunks::<STEP>().0;
        let b_exponents = self.exponents.as_chunks().0.as_chunks::<STEP>().0;
        vectorised(
            #[inline(always)]
            move || {
                for (row, sums) in sums.chunks_mut(self.columns).enumerate() {
                    for (block, sums) in sums.chunks_mut(BLOCK).enumerate() {
                        let mut held = [0.0; BLOCK];
                        held[..sums.len()].copy_from_slice(sums);
                        for step in 0..steps {
                            let (i, j) = (row * steps + step, block * steps + step);
                            let greatest = greatest(&a_exponents[i], &b_exponents[j]);
                            add_step(&mut held, &a[i], &b[j], greatest);
                        }
                        sums.copy_from_slice(&held[..sums.len()]);
                    }
                }
            },
        );
    }
}

/// The greatest exponent among each column's products.
#[inline(always)]
fn greatest<const STEP: usize>(a: &[i8; STEP], b: &[[i8; BLOCK]; STEP]) -> [i8; BLOCK] {
    let mut greatest = [i8::MIN; BLOCK];
    for (&a, b) in a.iter().zip(b) {
        for i in 0..BLOCK {
            greatest[i] = greatest[i].max(a + b[i]);
        }
    }
    greatest
}

/// The sum is computed in units of the last bit that is kept, so f32 is exact. NaN and infinity
/// pass through.
#[inline(always)]
fn add_step<const STEP: usize>(
    sums: &mut [f32; BLOCK],
    a: &[f32; STEP],
    b: &[[f32; BLOCK]; STEP],
    greatest: [i8; BLOCK],
) {
    let (mut per_unit, mut units) = ([0.0; BLOCK], [0.0; BLOCK]);
    for i in 0..BLOCK {
        let of_products = match greatest[i] < LEAST_EXPONENT {
            true => -100,
            false => greatest[i].into(),
        };
        per_unit[i] = power_of_two(FRACTION_BITS - exponent(sums[i]).max(of_products));
        units[i] = (sums[i] * per_unit[i]).trunc();
    }
    for (&a, b) in a.iter().zip(b) {
        for i in 0..BLOCK {
            units[i] += (a * b[i] * per_unit[i]).trunc();
        }
    }
    for i in 0..BLOCK {
        let kept = u32::MAX << (23 - FRACTION_BITS);
        sums[i] = f32::from_bits((units[i] / per_unit[i]).to_bits() & kept);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `sum` plus the products of the pairs, in one instruction.
    fn dot(sum: f32, pairs: &[[f32; 2]]) -> f32 {
        let side = |side: usize| -> [f32; HOPPER_STEP] {
            std::array::from_fn(|k| pairs.get(k).map_or(0.0, |pair| pair[side]))
        };
        let mut sums = [sum];
        <ShortSums>::new(&side(1), 1, Format::E4m3).multiply_add(&mut sums, &side(0), Format::E4m3);
        sums[0]
    }

    #[test]
    fn each_term_and_the_result_are_cut_toward_zero() {
        assert_eq!(dot(8192.0, &[[1.0, 1.0]; 32]), 8224.0);
        assert_eq!(dot(16384.0, &[[1.0, 1.0]; 32]), 16384.0);
        assert_eq!(dot(8192.0, &[[-1.75, 1.0]; 32]), 8160.0);
        assert_eq!(dot(0.75, &[[128.0, 64.0]]), 8192.0);
        assert_eq!(dot(16383.0, &[[2.0, 1.0]]), 16384.0);
        assert_eq!(dot(0.1, &[]), 13107.0 / 131_072.0);
    }

    #[test]
    fn a_product_is_aligned_by_the_exponents_of_its_factors() {
        // 96 x 96 is over 2^13, but its factors' exponents add up to 12, so halves survive.
        assert_eq!(dot(0.0, &[[96.0, 96.0], [0.5, 1.0], [0.5, 1.0]]), 9217.0);
        // A subnormal counts as 2^-6, so the unit is 2^-11. A zero counts for nothing.
        let tiny = [1.0 / 64.0; 2];
        assert_eq!(dot(0.0, &[[1.0 / 512.0, 256.0], tiny]), 0.5);
        assert_eq!(dot(0.0, &[[0.0, 256.0], tiny]), 1.0 / 4096.0);
    }

    #[test]
    fn ada_cuts_each_half_of_k_by_its_own_greatest_term() {
        let mut factors = [0.0; 32];
        factors[..16].fill(0.5);
        factors[16] = 128.0;
        let mut sums = [0.0];
        let right = ShortSums::<ADA_STEP>::new(&factors, 1, Format::E4m3);
        right.multiply_add(&mut sums, &factors, Format::E4m3);
        assert_eq!(sums[0], 16388.0);
        assert_eq!(dot(0.0, &factors.map(|it| [it; 2])), 16384.0);
    }

    #[test]
    fn nan_and_infinity_pass_through() {
        assert!(dot(1.0, &[[f32::NAN, 0.0]]).is_nan());
        assert!(dot(f32::NAN, &[[1.0, 1.0]]).is_nan());
        assert_eq!(dot(f32::INFINITY, &[[1.0, 1.0]]), f32::INFINITY);
    }
}
