//! Times gathers and scatters of rows in random order, and the RoPE example, beside a copy.

#[path = "../../crates/kernels/examples/rope/kernel.rs"]
mod rope;

use anyhow::Result;
use cubecl::prelude::*;
use wavetile::{
    Distribution,
    Format::{self, Bf16, E4m3, F32},
    Grid, Plan, TensorView, View, launch,
};
use wavetile_suite::bench::routing::shuffled;

use crate::{
    rows::copy,
    timing::{Bench, OURS, Record, SETS},
};

/// The bytes of the rows that a job moves, and those in each row.
const BYTES: usize = 1 << 28;
const ROWS: [usize; 4] = [512, 1040, 4096, 14336];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Move {
    Gather,
    Scatter,
    Add,
}

#[cube(launch, address_type = "dynamic")]
fn move_rows(
    input: &View,
    indices: &View,
    output: &mut View,
    grid: &Grid,
    #[comptime] held: Distribution,
    #[comptime] how: Move,
) {
    let origin = grid.origin();
    if comptime!(how == Move::Gather) {
        let rows = input.indexed(indices).window(held, &origin).load();
        output.window(held, &origin).store(&rows);
    } else {
        let rows = input.window(held, &origin).load();
        let window = output.indexed(indices).window(held, &origin);
        if comptime!(how == Move::Add) {
            window.store_add(&rows);
        } else {
            window.store(&rows);
        }
    }
}

pub fn run(bench: &Bench) -> Result<()> {
    for row in ROWS {
        for how in [Move::Gather, Move::Scatter, Move::Add] {
            time_rows(bench, row, how)?;
        }
    }
    [16384, 3001, 64]
        .into_iter()
        .try_for_each(|tokens| time_rope(bench, tokens))
}

/// A tensor for each input set.
pub fn tensors(bench: &Bench, format: Format, lengths: &[usize]) -> Result<Vec<TensorView>> {
    let handles = bench.random(format, lengths.iter().product())?;
    handles
        .iter()
        .map(|it| Ok(TensorView::dense(it, format, lengths)?))
        .collect()
}

fn beside_a_copy(
    bench: &Bench,
    job: &str,
    bytes: usize,
    launch: impl Fn(usize) -> Result<()>,
) -> Result<()> {
    bench.time(job, OURS, bytes, launch)?;
    bench.record(&Record {
        job: job.into(),
        who: "copy".into(),
        microseconds: copy(bench, bytes)?,
        bytes,
        spec: None,
    })?;
    Ok(bench.client.memory_cleanup()?)
}

fn time_rows(bench: &Bench, row: usize, how: Move) -> Result<()> {
    let job = format!("{how:?} rows of {row} bytes").to_lowercase();
    if !bench.options.wants(&job) {
        return Ok(());
    }
    let (client, lengths) = (&bench.client, [BYTES / row, row / F32.bytes()]);
    let (inputs, outputs) = (
        tensors(bench, F32, &lengths)?,
        tensors(bench, F32, &lengths)?,
    );
    let indices = TensorView::from_slice(client, &shuffled(lengths[0]), &lengths[..1])?;
    let width = lengths[1].next_power_of_two().min(512);
    // A scatter-add also reads its output.
    let bytes = (2 + usize::from(how == Move::Add)) * lengths[0] * row;
    beside_a_copy(bench, &job, bytes, |set| {
        // Use one wave, so that two stores to the same cache sector happen at nearly the same time.
        let mut plan = Plan::new(client, [1024 / width, width], 1)?;
        let (input, indices) = (plan.input(&inputs[set])?, plan.input(&indices)?);
        let (output, grid) = (plan.output(&outputs[set])?, plan.grid(lengths)?);
        Ok(launch!(
            plan,
            move_rows(input, indices, output, grid, plan.raked(4)?, how)
        )?)
    })
}

fn time_rope(bench: &Bench, tokens: usize) -> Result<()> {
    let job = format!("RoPE and cache {tokens}x32/8x128");
    if !bench.options.wants(&job) {
        return Ok(());
    }
    let (client, pages) = (&bench.client, [tokens.div_ceil(16), 16, 8, 128]);
    let heads = |count| tensors(bench, Bf16, &[tokens, count, 128]);
    let (queries, keys, values, rotated) = (heads(32)?, heads(8)?, heads(8)?, heads(32)?);
    let (key_caches, value_caches) = (tensors(bench, E4m3, &pages)?, tensors(bench, E4m3, &pages)?);
    let angles = tensors(bench, F32, &[tokens, 128])?;
    let indices = TensorView::from_slice(client, &shuffled(tokens), &[tokens])?;
    let scales = TensorView::from_slice(client, &[0.02_f32; 2], &[2])?;
    let steps = Vec::from_iter((0..SETS).map(|set| rope::Step {
        queries: queries[set].clone(),
        keys: keys[set].clone(),
        values: values[set].clone(),
        positions: indices.clone(),
        slots: indices.clone(),
        angles: angles[set].clone(),
        scales: scales.clone(),
        rotated_queries: rotated[set].clone(),
        key_cache: key_caches[set].clone(),
        value_cache: value_caches[set].clone(),
    }));
    let bytes = tokens * 128 * (32 * 4 + 2 * 8 * 3 + 4);
    beside_a_copy(bench, &job, bytes, |set| {
        Ok(rope::rope(client, &steps[set])?)
    })
}
