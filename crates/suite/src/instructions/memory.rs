//! Copies into LDS, and matrix loads from it.

use anyhow::ensure;
use cubecl::prelude::*;
use wavetile::isa::{self, Chunk};

use super::harness::{Path, argument, random_words, results, single, take};
use crate::{Case, Outcome, case::case};

const THREADS: usize = 128;

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(quick an_awaited_copy_has_its_bytes_and_then_zeros),
        case!(quick loaded_matrices_have_the_stated_layout),
    ]
}

fn upload_chunks(client: &Client, words: &[u32]) -> BufferArg {
    argument(&client.create_from_slice(bytemuck::cast_slice(words)), 16)
}

/// Two copy groups are in flight. Another wave reads each group straight after the wait for it.
#[cube(launch)]
fn copy_twice(input: &[Chunk], output: &mut [u32], #[comptime] path: Path) {
    take(path);
    let mut lds = Shared::<[Chunk]>::new_aligned_slice(2 * THREADS, 16usize);
    #[unroll]
    for group in 0..2usize {
        let chunk = group * THREADS + ABSOLUTE_POS;
        lds[chunk] = Chunk::new(0xffff_ffffu32);
        isa::start_copy(&mut lds[chunk], &input[chunk], chunk as u32 % 17);
        isa::commit_copies();
    }
    #[unroll]
    for group in 0..2usize {
        isa::await_copies(comptime!(1 - group));
        sync_cube();
        let chunk = group * THREADS + THREADS - 1 - ABSOLUTE_POS;
        let copied = lds[chunk];
        #[unroll]
        for word in 0..4usize {
            output[4 * chunk + word] = copied.extract(word);
        }
    }
}

fn an_awaited_copy_has_its_bytes_and_then_zeros(client: &Client) -> anyhow::Result<Outcome> {
    let input = random_words(8 * THREADS);
    for path in Path::BOTH {
        let found: Vec<[u8; 16]> = results(client, input.len(), |output| {
            let size = CubeDim::new_1d(THREADS as u32);
            copy_twice::launch(
                client,
                single(),
                size,
                upload_chunks(client, &input),
                output,
                path,
            );
        })?;
        for (chunk, (source, found)) in input.chunks(4).zip(found).enumerate() {
            let mut expected: Vec<u8> = bytemuck::cast_slice(source).into();
            expected[chunk % 17..].fill(0);
            ensure!(
                found[..] == expected,
                "{path:?}: chunk {chunk} is {found:02x?}, not {expected:02x?}"
            );
        }
    }
    Ok(Outcome::Passed)
}

/// Thread `t` passes row `5 * t % THREADS`, so that a matrix's rows are scattered.
#[cube(launch)]
fn load(
    input: &[Chunk],
    output: &mut [u32],
    #[comptime] count: usize,
    #[comptime] transposed: bool,
    #[comptime] path: Path,
) {
    take(path);
    let mut lds = Shared::<[Chunk]>::new_aligned_slice(THREADS, 16usize);
    lds[ABSOLUTE_POS] = input[ABSOLUTE_POS];
    sync_cube();
    let words = isa::load_matrices(&lds[5 * ABSOLUTE_POS % THREADS], count, transposed);
    #[unroll]
    for matrix in 0..count {
        output[ABSOLUTE_POS * count + matrix] = words[matrix];
    }
}

fn loaded_matrices_have_the_stated_layout(client: &Client) -> anyhow::Result<Outcome> {
    let input = random_words(4 * THREADS);
    let rows: &[[u16; 8]] = bytemuck::cast_slice(&input);
    let forms = [1, 2, 4]
        .into_iter()
        .flat_map(|count| [(count, false), (count, true)]);
    for (path, (count, transposed)) in forms.flat_map(|form| Path::BOTH.map(|path| (path, form))) {
        let found: Vec<[u16; 2]> = results(client, count * THREADS, |output| {
            let (size, input) = (
                CubeDim::new_1d(THREADS as u32),
                upload_chunks(client, &input),
            );
            load::launch(
                client,
                single(),
                size,
                input,
                output,
                count,
                transposed,
                path,
            );
        })?;
        for (index, found) in found.into_iter().enumerate() {
            let (thread, matrix) = (index / count, index % count);
            let lane = thread % 32;
            let at = |row: usize, column: usize| {
                rows[5 * (thread - lane + 8 * matrix + row) % THREADS][column]
            };
            let expected = [0, 1].map(|half| match transposed {
                false => at(lane / 4, lane % 4 * 2 + half),
                true => at(lane % 4 * 2 + half, lane / 4),
            });
            ensure!(
                found == expected,
                "{path:?}, transposed {transposed}: thread {thread} got {found:04x?} of matrix \
                 {matrix} of {count}, not {expected:04x?}"
            );
        }
    }
    Ok(Outcome::Passed)
}
