//! Cuts each task into jobs, and runs one on the device.

use anyhow::{Context, Result, ensure};
use cubecl::{bytes::Bytes, client::Client, server::Handle};
use wavetile::{
    Format, TensorView,
    quant::{self, Scheme},
};
use wavetile_kernels::{
    Amax, Outputs, Scaled, Supplied, amax, quantize, quantize_with, reencode_fnuz,
};
use wavetile_suite::reference::decode;

use super::{
    loss::Loss,
    plan::{Action, Task},
};
use crate::checkpoint::{BLOCK_ELEMENTS, Block, Output, scale_name, stream, upload};

pub struct Job<'a> {
    /// Which of the tasks it belongs to.
    pub number: usize,
    task: &'a Task<'a>,
    block: Block,
    /// The scale of a group that is larger than the block.
    scale: Option<f32>,
}

impl Job<'_> {
    /// The block of a copy counts bytes.
    fn size(&self) -> usize {
        match self.task.action {
            Action::Copy => 1,
            Action::Quantize(from) | Action::Reencode(from) | Action::Double(from) => from.bytes(),
        }
    }

    pub fn bytes(&self) -> usize {
        self.block.elements() * self.size()
    }

    fn read(&self) -> Result<Vec<u8>> {
        self.task.tensor.read(&self.block, self.size())
    }
}

pub struct Worker {
    pub client: Client,
    pub output: Output,
    pub scheme: Scheme,
}

/// A dense tensor on the device.
struct Buffer {
    handle: Handle,
    view: TensorView,
}

impl Worker {
    fn upload(&self, bytes: Vec<u8>, format: Format, lengths: &[usize]) -> Result<Buffer> {
        let handle = upload(&self.client, bytes);
        Ok(Buffer {
            view: TensorView::dense(&handle, format, lengths)?,
            handle,
        })
    }

    fn empty(&self, format: Format, lengths: &[usize]) -> Result<Buffer> {
        let handle = self
            .client
            .empty(lengths.iter().product::<usize>() * format.bytes());
        Ok(Buffer {
            view: TensorView::dense(&handle, format, lengths)?,
            handle,
        })
    }

    fn read(&self, buffer: Buffer) -> Result<Bytes> {
        Ok(self.client.read_one(buffer.handle)?)
    }

    /// The jobs of all tasks. Scales that no one job can find are found and written here.
    pub fn jobs<'a>(&self, tasks: &'a [Task<'a>]) -> Result<Vec<Job<'a>>> {
        let per = self.scheme.block();
        let (mut jobs, mut parts, mut spanning) = (Vec::new(), Vec::new(), Vec::new());
        for (number, task) in tasks.iter().enumerate() {
            let (shape, bytes) = (&task.tensor.shape, task.tensor.bytes);
            let blocks = match task.action {
                Action::Quantize(_) => Block::cut_per(shape, per),
                Action::Double(from) => Block::cut_flat(bytes / from.bytes(), BLOCK_ELEMENTS),
                Action::Copy | Action::Reencode(_) => Block::cut_flat(bytes, BLOCK_ELEMENTS),
            };
            let spans = matches!(task.action, Action::Quantize(_))
                && match (per, &blocks[..]) {
                    (_, []) => true,
                    (quant::Block::Tensor, blocks) => blocks.len() > 1,
                    (quant::Block::Row, [first, ..]) => first.lengths()[2] < first.stack[2],
                    _ => false,
                };
            let list = if spans { &mut parts } else { &mut jobs };
            let start = list.len();
            list.extend(blocks.into_iter().map(|block| Job {
                number,
                task,
                block,
                scale: None,
            }));
            if spans {
                spanning.push((task, start..list.len()));
            }
        }
        let maxima = stream(&self.client, &parts, Job::bytes, |job| self.amax(job))?;
        for (task, range) in spanning {
            self.share_scales(task, &mut parts[range.clone()], &maxima[range])?;
        }
        jobs.extend(parts);
        Ok(jobs)
    }

    /// As bits, which order as magnitudes do and keep NaN on top.
    fn amax(&self, job: &Job) -> Result<u32> {
        let format = job
            .task
            .tensor
            .format()
            .context("only floats have an amax")?;
        let source = self.upload(job.read()?, format, &[job.block.elements()])?;
        let largest = self.empty(Format::F32, &[1])?;
        amax(
            &self.client,
            &source.view,
            Amax::Reset(&largest.view),
            quant::Block::Tensor,
        )?;
        Ok(u32::from_le_bytes(self.read(largest)?[..].try_into()?))
    }

    /// Writes the scales of a task, and gives each of its jobs the one that it lies within.
    fn share_scales(&self, task: &Task, jobs: &mut [Job], maxima: &[u32]) -> Result<()> {
        let (per, tensor) = (self.scheme.block(), task.tensor);
        let lengths = per.scale_lengths(&tensor.shape);
        if lengths.contains(&0) {
            return Ok(());
        }
        let group = |job: &Job| {
            let Block { stack, ranges } = job.block.of_scales(per);
            ranges[0].start * stack[1] + ranges[1].start
        };
        let mut largest = vec![0_u32; lengths.iter().product()];
        for (job, &amax) in jobs.iter().zip(maxima) {
            largest[group(job)] = largest[group(job)].max(amax);
        }
        // A row that holds only an amax gets the scale of that amax.
        let (count, bytes) = (
            largest.len(),
            largest.into_iter().flat_map(u32::to_le_bytes),
        );
        let rows = self.scheme.with_block(quant::Block::Row)?;
        let (_, scales) = self.quantize(bytes.collect(), Format::F32, &[count, 1], rows)?;
        let values = decode(&scales, Format::F32);
        jobs.iter_mut()
            .for_each(|job| job.scale = Some(values[group(job)]));
        let whole = &Block::cut_flat(count, count)[0];
        self.output
            .write(&scale_name(&tensor.name, per), whole, &scales)
    }

    pub fn run(&self, job: &Job) -> Result<Loss> {
        let (name, block, bytes) = (&job.task.tensor.name, &job.block, job.read()?);
        match job.task.action {
            Action::Copy => self
                .output
                .write(name, block, &bytes)
                .map(|()| Loss::default()),
            Action::Quantize(from) => self.write_quantized(job, bytes, from),
            Action::Reencode(from) | Action::Double(from) => self.write_reencoded(job, bytes, from),
        }
        .with_context(|| format!("{name:?}"))
    }

    /// The codes and the scales.
    fn quantize(
        &self,
        bytes: Vec<u8>,
        from: Format,
        lengths: &[usize],
        scheme: Scheme,
    ) -> Result<(Bytes, Bytes)> {
        let source = self.upload(bytes, from, lengths)?;
        let codes = self.empty(scheme.format(), lengths)?;
        let scales = self.empty(
            scheme.scale_format(),
            &scheme.block().scale_lengths(lengths),
        )?;
        let output = Scaled {
            elements: &codes.view,
            scales: &scales.view,
        };
        quantize(&self.client, &source.view, output, scheme)?;
        Ok((self.read(codes)?, self.read(scales)?))
    }

    fn write_quantized(&self, job: &Job, bytes: Vec<u8>, from: Format) -> Result<Loss> {
        let (name, block, lengths) = (&job.task.tensor.name, &job.block, job.block.lengths());
        let (scheme, per) = (self.scheme, self.scheme.block());
        let (codes, scales) = match job.scale {
            None => {
                let (codes, scales) = self.quantize(bytes.clone(), from, &lengths, scheme)?;
                self.output
                    .write(&scale_name(name, per), &block.of_scales(per), &scales)?;
                (codes, decode(&scales, scheme.scale_format()))
            }
            Some(scale) => {
                let source = self.upload(bytes.clone(), from, &lengths)?;
                let supplied = self.upload(scale.to_le_bytes().into(), Format::F32, &[1])?;
                let codes = self.empty(scheme.format(), &lengths)?;
                let outputs = Outputs {
                    elements: Some(&codes.view),
                    ..Outputs::default()
                };
                let whole = scheme.with_block(quant::Block::Tensor)?;
                quantize_with(
                    &self.client,
                    &source.view,
                    Supplied::Scales(&supplied.view),
                    outputs,
                    whole,
                )?;
                (self.read(codes)?, vec![scale])
            }
        };
        self.output.write(name, block, &codes)?;
        Ok(Loss::of((&bytes, from), &codes, &scales, lengths, scheme))
    }

    /// Codes and their scales may lie in different shards, so each goes with none of the other.
    fn write_reencoded(&self, job: &Job, bytes: Vec<u8>, from: Format) -> Result<Loss> {
        let (count, fnuz) = (job.block.elements(), self.scheme.format());
        let before = Loss::count_not_finite(&bytes, from);
        let buffer = self.upload(bytes, from, &[count])?;
        let none = buffer.view.slice(0, 0..0)?;
        let (codes, scales) = match job.task.action {
            Action::Reencode(_) => (&buffer.view, &none.with_format(Format::F32)?),
            _ => (&none.with_format(fnuz.sibling())?, &buffer.view),
        };
        let output = Scaled {
            elements: &codes.with_format(fnuz)?,
            scales,
        };
        reencode_fnuz(
            &self.client,
            Scaled {
                elements: codes,
                scales,
            },
            output,
        )?;
        let result = self.read(buffer)?;
        ensure!(
            from.fp8_family().is_some() || Loss::count_not_finite(&result, from) == before,
            "a scale is too large to double in {from}; run `wavetile dequantize` first"
        );
        self.output
            .write(&job.task.tensor.name, &job.block, &result)?;
        Ok(Loss::exact(before))
    }
}
