//! Runs one job on the device.

use anyhow::{Context, Result, ensure};
use cubecl::{bytes::Bytes, client::Client, server::Handle};
use wavetile::{
    Format, Overflow, TensorView,
    quant::{self, QuantizedTensor, Scheme},
};
use wavetile_kernels::{
    Amax, Extras, amax, convert, dequantize, quantize, quantize_with, reencode_fnuz,
};

use super::{
    Loss,
    jobs::{Job, source_format},
    upload,
    values::{decode, overflow_limit},
};
use crate::{
    file::{Block, Entry, Output},
    plan::{Action, Task},
    scales::Scales,
    weights::stored_tensor,
};

/// A block's amax over its scale may pass the bound by a rounding, which is no saturation.
const ROUNDING: f64 = 1.0 + 4.0 * f32::EPSILON as f64;

pub struct Worker<'a> {
    pub client: &'a Client,
}

/// A dense tensor on the device.
struct Buffer {
    handle: Handle,
    view: TensorView,
}

impl Buffer {
    fn new(handle: Handle, format: Format, lengths: &[usize]) -> Result<Buffer> {
        Ok(Buffer {
            view: TensorView::dense(&handle, format, lengths)?,
            handle,
        })
    }
}

/// The scheme of a task that quantises, and its tensor of scales.
fn quantization(task: &Task) -> Result<(Scheme, &Entry)> {
    match &task.action {
        Action::Quantize { scheme, scales, .. } => Ok((*scheme, scales)),
        _ => anyhow::bail!("{:?} is not being quantised", task.tensor.name),
    }
}

/// The place among all of a tensor's scales of each one in `block`, which is a block of scales.
fn places(Block { stack, ranges }: &Block) -> impl Iterator<Item = usize> {
    let lines = (ranges[0].clone())
        .flat_map(move |matrix| ranges[1].clone().map(move |row| matrix * stack[1] + row));
    lines.flat_map(move |line| {
        ranges[2]
            .clone()
            .map(move |column| line * stack[2] + column)
    })
}

impl Worker<'_> {
    fn upload(&self, bytes: Vec<u8>, format: Format, lengths: &[usize]) -> Result<Buffer> {
        Buffer::new(upload(self.client, bytes), format, lengths)
    }

    fn empty(&self, format: Format, lengths: &[usize]) -> Result<Buffer> {
        let bytes = lengths.iter().product::<usize>() * format.bytes();
        Buffer::new(self.client.empty(bytes), format, lengths)
    }

    fn read(&self, buffer: Buffer) -> Result<Bytes> {
        Ok(self.client.read_one(buffer.handle)?)
    }

    /// That of each group in the job, as bits, which order as magnitudes do and keep NaN on top.
    pub fn amax(&self, job: &Job) -> Result<Vec<u32>> {
        let (per, lengths) = (quantization(job.task)?.0.block(), job.block.lengths());
        let from = source_format(job.task).context("only floats have an amax")?;
        let source = self.upload(job.read()?, from, &lengths)?;
        let largest = self.empty(Format::F32, &per.scale_lengths(&lengths))?;
        amax(self.client, &source.view, Amax::Reset(&largest.view), per)?;
        let bytes = self.read(largest)?;
        Ok(bytes
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(u32::from_le_bytes)
            .collect())
    }

    /// Writes the scales of a task from the `maxima` of its jobs, and gives each job its own.
    pub fn share_scales(
        &self,
        (task, output): (&Task, &Output),
        jobs: &mut [Job],
        maxima: &[Vec<u32>],
    ) -> Result<()> {
        let (scheme, entry) = quantization(task)?;
        let mut largest = vec![0_u32; entry.shape.iter().product()];
        for (job, maxima) in jobs.iter().zip(maxima) {
            for (place, &amax) in places(&job.block.of_scales(scheme.block())).zip(maxima) {
                largest[place] = largest[place].max(amax);
            }
        }
        // A row that holds only an amax gets the scale of that amax.
        let (count, rows) = (largest.len(), scheme.with_block(quant::Block::Row)?);
        let bytes = largest.into_iter().flat_map(u32::to_le_bytes).collect();
        let (_, scales) = self.quantize(&self.upload(bytes, Format::F32, &[count, 1])?, rows)?;
        let values = decode(&scales, scheme.scale_format());
        for job in jobs {
            let own = job.block.of_scales(scheme.block());
            job.scales = Some(places(&own).map(|place| values[place]).collect());
        }
        output.write(&entry.name, &Block::whole(count), &scales)
    }

    pub fn run(&self, job: &Job) -> Result<Loss> {
        let (name, bytes) = (&job.task.tensor.name, job.read()?);
        match job.task.action {
            Action::Copy => (job.output.write(name, &job.block, &bytes)).map(|()| Loss::default()),
            Action::Convert {
                from,
                to,
                transpose,
                overflow,
            } => self.write_converted(job, bytes, [from, to], transpose, overflow),
            Action::Quantize { from, .. } => self.write_quantized(job, bytes, from),
            Action::Dequantize {
                from,
                to,
                ref scales,
            } => self.write_dequantized(job, bytes, [from, to], scales),
            Action::Reencode { from } | Action::Double { from } => {
                self.write_reencoded(job, bytes, from)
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
        if from == to || to == Format::F32 {
            return Ok(Loss::exact((&bytes, from)));
        }
        if transpose {
            // The device puts the elements in the source's order faster than the host could.
            result = converted(&source.view, block)?;
        }
        let (all, limit) = (0..block.elements(), overflow_limit(to));
        let mut loss = Loss::of((&bytes, from), (&result, to), all, 1.0, limit);
        loss.is_clamped =
            loss.not_finite > 0 && Loss::exact((&result, to)).not_finite < loss.not_finite;
        Ok(loss)
    }

    /// The codes and the scales.
    fn quantize(&self, source: &Buffer, scheme: Scheme) -> Result<(Bytes, Bytes)> {
        let lengths: Vec<_> = source.view.descriptor().lengths().collect();
        let codes = self.empty(scheme.format(), &lengths)?;
        let scales = self.empty(
            scheme.scale_format(),
            &scheme.block().scale_lengths(&lengths),
        )?;
        let output = QuantizedTensor::new(&codes.view, &scales.view, scheme)?;
        quantize(self.client, &source.view, &output)?;
        Ok((self.read(codes)?, self.read(scales)?))
    }

    fn write_quantized(&self, job: &Job, bytes: Vec<u8>, from: Format) -> Result<Loss> {
        let (Job { output, block, .. }, (scheme, entry)) = (job, quantization(job.task)?);
        let (lengths, per, to) = (block.lengths(), scheme.block(), scheme.format());
        let source = self.upload(bytes.clone(), from, &lengths)?;
        let (codes, scales) = match &job.scales {
            None => {
                let (codes, scales) = self.quantize(&source, scheme)?;
                output.write(&entry.name, &block.of_scales(per), &scales)?;
                (codes, decode(&scales, scheme.scale_format()))
            }
            Some(scales) => {
                let stored = scales.iter().flat_map(|it| it.to_le_bytes()).collect();
                let supplied = self.upload(stored, Format::F32, &per.scale_lengths(&lengths))?;
                let codes = self.empty(to, &lengths)?;
                let output = QuantizedTensor::new(&codes.view, &supplied.view, scheme)?;
                quantize_with(self.client, &source.view, &output, Extras::default())?;
                (self.read(codes)?, scales.clone())
            }
        };
        drop(source);
        output.write(&job.task.tensor.name, block, &codes)?;
        let bound = f64::from(scheme.bound()) * ROUNDING;
        Ok(Loss::over_groups(
            lengths,
            (per, &scales),
            |range, scale| {
                Loss::of(
                    (&bytes, from),
                    (&codes, to),
                    range,
                    scale,
                    bound * f64::from(scale),
                )
            },
        ))
    }

    fn write_dequantized(
        &self,
        job: &Job,
        codes: Vec<u8>,
        [from, to]: [Format; 2],
        scales: &Scales,
    ) -> Result<Loss> {
        let (lengths, per) = (job.block.lengths(), scales.grouping.kernel_block());
        let stored = scales.grouping.read(&scales.tensor, &job.block)?;
        let (values, limit) = (decode(&stored, scales.format), overflow_limit(to));
        let overflows = |code: f32, scale: f32| {
            let product = f64::from(code) * f64::from(scale);
            product.is_finite() && product.abs() > limit
        };
        let mut loss = Loss::default();
        if values.iter().any(|&scale| overflows(from.largest(), scale)) {
            loss = Loss::over_groups(lengths, (per, &values), |range, scale| {
                let mut loss = Loss::default();
                let codes = decode(&codes[range], from).into_iter();
                loss.overflowed = codes.filter(|&code| overflows(code, scale)).count();
                loss
            });
        }
        let codes = self.upload(codes, from, &lengths)?;
        let scales = self.upload(stored, scales.format, &per.scale_lengths(&lengths))?;
        let result = self.empty(to, &lengths)?;
        let source = stored_tensor(&codes.view, &scales.view, per)?;
        dequantize(self.client, &source, &result.view)?;
        job.output
            .write(&job.task.tensor.name, &job.block, &self.read(result)?)?;
        Ok(loss)
    }

    /// Codes and their scales may lie in different shards, so each goes with a stand-in for the other.
    fn write_reencoded(&self, job: &Job, bytes: Vec<u8>, from: Format) -> Result<Loss> {
        let (before, is_codes) = (Loss::exact((&bytes, from)), from.fp8_family().is_some());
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
        let [source, output] = [codes, fnuz].map(|codes| stored_tensor(&codes, &scales, block));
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
