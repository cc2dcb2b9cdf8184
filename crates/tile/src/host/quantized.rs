//! A quantised tensor on a device, as the host names it.

use std::fmt;

use cubecl::client::Client;

use crate::{
    Error, Format, TensorView,
    quant::{Block, Scheme},
};

/// fp8 codes `q`, one scale `s` for each block of them, and the [`Scheme`] of both. An element's
/// value is `q * s`.
///
/// The three are checked against each other once, when it is made. Like a [`TensorView`], it
/// only names memory, so a clone shares the same codes and scales.
#[derive(Clone, Debug)]
pub struct QuantizedTensor {
    codes: TensorView,
    scales: TensorView,
    scheme: Scheme,
}

impl QuantizedTensor {
    /// From views that may have any strides. The `codes` have the scheme's format. The `scales`
    /// are f32, f16, bf16 or e8m0, with the lengths that [`Block::scale_lengths`] gives.
    pub fn new(codes: &TensorView, scales: &TensorView, scheme: Scheme) -> Result<Self, Error> {
        codes.check_format("tensor of codes", &[scheme.format()])?;
        scheme.block().check_scales(codes, scales)?;
        Ok(QuantizedTensor {
            codes: codes.clone(),
            scales: scales.clone(),
            scheme,
        })
    }

    /// A new row-major tensor of `lengths` for a kernel to write, with scales in the
    /// [scheme's usual format](Scheme::scale_format).
    pub fn empty(client: &Client, scheme: Scheme, lengths: &[usize]) -> Result<Self, Error> {
        let codes = TensorView::empty(client, scheme.format(), lengths)?;
        let blocks = scheme.block().scale_lengths(lengths);
        let scales = TensorView::empty(client, scheme.scale_format(), &blocks)?;
        Self::new(&codes, &scales, scheme)
    }

    /// The fp8 codes.
    pub fn codes(&self) -> &TensorView {
        &self.codes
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
        Ok(QuantizedTensor {
            codes: self.codes.transpose()?,
            scales: match self.scheme.block() {
                Block::Tensor => self.scales.clone(),
                _ => self.scales.transpose()?,
            },
            scheme: self.scheme.transposed(),
        })
    }

    /// Checks that its scales can hold those that the recipe computes, without rounding them.
    /// Rounded scales would not dequantise the codes that the exact ones gave.
    pub fn check_holds_computed_scales(&self) -> Result<(), Error> {
        let expected = match (
            self.scales.format(),
            self.scheme.recipe().gives_powers_of_two(),
        ) {
            (Format::F32, _) | (Format::E8m0, true) => return Ok(()),
            (_, true) => "f32 or e8m0",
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
    /// Checks that `scales` has one number for each block of `tensor`, in f32, f16, bf16 or e8m0.
    pub fn check_scales(self, tensor: &TensorView, scales: &TensorView) -> Result<(), Error> {
        use Format::{Bf16, E8m0, F16, F32};
        self.check()?;
        scales.check_format("tensor of scales", &[F32, F16, Bf16, E8m0])?;
        if scales.descriptor().is_padded() {
            return Err(Error::Quantization {
                reason: format!("the scales {scales} are padded, but every block needs a scale"),
            });
        }
        let tensor = tensor.descriptor();
        let expected = || self.counts(tensor.rank(), tensor.lengths());
        if scales.descriptor().lengths().eq(expected()) {
            return Ok(());
        }
        Err(Error::Lengths {
            what: "tensor of scales",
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
