//! Strided tensors between guard bytes, addressed on the host by a plain index loop.

use anyhow::{Result, bail};
use cubecl::{client::Client, server::Handle};
use fastrand::Rng;
use wavetile::{Descriptor, Format, Overflow, TensorView};

use crate::reference;

pub(crate) const GUARD: u8 = 0xA5;

#[derive(Clone, Debug)]
pub(crate) struct Strided {
    pub format: Format,
    pub lengths: Vec<usize>,
    pub strides: Vec<usize>,
    /// The descriptor's start, in elements. The elements before it are guards too.
    pub start: usize,
    /// Guard bytes before the view's buffer, and after the last element.
    pub before: usize,
    pub after: usize,
}

impl Strided {
    pub fn new(format: Format, lengths: &[usize], strides: &[usize]) -> Self {
        Strided {
            format,
            lengths: lengths.into(),
            strides: strides.into(),
            start: 0,
            before: 0,
            after: 0,
        }
    }

    /// A layout whose axes are nested in `order`, outermost first, with `padding` elements after each
    /// run of the innermost axis.
    pub fn nested(format: Format, lengths: &[usize], order: &[usize], padding: usize) -> Self {
        let (mut strides, mut stride, mut padding) = (vec![0; lengths.len()], 1, padding);
        for &axis in order.iter().rev() {
            strides[axis] = stride;
            stride = stride * lengths[axis] + std::mem::take(&mut padding);
        }
        Self::new(format, lengths, &strides)
    }

    pub fn guarded(self, before: usize, after: usize) -> Self {
        Strided {
            before,
            after,
            ..self
        }
    }

    pub fn starting_at(self, start: usize) -> Self {
        Strided { start, ..self }
    }

    /// Where each element lies in the [unpacked](reference::unpacked) buffer, in row-major order of
    /// the indices.
    fn places(&self) -> Vec<usize> {
        let size = self.format.bytes();
        self.lengths.iter().zip(&self.strides).fold(
            vec![self.before * self.format.per_byte() + self.start * size],
            |outer, (&length, &stride)| {
                outer
                    .iter()
                    .flat_map(|place| (0..length).map(move |i| place + i * stride * size))
                    .collect()
            },
        )
    }

    /// The whole buffer, with `elements` in their places and guard bytes everywhere else.
    pub fn buffer(&self, elements: &[u8]) -> Vec<u8> {
        let (places, size) = (self.places(), self.format.bytes());
        let byte_after = |last: &usize| (last + size).div_ceil(self.format.per_byte());
        let end = places.iter().max().map_or(self.before, byte_after);
        let mut bytes = reference::unpacked(&vec![GUARD; end + self.after], self.format);
        for (place, element) in places.into_iter().zip(elements.chunks(size)) {
            bytes[place..place + size].copy_from_slice(element);
        }
        reference::packed(&bytes, self.format)
    }

    /// The elements that `buffer` holds.
    pub fn elements(&self, buffer: &[u8]) -> Vec<u8> {
        let buffer = reference::unpacked(buffer, self.format);
        self.places()
            .into_iter()
            .flat_map(|place| &buffer[place..][..self.format.bytes()])
            .copied()
            .collect()
    }

    /// Finite values of both signs, which differ from their neighbours.
    pub fn random(&self, rng: &mut Rng) -> Vec<u8> {
        let count = self.lengths.iter().product();
        if self.format.per_byte() == 2 {
            return (0..count).map(|_| rng.u8(..16)).collect();
        }
        let values: Vec<f32> = (0..count)
            .map(|_| (rng.f32() - 0.5) * 2_f32.powi(rng.i32(-4..9)))
            .collect();
        reference::convert(
            bytemuck::cast_slice(&values),
            Format::F32,
            self.format,
            Overflow::Saturate,
        )
    }

    pub fn upload(&self, client: &Client, elements: &[u8]) -> Result<(Handle, TensorView)> {
        let handle = client.create_from_slice(&self.buffer(elements));
        let descriptor = Descriptor::new(&self.lengths, &self.strides)?.offset_by(self.start)?;
        let view = TensorView::new(
            &handle.clone().offset_start(self.before as u64),
            self.format,
            descriptor,
        )?;
        Ok((handle, view))
    }

    /// Checks every byte of the buffer, the guards too.
    pub fn expect(&self, client: &Client, handle: Handle, elements: &[u8]) -> Result<()> {
        let (found, expected) = (client.read_one(handle)?, self.buffer(elements));
        match found.iter().zip(&expected).position(|(a, b)| a != b) {
            Some(at) => bail!(
                "byte {at} of {self:?} is {:02x}, not {:02x}",
                found[at],
                expected[at]
            ),
            None => Ok(()),
        }
    }
}

/// Converts random values from one layout to another, and checks the result.
pub(crate) fn check_convert(client: &Client, from: &Strided, to: &Strided) -> Result<()> {
    let buffer = from.buffer(&from.random(&mut Rng::with_seed(7)));
    // Read the elements back from the buffer, since several indices of a broadcast source share one
    // value.
    let elements = from.elements(&buffer);
    let ((_, source), (handle, destination)) =
        (from.upload(client, &elements)?, to.upload(client, &[])?);
    wavetile_kernels::convert(client, &source, &destination, Overflow::Saturate)?;
    let expected = reference::convert(&elements, from.format, to.format, Overflow::Saturate);
    to.expect(client, handle, &expected)
        .map_err(|error| error.context(format!("from {from:?}")))
}
