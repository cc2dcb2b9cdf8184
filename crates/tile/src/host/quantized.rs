//! The host's handle to a quantised tensor on a device.

use std::{fmt, ops::Range};

use cubecl::client::Client;

use crate::{
    Axis, Error, Format, TensorView,
    quant::{Block, Scheme, TensorScale},
};

/// Codes `q`, one scale `s` for each block of them, and the [`Scheme`] of both. An element's value
/// is `q * s`. Some schemes also have [zero points](Scheme::with_zero_points) or a [`TensorScale`].
///
/// The constructor checks once that the parts fit each other. Like a [`TensorView`], this type only
/// refers to memory, so a clone shares the same codes and scales.
#[derive(Clone, Debug)]
pub struct QuantizedTensor {
    codes: TensorView,
    scales: TensorView,
    zero_points: Option<TensorView>,
    tensor_scale: Option<TensorScale>,
    scheme: Scheme,
}

impl QuantizedTensor {
    /// Makes a quantised tensor from views, which may have any strides. The `codes` must have the
    /// scheme's format. The `scales` must be f32, f16, bf16, e8m0 or e4m3, with the lengths that
    /// [`Block::scale_lengths`] gives.
    pub fn new(codes: &TensorView, scales: &TensorView, scheme: Scheme) -> Result<Self, Error> {
        Self::from_parts(codes, scales, None, None, scheme)
    }

    /// Like `new`, for a scheme with zero points. The `zero_points` must have the format of the
    /// codes and the lengths of the scales.
    pub fn with_zero_points(
        codes: &TensorView,
        scales: &TensorView,
        zero_points: &TensorView,
        scheme: Scheme,
    ) -> Result<Self, Error> {
        Self::from_parts(codes, scales, Some(zero_points), None, scheme)
    }

    /// Like `new`, for NVFP4. The type of `tensor_scale` must match the scheme's convention.
    pub fn with_tensor_scale(
        codes: &TensorView,
        scales: &TensorView,
        tensor_scale: impl Into<TensorScale>,
        scheme: Scheme,
    ) -> Result<Self, Error> {
        Self::from_parts(codes, scales, None, Some(&tensor_scale.into()), scheme)
    }

    /// The general constructor, for any `scheme`.
    pub fn from_parts(
        codes: &TensorView,
        scales: &TensorView,
        zero_points: Option<&TensorView>,
        tensor_scale: Option<&TensorScale>,
        scheme: Scheme,
    ) -> Result<Self, Error> {
        codes.check_format("tensor of codes", &[scheme.format()])?;
        scheme.block().check_scales(codes, scales)?;
        let refuse = |reason: &str| {
            let reason = reason.into();
            Err(Error::Quantization { reason })
        };
        match (zero_points, scheme.has_zero_points()) {
            (Some(zero_points), true) => {
                zero_points.check_format("tensor of zero points", &[scheme.format()])?;
                scheme
                    .block()
                    .check_lengths("tensor of zero points", codes, zero_points)?;
            }
            (Some(_), false) => {
                return refuse("the scheme has no zero points; call `Scheme::with_zero_points`");
            }
            (None, true) => {
                return refuse(
                    "the scheme has zero points; pass them to `QuantizedTensor::with_zero_points`",
                );
            }
            (None, false) => {}
        }
        match tensor_scale {
            Some(tensor_scale) => tensor_scale.check(codes, scheme)?,
            None if scheme.has_tensor_scale() => {
                return refuse(
                    "NVFP4 has a tensor scale; pass it to `QuantizedTensor::with_tensor_scale`",
                );
            }
            None => {}
        }
        Ok(QuantizedTensor {
            codes: codes.clone(),
            scales: scales.clone(),
            zero_points: zero_points.cloned(),
            tensor_scale: tensor_scale.cloned(),
            scheme,
        })
    }

    /// A new row-major tensor of `lengths` for a kernel to write, with scales in the
    /// [scheme's usual format](Scheme::scale_format), and any zero points or single tensor scale.
    pub fn empty(client: &Client, scheme: Scheme, lengths: &[usize]) -> Result<Self, Error> {
        let codes = TensorView::empty(client, scheme.format(), lengths)?;
        let blocks = scheme.block().scale_lengths(lengths);
        let scales = TensorView::empty(client, scheme.scale_format(), &blocks)?;
        let part = |is_needed: bool, format, lengths| {
            is_needed
                .then(|| TensorView::empty(client, format, lengths))
                .transpose()
        };
        let zero_points = part(scheme.has_zero_points(), scheme.format(), &blocks[..])?;
        let tensor_scale = part(scheme.has_tensor_scale(), Format::F32, &[1])?;
        let tensor_scale = tensor_scale.map(|view| TensorScale::of(scheme, view));
        Self::from_parts(
            &codes,
            &scales,
            zero_points.as_ref(),
            tensor_scale.as_ref(),
            scheme,
        )
    }

    /// The codes.
    pub fn codes(&self) -> &TensorView {
        &self.codes
    }

    /// One zero point for each block, if the scheme has them.
    pub fn zero_points(&self) -> Option<&TensorView> {
        self.zero_points.as_ref()
    }

    /// The scale of the whole tensor, if the scheme has one.
    pub fn tensor_scale(&self) -> Option<&TensorScale> {
        self.tensor_scale.as_ref()
    }

    /// All its views: the codes, the scales, and any zero points or tensor scale.
    pub fn parts(&self) -> impl Iterator<Item = &TensorView> {
        let others = self
            .zero_points
            .iter()
            .chain(self.tensor_scale.iter().map(TensorScale::view));
        [&self.codes, &self.scales].into_iter().chain(others)
    }

    /// One scale for each block.
    pub fn scales(&self) -> &TensorView {
        &self.scales
    }

    /// Its format, block and recipe.
    pub fn scheme(&self) -> Scheme {
        self.scheme
    }

    /// The same memory with the last two axes swapped, in the codes, the scales and the block.
    pub fn transpose(&self) -> Result<Self, Error> {
        let of_blocks = |view: &TensorView| match self.scheme.block() {
            Block::Tensor => Ok(view.clone()),
            _ => view.transpose(),
        };
        Ok(QuantizedTensor {
            codes: self.codes.transpose()?,
            scales: of_blocks(&self.scales)?,
            zero_points: self.zero_points.as_ref().map(of_blocks).transpose()?,
            tensor_scale: self.tensor_scale.clone(),
            scheme: self.scheme.transposed(),
        })
    }

    /// Slices its rows or columns. The `range` must start at the start of a block. Along an axis
    /// whose codes are [reordered](TensorView::reordered), the range must start and end at
    /// multiples of 32.
    pub fn slice(&self, axis: Axis, range: Range<usize>) -> Result<Self, Error> {
        let number = (self.codes.descriptor().rank() + axis.index()).saturating_sub(2);
        let side = self.scheme.block().lengths()[axis.index()];
        if let Some(side) = side.filter(|&it| !range.start.is_multiple_of(it)) {
            return Err(Error::Quantization {
                reason: format!(
                    "the {axis} {range:?} of {self} start inside a block; start at a multiple of {side}"
                ),
            });
        }
        let of_blocks = |view: &TensorView| match side {
            Some(side) if range.is_empty() => {
                view.slice(number, range.start / side..range.start / side)
            }
            Some(side) => view.slice(number, range.start / side..range.end.div_ceil(side)),
            None => Ok(view.clone()),
        };
        Ok(QuantizedTensor {
            codes: self.codes.slice_in_order(axis, range.clone())?,
            scales: of_blocks(&self.scales)?,
            zero_points: self.zero_points.as_ref().map(of_blocks).transpose()?,
            ..self.clone()
        })
    }

    /// The same tensor with its tensor scale, if any, dropped. Its values are `q * s`.
    ///
    /// NVFP4's codes times their block scales are exact in f16 and bf16, and quick to compute. A
    /// GEMM therefore multiplies those values, and then
    /// [applies the tensor scale](crate::quant::ScalesView::apply_tensor_scale) to its sums.
    #[must_use]
    pub fn without_tensor_scale(&self) -> Self {
        QuantizedTensor {
            tensor_scale: None,
            scheme: self.scheme.without_tensor_scale(),
            ..self.clone()
        }
    }

    /// Checks that the format of the scales holds the recipe's scales exactly. The codes are
    /// computed from the exact scales, so rounded scales would dequantise them wrongly.
    pub fn check_holds_computed_scales(&self) -> Result<(), Error> {
        let expected = match (
            self.scales.format(),
            self.scheme.recipe().gives_powers_of_two(),
        ) {
            (Format::F32, _) | (Format::E8m0, true) => return Ok(()),
            (format, _) if format == self.scheme.scale_format() => return Ok(()),
            (_, true) => "f32 or e8m0",
            _ if self.scheme.has_tensor_scale() => "e4m3 or f32",
            _ if self.scheme.format().is_integer() => {
                "f32, or the format that you gave to `Scheme::with_scale_format`"
            }
            (_, false) => "f32; e8m0 holds only powers of two, so it needs a recipe that rounds",
        };
        Err(Error::Format {
            what: "tensor of computed scales",
            found: self.scales.format(),
            expected: expected.into(),
        })
    }
}

impl fmt::Display for QuantizedTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (codes, scales, block) = (&self.codes, &self.scales, self.scheme.block());
        write!(f, "{codes} with the scales {scales} (`{block}`)")
    }
}

impl Block {
    /// Checks that `scales` has one number for each block of `tensor`, in f32, f16, bf16, e8m0 or e4m3.
    pub fn check_scales(self, tensor: &TensorView, scales: &TensorView) -> Result<(), Error> {
        use Format::{Bf16, E4m3, E8m0, F16, F32};
        self.check()?;
        scales.check_format("tensor of scales", &[F32, F16, Bf16, E8m0, E4m3])?;
        self.check_lengths("tensor of scales", tensor, scales)
    }

    /// Checks that `scales` has one element for each block of `tensor`. `what` names it in the error.
    fn check_lengths(
        self,
        what: &'static str,
        tensor: &TensorView,
        scales: &TensorView,
    ) -> Result<(), Error> {
        if scales.descriptor().is_padded() {
            return Err(Error::Quantization {
                reason: format!("the {what} {scales} is padded, but every block needs a scale"),
            });
        }
        let tensor = tensor.descriptor();
        let expected = || self.counts(tensor.rank(), tensor.lengths());
        if scales.descriptor().lengths().eq(expected()) {
            return Ok(());
        }
        Err(Error::Lengths {
            what,
            found: scales.descriptor().lengths().collect(),
            expected: expected().collect(),
        })
    }

    /// Whether tiles of `shape` hold whole blocks of `tensor`.
    pub fn is_whole_in(self, shape: [usize; 2], tensor: &TensorView) -> bool {
        let whole = (0..2).all(|axis| match self.lengths()[axis] {
            Some(length) => shape[axis].is_multiple_of(length),
            None => shape[axis] >= tensor.matrix_lengths()[axis],
        });
        let mut batches = tensor.descriptor().lengths().rev().skip(2);
        whole && (self != Block::Tensor || batches.all(|batch| batch <= 1))
    }
}
