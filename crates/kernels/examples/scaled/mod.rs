//! What the RMSNorm and SwiGLU examples share: bf16 inputs, and the check of a scaled e4m3 output.

use std::error::Error;

use cubecl::client::Client;
use wavetile::{TensorView, half::bf16, quant::QuantizedTensor};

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

/// Compares each scale and each dequantised code with the matrix `expected`. The codes are e4m3,
/// and their blocks are one row high.
pub fn check(client: &Client, output: &QuantizedTensor, expected: &[f64]) -> Result<()> {
    let codes = output.codes().to_vec::<f32>(client)?;
    assert_eq!(codes.len(), expected.len());
    let [_, columns] = output.codes().matrix_lengths();
    let block = output.scheme().block().lengths()[1].unwrap_or(columns);
    let rows = codes.chunks(columns).zip(expected.chunks(columns));
    let blocks = rows.flat_map(|(q, x)| q.chunks(block).zip(x.chunks(block)));
    for ((codes, expected), scale) in blocks.zip(output.scales().to_vec::<f32>(client)?) {
        let scale = f64::from(scale);
        let amax = expected.iter().fold(0.0, |amax, x| x.abs().max(amax));
        assert!(
            (448.0 * scale / amax - 1.0).abs() < 1e-5,
            "a scale of {scale} for {amax}"
        );
        for (&code, x) in codes.iter().zip(expected) {
            let found = f64::from(code) * scale;
            // Half a step of e4m3 is at most 1/16 of a normal value, and 2^-10 below those.
            let half_step = f64::max(x.abs() / 16.0, scale / 1024.0);
            assert!((found - x).abs() <= half_step, "{found} for {x}");
        }
    }
    Ok(())
}
