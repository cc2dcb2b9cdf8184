//! Schemes: a format, a block and a recipe that suit each other.

mod block;
mod recipe;

pub use block::Block;
pub use recipe::{Division, Recipe, ScaleRounding};

use crate::{Error, Format};

fn refuse<T>(reason: String) -> Result<T, Error> {
    Err(Error::Quantization { reason })
}

/// Between them these keep every finite scale from 2^-83 to 2^126, where its reciprocal is normal
/// and the remainder of a quotient is exact.
const LEAST_FLOOR: f32 = 1e-20;
const LEAST_BOUND: f32 = 4.0;

/// All that decides the bits of a quantisation. A kernel takes it at compile time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scheme {
    format: Format,
    block: Block,
    recipe: Recipe,
}

impl Scheme {
    /// Codes of the fp8 `format`, with a scale for each `block` that follows `recipe`.
    pub fn new(format: Format, block: Block, recipe: Recipe) -> Result<Self, Error> {
        block.check()?;
        if format.fp8_family().is_none() {
            return refuse(format!(
                "{format} is not an fp8 type; use e4m3, e5m2, e4m3fnuz or e5m2fnuz"
            ));
        }
        let scheme = Scheme {
            format,
            block,
            recipe,
        };
        let (bound, largest) = (scheme.bound(), format.largest());
        if !(LEAST_BOUND..=largest).contains(&bound) {
            return refuse(format!(
                "the bound is {bound}; for {format} use one from {LEAST_BOUND} to {largest}"
            ));
        }
        let least = if recipe.is_mx() { 0.0 } else { LEAST_FLOOR };
        if !(least..=f32::MAX).contains(&recipe.floor) || recipe.floor.is_sign_negative() {
            let floor = recipe.floor;
            return refuse(format!(
                "the floor is {floor:e}; use a finite one of at least {least:e}"
            ));
        }
        Ok(scheme)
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

    /// The magnitude at which elements saturate.
    pub fn bound(self) -> f32 {
        self.recipe.bound.unwrap_or(self.format.largest())
    }

    /// The usual format of the scales: E8M0 for MX, else f32.
    pub const fn scale_format(self) -> Format {
        match self.recipe.is_mx() {
            true => Format::E8m0,
            false => Format::F32,
        }
    }

    /// With the rows and columns of its block swapped.
    pub const fn transposed(self) -> Scheme {
        Scheme {
            block: self.block.transposed(),
            ..self
        }
    }

    /// The same format and recipe for another block.
    pub fn with_block(self, block: Block) -> Result<Scheme, Error> {
        block.check().map(|()| Scheme { block, ..self })
    }
}
