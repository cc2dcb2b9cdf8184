//! `wavetile quantize`: quantises the matrices of a checkpoint, or re-encodes OCP as FNUZ.

use std::io::Write;

use anyhow::{Context, Result, ensure};
use wavetile::{
    Format,
    quant::{self, Recipe, Scheme},
};
use wavetile_checkpoint::{Pattern, Quantize};

use crate::{
    BadUsage,
    checkpoint::{Files, print_losses},
};

/// Quantise a model's folder or a safetensors file to scaled fp8, MXFP4 or NVFP4, or re-encode OCP fp8 as FNUZ
#[derive(clap::Args)]
pub struct Arguments {
    /// The type to write: e4m3 or e2m1; for a file also e5m2, e4m3fnuz or e5m2fnuz
    #[arg(long, value_name = "TYPE")]
    to: Format,
    /// The elements that share a scale: row, tensor, 128x128 or mx, and for a file also 1x128; with e2m1, mx or nv
    #[arg(long, value_name = "BLOCK")]
    scale: quant::Block,
    /// How scales are computed: default, deepseek, deepgemm or aiter. With --scale mx: mx-even, mx-floor
    /// or mx-up. With --scale nv: default or modelopt
    #[arg(long, value_name = "NAME", default_value = "default")]
    recipe: String,
    /// Round each scale up to a power of two
    #[arg(long)]
    power_of_two: bool,
    /// Scale each block's amax to this number instead of the type's largest value; vLLM uses 224 for e4m3fnuz
    #[arg(long, value_name = "NUMBER")]
    bound: Option<f32>,
    /// Quantise the tensors whose names match, instead of the default choice; may be repeated
    #[arg(long, value_name = "GLOB")]
    only: Vec<Pattern>,
    /// Leave the tensors whose names match as they are; may be repeated
    #[arg(long, value_name = "GLOB")]
    skip: Vec<Pattern>,
    /// The output is not for transformers, so allow what it would load wrongly: one file of a model's
    /// folder by itself, or NVFP4 experts for vLLM
    #[arg(long)]
    other_loader: bool,
    #[command(flatten)]
    files: Files,
}

impl Arguments {
    fn scheme(&self) -> Result<Scheme> {
        let named = Scheme::named(self.to, self.scale, &self.recipe)?;
        ensure!(
            !(named.has_tensor_scale() && (self.power_of_two || self.bound.is_some())),
            "NVFP4 takes neither --power-of-two nor --bound; leave them out, or use --scale mx"
        );
        let recipe = Recipe {
            bound: self.bound,
            ..named.recipe()
        };
        let recipe = if self.power_of_two {
            recipe.with_power_of_two()
        } else {
            recipe
        };
        Ok(Scheme::new(self.to, self.scale, recipe)?)
    }
}

pub fn run(arguments: Arguments, out: &mut dyn Write) -> Result<()> {
    let mut quantize = Quantize::new(arguments.scheme().context(BadUsage)?);
    quantize.check_scheme().context(BadUsage)?;
    (quantize.only, quantize.skip) = (arguments.only, arguments.skip);
    quantize.other_loader = arguments.other_loader;
    arguments.files.rewrite(
        |input| quantize.plan(input),
        |changes| print_losses(changes, "saturated", out),
    )
}
