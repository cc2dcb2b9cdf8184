//! Softmax of bf16 rows in one pass: each row is read once, and stays in registers.
//!
//! Run it with `cargo run -p wavetile-kernels --example softmax`.

mod kernel;
#[path = "../random/mod.rs"]
mod random;
#[path = "../rows/mod.rs"]
mod rows;

use cubecl::client::Client;
use wavetile::{Format, TensorView};

use random::{Result, random};
use rows::Tiling;

fn run(client: &Client, [m, n]: [usize; 2]) -> Result<()> {
    let (input, x) = random(client, &[m, n], 1)?;
    let output = TensorView::empty(client, Format::Bf16, &[m, n])?;
    kernel::softmax(client, &input, &output, Tiling::usual(client, n)?)?;

    for (found, x) in output.to_vec::<f32>(client)?.chunks(n).zip(x.chunks(n)) {
        let total: f64 = x.iter().map(|x| x.exp()).sum();
        for (&found, x) in found.iter().zip(x) {
            let expected = x.exp() / total;
            // Rounding to bf16 changes a value by at most 1/256 of itself.
            let error = (f64::from(found) / expected - 1.0).abs();
            assert!(error < 1.0 / 255.0, "{found} for {expected}");
        }
    }
    Ok(())
}

fn main() {
    wavetile_emu::on_both_wave_sizes(|client| {
        for lengths in [[2, 7168], [3, 4099], [9, 127], [1, 1]] {
            run(client, lengths).unwrap();
            println!("  {lengths:?} matches the host");
        }
    });
}
