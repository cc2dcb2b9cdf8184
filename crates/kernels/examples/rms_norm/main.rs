//! A residual add, RMSNorm, and e4m3 with a scale for each row, in one read of bf16 rows.
//!
//! Run it with `cargo run -p wavetile-kernels --example rms_norm`.

mod kernel;
#[path = "../random/mod.rs"]
mod random;
#[path = "../rows/mod.rs"]
mod rows;
#[path = "../scaled/mod.rs"]
mod scaled;

use cubecl::client::Client;
use wavetile::{
    Format,
    half::bf16,
    quant::{Block, QuantizedTensor, Recipe, Scheme},
};

use kernel::{EPSILON, Layer};
use random::{Result, random};
use rows::Tiling;

fn run(client: &Client, [m, n]: [usize; 2]) -> Result<()> {
    let scheme = Scheme::new(Format::E4m3, Block::Row, Recipe::DEFAULT)?;
    let (input, x) = random(client, &[m, n], 1)?;
    let (residual, r) = random(client, &[m, n], 2)?;
    let (weights, w) = random(client, &[n], 3)?;
    let layer = Layer {
        input,
        new_residual: residual.clone(),
        residual,
        weights,
        output: QuantizedTensor::empty(client, scheme, &[m, n])?,
    };
    kernel::rms_norm(client, &layer, Tiling::usual(client, n)?)?;

    let sums: Vec<_> = (x.iter().zip(r))
        .map(|(x, r)| bf16::from_f32((x + r) as f32))
        .collect();
    assert_eq!(layer.new_residual.to_vec::<bf16>(client)?, sums);
    let mut expected = Vec::new();
    for row in sums.chunks(n) {
        let mean = row.iter().map(|x| x.to_f64().powi(2)).sum::<f64>() / n as f64;
        let rms = (mean + f64::from(EPSILON)).sqrt();
        expected.extend(row.iter().zip(&w).map(|(x, w)| x.to_f64() / rms * w));
    }
    scaled::check(client, &layer.output, &expected)
}

fn main() {
    wavetile_emu::on_both_wave_sizes(|client| {
        for lengths in [[2, 7168], [3, 4099], [9, 127], [1, 1]] {
            run(client, lengths).unwrap();
            println!("  {lengths:?} matches the host");
        }
    });
}
