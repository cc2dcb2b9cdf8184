//! The emulator's time to quantise many small matrices, beside one matrix of the same bytes.

use std::time::Instant;

use anyhow::Result;
use cubecl::{bytes::Bytes, client::Client, future::block_on};
use wavetile::{
    Format, TensorView,
    quant::{Block, QuantizedTensor, Recipe, Scheme},
};
use wavetile_kernels::{Amax, amax, quantize};
use wavetile_suite::Device;

use crate::timing::{Options, median};

const SAMPLES: usize = 3;
const ELEMENTS: usize = 512 * 512 * 9;
/// The first shape is the baseline for the others.
const SHAPES: [&[usize]; 8] = [
    &[1536, 1536],
    &[512, 512, 3, 3],
    &[1536, 1536, 1, 1],
    &[48_148, 7, 7],
    &[3932, 3, 200],
    &[3932, 200, 3],
    &[9144, 129, 2],
    &[2166, 33, 33],
];

/// The seconds that `quantize` and `amax` take.
fn measure(client: &Client, lengths: &[usize], block: Block) -> Result<[f64; 2]> {
    let mut random = fastrand::Rng::with_seed(0);
    let values = (0..ELEMENTS).map(|_| (random.u16(..) & 0x87ff) + 0x3c00);
    let source = client.create(Bytes::from_elems(values.collect()));
    let source = TensorView::dense(&source, Format::Bf16, lengths)?;
    let scheme = Scheme::new(Format::E4m3, block, Recipe::DEFAULT)?;
    let output = QuantizedTensor::empty(client, scheme, lengths)?;
    let time = |call: &dyn Fn() -> Result<(), wavetile::Error>| {
        let sample = |_| {
            let start = Instant::now();
            call()?;
            block_on(client.sync())?;
            Ok(start.elapsed().as_secs_f64())
        };
        // The first run compiles the kernels.
        sample(0)?;
        (0..SAMPLES).map(sample).collect::<Result<_>>().map(median)
    };
    Ok([
        time(&|| quantize(client, &source, &output))?,
        time(&|| amax(client, &source, Amax::Reset(output.scales()), block))?,
    ])
}

pub fn run(options: &Options) -> Result<()> {
    println!(
        "{:<44} {:>18} {:>18}",
        "milliseconds, and times one matrix", "quantize", "amax"
    );
    for device in Device::BOTH_WAVE_SIZES {
        let client = device.open_unchecked()?;
        for block in Block::NAMED.into_iter().chain([Block::Column]) {
            if !options.wants(&format!("{device} {block}")) {
                continue;
            }
            let mut first = None;
            for lengths in SHAPES {
                let seconds = measure(&client, lengths, block)?;
                let usual = *first.get_or_insert(seconds);
                let [quantize, amax] = [0, 1].map(|call| {
                    format!(
                        "{:9.1} {:7.1}x",
                        seconds[call] * 1e3,
                        seconds[call] / usual[call]
                    )
                });
                println!(
                    "{:<44} {quantize} {amax}",
                    format!("{device} {block} {lengths:?}")
                );
            }
        }
    }
    Ok(())
}
