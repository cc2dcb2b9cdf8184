//! Runs one job on the device.

use anyhow::{Context, Result, ensure};
use cubecl::{bytes::Bytes, client::Client, server::Handle};
use wavetile::{
    Format, Overflow, TensorView,
    quant::{self, QuantizedTensor, Scheme, TensorScale},
};
use wavetile_kernels::{
    Extras, convert, dequantize, quantize, quantize_blocks, quantize_with, reencode_fnuz,
};

use super::{
    Loss,
    jobs::Job,
    upload,
    values::{decode, overflow_limit, unpacked},
};
use crate::{
    file::Block,
    plan::{Action, Entries, Task},
    quantized::{Parts, QuantizedWeight},
};

/// A block's amax divided by its scale may exceed the bound by a rounding error. That does not
/// count as saturation.
const ROUNDING: f64 = 1.0 + 4.0 * f32::EPSILON as f64;

pub struct Worker<'a> {
    pub client: &'a Client,
}

/// A dense tensor on the device.
pub struct Buffer {
    handle: Handle,
    pub view: TensorView,
}

impl Buffer {
    fn new(handle: Handle, format: Format, lengths: &[usize]) -> Result<Buffer> {
        Ok(Buffer {
            view: TensorView::dense(&handle, format, lengths)?,
            handle,
        })
    }
}

/// The scheme of a task that quantises, and the tensors that it writes.
pub fn quantization(task: &Task) -> Result<(Scheme, &Entries)> {
    match &task.action {
        Action::Quantize {
            scheme, entries, ..
        } => Ok((*scheme, entries)),
        _ => anyhow::bail!("{:?} is not being quantised", task.tensor.name),
    }
}

/// Counts the finite values of a stack of matrices that are too large for `to`.
fn overflow_of(parts: &Parts, lengths: [usize; 3], to: Format) -> Loss {
    let (from, factors, limit) = (parts.scheme.format(), parts.factors(), overflow_limit(to));
    let overflows = |code: f32, factor: f32| {
        let product = f64::from(code) * f64::from(factor);
        product.is_finite() && product.abs() > limit
    };
    let largest = match from {
        // No integer is further than this from its zero point.
        Format::I4 | Format::I8 => 255.0,
        _ => from.largest(),
    };
    if !factors.iter().any(|&factor| overflows(largest, factor)) {
        return Loss::default();
    }
    let codes = unpacked(&parts.codes, from);
    Loss::over_groups(lengths, parts.scheme.block(), |range, group| {
        let zero = parts.zero_points.get(group).copied().map_or(0.0, f32::from);
        let codes = decode(&codes[range], from).into_iter();
        let mut loss = Loss::default();
        loss.overflowed = codes
            .filter(|code| overflows(code - zero, factors[group]))
            .count();
        loss
    })
}

impl Worker<'_> {
    pub fn upload(&self, bytes: Vec<u8>, format: Format, lengths: &[usize]) -> Result<Buffer> {
        Buffer::new(upload(self.client, bytes), format, lengths)
    }

    pub fn empty(&self, format: Format, lengths: &[usize]) -> Result<Buffer> {
        let bytes = format.bytes_for(lengths.iter().product());
        Buffer::new(self.client.empty(bytes), format, lengths)
    }

    pub fn read(&self, buffer: Buffer) -> Result<Bytes> {
        Ok(self.client.read_one(buffer.handle)?)
    }

    pub fn run(&self, job: &Job) -> Result<Loss> {
        let name = &job.task.tensor.name;
        match job.task.action {
            Action::Copy => {
                (job.output.write(name, &job.block, &job.read()?)).map(|()| Loss::default())
            }
            Action::Convert {
                from,
                to,
                transpose,
                overflow,
            } => self.write_converted(job, job.read()?, [from, to], transpose, overflow),
            Action::Quantize { from, .. } => self.write_quantized(job, job.read()?, from),
            Action::Dequantize { to, ref weight } => self.write_dequantized(job, weight, to),
            Action::Reencode { from } | Action::Double { from } => {
                self.write_reencoded(job, job.read()?, from)
            }
        }
        .with_context(|| format!("{name:?}"))
    }

    fn write_converted(
        &self,
        Job {
            task,
            output,
            block,
            ..
        }: &Job,
        bytes: Vec<u8>,
        [from, to]: [Format; 2],
        transpose: bool,
        overflow: Overflow,
    ) -> Result<Loss> {
        let source = self.upload(bytes.clone(), from, &block.lengths())?;
        let converted = |view: &TensorView, place: &Block| {
            let result = self.empty(to, &place.lengths())?;
            convert(self.client, view, &result.view, overflow)?;
            self.read(result)
        };
        let (view, place) = match transpose {
            true => (source.view.transpose()?, block.transposed()),
            false => (source.view.clone(), block.clone()),
        };
        let mut result = converted(&view, &place)?;
        output.write(&task.tensor.name, &place, &result)?;
        let bytes = unpacked(&bytes, from);
        if from == to || to == Format::F32 {
            return Ok(Loss::exact((&bytes, from)));
        }
        if transpose {
            // The device puts the elements in the source's order faster than the host could.
            result = converted(&source.view, block)?;
        }
        let (all, limit, result) = (
            0..block.elements(),
            overflow_limit(to),
            unpacked(&result, to),
        );
        let mut loss = Loss::of((&bytes, from), (&result, to), all, 1.0, limit);
        if loss.not_finite > 0 {
            for (old, new) in decode(&bytes, from).into_iter().zip(decode(&result, to)) {
                loss.lost_nans += usize::from(old.is_nan() && new.is_finite());
                loss.lost_infinities += usize::from(old.is_infinite() && new.is_finite());
            }
        }
        Ok(loss)
    }

    /// Computes the codes and their scales. `tensor_scales` holds one value if the scheme needs it.
    pub fn quantize(
        &self,
        source: &Buffer,
        scheme: Scheme,
        tensor_scales: &[f32],
    ) -> Result<Parts> {
        let lengths: Vec<_> = source.view.descriptor().lengths().collect();
        let codes = self.empty(scheme.format(), &lengths)?;
        let scale_format = scheme.scale_format();
        let scales = self.empty(scale_format, &scheme.block().scale_lengths(&lengths))?;
        if scheme.has_tensor_scale() {
            let scale = TensorView::from_slice(self.client, tensor_scales, &[1])?;
            let scale = TensorScale::of(scheme, scale);
            let output =
                QuantizedTensor::with_tensor_scale(&codes.view, &scales.view, scale, scheme)?;
            quantize_blocks(self.client, &source.view, &output)?;
        } else {
            let output = QuantizedTensor::new(&codes.view, &scales.view, scheme)?;
            quantize(self.client, &source.view, &output)?;
        }
        Ok(Parts {
            scheme,
            lengths,
            codes: self.read(codes)?.to_vec(),
            scales: self.read(scales)?.to_vec(),
            scale_format,
            zero_points: Vec::new(),
            tensor_scales: tensor_scales.to_vec(),
        })
    }

    fn write_quantized(&self, job: &Job, bytes: Vec<u8>, from: Format) -> Result<Loss> {
        let (Job { output, block, .. }, (scheme, entries)) = (job, quantization(job.task)?);
        let (lengths, per, to) = (block.lengths(), scheme.block(), scheme.format());
        let source = self.upload(bytes.clone(), from, &lengths)?;
        let (codes, scales) = match &job.scales {
            Some(scales) if !scheme.has_tensor_scale() => {
                let stored = scales.iter().flat_map(|it| it.to_le_bytes()).collect();
                let supplied = self.upload(stored, Format::F32, &per.scale_lengths(&lengths))?;
                let codes = self.empty(to, &lengths)?;
                let output = QuantizedTensor::new(&codes.view, &supplied.view, scheme)?;
                quantize_with(self.client, &source.view, &output, Extras::default())?;
                (self.read(codes)?.to_vec(), scales.clone())
            }
            shared => {
                let parts =
                    self.quantize(&source, scheme, shared.as_deref().unwrap_or_default())?;
                output.write(&entries.scales.name, &block.of_scales(per), &parts.scales)?;
                let factors = parts.factors();
                (parts.codes, factors)
            }
        };
        drop(source);
        output.write(&entries.codes.name, block, &codes)?;
        let (codes, bound) = (unpacked(&codes, to), f64::from(scheme.bound()) * ROUNDING);
        Ok(Loss::over_groups(lengths, per, |range, group| {
            let scale = scales[group];
            Loss::of(
                (&bytes, from),
                (&codes, to),
                range,
                scale,
                bound * f64::from(scale),
            )
        }))
    }

    fn write_dequantized(&self, job: &Job, weight: &QuantizedWeight, to: Format) -> Result<Loss> {
        let parts = weight.read(&job.block)?;
        let loss = overflow_of(&parts, job.block.lengths(), to);
        let place = match weight.is_transposed {
            true => job.block.transposed(),
            false => job.block.clone(),
        };
        let result = self.empty(to, &place.lengths())?;
        let view = match weight.is_transposed {
            true => result.view.transpose()?,
            false => result.view.clone(),
        };
        dequantize(self.client, &parts.upload(self.client)?, &view)?;
        job.output
            .write(&weight.name, &place, &self.read(result)?)?;
        Ok(loss)
    }

    /// Codes and their scales may lie in different shards, so each is re-encoded with a placeholder
    /// for the other.
    fn write_reencoded(&self, job: &Job, bytes: Vec<u8>, from: Format) -> Result<Loss> {
        let (before, is_codes) = (Loss::exact((&bytes, from)), from.fp8_family().is_some());
        ensure!(
            !(is_codes
                && before.not_finite > 0
                && decode(&bytes, from).iter().any(|it| it.is_infinite())),
            "it holds infinity, which would become NaN, as {} has no infinity; repair the tensor, \
             or --skip it",
            from.sibling()
        );
        let count = job.block.elements();
        let buffer = self.upload(bytes, from, &[count])?;
        let (codes, scales, block) = match is_codes {
            true => {
                let one = TensorView::from_slice(self.client, &[1.0_f32], &[1])?;
                (buffer.view.clone(), one, quant::Block::Tensor)
            }
            // Each scale belongs to a row of no codes.
            false => (
                TensorView::dense(&buffer.handle, Format::E4m3, &[count, 0])?,
                TensorView::dense(&buffer.handle, from, &[count, 1])?,
                quant::Block::Row,
            ),
        };
        let fnuz = codes.with_format(codes.format().sibling())?;
        let [source, output] = [codes, fnuz].map(|codes| {
            QuantizedTensor::new(&codes, &scales, Scheme::usual(codes.format(), block)?)
        });
        reencode_fnuz(self.client, &source?, &output?)?;
        let result = self.read(buffer)?;
        ensure!(
            is_codes || Loss::exact((&result, from)).not_finite == before.not_finite,
            "a scale is too large to double in {from}; run `wavetile dequantize` first"
        );
        job.output
            .write(&job.task.tensor.name, &job.block, &result)?;
        Ok(before)
    }
}
