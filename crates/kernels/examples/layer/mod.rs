//! The linear layer that both GEMM examples compute: its data, its epilogue and its check.

use std::error::Error;

use cubecl::client::Client;
use wavetile::{
    Activation, Arch, Axis, EpilogueSpec, Format, Output, TensorView,
    half::f16,
    quant::{Block, QuantizedTensor, Recipe, Scheme},
};

pub const M: usize = 48;
pub const N: usize = 256;
pub const K: usize = 80;

pub struct Layer {
    /// The epilogue of the product of the M x K input and the N x K weights.
    pub spec: EpilogueSpec,
    output: QuantizedTensor,
}

/// Element `index` of every input.
fn value(index: usize) -> f16 {
    f16::from_f32((index as f32).powi(2).sin() / 2.0)
}

/// The first `count` elements of every input.
pub fn values(count: usize) -> Vec<f16> {
    (0..count).map(value).collect()
}

impl Layer {
    pub fn new(client: &Client) -> Result<Self, wavetile::Error> {
        let scheme = Scheme::new(Format::E4m3, Block::ROW_128, Recipe::DEFAULT)?;
        let output = QuantizedTensor::empty(client, scheme, &[M, N])?;
        let bias = TensorView::from_slice(client, &values(N), &[N])?;
        let spec = EpilogueSpec::new(Output::quantized(&output))
            .bias(Axis::Columns, &bias)
            .activation(Activation::GeluTanh);
        Ok(Layer { spec, output })
    }

    /// Compares the dequantised output with the layer in f64.
    pub fn check(&self, client: &Client, arch: Arch) -> Result<(), Box<dyn Error>> {
        let codes = self.output.codes().to_vec::<f32>(client)?;
        let scales = self.output.scales().to_vec::<f32>(client)?;
        let (mut error, mut norm) = (0.0, 0.0);
        for (index, &code) in codes.iter().enumerate() {
            let (row, column) = (index / N, index % N);
            let products =
                (0..K).map(|k| value(row * K + k).to_f64() * value(column * K + k).to_f64());
            let z = products.sum::<f64>() + value(column).to_f64();
            let expected = z / 2.0 * (1.0 + (0.797_884_56 * (z + 0.044715 * z.powi(3))).tanh());
            let found = code * scales[index / 128];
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
