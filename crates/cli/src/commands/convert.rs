//! `wavetile convert`: casts, and perhaps transposes, the float tensors of a file.

use std::io::Write;

use anyhow::Result;
use cubecl::client::Client;
use wavetile::{Format, Overflow, TensorView};
use wavetile_checkpoint::Convert;

use crate::checkpoint::{Files, print_losses};

/// Convert the float tensors of a safetensors file to another type
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    conversion: Conversion,
    /// Accept values that TYPE cannot hold, which are otherwise an error. In fp8 and e2m1, overflow
    /// and infinity become the largest finite value, and so does NaN in e2m1. In f16 and bf16,
    /// overflow becomes infinity
    #[arg(long)]
    allow_overflow: bool,
    #[command(flatten)]
    files: Files,
}

/// What `convert` does to a tensor.
#[derive(clap::Args)]
pub struct Conversion {
    /// The type to write: f32, f16, bf16, e4m3, e5m2, e4m3fnuz, e5m2fnuz or e2m1
    #[arg(long, value_name = "TYPE")]
    to: Format,
    /// Swap the last two axes of every float tensor of rank 2 or more
    #[arg(long)]
    transpose: bool,
    /// In fp8, turn overflow and infinity into NaN (infinity in e5m2) instead of the largest finite value
    #[arg(long)]
    no_saturate: bool,
}

impl Conversion {
    /// Converts a dense stack of matrices into a new tensor.
    pub fn launch(
        &self,
        client: &Client,
        source: &TensorView,
        transpose: bool,
    ) -> Result<TensorView> {
        let source = if transpose {
            source.transpose()?
        } else {
            source.clone()
        };
        let lengths: Vec<_> = source.descriptor().lengths().collect();
        let destination = TensorView::empty(client, self.to, &lengths)?;
        wavetile_kernels::convert(client, &source, &destination, self.overflow())?;
        Ok(destination)
    }

    fn overflow(&self) -> Overflow {
        match self.no_saturate {
            true => Overflow::NonFinite,
            false => Overflow::Saturate,
        }
    }

    pub fn transposes(&self, rank: usize) -> bool {
        self.transpose && rank >= 2
    }
}

pub fn run(arguments: Arguments, out: &mut dyn Write) -> Result<()> {
    let conversion = arguments.conversion;
    let mut convert = Convert::new(conversion.to);
    convert.transpose = conversion.transpose;
    convert.overflow =
        (arguments.allow_overflow || conversion.no_saturate).then(|| conversion.overflow());
    arguments.files.rewrite(
        |input| convert.plan(input),
        |changes| print_losses(changes, "overflowed", out),
    )
}
