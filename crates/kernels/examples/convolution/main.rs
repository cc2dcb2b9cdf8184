//! A padded 3 x 3 convolution as a GEMM, checked against a direct convolution.
//!
//! Run it with `cargo run -p wavetile-kernels --example convolution`.

mod kernel;

use std::error::Error;

use wavetile::{Arch, Format, TensorView, half::f16};
use wavetile_emu::Emulator;

use kernel::{TAPS, convolve};

const IMAGES: [usize; 4] = [2, 9, 11, 16];
const FILTERS: [usize; 4] = [24, TAPS, TAPS, 16];

fn random(lengths: [usize; 4], seed: u64) -> Vec<f16> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let values = (0..lengths.iter().product()).map(|_: usize| rng.f32() - 0.5);
    values.map(f16::from_f32).collect()
}

/// Element `at` of the output, by the definition of a convolution.
fn direct(images: &[f16], filters: &[f16], at: usize) -> f64 {
    let ([_, height, width, channels], count) = (IMAGES, FILTERS[0]);
    let (pixel, filter) = (at / count, at % count);
    let (image, y, x) = (
        pixel / width / height,
        pixel / width % height,
        pixel % width,
    );
    let mut sum = 0.0;
    for tap in 0..TAPS * TAPS {
        let (y, x) = (
            (y + tap / TAPS).wrapping_sub(1),
            (x + tap % TAPS).wrapping_sub(1),
        );
        if y < height && x < width {
            let values = &images[((image * height + y) * width + x) * channels..][..channels];
            let weights = &filters[(filter * TAPS * TAPS + tap) * channels..];
            let products = values
                .iter()
                .zip(weights)
                .map(|(a, b)| a.to_f64() * b.to_f64());
            sum += products.sum::<f64>();
        }
    }
    sum
}

fn main() -> Result<(), Box<dyn Error>> {
    let (images, filters) = (random(IMAGES, 1), random(FILTERS, 2));
    for arch in [Arch::Gfx942, Arch::Gfx1201, Arch::Sm90] {
        let client = Emulator::new(arch).client();
        let [n, height, width, _] = IMAGES;
        let output = TensorView::empty(&client, Format::F32, &[n, height, width, FILTERS[0]])?;
        convolve(
            &client,
            &TensorView::from_slice(&client, &images, &IMAGES)?,
            &TensorView::from_slice(&client, &filters, &FILTERS)?,
            &output,
        )?;
        for (at, found) in output.to_vec::<f32>(&client)?.into_iter().enumerate() {
            let expected = direct(&images, &filters, at);
            let is_close = (f64::from(found) - expected).abs() < 1e-4;
            if !is_close {
                return Err(format!("{arch}: element {at} is {found}, not {expected}").into());
            }
        }
        println!("{arch}: the GEMM matches a direct convolution");
    }
    Ok(())
}
