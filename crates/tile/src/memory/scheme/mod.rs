//! Schemes: a format, a block and a recipe that suit each other.

mod block;
mod recipe;

pub use block::Block;
pub use recipe::{Division, Recipe, ScaleRounding};

use crate::{Error, Format};

fn refuse<T>(reason: String) -> Result<T, Error> {
    Err(Error::Quantization { reason })
}

/// These limits keep every finite scale between 2^-83 and 2^126. In that range the scale's
/// reciprocal is normal, and the remainder of a division is exact.
const LEAST_FLOOR: f32 = 1e-20;
const LEAST_BOUND: f32 = 4.0;

/// The format, block and recipe of a quantisation, which together decide every bit of its result. A
/// kernel takes it at compile time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scheme {
    format: Format,
    block: Block,
    recipe: Recipe,
    scale_format: Format,
    has_zero_points: bool,
}

impl Scheme {
    /// MXFP4: e2m1 codes, with a power-of-two scale for each 32 elements, chosen by
    /// [the even rule](Recipe::MX_EVEN).
    pub const MXFP4: Scheme = Scheme::unchecked(Format::E2m1, Block::MX, Recipe::MX_EVEN);
    /// NVFP4 in the convention of compressed-tensors, whose tensor scale divides.
    pub const NVFP4: Scheme = Scheme::unchecked(Format::E2m1, Block::NV, Recipe::NV);
    /// NVFP4 in the convention of ModelOpt, whose tensor scale multiplies.
    pub const NVFP4_MODELOPT: Scheme =
        Scheme::unchecked(Format::E2m1, Block::NV, Recipe::NV_MODELOPT);

    const fn unchecked(format: Format, block: Block, recipe: Recipe) -> Self {
        Scheme {
            format,
            block,
            recipe,
            scale_format: match () {
                _ if recipe.is_mx() => Format::E8m0,
                _ if recipe.is_nv() => Format::E4m3,
                _ => Format::F32,
            },
            has_zero_points: matches!(format, Format::U4 | Format::U8),
        }
    }

    /// Codes of `format`, with a scale for each `block` that follows `recipe`.
    ///
    /// The format is an fp8 one, e2m1, i4, u4, i8 or u8. Unsigned codes always have
    /// [zero points](Self::with_zero_points).
    pub fn new(format: Format, block: Block, recipe: Recipe) -> Result<Self, Error> {
        block.check()?;
        if format.bits() > 8 || format == Format::E8m0 {
            return refuse(format!(
                "{format} is not an fp8 type, nor a narrower one; use e4m3, e5m2, e4m3fnuz, \
                 e5m2fnuz, e2m1, or an integer of 4 or 8 bits"
            ));
        }
        let is_nv = format == Format::E2m1 && [Recipe::NV, Recipe::NV_MODELOPT].contains(&recipe);
        if recipe.is_nv() && !is_nv {
            return refuse(format!(
                "NVFP4 has e2m1 codes and `Recipe::NV` or `Recipe::NV_MODELOPT`, not {format} and {recipe:?}"
            ));
        }
        if recipe.rounding == ScaleRounding::Integer && !format.is_integer() {
            return refuse(format!(
                "`Recipe::INTEGER` is for integer codes, not {format}"
            ));
        }
        let largest = format.largest();
        if let Some(bound) = recipe
            .bound
            .filter(|it| !(LEAST_BOUND..=largest).contains(it))
        {
            return refuse(format!(
                "the bound is {bound}; for {format} use one from {LEAST_BOUND} to {largest}"
            ));
        }
        if recipe.rounding == ScaleRounding::PowerOfTwo && recipe.floor == 0.0 {
            return refuse("`with_power_of_two` needs a recipe with a floor, such as `Recipe::DEFAULT`; those of \
                 NVFP4 and of integers have none".into());
        }
        let least = if recipe.has_floor() { LEAST_FLOOR } else { 0.0 };
        if !(least..=f32::MAX).contains(&recipe.floor) || recipe.floor.is_sign_negative() {
            let floor = recipe.floor;
            return refuse(format!(
                "the floor is {floor:e}; use a finite one of at least {least:e}"
            ));
        }
        match Self::unchecked(format, block, recipe) {
            scheme if scheme.has_zero_points => scheme.with_zero_points(),
            scheme => Ok(scheme),
        }
    }

    /// The named recipes for `format` and `block`, with `default` first.
    pub fn recipes(format: Format, block: Block) -> &'static [(&'static str, Recipe)] {
        match (format, block) {
            _ if format.is_integer() => &[("default", Recipe::INTEGER)],
            (Format::E2m1, Block::NV) => {
                &[("default", Recipe::NV), ("modelopt", Recipe::NV_MODELOPT)]
            }
            (Format::E2m1, Block::MX) => &[
                ("default", Recipe::MX_EVEN),
                ("mx-even", Recipe::MX_EVEN),
                ("mx-floor", Recipe::MX_FLOOR),
                ("mx-up", Recipe::MX),
            ],
            _ => Recipe::all_for(block),
        }
    }

    /// The scheme for `format` and `block` that uses the first of their [recipes](Self::recipes).
    pub fn usual(format: Format, block: Block) -> Result<Self, Error> {
        Self::new(format, block, Self::recipes(format, block)[0].1)
    }

    /// The scheme that uses the one of the [recipes](Self::recipes) named `recipe`, in any letter
    /// case.
    pub fn named(format: Format, block: Block, recipe: &str) -> Result<Self, Error> {
        Self::new(
            format,
            block,
            Recipe::among(Self::recipes(format, block), recipe)?,
        )
    }

    /// With a zero point `z` for each block, so that a code `q` stands for `(q - z) * s`. The codes then
    /// cover the range from a block's least value to its greatest, widened to include 0.
    ///
    /// The scheme must use [`Recipe::INTEGER`]. Unsigned codes and zero points are the signed ones
    /// plus 8 for u4, or plus 128 for u8.
    pub fn with_zero_points(self) -> Result<Self, Error> {
        if self.recipe != Recipe::INTEGER {
            return refuse(format!(
                "zero points, which unsigned codes always have, need integer codes and \
                 `Recipe::INTEGER`, not {} and {:?}",
                self.format, self.recipe
            ));
        }
        Ok(Scheme {
            has_zero_points: true,
            ..self
        })
    }

    /// Rounds the scales to f16 or bf16 before the codes are computed, as int4 checkpoints do. A
    /// GEMM is fastest if the scales have the format of its activations.
    pub fn with_scale_format(self, scale_format: Format) -> Result<Self, Error> {
        let is_float = [Format::F32, Format::F16, Format::Bf16].contains(&scale_format);
        let may_choose = is_float && self.recipe.rounding == ScaleRounding::Integer;
        if scale_format != self.scale_format && !may_choose {
            return refuse(format!(
                "the scales of {} codes cannot be rounded to {scale_format}; only `Recipe::INTEGER` \
                 has a choice, of f32, f16 or bf16",
                self.format
            ));
        }
        Ok(Scheme {
            scale_format,
            ..self
        })
    }

    /// Whether each block has a [zero point](Self::with_zero_points).
    pub const fn has_zero_points(self) -> bool {
        self.has_zero_points
    }

    /// Whether the tensor has a [scale of its own](crate::quant::TensorScale), as NVFP4 does.
    pub const fn has_tensor_scale(self) -> bool {
        self.recipe.is_nv()
    }

    /// The format of the codes.
    pub const fn format(self) -> Format {
        self.format
    }

    /// The elements that share a scale.
    pub const fn block(self) -> Block {
        self.block
    }

    /// The arithmetic.
    pub const fn recipe(self) -> Recipe {
        self.recipe
    }

    /// The magnitude that a block's amax is mapped to. Elements saturate there, or at the ends of
    /// their format's range.
    pub fn bound(self) -> f32 {
        let range = self.format.integer_range();
        let range = range.filter(|_| self.recipe.rounding == ScaleRounding::Integer);
        let usual = range.map_or(self.format.largest(), |(least, most)| {
            (most - least) as f32 / 2.0
        });
        self.recipe.bound.unwrap_or(usual)
    }

    /// The usual format of the scales: E8M0 for MX, e4m3 for NVFP4, and else f32 or
    /// [the one that you chose](Self::with_scale_format).
    pub const fn scale_format(self) -> Format {
        self.scale_format
    }

    /// With the rows and columns of its block swapped.
    pub const fn transposed(self) -> Scheme {
        Scheme {
            block: self.block.transposed(),
            ..self
        }
    }

    /// A scheme with the same codes and blocks that has no tensor scale.
    pub(in crate::algebra) const fn without_tensor_scale(self) -> Scheme {
        match self.has_tensor_scale() {
            true => Scheme::unchecked(self.format, self.block, Recipe::DEFAULT),
            false => self,
        }
    }

    /// The same format and recipe for another block.
    pub fn with_block(self, block: Block) -> Result<Scheme, Error> {
        block.check().map(|()| Scheme { block, ..self })
    }
}
