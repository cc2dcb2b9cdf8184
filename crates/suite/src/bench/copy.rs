//! The speed limit of the memory-bound jobs: a plain CubeCL copy, which uses none of wavetile's tiles.

use anyhow::Result;
use cubecl::{calculate_cube_count_elemwise, prelude::*};
use wavetile::{Format::Bf16, TensorView};

use super::{
    noise::Input,
    spot::{ensure_row, sample},
    work::{Set, Work, Workspace},
};

type Chunk = Vector<u32, Const<4>>;
const CHUNK_BYTES: usize = 16;
const THREADS: usize = 256;

/// Each workgroup copies one contiguous range of memory, and neighbouring threads take neighbouring
/// chunks. The buffers hold a whole number of these ranges, so a thread needs only one bounds
/// check.
#[cube(launch_unchecked)]
fn plain_copy(input: &[Chunk], output: &mut [Chunk], #[comptime] chunks: usize) {
    let first = CUBE_POS * (chunks * THREADS) + UNIT_POS as usize;
    if first < output.len() {
        // All the loads come before any store, so that they are in flight together.
        let mut held = Sequence::<Chunk>::new();
        #[unroll]
        for number in 0..chunks {
            held.push(input[first + number * THREADS]);
        }
        #[unroll]
        for number in 0..chunks {
            output[first + number * THREADS] = *held.index(number);
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct PlainCopy {
    workgroups: usize,
    /// The chunks that each thread copies.
    chunks: usize,
}

impl PlainCopy {
    /// Two copies that each read and write about `bytes` in all. Which is faster depends on the chip.
    pub fn both(bytes: usize) -> [Self; 2] {
        [1, 4].map(|chunks| PlainCopy {
            workgroups: (bytes / 2).div_ceil(chunks * THREADS * CHUNK_BYTES),
            chunks,
        })
    }

    /// As a matrix of bf16, with a row for each workgroup.
    fn lengths(&self) -> [usize; 2] {
        let row = self.chunks * THREADS * CHUNK_BYTES / Bf16.bytes();
        [self.workgroups, row]
    }
}

impl Work for PlainCopy {
    fn shape(&self) -> String {
        format!("{} bytes", self.bytes() / 2)
    }

    fn bytes(&self) -> usize {
        2 * self.workgroups * self.chunks * THREADS * CHUNK_BYTES
    }

    fn smaller(&self) -> Option<Box<dyn Work>> {
        None
    }

    fn set(&self, client: &Client, number: usize, _: &mut Workspace) -> Result<Set> {
        let PlainCopy { workgroups, chunks } = *self;
        let input = Input::new(client, Bf16, &self.lengths(), number)?;
        let handles = [input.handle.clone(), client.empty(self.bytes() / 2)];
        let output = TensorView::dense(&handles[1], Bf16, &self.lengths())?;
        let launch = move |client: &Client| {
            let (threads, size) = (workgroups * THREADS, CubeDim::new_1d(THREADS as u32));
            let count = calculate_cube_count_elemwise(client, threads, size);
            // SAFETY: both buffers hold `threads * chunks` chunks, which is a whole number of
            // workgroup ranges. A workgroup accesses only its own range, and only if that range
            // lies within the buffers.
            unsafe {
                let [from, to] =
                    (handles.clone()).map(|it| BufferArg::from_raw_parts(it, threads * chunks));
                plain_copy::launch_unchecked(client, count, size, from, to, chunks);
            }
            Ok(())
        };
        Ok(Set {
            launch: Box::new(launch),
            outputs: vec![output.clone()],
            check: Box::new(move |client| {
                (sample(workgroups, 3).into_iter())
                    .try_for_each(|row| ensure_row(client, &output, row, &input.row(row)))
            }),
        })
    }
}
