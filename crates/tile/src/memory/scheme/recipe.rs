//! Recipes: the arithmetic that computes a block's scale from its amax, and then its codes.

use std::hash::{Hash, Hasher};

use crate::{Error, quant::Block};

/// How `a / b` is computed. On bf16 data the two methods differ in about one fp8 code in 2000.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Division {
    /// `a / b`, rounded once.
    Exact,
    /// `a * (1 / b)`, rounded twice.
    ByReciprocal,
}

/// How the quotient `amax / bound` is rounded to give the scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ScaleRounding {
    /// The quotient is the scale, with no rounding.
    None,
    /// The quotient is rounded up to a power of two.
    PowerOfTwo,
    /// The quotient is rounded up to an E8M0 value: 2^-127 to 2^127, or NaN if it is not finite.
    MxUp,
    /// The amax and the bound are each first rounded down to a power of two, as in the OCP
    /// specification of MX, so the largest elements may saturate. The range is that of
    /// [`ScaleRounding::MxUp`].
    MxFloor,
    /// Like [`ScaleRounding::MxFloor`], but an amax whose significand is 1.75 or more counts as the
    /// next power of two.
    MxEven,
    /// For integer codes. The usual bound is half of their range, such as 7.5. The quotient is
    /// rounded to the [format of the scales](super::Scheme::with_scale_format), and zero becomes that
    /// format's epsilon.
    Integer,
    /// The quotient is multiplied by a [`TensorDivisor`](crate::quant::TensorDivisor), and rounded
    /// to e4m3. Zero becomes 0.125.
    NvDivisor,
    /// The quotient is divided by a [`TensorMultiplier`](crate::quant::TensorMultiplier), and
    /// rounded to e4m3, with a minimum of 2^-9. A block of zeros gets 1.
    NvMultiplier,
}

/// How a scale and its elements are computed, in f32:
///
/// ```text
/// s = round(max(amax, floor) / bound)        q = clamp(x / s, -bound, bound)
/// ```
///
/// NaN and infinity pass from amax into `s`, so such a block dequantises to no finite number.
#[derive(Clone, Copy, Debug)]
pub struct Recipe {
    /// A lower limit on amax, which gives an all-zero block a usable scale. The limit must be at
    /// least 1e-20 if the rounding is [`ScaleRounding::None`] or [`ScaleRounding::PowerOfTwo`].
    pub floor: f32,
    /// The value that amax is mapped to, which must be at least 4. `None` means the format's
    /// largest value.
    pub bound: Option<f32>,
    /// How amax is divided by the bound.
    pub scale: Division,
    /// How the scale is rounded.
    pub rounding: ScaleRounding,
    /// How an element is divided by the scale.
    pub element: Division,
}

impl Recipe {
    /// The arithmetic of vLLM's per-group CUDA kernel.
    pub const DEFAULT: Recipe = Recipe {
        floor: 1e-10,
        bound: None,
        scale: Division::Exact,
        rounding: ScaleRounding::None,
        element: Division::Exact,
    };
    /// The formula of DeepSeek-V3's inference code. That code divides approximately, as Triton
    /// does, so its last bits differ.
    pub const DEEPSEEK: Recipe = Recipe {
        floor: 1e-4,
        ..Recipe::DEFAULT
    };
    /// DeepGEMM's casts as they run on a GPU, where PyTorch multiplies by the reciprocal of a
    /// scalar divisor.
    pub const DEEPGEMM: Recipe = Recipe {
        scale: Division::ByReciprocal,
        element: Division::ByReciprocal,
        ..Recipe::DEEPSEEK
    };
    /// The arithmetic of aiter's per-group HIP kernel.
    pub const AITER: Recipe = Recipe {
        scale: Division::ByReciprocal,
        element: Division::ByReciprocal,
        ..Recipe::DEFAULT
    };
    /// MX with the scale rounded up.
    pub const MX: Recipe = Recipe {
        floor: 0.0,
        scale: Division::ByReciprocal,
        rounding: ScaleRounding::MxUp,
        ..Recipe::DEFAULT
    };
    /// MX as the OCP specification converts it.
    pub const MX_FLOOR: Recipe = Recipe {
        rounding: ScaleRounding::MxFloor,
        ..Recipe::MX
    };
    /// MX as compressed-tensors, Quark and aiter convert to e2m1.
    pub const MX_EVEN: Recipe = Recipe {
        rounding: ScaleRounding::MxEven,
        ..Recipe::MX
    };
    /// NVFP4 as compressed-tensors computes it, under a tensor scale that divides.
    pub const NV: Recipe = Recipe {
        floor: 0.0,
        rounding: ScaleRounding::NvDivisor,
        ..Recipe::DEFAULT
    };
    /// NVFP4 as ModelOpt computes it, under a tensor scale that multiplies.
    pub const NV_MODELOPT: Recipe = Recipe {
        rounding: ScaleRounding::NvMultiplier,
        ..Recipe::NV
    };
    /// Integer codes as compressed-tensors computes them from f32 weights.
    pub const INTEGER: Recipe = Recipe {
        rounding: ScaleRounding::Integer,
        ..Recipe::NV
    };

    /// The named recipes for fp8 in `block`, with `default` first.
    /// [`Scheme::recipes`](super::Scheme::recipes) has those of any format.
    pub fn all_for(block: Block) -> &'static [(&'static str, Recipe)] {
        match block {
            Block::MX => &[
                ("default", Recipe::MX),
                ("mx-floor", Recipe::MX_FLOOR),
                ("mx-even", Recipe::MX_EVEN),
                ("mx-up", Recipe::MX),
            ],
            _ => &[
                ("default", Recipe::DEFAULT),
                ("deepseek", Recipe::DEEPSEEK),
                ("deepgemm", Recipe::DEEPGEMM),
                ("aiter", Recipe::AITER),
            ],
        }
    }

    /// The first of [`Recipe::all_for`].
    pub fn default_for(block: Block) -> Recipe {
        Recipe::all_for(block)[0].1
    }

    /// One of [`Recipe::all_for`], in any letter case.
    pub fn named(name: &str, block: Block) -> Result<Recipe, Error> {
        Self::among(Recipe::all_for(block), name)
    }

    pub(super) fn among(all: &[(&str, Recipe)], name: &str) -> Result<Recipe, Error> {
        let all = all.iter();
        let found = all.clone().find(|it| it.0.eq_ignore_ascii_case(name));
        found
            .map(|it| it.1)
            .ok_or_else(|| Error::unknown_name("recipe for this scale", name, all.map(|it| it.0)))
    }

    /// With a bound below the format's largest value. vLLM uses 224 for e4m3fnuz.
    pub const fn with_bound(self, bound: f32) -> Recipe {
        Recipe {
            bound: Some(bound),
            ..self
        }
    }

    /// With scales rounded up to powers of two, unless they are powers of two already.
    pub const fn with_power_of_two(self) -> Recipe {
        let rounding = match self.is_mx() {
            true => self.rounding,
            false => ScaleRounding::PowerOfTwo,
        };
        Recipe { rounding, ..self }
    }

    /// Whether every scale that it computes is a power of two.
    pub const fn gives_powers_of_two(self) -> bool {
        self.is_mx() || matches!(self.rounding, ScaleRounding::PowerOfTwo)
    }

    /// Whether it rounds scales as MX does.
    pub const fn is_mx(self) -> bool {
        matches!(
            self.rounding,
            ScaleRounding::MxUp | ScaleRounding::MxFloor | ScaleRounding::MxEven
        )
    }

    /// Whether it computes NVFP4's block scales, which need a scale of the whole tensor.
    pub const fn is_nv(self) -> bool {
        matches!(
            self.rounding,
            ScaleRounding::NvDivisor | ScaleRounding::NvMultiplier
        )
    }

    /// Whether the recipe's floor keeps every finite scale in the range where division needs no
    /// special handling.
    pub(in crate::algebra) const fn has_floor(self) -> bool {
        matches!(
            self.rounding,
            ScaleRounding::None | ScaleRounding::PowerOfTwo
        )
    }

    fn key(&self) -> impl Eq + Hash {
        // With no `..`, a new field does not compile until it is in the key.
        let Recipe {
            floor,
            bound,
            scale,
            rounding,
            element,
        } = *self;
        (
            floor.to_bits(),
            bound.map(f32::to_bits),
            scale,
            rounding,
            element,
        )
    }
}

impl Default for Recipe {
    fn default() -> Self {
        Recipe::DEFAULT
    }
}

impl PartialEq for Recipe {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Recipe {}

impl Hash for Recipe {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}
