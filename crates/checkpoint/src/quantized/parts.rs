//! Reads a quantised weight, or a block of it, in the form that the kernels take.

use anyhow::{Result, ensure};
use cubecl::client::Client;
use safetensors::Dtype;
use wavetile::{
    Format, TensorView,
    quant::{self, QuantizedTensor, Scheme, TensorScale},
};

use super::QuantizedWeight;
use crate::{
    file::{Block, Tensor},
    run::{decode, upload},
};

/// A quantised tensor on the host. Every part is dense and in row-major order.
pub struct Parts {
    pub scheme: Scheme,
    pub lengths: Vec<usize>,
    pub codes: Vec<u8>,
    pub scales: Vec<u8>,
    pub scale_format: Format,
    /// One for each scale, or none at all.
    pub zero_points: Vec<i8>,
    /// One for each matrix, or one for all of them, or none.
    pub tensor_scales: Vec<f32>,
}

impl QuantizedWeight {
    /// Reads the whole weight. `per` is its [`QuantizedWeight::block`].
    pub fn read_all(&self, per: quant::Block) -> Result<Parts> {
        let (all, scales) = (Block::all(&self.shape), &self.scales);
        let zero_points = match &self.zero_points {
            Some(points) => {
                self.read_zero_points(points, &Block::all(&scales.grouping.counts()))?
            }
            None => Vec::new(),
        };
        Ok(Parts {
            scheme: self.scheme(per)?,
            lengths: match self.shape.is_empty() {
                true => vec![1],
                false => self.shape.clone(),
            },
            codes: self.read_codes(&all)?,
            scales: scales.tensor.read_all()?,
            scale_format: scales.format,
            zero_points: zero_points.into_iter().map(u8::cast_signed).collect(),
            tensor_scales: self.read_tensor_scales(&all)?,
        })
    }

    /// One block of its elements, with a scale for each [`QuantizedWeight::kernel_block`].
    pub fn read(&self, block: &Block) -> Result<Parts> {
        let (per, scales) = (self.kernel_block(), &self.scales);
        let zero_points = match &self.zero_points {
            Some(points) => {
                (scales.grouping).gather(block, per, |it| self.read_zero_points(points, it))?
            }
            None => Vec::new(),
        };
        let read_scales = |block: &Block| scales.tensor.read(block, scales.format.bits());
        Ok(Parts {
            scheme: self.scheme(per)?,
            lengths: block.lengths().to_vec(),
            codes: self.read_codes(block)?,
            scales: scales.grouping.gather(block, per, read_scales)?,
            scale_format: scales.format,
            zero_points: zero_points.into_iter().map(u8::cast_signed).collect(),
            tensor_scales: self.read_tensor_scales(block)?,
        })
    }

    fn read_codes(&self, block: &Block) -> Result<Vec<u8>> {
        let bits = self.format.bits();
        if self.codes.dtype != Dtype::I32 {
            return self.codes.read(block, bits);
        }
        let mut padded = block.clone();
        padded.stack[2] = block.stack[2].next_multiple_of(32 / bits);
        // A word holds each integer plus half the range. Flipping the top bit subtracts that
        // offset.
        let top_bits = if bits == 4 { 0x88 } else { 0x80 };
        let mut codes = self.codes.read(&padded, bits)?;
        codes.iter_mut().for_each(|byte| *byte ^= top_bits);
        Ok(codes)
    }

    /// The zero points of a `block` of the scales, each as a signed byte.
    fn read_zero_points(&self, points: &Tensor, block: &Block) -> Result<Vec<u8>> {
        let bits = self.format.bits();
        let (per_word, half) = (32 / bits, 1 << (bits - 1));
        if points.dtype == Dtype::I8 {
            let bytes = points.read(block, 8)?;
            ensure!(
                (bytes.iter()).all(|it| (-half..half).contains(&i32::from(it.cast_signed()))),
                "{:?} has a zero point that does not fit in {bits} bits",
                points.name
            );
            return Ok(bytes);
        }
        // A word holds the zero points of consecutive rows, each plus half the range.
        let (rows, mut packed) = (block.ranges[1].clone(), block.clone());
        packed.stack[1] = block.stack[1].div_ceil(per_word);
        packed.ranges[1] = rows.start / per_word..rows.end.div_ceil(per_word);
        let (words, [matrices, height, width]) = (points.read(&packed, 32)?, packed.lengths());
        let mut bytes = Vec::with_capacity(block.elements());
        for matrix in 0..matrices {
            for row in rows.clone() {
                let line = matrix * height + row / per_word - packed.ranges[1].start;
                let field = |&word: &[u8; 4]| {
                    let word = i32::from_le_bytes(word) >> (row % per_word * bits);
                    ((word & (2 * half - 1)) - half) as u8
                };
                let words = &words.as_chunks().0[line * width..][..width];
                bytes.extend(words.iter().map(field));
            }
        }
        Ok(bytes)
    }

    fn read_tensor_scales(&self, block: &Block) -> Result<Vec<f32>> {
        let Some((tensor, _)) = &self.tensor_scale else {
            return Ok(Vec::new());
        };
        let all = decode(&tensor.read_all()?, Format::F32);
        Ok(match all.len() {
            1 => all,
            _ => all[block.ranges[0].clone()].to_vec(),
        })
    }
}

impl Parts {
    /// What the codes of each block are multiplied by, with the tensor scale applied.
    pub fn factors(&self) -> Vec<f32> {
        let mut factors = decode(&self.scales, self.scale_format);
        let each = factors.len() / self.tensor_scales.len().max(1);
        for (factors, scale) in factors.chunks_mut(each.max(1)).zip(&self.tensor_scales) {
            match self.scheme == Scheme::NVFP4_MODELOPT {
                true => factors.iter_mut().for_each(|it| *it *= scale),
                false => factors.iter_mut().for_each(|it| *it /= scale),
            }
        }
        factors
    }

    /// Copies every part to the device.
    pub fn upload(self, client: &Client) -> Result<QuantizedTensor> {
        let (scheme, lengths) = (self.scheme, &self.lengths);
        let view = |bytes, format, lengths: &[usize]| {
            TensorView::dense(&upload(client, bytes), format, lengths)
        };
        let counts = scheme.block().scale_lengths(lengths);
        let codes = view(self.codes, scheme.format(), lengths)?;
        let scales = view(self.scales, self.scale_format, &counts)?;
        let tensor_scale = scheme.has_tensor_scale().then(|| {
            let shape = match self.tensor_scales.len() {
                1 => vec![1],
                _ => [&lengths[..lengths.len() - 2], &[1, 1]].concat(),
            };
            let scale = TensorView::from_slice(client, &self.tensor_scales, &shape);
            scale.map(|view| TensorScale::of(scheme, view))
        });
        let zero_points = scheme.has_zero_points().then(|| {
            let bits = scheme.format().bits();
            let field = |(at, &point): (usize, &i8)| {
                (point.cast_unsigned() & (u8::MAX >> (8 - bits))) << (at * bits)
            };
            let bytes = self.zero_points.chunks(8 / bits);
            let bytes = bytes.map(|points| points.iter().enumerate().map(field).sum());
            view(bytes.collect(), scheme.format(), &counts)
        });
        let (zero_points, tensor_scale) = (zero_points.transpose()?, tensor_scale.transpose()?);
        Ok(QuantizedTensor::from_parts(
            &codes,
            &scales,
            zero_points.as_ref(),
            tensor_scale.as_ref(),
            scheme,
        )?)
    }
}
