//! The activation functions, on the approximate instructions that every chip has.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use cubecl::prelude::*;

use crate::{
    Tile,
    isa::{approximate_exp2, approximate_reciprocal, approximate_tanh},
};

/// The function that an epilogue applies to each element z. Each of them passes NaN through.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Activation {
    /// z itself.
    #[default]
    None,
    /// max(z, 0).
    Relu,
    /// z / (1 + exp(-z)).
    Silu,
    /// z / 2 * (1 + erf(z / sqrt 2)).
    GeluErf,
    /// z / 2 * (1 + tanh(sqrt(2 / pi) * (z + 0.044715 z^3))).
    GeluTanh,
}

impl Activation {
    /// Whether this activation uses approximate instructions.
    pub(super) fn is_approximate(self) -> bool {
        !matches!(self, Activation::None | Activation::Relu)
    }
}

const TANH_LINEAR: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const TANH_CUBIC: f32 = TANH_LINEAR * 0.044715;

/// With `coarse`, an error of 2^-12 |z| is allowed. The tanh GELU then uses the hardware's tanh,
/// which is one special-function instruction instead of two.
#[cube]
pub(super) fn activate(
    z: f32,
    #[comptime] activation: Activation,
    #[comptime] coarse: bool,
) -> f32 {
    match activation {
        Activation::None => z,
        Activation::Relu => select(z < 0.0, 0.0, z),
        Activation::Silu => z * logistic(z * comptime!(-LOG2_E)),
        Activation::GeluErf => z * normal_cdf(z),
        Activation::GeluTanh => {
            if coarse {
                let half = 0.5 * z;
                fma(half, gelu_tanh(z), half)
            } else {
                let cubic = comptime!(-2.0 * LOG2_E * TANH_CUBIC);
                let linear = comptime!(-2.0 * LOG2_E * TANH_LINEAR);
                z * logistic(z * fma(z * z, cubic, linear))
            }
        }
    }
}

/// Twice the coarse GELU, which takes one instruction less than the GELU itself.
#[cube]
pub(super) fn twice_gelu(tile: &Tile) -> Tile {
    tile.map(|z| fma(z, gelu_tanh(z), z))
}

#[cube]
fn gelu_tanh(z: f32) -> f32 {
    approximate_tanh(z * fma(z * z, TANH_CUBIC, TANH_LINEAR))
}

/// 1 / (1 + 2^power).
#[cube]
fn logistic(power: f32) -> f32 {
    approximate_reciprocal(1.0 + approximate_exp2(power))
}

/// The normal CDF, by formula 7.1.26 of Abramowitz and Stegun. Its error in erf is under 1.5e-7.
#[cube]
fn normal_cdf(z: f32) -> f32 {
    let t = approximate_reciprocal(fma(z.abs(), comptime!(0.327_591_1 * FRAC_1_SQRT_2), 1.0));
    let mut series = fma(t, 1.061_405_4, -1.453_152_1);
    series = fma(t, series, 1.421_413_8);
    series = fma(t, series, -0.284_496_72);
    series = fma(t, series, 0.254_829_6);
    let tail = t * series * approximate_exp2(fma(z * z, comptime!(-0.5 * LOG2_E), -1.0));
    select(z < 0.0, tail, 1.0 - tail)
}
