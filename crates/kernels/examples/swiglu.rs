//! SwiGLU of the two halves of a bf16 matrix, to e4m3 with a scale for each 1 x 128 block.
//!
//! Run it with `cargo run -p wavetile-kernels --example swiglu`.

mod random;
mod scaled;

use cubecl::prelude::*;
use wavetile::{
    Distribution, Format, Grid, Plan, View, launch,
    quant::{Block, QuantizedTensor, QuantizedView, Recipe, Scheme},
};

use random::{Result, random};
use scaled::check;

#[cube(launch, address_type = "dynamic")]
fn swiglu(
    gate: &View,
    up: &View,
    output: &mut QuantizedView,
    grid: &Grid,
    #[comptime] held: Distribution,
) {
    let origin = grid.origin();
    let gate = gate.window(held, &origin).load();
    let up = up.window(held, &origin).load();
    let product = gate.zip(&up, |g, u| g / (1.0 + (-g).exp()) * u);
    output.store(&product, &origin);
}

fn run(client: &Client, [m, n]: [usize; 2]) -> Result<()> {
    let scheme = Scheme::new(Format::E4m3, Block::ROW_128, Recipe::DEFAULT)?;
    let (both, values) = random(client, &[m, 2 * n], 1)?;
    let result = QuantizedTensor::empty(client, scheme, &[m, n])?;

    let mut plan = Plan::new(client, [8, 512], 4)?;
    // Each half is a view with its own edges, so a partial tile of the gate reads nothing from `up`.
    let gate = plan.input(&both.slice(1, 0..n)?)?;
    let up = plan.input(&both.slice(1, n..2 * n)?)?;
    let output = plan.quantized_output(&result)?;
    let (grid, held) = (plan.grid([m, n])?, plan.raked(16)?);
    launch!(plan, swiglu(gate, up, output, grid, held))?;

    let pairs = values
        .chunks(2 * n)
        .flat_map(|row| row[..n].iter().zip(&row[n..]));
    let expected: Vec<_> = pairs.map(|(g, u)| g * u / (1.0 + (-g).exp())).collect();
    check(client, &result, &expected)
}

fn main() {
    wavetile_emu::on_both_wave_sizes(|client| {
        for lengths in [[16, 1024], [9, 641], [1, 1]] {
            run(client, lengths).unwrap();
            println!("  {lengths:?} matches the host");
        }
    });
}
