//! Cuts each task into jobs of a bounded size.

use std::ops::Range;

use anyhow::Result;
use wavetile::Format;

use super::streaming::BLOCK_BYTES;
use crate::{
    file::{Block, Output},
    plan::{Action, Task},
};

/// A block's rows become the contiguous runs that are written. Writes are serialised and reads are
/// not, so the blocks are shaped for long writes and short reads.
const TRANSPOSED_ROWS: usize = 16384;

/// One block of one tensor.
pub struct Job<'a> {
    /// Which of the tasks it belongs to.
    pub number: usize,
    pub task: &'a Task,
    pub output: &'a Output,
    /// For a copy, the block counts bytes and not elements.
    pub block: Block,
    /// The scales of groups that are larger than the block. For NVFP4, that is the tensor scale.
    pub scales: Option<Vec<f32>>,
}

/// The format of the elements that are read, unless bytes are copied.
pub fn source_format(task: &Task) -> Option<Format> {
    match task.action {
        Action::Copy => None,
        Action::Convert { from, .. }
        | Action::Quantize { from, .. }
        | Action::Reencode { from }
        | Action::Double { from } => Some(from),
        Action::Dequantize { ref weight, .. } => Some(weight.format),
    }
}

fn element_bits(task: &Task) -> usize {
    source_format(task).map_or(8, Format::bits)
}

impl Job<'_> {
    pub fn bytes(&self) -> u64 {
        (self.block.elements() * element_bits(self.task) / 8) as u64
    }

    pub fn read(&self) -> Result<Vec<u8>> {
        self.task.tensor.read(&self.block, element_bits(self.task))
    }
}

#[derive(Default)]
pub struct Jobs<'a> {
    /// The jobs that depend on no other job.
    pub whole: Vec<Job<'a>>,
    /// The jobs that share scales with other jobs. Their input is read twice.
    pub parts: Vec<Job<'a>>,
    /// The number of each task that has such jobs, and its range in `parts`.
    pub spanning: Vec<(usize, Range<usize>)>,
}

impl<'a> Jobs<'a> {
    pub fn cut(tasks: &[(&'a Task, &'a Output)]) -> Self {
        let mut jobs = Jobs::default();
        for (number, &(task, output)) in tasks.iter().enumerate() {
            let (blocks, spans) = blocks(task);
            let list = if spans {
                &mut jobs.parts
            } else {
                &mut jobs.whole
            };
            let start = list.len();
            list.extend(blocks.into_iter().map(|block| Job {
                number,
                task,
                output,
                block,
                scales: None,
            }));
            if spans {
                jobs.spanning.push((number, start..list.len()));
            }
        }
        jobs
    }
}

/// The blocks of a task, and whether any of its scales depends on more than one block.
fn blocks(task: &Task) -> (Vec<Block>, bool) {
    // Narrow elements count as 16 bits, since they usually grow to that.
    let (shape, budget) = (
        &task.tensor.shape,
        8 * BLOCK_BYTES / element_bits(task).max(16),
    );
    // Each row of such a block is a read of its own, so a wider block is faster.
    let transposed = |shape| Block::cut(shape, 2 * budget, TRANSPOSED_ROWS, [256, 256]);
    let blocks = match &task.action {
        Action::Quantize { scheme, .. } => {
            let blocks = Block::cut_per(shape, budget, scheme.block());
            let scales = |block: &Block| block.of_scales(scheme.block()).elements();
            let needed: usize = scheme.block().scale_lengths(shape).into_iter().product();
            let spans = blocks.iter().map(scales).sum::<usize>() != needed;
            return (blocks, spans || scheme.has_tensor_scale());
        }
        Action::Dequantize { weight, .. } if !weight.is_transposed => {
            Block::cut_per(&weight.shape, budget, weight.kernel_block())
        }
        Action::Dequantize { weight, .. } => transposed(&weight.shape),
        Action::Convert {
            transpose: true, ..
        } => transposed(shape),
        _ => Block::cut_flat(8 * task.tensor.bytes / element_bits(task), budget),
    };
    (blocks, false)
}
