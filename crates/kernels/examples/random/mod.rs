//! The inputs of the examples.

use std::error::Error;

use cubecl::client::Client;
use wavetile::{TensorView, half::bf16};

pub type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// A bf16 tensor of seeded random values, and a copy of them for the host.
pub fn random(client: &Client, lengths: &[usize], seed: u64) -> Result<(TensorView, Vec<f64>)> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let values: Vec<_> = (0..lengths.iter().product())
        .map(|_: usize| bf16::from_f32(8.0 * rng.f32() - 4.0))
        .collect();
    let tensor = TensorView::from_slice(client, &values, lengths)?;
    Ok((tensor, values.into_iter().map(f64::from).collect()))
}
