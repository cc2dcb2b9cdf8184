//! Tensors on a device between guard bytes, and quantised pairs of them.

use anyhow::{Context, Result};
use cubecl::{client::Client, server::Handle};
use wavetile::{
    Format, Overflow, TensorView,
    quant::{QuantizedTensor, Scheme},
};

use super::reference;
use crate::{
    reference::{decode, encode, ensure_same},
    windows::strided::Strided,
};

pub(crate) struct Tensor<'a> {
    client: &'a Client,
    layout: Strided,
    handle: Handle,
    pub view: TensorView,
}

/// Row-major, followed by guard bytes.
pub(crate) fn dense(format: Format, lengths: &[usize]) -> Strided {
    let order: Vec<_> = (0..lengths.len()).collect();
    Strided::nested(format, lengths, &order, 0).guarded(0, 16)
}

impl<'a> Tensor<'a> {
    /// Uploads `bytes`. Any elements beyond the end of `bytes` hold junk.
    pub fn new(client: &'a Client, layout: Strided, bytes: &[u8]) -> Result<Self> {
        let (handle, view) = layout.upload(client, bytes)?;
        Ok(Tensor {
            client,
            layout,
            handle,
            view,
        })
    }

    pub fn of(client: &'a Client, layout: Strided, values: &[f32]) -> Result<Self> {
        let bytes = encode(values, layout.format, Overflow::Saturate);
        Self::new(client, layout, &bytes)
    }

    /// Its elements in row-major order. It fails if any other byte of the buffer has changed.
    pub fn read(&self) -> Result<Vec<u8>> {
        let buffer = self.client.read_one(self.handle.clone())?;
        let (layout, end) = (&self.layout, self.layout.lengths.iter().product::<usize>());
        let end = end * layout.format.bytes();
        // A plain copy is much quicker in a build that is not optimised.
        let starts_first = layout.before == 0 && layout.start == 0 && layout.format.per_byte() == 1;
        if starts_first && layout.strides == dense(layout.format, &layout.lengths).strides {
            let untouched = buffer[end..]
                .iter()
                .all(|&byte| byte == crate::windows::strided::GUARD);
            anyhow::ensure!(untouched, "bytes after {layout:?} were written");
            return Ok(buffer[..end].to_vec());
        }
        let elements = layout.elements(&buffer);
        layout.expect(self.client, self.handle.clone(), &elements)?;
        Ok(elements)
    }

    pub fn values(&self) -> Result<Vec<f32>> {
        Ok(decode(&self.read()?, self.layout.format))
    }

    pub fn expect(&self, bytes: &[u8]) -> Result<()> {
        ensure_same(&self.read()?, bytes, self.layout.format)
            .with_context(|| format!("in {:?}", self.layout))
    }

    pub fn expect_values(&self, values: &[f32]) -> Result<()> {
        let found = self.values()?;
        ensure_same(
            bytemuck::cast_slice(&found),
            bytemuck::cast_slice(values),
            Format::F32,
        )
        .with_context(|| format!("in {:?}", self.layout))
    }
}

pub(super) struct Pair<'a> {
    pub codes: Tensor<'a>,
    pub scales: Tensor<'a>,
    pub tensor: QuantizedTensor,
}

impl<'a> Pair<'a> {
    /// Allocates a quantised tensor of `lengths`. Each of its parts uses `layout`.
    pub fn new(
        client: &'a Client,
        lengths: &[usize],
        scheme: Scheme,
        mut layout: impl FnMut(Format, &[usize]) -> Strided,
    ) -> Result<Self> {
        let scales = layout(
            scheme.scale_format(),
            &scheme.block().scale_lengths(lengths),
        );
        let codes = Tensor::new(client, layout(scheme.format(), lengths), &[])?;
        Self::of(codes, Tensor::new(client, scales, &[])?, scheme)
    }

    pub fn of(codes: Tensor<'a>, scales: Tensor<'a>, scheme: Scheme) -> Result<Self> {
        let tensor = QuantizedTensor::new(&codes.view, &scales.view, scheme)?;
        Ok(Pair {
            codes,
            scales,
            tensor,
        })
    }

    /// Fails unless it holds `values` as the reference quantises them.
    pub fn expect(&self, values: &[f32]) -> Result<()> {
        let scheme = self.tensor.scheme();
        let (codes, scales) = reference::quantize(values, &self.codes.layout.lengths, scheme);
        self.scales.expect_values(&scales).context("scales")?;
        self.codes.expect(&codes).context("codes")
    }
}
