//! `wavetile dequantize`: multiplies the quantised tensors of a checkpoint by their scales.

use anyhow::{Context, Result};
use wavetile::Format;
use wavetile_checkpoint::Dequantize;

use crate::{BadUsage, checkpoint::Files};

/// Multiply the fp8, four-bit and int8 tensors of a file or a model's folder by their scales, and drop the scales
#[derive(clap::Args)]
pub struct Arguments {
    /// The type that the quantised tensors become: f32, f16 or bf16
    #[arg(long, value_name = "TYPE")]
    to: Format,
    /// Let a value that is too large for TYPE saturate; otherwise that is an error
    #[arg(long)]
    allow_overflow: bool,
    /// Multiply fp8 by its scales alone, and copy any zero points, second scales and group indices
    #[arg(long)]
    scales_only: bool,
    #[command(flatten)]
    files: Files,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let mut dequantize = Dequantize::new(arguments.to).context(BadUsage)?;
    dequantize.allow_overflow = arguments.allow_overflow;
    dequantize.scales_only = arguments.scales_only;
    (arguments.files).rewrite(|input| dequantize.plan(input), |_| Ok(()))
}
