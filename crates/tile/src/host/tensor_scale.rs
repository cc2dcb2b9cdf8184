//! NVFP4's per-tensor scale. Libraries store it in two conventions, and each convention has its own
//! type.

use crate::{
    Error, Format, TensorView,
    quant::{ScaleRounding, Scheme},
};

/// A tensor scale `g` by which values are multiplied: `x = q * (s * g)`. ModelOpt calls it
/// `weight_scale_2`.
#[derive(Clone, Debug)]
pub struct TensorMultiplier(pub TensorView);

/// A tensor scale `g` by which values are divided: `x = q * (s / g)`. compressed-tensors calls it
/// `weight_global_scale`.
#[derive(Clone, Debug)]
pub struct TensorDivisor(pub TensorView);

/// A tensor scale in either convention. It is one f32, with the lengths `[1]`. A stack of matrices,
/// such as experts, may have one for each, with the lengths `[.., 1, 1]`.
#[derive(Clone, Debug)]
pub enum TensorScale {
    /// For [`Recipe::NV_MODELOPT`](crate::quant::Recipe::NV_MODELOPT).
    Multiplier(TensorMultiplier),
    /// For [`Recipe::NV`](crate::quant::Recipe::NV).
    Divisor(TensorDivisor),
}

impl From<TensorMultiplier> for TensorScale {
    fn from(multiplier: TensorMultiplier) -> Self {
        TensorScale::Multiplier(multiplier)
    }
}

impl From<TensorDivisor> for TensorScale {
    fn from(divisor: TensorDivisor) -> Self {
        TensorScale::Divisor(divisor)
    }
}

impl TensorScale {
    /// Wraps `view` in the convention of `scheme`, which must have a tensor scale.
    pub fn of(scheme: Scheme, view: TensorView) -> Self {
        match scheme.recipe().rounding {
            ScaleRounding::NvMultiplier => TensorMultiplier(view).into(),
            _ => TensorDivisor(view).into(),
        }
    }

    /// Its values.
    pub fn view(&self) -> &TensorView {
        let (Self::Multiplier(TensorMultiplier(view)) | Self::Divisor(TensorDivisor(view))) = self;
        view
    }

    /// The scheme of NVFP4 that has this convention.
    pub fn scheme(&self) -> Scheme {
        match self {
            TensorScale::Multiplier(_) => Scheme::NVFP4_MODELOPT,
            TensorScale::Divisor(_) => Scheme::NVFP4,
        }
    }

    /// Checks that it suits `codes` of `scheme`.
    pub(super) fn check(&self, codes: &TensorView, scheme: Scheme) -> Result<(), Error> {
        if self.scheme().recipe() != scheme.recipe() {
            let (own, recipe) = match self {
                TensorScale::Multiplier(_) => ("TensorMultiplier", "NV_MODELOPT"),
                TensorScale::Divisor(_) => ("TensorDivisor", "NV"),
            };
            return Err(Error::Quantization {
                reason: format!(
                    "a `{own}` goes with `Recipe::{recipe}`, but the scheme has {:?}; ModelOpt's \
                     `weight_scale_2` multiplies, and the `weight_global_scale` of compressed-tensors divides",
                    scheme.recipe().rounding
                ),
            });
        }
        let (view, codes) = (self.view(), codes.descriptor());
        view.check_format("tensor scale", &[Format::F32])?;
        let (found, batch) = (view.descriptor(), codes.rank().saturating_sub(2));
        let for_each = || codes.lengths().take(batch).chain([1, 1]);
        if !found.is_padded() && (found.lengths().eq([1]) || found.lengths().eq(for_each())) {
            return Ok(());
        }
        Err(Error::Lengths {
            what: "tensor scale",
            found: found.lengths().collect(),
            expected: if batch == 0 {
                vec![1]
            } else {
                for_each().collect()
            },
        })
    }
}
