//! What the RMSNorm and SwiGLU examples share: the check of a scaled e4m3 output.

use cubecl::client::Client;
use wavetile::quant::QuantizedTensor;

use super::random::Result;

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
            // Rounding to e4m3 changes a normal value by at most 1/16 of itself, and a subnormal by 2^-10.
            let half_step = f64::max(x.abs() / 16.0, scale / 1024.0);
            assert!((found - x).abs() <= half_step, "{found} for {x}");
        }
    }
    Ok(())
}
