//! The k greatest scores of each row and their columns, as the router of a mixture of experts picks
//! them. If two scores are equal, the lower column comes first.
//!
//! Run it with `cargo run -p wavetile-kernels --example top_k`.

mod random;
mod rows;

use cubecl::prelude::*;
use wavetile::{
    Axis, Distribution, Format, Grid, Indexed, Reduction, TensorView, Tile, View, launch,
};

use random::{Result, random};
use rows::Tiling;

#[cube(launch, address_type = "dynamic")]
fn pick(
    scores: &View,
    values: &mut View,
    indices: &mut View,
    grid: &Grid,
    #[comptime] held: Distribution,
) {
    let (origin, per_row) = (grid.origin(), comptime!(held.reduced(Axis::Columns)));
    let mut candidates = Indexed {
        values: scores.window(held, &origin).load(),
        indices: Tile::coordinates(held, Axis::Columns, &origin),
    };
    for rank in 0..values.length(Axis::Columns) {
        let best = candidates.reduce(Axis::Columns, Reduction::Max);
        let place = origin.with(origin.row(), rank);
        values.window(per_row, &place).store(&best.values);
        indices.window(per_row, &place).store(&best.indices);
        // Exclude the winner by setting its index to -1. That index never wins, even among scores of
        // -inf.
        let is_taken = candidates.indices.equal(&best.indices);
        candidates.indices = is_taken.select(-1, &candidates.indices);
    }
}

/// The f32 values and the i32 indices. Where a row has fewer than `k` scores, the index is -1.
fn top_k(client: &Client, scores: &TensorView, k: usize) -> Result<[TensorView; 2]> {
    let [tokens, experts] = scores.matrix_lengths();
    let values = TensorView::empty(client, Format::F32, &[tokens, k])?;
    let indices = TensorView::empty(client, Format::I32, &[tokens, k])?;
    let (mut plan, held) = Tiling::usual(client, experts)?.plan(client, experts)?;
    let (input, grid) = (plan.input(scores)?, plan.grid([tokens, experts])?);
    let (to_values, to_indices) = (plan.output(&values)?, plan.output(&indices)?);
    launch!(plan, pick(input, to_values, to_indices, grid, held))?;
    Ok([values, indices])
}

fn run(client: &Client, [tokens, experts, k]: [usize; 3]) -> Result<()> {
    let (scores, x) = random(client, &[tokens, experts], 1)?;
    let [values, indices] = top_k(client, &scores, k)?;

    let mut expected = Vec::new();
    for row in x.chunks(experts) {
        let mut ranked: Vec<_> = row.iter().map(|&x| x as f32).zip(0..).collect();
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
        ranked.resize(k, (f32::NEG_INFINITY, -1));
        expected.extend(ranked);
    }
    let found = (
        values.to_vec::<f32>(client)?,
        indices.to_vec::<i32>(client)?,
    );
    assert_eq!(found, expected.into_iter().unzip());
    Ok(())
}

fn main() {
    wavetile_emu::on_both_wave_sizes(|client| {
        for sizes in [[9, 256, 8], [3, 2501, 6], [5, 3, 4]] {
            run(client, sizes).unwrap();
            println!("  {sizes:?} matches the host");
        }
    });
}
