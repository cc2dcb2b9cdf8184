//! What the RMSNorm and SwiGLU examples share: bf16 inputs, and a scaled e4m3 output with its check.

use std::error::Error;

use cubecl::{e4m3, prelude::*, server::Handle};
use half::bf16;
use wavetile::{Format, TensorView, quant::Scheme};

pub type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// A bf16 tensor of seeded random values, and a copy of them for the host.
pub fn random(client: &Client, lengths: &[usize], seed: u64) -> Result<(TensorView, Vec<f64>)> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let values: Vec<_> = (0..lengths.iter().product())
        .map(|_: usize| bf16::from_f32(8.0 * rng.f32() - 4.0))
        .collect();
    let buffer = client.create_from_slice(bf16::as_bytes(&values));
    let view = TensorView::dense(&buffer, Format::Bf16, lengths)?;
    Ok((view, values.into_iter().map(f64::from).collect()))
}

/// A matrix of e4m3 codes, with an f32 scale for each block. Blocks are one row high.
pub struct Output {
    pub codes: TensorView,
    pub scales: TensorView,
    buffers: [Handle; 2],
    columns: usize,
    block: usize,
}

impl Output {
    pub fn new(client: &Client, [rows, columns]: [usize; 2], scheme: Scheme) -> Result<Self> {
        let blocks = scheme.block().scale_lengths(&[rows, columns]);
        let buffers = [rows * columns, 4 * rows * blocks[1]].map(|bytes| client.empty(bytes));
        Ok(Output {
            codes: TensorView::dense(&buffers[0], Format::E4m3, &[rows, columns])?,
            scales: TensorView::dense(&buffers[1], Format::F32, &blocks)?,
            buffers,
            columns,
            block: scheme.block().lengths()[1].unwrap_or(columns),
        })
    }

    /// Compares each scale and each dequantised code with the matrix `expected`.
    pub fn check(self, client: &Client, expected: &[f64]) -> Result<()> {
        let [codes, scales] = self.buffers.map(|buffer| client.read_one(buffer));
        let (codes, scales) = (codes?, scales?);
        assert_eq!(codes.len(), expected.len());
        let rows = codes
            .chunks(self.columns)
            .zip(expected.chunks(self.columns));
        let blocks = rows.flat_map(|(q, x)| q.chunks(self.block).zip(x.chunks(self.block)));
        for ((codes, expected), &scale) in blocks.zip(f32::from_bytes(&scales)) {
            let scale = f64::from(scale);
            let amax = expected.iter().fold(0.0, |amax, x| x.abs().max(amax));
            assert!(
                (448.0 * scale / amax - 1.0).abs() < 1e-5,
                "a scale of {scale} for {amax}"
            );
            for (&code, x) in codes.iter().zip(expected) {
                let found = f64::from(e4m3::from_bits(code).to_f32()) * scale;
                // Half a step of e4m3 is at most 1/16 of a normal value, and 2^-10 below those.
                let half_step = f64::max(x.abs() / 16.0, scale / 1024.0);
                assert!((found - x).abs() <= half_step, "{found} for {x}");
            }
        }
        Ok(())
    }
}
