//! The linear layer that both GEMM examples compute: its data, its epilogue and its check.

use std::error::Error;

use cubecl::{e4m3, prelude::*, server::Handle};
use half::f16;
use wavetile::{
    Activation, Arch, Axis, EpilogueSpec, Format, Output, TensorView,
    quant::{Block, Recipe, Scheme},
};

pub const M: usize = 48;
pub const N: usize = 256;
pub const K: usize = 80;

pub struct Layer {
    /// M x K.
    pub a: Handle,
    /// N x K.
    pub weights: Handle,
    bias: Handle,
    codes: Handle,
    scales: Handle,
}

/// Element `index` of every input.
fn value(index: usize) -> f16 {
    f16::from_f32((index as f32).powi(2).sin() / 2.0)
}

impl Layer {
    pub fn new(client: &Client) -> Self {
        let [a, weights, bias] = [M * K, N * K, N].map(|length| {
            let values: Vec<_> = (0..length).map(value).collect();
            client.create_from_slice(f16::as_bytes(&values))
        });
        let (codes, scales) = (client.empty(M * N), client.empty(M * N / 128 * 4));
        Layer {
            a,
            weights,
            bias,
            codes,
            scales,
        }
    }

    /// A, B, and all that follows their product.
    pub fn views(&self) -> Result<(TensorView, TensorView, EpilogueSpec), wavetile::Error> {
        let output = Output::quantized(
            &TensorView::dense(&self.codes, Format::E4m3, &[M, N])?,
            &TensorView::dense(&self.scales, Format::F32, &[M, N / 128])?,
            Scheme::new(Format::E4m3, Block::ROW_128, Recipe::DEFAULT)?,
        );
        let spec = EpilogueSpec::new(output)
            .bias(
                Axis::Columns,
                &TensorView::dense(&self.bias, Format::F16, &[N])?,
            )
            .activation(Activation::GeluTanh);
        let a = TensorView::dense(&self.a, Format::F16, &[M, K])?;
        let b = TensorView::dense(&self.weights, Format::F16, &[N, K])?.transpose()?;
        Ok((a, b, spec))
    }

    /// Compares the dequantised output with the layer in f64.
    pub fn check(&self, client: &Client, arch: Arch) -> Result<(), Box<dyn Error>> {
        let (codes, scales) = (
            client.read_one(self.codes.clone())?,
            client.read_one(self.scales.clone())?,
        );
        let (mut error, mut norm) = (0.0, 0.0);
        for (index, &code) in codes.iter().enumerate() {
            let (row, column) = (index / N, index % N);
            let products =
                (0..K).map(|k| value(row * K + k).to_f64() * value(column * K + k).to_f64());
            let z = products.sum::<f64>() + value(column).to_f64();
            let expected = z / 2.0 * (1.0 + (0.797_884_56 * (z + 0.044715 * z.powi(3))).tanh());
            let found = e4m3::from_bits(code).to_f32() * f32::from_bytes(&scales)[index / 128];
            error += (f64::from(found) - expected).powi(2);
            norm += expected.powi(2);
        }
        let relative = (error / norm).sqrt();
        println!("{arch}: relative error {relative:.4}");
        // Rounding to e4m3 moves a value by up to 1/16, and by about 1/40 on average.
        assert!(relative < 0.03);
        Ok(())
    }
}
