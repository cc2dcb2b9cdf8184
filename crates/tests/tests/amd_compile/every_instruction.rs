//! One kernel that holds every hardware instruction of its device, for the compile checks.

use cubecl::prelude::*;
use wavetile::{
    Format, Overflow, Target,
    format::convert_words,
    isa::{self, Chunk, MatrixInstruction},
};

const THREADS: usize = 256;

/// Launches the kernel. Its output means nothing: it only keeps each result alive.
pub fn launch(client: &Client) -> Result<(), wavetile::Error> {
    let all = Target::of(client)?
        .arch
        .into_iter()
        .flat_map(MatrixInstruction::all);
    // SAFETY: each buffer holds a chunk for each thread.
    let buffer = || unsafe { BufferArg::from_raw_parts(client.empty(16 * THREADS), THREADS) };
    let (count, size) = (CubeCount::new_single(), CubeDim::new_1d(THREADS as u32));
    every_instruction::launch(client, count, size, buffer(), buffer(), all.collect());
    Ok(())
}

#[cube(launch)]
#[allow(clippy::needless_range_loop, reason = "`#[unroll]` needs a range")]
fn every_instruction(
    input: &[Chunk],
    output: &mut [Chunk],
    #[comptime] matrices: Vec<MatrixInstruction>,
) {
    let mut lds = Shared::<[Chunk]>::new_aligned_slice(THREADS, 16usize);
    isa::start_copy(&mut lds[ABSOLUTE_POS], &input[ABSOLUTE_POS], UNIT_POS % 17);
    isa::commit_copies();
    isa::await_copies(0usize);
    sync_cube();

    let mut state = UNIT_POS;
    #[unroll]
    for form in 0..6usize {
        let row = &lds[state as usize % THREADS];
        state = mix(&isa::load_matrices(
            row,
            comptime!(1usize << (form / 2)),
            comptime!(form % 2 == 1),
        ));
    }
    #[unroll]
    for pair in 0..49usize {
        let (from, to) = (
            comptime!(Format::ALL[pair / 7]),
            comptime!(Format::ALL[pair % 7]),
        );
        state = mix(&convert_words(
            &spread(state, 4usize),
            4usize,
            from,
            to,
            Overflow::Saturate,
        ));
    }
    #[unroll]
    for i in 0..comptime!(matrices.len()) {
        state = multiply(state, comptime!(matrices[i]));
    }
    state = isa::permute_bytes(state, UNIT_POS, comptime!([3, 4, 0, 1]));
    state = isa::max_halves(isa::shift_bytes(state, state * 3, UNIT_POS), state);
    let float = isa::approximate_reciprocal(isa::approximate_exp2(f32::reinterpret(state)));
    output[ABSOLUTE_POS] = Chunk::new(u32::reinterpret(isa::approximate_tanh(float)));
}

#[cube]
fn multiply(state: u32, #[comptime] instruction: MatrixInstruction) -> u32 {
    let a = spread(state, comptime!(instruction.operand_words()[0]));
    let b = spread(state + 1, comptime!(instruction.operand_words()[1]));
    let mut sums = Sequence::new();
    #[unroll]
    for i in 0..comptime!(instruction.accumulators()) {
        sums.push(f32::reinterpret(state + i as u32));
    }
    let sums = isa::matrix_multiply(instruction, &a, &b, &sums);
    let mut words = Sequence::new();
    #[unroll]
    for i in 0..sums.len() {
        words.push(u32::reinterpret(sums[i]));
    }
    mix(&words)
}

#[cube]
fn spread(state: u32, #[comptime] count: usize) -> Sequence<u32> {
    let mut words = Sequence::new();
    #[unroll]
    for i in 0..count {
        words.push(state + i as u32 * 0x0101_0101);
    }
    words
}

#[cube]
fn mix(words: &Sequence<u32>) -> u32 {
    let mut state = UNIT_POS;
    #[unroll]
    for i in 0..words.len() {
        state = state * 3 + words[i];
    }
    state
}
