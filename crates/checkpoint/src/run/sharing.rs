//! Computes the scales that several jobs share, in a first pass over those jobs' input.

use std::collections::HashMap;

use anyhow::{Context, Result};
use wavetile::{
    Format,
    quant::{self, TensorScale},
};
use wavetile_kernels::{Amax, amax, amax_to_tensor_scale};

use super::{
    jobs::{Job, Jobs, source_format},
    values::decode,
    worker::{Worker, quantization},
};
use crate::{
    file::{Block, Entry, Output},
    layers::fused_set,
    plan::Task,
};

/// For each scale in a block of scales, its index among all the tensor's scales.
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
    /// The amax of each group in the job, as f32 bits. The bits compare as the magnitudes do, with
    /// NaN greatest. With a tensor scale, the whole job is one group.
    pub fn amax(&self, job: &Job) -> Result<Vec<u32>> {
        let (scheme, lengths) = (quantization(job.task)?.0, job.block.lengths());
        let per = match scheme.has_tensor_scale() {
            true => quant::Block::Tensor,
            false => scheme.block(),
        };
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

    /// Writes the shared scales, and gives each of `jobs.parts` its own, from their `maxima`.
    pub fn share(
        &self,
        tasks: &[(&Task, &Output)],
        Jobs {
            parts, spanning, ..
        }: &mut Jobs,
        maxima: &[Vec<u32>],
    ) -> Result<()> {
        // An inference server fuses some layers into one matrix, which has one tensor scale.
        let set = |number: usize| fused_set(&tasks[number].0.tensor.name).ok_or(number);
        let mut largest = HashMap::new();
        for (job, maxima) in parts.iter().zip(maxima) {
            let amax: &mut u32 = largest.entry(set(job.number)).or_default();
            *amax = maxima.iter().copied().fold(*amax, u32::max);
        }
        for (number, range) in spanning {
            let (task, jobs) = (tasks[*number], &mut parts[range.clone()]);
            match &quantization(task.0)?.1.tensor_scale {
                Some(entry) => {
                    let amax = largest.get(&set(*number)).copied().unwrap_or(0);
                    self.share_tensor_scale(task, entry, jobs, amax)?;
                }
                None => self.share_scales(task, jobs, &maxima[range.clone()])?,
            }
        }
        Ok(())
    }

    fn share_tensor_scale(
        &self,
        (task, output): (&Task, &Output),
        entry: &Entry,
        jobs: &mut [Job],
        amax: u32,
    ) -> Result<()> {
        let buffer = self.upload(amax.to_le_bytes().to_vec(), Format::F32, &[1])?;
        let scale = TensorScale::of(quantization(task)?.0, buffer.view.clone());
        amax_to_tensor_scale(self.client, &scale)?;
        let bytes = self.read(buffer)?;
        for job in jobs {
            job.scales = Some(decode(&bytes, Format::F32));
        }
        output.write(&entry.name, &Block::all(&[1]), &bytes)
    }

    fn share_scales(
        &self,
        (task, output): (&Task, &Output),
        jobs: &mut [Job],
        maxima: &[Vec<u32>],
    ) -> Result<()> {
        let (scheme, entries) = quantization(task)?;
        let mut largest = vec![0_u32; entries.scales.shape.iter().product()];
        for (job, maxima) in jobs.iter().zip(maxima) {
            for (place, &amax) in places(&job.block.of_scales(scheme.block())).zip(maxima) {
                largest[place] = largest[place].max(amax);
            }
        }
        // Quantising a row that holds only an amax gives the scale for that amax.
        let (count, rows) = (largest.len(), scheme.with_block(quant::Block::Row)?);
        let bytes = largest.into_iter().flat_map(u32::to_le_bytes).collect();
        let scales = self
            .quantize(&self.upload(bytes, Format::F32, &[count, 1])?, rows, &[])?
            .scales;
        let values = decode(&scales, scheme.scale_format());
        for job in jobs {
            let own = job.block.of_scales(scheme.block());
            job.scales = Some(places(&own).map(|place| values[place]).collect());
        }
        output.write(&entries.scales.name, &Block::all(&[count]), &scales)
    }
}
