//! The commands, one file each. A command prints its result to `out` and its notes with `note`.

mod banks;
mod bench;
mod check;
mod compile;
mod convert;
mod counters;
mod dequantize;
mod lds;
mod quantize;

use std::io::Write;

#[derive(clap::Subcommand)]
pub enum Command {
    Check(check::Arguments),
    Bench(bench::Arguments),
    Convert(convert::Arguments),
    Quantize(quantize::Arguments),
    Dequantize(dequantize::Arguments),
    Compile(compile::Arguments),
    Lds(lds::Arguments),
    Banks(banks::Arguments),
    Counters(counters::Arguments),
}

impl Command {
    pub fn run(self, out: &mut dyn Write) -> anyhow::Result<()> {
        match self {
            Command::Check(arguments) => check::run(arguments, out),
            Command::Bench(arguments) => bench::run(arguments, out),
            Command::Convert(arguments) => convert::run(arguments, out),
            Command::Quantize(arguments) => quantize::run(arguments, out),
            Command::Dequantize(arguments) => dequantize::run(arguments),
            Command::Compile(arguments) => compile::run(arguments, out),
            Command::Lds(arguments) => lds::run(arguments, out),
            Command::Banks(arguments) => banks::run(arguments, out),
            Command::Counters(arguments) => counters::run(arguments, out),
        }
    }
}
