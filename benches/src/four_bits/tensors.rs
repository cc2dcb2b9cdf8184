//! Makes the tensors of a job on the device, and reads single rows of them back for the checks.

use anyhow::Result;
use cubecl::client::Client;
use wavetile::{
    Format, TensorView,
    quant::{QuantizedTensor, TensorScale},
};
use wavetile_kernels::quantize;
use wavetile_suite::bench::{noise::Input, spot::read};

use super::jobs::Job;

/// A row-major tensor of new noise.
pub fn noise(client: &Client, format: Format, lengths: &[usize]) -> Result<TensorView> {
    Ok(Input::new(client, format, lengths, fastrand::usize(..1 << 30))?.view)
}

/// New noise, quantised. Its last two axes are N and K, however it is stored.
pub fn weights(client: &Client, job: &Job) -> Result<QuantizedTensor> {
    let (mut lengths, mut scheme) = (job.weight_lengths(), job.scheme);
    if job.k_by_n {
        let last = lengths.len() - 1;
        lengths.swap(last - 1, last);
        scheme = scheme.transposed();
    }
    let stored = QuantizedTensor::empty(client, scheme, &lengths)?;
    quantize(client, &noise(client, job.wide, &lengths)?, &stored)?;
    Ok(if job.k_by_n {
        stored.transpose()?
    } else {
        stored
    })
}

/// One weight as it is stored.
pub struct Weight {
    pub code: f64,
    pub zero_point: f64,
    /// The block's scale, with the tensor scale applied.
    pub scale: f64,
}

impl Weight {
    pub fn value(&self) -> f64 {
        (self.code - self.zero_point) * self.scale
    }
}

/// One row of quantised weights. Its `index` is the expert, if there are experts, and the row.
pub fn read_weights(
    client: &Client,
    job: &Job,
    tensor: &QuantizedTensor,
    index: &[usize],
) -> Result<Vec<Weight>> {
    let row = |part: &TensorView| read(client, part, index);
    let of_matrix = |view: &TensorView| -> Result<f64> {
        let values = read(client, view, &[])?;
        Ok(values[if values.len() == 1 { 0 } else { index[0] }])
    };
    let tensor_scale = match tensor.tensor_scale() {
        Some(scale @ TensorScale::Multiplier(..)) => of_matrix(scale.view())?,
        Some(scale @ TensorScale::Divisor(..)) => of_matrix(scale.view())?.recip(),
        None => 1.0,
    };
    let (codes, scales, group) = (row(tensor.codes())?, row(tensor.scales())?, job.group());
    let zero_points = tensor.zero_points().map(row).transpose()?;
    let weight = |(column, code): (usize, f64)| Weight {
        code,
        zero_point: zero_points.as_ref().map_or(0.0, |it| it[column / group]),
        scale: scales[column / group] * tensor_scale,
    };
    Ok(codes.into_iter().enumerate().map(weight).collect())
}
