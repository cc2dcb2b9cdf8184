//! Layouts that split a byte between rows, and quantised tensors whose parts are surrounded by
//! guard bytes.

use anyhow::{Context, Result};
use cubecl::client::Client;
use fastrand::Rng;
use wavetile::{
    Format, Overflow,
    quant::{QuantizedTensor, ScaleRounding, Scheme, TensorDivisor, TensorMultiplier, TensorScale},
};

use super::reference::Parts;
pub(super) use crate::quantization::tensors::{Tensor, dense};
use crate::{
    reference::{decode, encode, ensure_same},
    windows::strided::Strided,
};

/// Lays out a tensor of a format and lengths.
pub(super) type Layout = fn(Format, &[usize]) -> Strided;

fn order(lengths: &[usize], is_column_major: bool) -> Vec<usize> {
    let mut order = Vec::from_iter(0..lengths.len());
    if is_column_major && lengths.len() > 1 {
        order[lengths.len() - 2..].reverse();
    }
    order
}

/// Row-major with no gaps, from the second element of its buffer. Rows of an odd length share bytes,
/// and the buffer ends with the last element's byte.
pub(super) fn shifted(format: Format, lengths: &[usize]) -> Strided {
    Strided::nested(format, lengths, &order(lengths, false), 0).starting_at(1)
}

/// Row-major with a gap of one or two elements, so that the pitch is odd.
pub(super) fn odd_pitch(format: Format, lengths: &[usize]) -> Strided {
    let gap = 1 + lengths[lengths.len() - 1] % 2;
    Strided::nested(format, lengths, &order(lengths, false), gap).guarded(format.bytes(), 0)
}

/// Row-major, with every row at a multiple of 16 bytes and a gap after it.
pub(super) fn aligned(format: Format, lengths: &[usize]) -> Strided {
    let gap = 32 - lengths[lengths.len() - 1] % 32;
    Strided::nested(format, lengths, &order(lengths, false), gap).guarded(16, 16)
}

pub(super) fn column_major(format: Format, lengths: &[usize]) -> Strided {
    Strided::nested(format, lengths, &order(lengths, true), 0)
}

/// A tensor of random elements, and a host copy of the elements.
pub(super) fn drawn(client: &Client, layout: Strided, seed: u64) -> Result<(Tensor<'_>, Vec<u8>)> {
    let elements = layout.random(&mut Rng::with_seed(seed));
    Ok((Tensor::new(client, layout, &elements)?, elements))
}

/// A float tensor of random elements, and a host copy of their values.
pub(super) fn floats(client: &Client, layout: Strided) -> Result<(Tensor<'_>, Vec<f32>)> {
    let format = layout.format;
    let (tensor, elements) = drawn(client, layout, 17)?;
    Ok((tensor, decode(&elements, format)))
}

/// The row-major `elements` of matrices of `lengths`, with the last two axes swapped.
pub(super) fn transposed<T: Copy>(elements: &[T], lengths: &[usize]) -> Vec<T> {
    let [rows, columns] = [lengths[lengths.len() - 2], lengths[lengths.len() - 1]];
    let size = rows * columns;
    let place = |n: usize| n / size * size + n % rows * columns + n % size / rows;
    (0..elements.len()).map(|n| elements[place(n)]).collect()
}

/// A quantised tensor on the device.
pub(super) struct Stored<'a> {
    pub tensor: QuantizedTensor,
    codes: Tensor<'a>,
    scales: Tensor<'a>,
    zero_points: Option<Tensor<'a>>,
    tensor_scales: Option<Tensor<'a>>,
}

impl<'a> Stored<'a> {
    /// Uploads `parts`, and fills any empty part with junk. If `parts` has several tensor scales,
    /// there is one for each matrix.
    pub fn new(
        client: &'a Client,
        lengths: &[usize],
        scheme: Scheme,
        layout: Layout,
        parts: &Parts,
    ) -> Result<Self> {
        let (format, blocks) = (scheme.format(), scheme.block().scale_lengths(lengths));
        let codes = Tensor::new(client, layout(format, lengths), &parts.codes)?;
        let scales = Tensor::of(
            client,
            layout(scheme.scale_format(), &blocks),
            &parts.scales,
        )?;
        let zero_points = (scheme.has_zero_points())
            .then(|| Tensor::new(client, layout(format, &blocks), &parts.zero_points))
            .transpose()?;
        let matrices = match parts.tensor_scales.len() {
            0 | 1 => vec![1],
            _ => [&lengths[..lengths.len() - 2], &[1, 1]].concat(),
        };
        let tensor_scales = (scheme.has_tensor_scale())
            .then(|| Tensor::of(client, dense(Format::F32, &matrices), &parts.tensor_scales))
            .transpose()?;
        let (q, s) = (&codes.view, &scales.view);
        let tensor = match (&zero_points, &tensor_scales) {
            (Some(zeros), _) => QuantizedTensor::with_zero_points(q, s, &zeros.view, scheme),
            (_, Some(scale)) => {
                let scale: TensorScale = match scheme.recipe().rounding {
                    ScaleRounding::NvMultiplier => TensorMultiplier(scale.view.clone()).into(),
                    _ => TensorDivisor(scale.view.clone()).into(),
                };
                QuantizedTensor::with_tensor_scale(q, s, scale, scheme)
            }
            _ => QuantizedTensor::new(q, s, scheme),
        }?;
        Ok(Stored {
            tensor,
            codes,
            scales,
            zero_points,
            tensor_scales,
        })
    }

    /// Every part holds junk, except the tensor scales.
    pub fn under(
        client: &'a Client,
        lengths: &[usize],
        scheme: Scheme,
        layout: Layout,
        tensor_scales: &[f32],
    ) -> Result<Self> {
        let parts = Parts {
            tensor_scales: tensor_scales.into(),
            ..Parts::default()
        };
        Self::new(client, lengths, scheme, layout, &parts)
    }

    /// Reads the parts back. Fails if a guard byte has changed.
    pub fn read(&self) -> Result<Parts> {
        let zero_points = self.zero_points.as_ref().map(Tensor::read);
        let tensor_scales = self.tensor_scales.as_ref().map(Tensor::values);
        Ok(Parts {
            codes: self.codes.read()?,
            scales: self.scales.values()?,
            zero_points: zero_points.transpose()?.unwrap_or_default(),
            tensor_scales: tensor_scales.transpose()?.unwrap_or_default(),
        })
    }

    pub fn expect(&self, expected: &Parts) -> Result<()> {
        let (found, format) = (self.read()?, self.tensor.scheme().format());
        let same = |found: &[f32], expected: &[f32]| {
            let bytes = |values| encode(values, Format::F32, Overflow::Saturate);
            ensure_same(&bytes(found), &bytes(expected), Format::F32)
        };
        same(&found.tensor_scales, &expected.tensor_scales).context("tensor scales")?;
        same(&found.scales, &expected.scales).context("scales")?;
        ensure_same(&found.zero_points, &expected.zero_points, format).context("zero points")?;
        ensure_same(&found.codes, &expected.codes, format).context("codes")
    }
}
