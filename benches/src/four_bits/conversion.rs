//! Quantises or dequantises, and checks some rows of the result on the host.

use std::rc::Rc;

use anyhow::{Result, ensure};
use cubecl::client::Client;
use wavetile::{Format, TensorView, quant::QuantizedTensor};
use wavetile_kernels::{dequantize, quantize_blocks};
use wavetile_suite::bench::spot::{read, root_mean_square, sample};

use super::{
    jobs::{Job, Kind},
    tensors::{Weight, noise, read_weights, weights},
};
use crate::timing::{Bench, Sampler};

/// The rows that are checked.
const SAMPLE: usize = 8;
/// The greatest relative error that a row may have. Rounding to four bits causes about 0.11.
const MOST_LOSS: f64 = 0.2;

/// The two tensors start as unrelated noise, so a launch that writes nothing fails the check. All
/// noise has about the same amax, so one tensor scale suits both.
struct Set {
    wide: TensorView,
    quantized: QuantizedTensor,
}

pub fn sampler<'a>(bench: &'a Bench, job: &Job, sets: usize) -> Result<Sampler<'a>> {
    let (client, kind) = (&bench.client, job.kind);
    let set = |_| -> Result<Set> {
        Ok(Set {
            quantized: weights(client, job)?,
            wide: noise(client, job.wide, &job.weights)?,
        })
    };
    let inputs: Rc<[Set]> = (0..sets).map(set).collect::<Result<_>>()?;
    let launched = Rc::clone(&inputs);
    let sampler = Sampler::new(client, sets, move |number| {
        let Set { wide, quantized } = &launched[number];
        match kind {
            Kind::Quantize => quantize_blocks(client, wide, quantized)?,
            _ => dequantize(client, quantized, wide)?,
        }
        Ok(())
    })?;
    inputs[0].check(client, job)?;
    Ok(sampler)
}

impl Set {
    fn check(&self, client: &Client, job: &Job) -> Result<()> {
        for row in sample(job.weights[0], SAMPLE) {
            let values = read(client, &self.wide, &[row])?;
            let stored = read_weights(client, job, &self.quantized, &[row])?;
            for (column, (&value, weight)) in values.iter().zip(&stored).enumerate() {
                let is_right = match job.kind {
                    Kind::Quantize => is_nearest(job.scheme.format(), weight, value),
                    _ => (value - weight.value()).abs() <= weight.value().abs() / 255.0 + 1e-7,
                };
                ensure!(
                    is_right,
                    "WRONG RESULT: [{row}, {column}] is {value} unquantised, but {} quantised",
                    weight.value()
                );
            }
            // The nearest codes can still be far off, if the scales are wrong.
            let errors = values
                .iter()
                .zip(&stored)
                .map(|(value, it)| value - it.value());
            let loss = root_mean_square(errors) / root_mean_square(values.iter().copied());
            ensure!(
                loss <= MOST_LOSS,
                "WRONG RESULT: the relative error of row {row} is {loss}"
            );
        }
        Ok(())
    }
}

/// Whether `weight` has the code that is nearest to `value`, given its scale.
fn is_nearest(format: Format, weight: &Weight, value: f64) -> bool {
    let wanted = value / weight.scale + weight.zero_point;
    let power = wanted.abs().log2().floor().exp2();
    let (least, greatest, step) = match format {
        Format::E2m1 => (-6.0, 6.0, power.clamp(1.0, 4.0) / 2.0),
        Format::E4m3 => (-448.0, 448.0, power.clamp(1.0 / 64.0, 256.0) / 8.0),
        Format::I4 => (-8.0, 7.0, 1.0),
        _ => (-128.0, 127.0, 1.0),
    };
    (weight.code - wanted.clamp(least, greatest)).abs() <= 0.501 * step
}
