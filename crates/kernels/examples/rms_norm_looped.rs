//! RMSNorm of bf16 rows that are too long for a workgroup to hold, to e4m3 with a scale for each row.
//!
//! Run it with `cargo run -p wavetile-kernels --example rms_norm_looped`.

mod random;
mod scaled;

use cubecl::prelude::*;
use wavetile::{
    Axis, Distribution, Format, Grid, Plan, Reduction, Tile, View, launch,
    quant::{Block, QuantizedTensor, QuantizedView, Recipe, Scales, Scheme},
};

use random::{Result, random};
use scaled::check;

const EPSILON: f32 = 1e-5;

/// Reads each row twice: for its scale, and then for its codes.
#[cube(launch, address_type = "dynamic")]
fn rms_norm(
    input: &View,
    weights: &View,
    output: &mut QuantizedView,
    grid: &Grid,
    epsilon: f32,
    #[comptime] held: Distribution,
) {
    let (origin, scheme) = (grid.origin(), output.scheme());
    let mut source = input.window(held, &origin);
    let mut weight = weights.block_window(held, &origin, Block::Column);
    let mut squares = Tile::splat(held, 0.0);
    let mut peaks = Tile::splat(held, 0.0);
    for _ in 0..source.steps(Axis::Columns) {
        let tile = source.load();
        squares.accumulate(&tile, |sum, x| sum + x * x);
        peaks.accumulate_by(&(tile * weight.load()), Reduction::AbsMax);
        source.step(0, 1);
        weight.step(0, 1);
    }

    let length = input.length(Axis::Columns) as f32;
    let sums = squares.reduce(Axis::Columns, Reduction::Sum);
    let factors = (sums / length + epsilon).rsqrt();
    // A whole row is multiplied by the same factor, so the result's amax is the earlier amax times
    // that factor.
    let amax = peaks.amax(Block::Row) * &factors;
    let row_scales = Scales::from_amax(&amax, scheme);
    row_scales.store(output, &origin);

    let mut source = input.window(held, &origin);
    let mut weight = weights.block_window(held, &origin, Block::Column);
    let mut target = output.codes().window(held, &origin);
    for _ in 0..source.steps(Axis::Columns) {
        let normalised = source.load() * weight.load() * &factors;
        target.store(&normalised.quantize_with(&row_scales, scheme));
        source.step(0, 1);
        weight.step(0, 1);
        target.step(0, 1);
    }
}

fn run(client: &Client, [m, n]: [usize; 2]) -> Result<()> {
    let scheme = Scheme::new(Format::E4m3, Block::Row, Recipe::DEFAULT)?;
    let (input, x) = random(client, &[m, n], 1)?;
    let (weights, w) = random(client, &[n], 2)?;
    let result = QuantizedTensor::empty(client, scheme, &[m, n])?;

    let mut plan = Plan::new(client, [2, 1024], 4)?;
    let (input, weights) = (plan.input(&input)?, plan.input(&weights)?);
    let output = plan.quantized_output(&result)?;
    let (grid, held) = (plan.grid([m, 1])?, plan.raked(8)?); // one column of tiles
    launch!(plan, rms_norm(input, weights, output, grid, EPSILON, held))?;

    let mut expected = Vec::new();
    for row in x.chunks(n) {
        let mean = row.iter().map(|x| x * x).sum::<f64>() / n as f64;
        let rms = (mean + f64::from(EPSILON)).sqrt();
        expected.extend(row.iter().zip(&w).map(|(x, w)| x / rms * w));
    }
    check(client, &result, &expected)
}

fn main() {
    wavetile_emu::on_both_wave_sizes(|client| {
        for lengths in [[4, 4096], [5, 2501], [3, 127], [1, 1]] {
            run(client, lengths).unwrap();
            println!("  {lengths:?} matches the host");
        }
    });
}
