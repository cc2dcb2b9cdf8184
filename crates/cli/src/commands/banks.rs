//! `wavetile banks`: compares the plain, padded and solved LDS layouts of a CShuffle tile.

use std::{fs, io::Write, path::PathBuf};

use anyhow::{Context, Result};
use wavetile::{Accumulator, Arch, Format};
use wavetile_inspect::banks::Comparison;

use crate::{
    BadUsage,
    table::{Table, print_json},
};

/// Compare the bank conflicts of plain, padded and solved LDS layouts for a GEMM's result
#[derive(clap::Args)]
pub struct Arguments {
    /// The architecture, such as gfx942
    #[arg(long, value_name = "ARCH")]
    target: Arch,
    /// The shape of the MMA's accumulator: 32x32, 16x16, 4x64 or 64x4 on CDNA, 16x16 on RDNA and
    /// gfx1250, 16x8 on NVIDIA
    #[arg(long, value_name = "MxN")]
    mma: String,
    /// The number of waves along M and N
    #[arg(long, value_name = "MxN", value_parser = pair)]
    waves: [usize; 2],
    /// The number of accumulators per wave along M and N
    #[arg(long, value_name = "MxN", value_parser = pair, default_value = "1x1")]
    repeats: [usize; 2],
    /// The element type in LDS
    #[arg(long = "type", value_name = "TYPE")]
    element: Format,
    /// Also write an SVG picture of the bank that each lane accesses
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// How to print the comparison
    #[arg(long, value_enum, default_value = "table")]
    format: Style,
}

#[derive(Clone, clap::ValueEnum)]
enum Style {
    Table,
    Json,
}

fn pair(text: &str) -> Result<[usize; 2], &'static str> {
    let count = |text: &str| text.parse().ok().filter(|&count| count > 0);
    text.split_once(['x', 'X'])
        .and_then(|(down, across)| Some([count(down)?, count(across)?]))
        .ok_or("expected two counts from 1 up, such as 2x2")
}

pub fn run(arguments: Arguments, out: &mut dyn Write) -> Result<()> {
    let Arguments {
        target,
        element,
        waves,
        repeats,
        ..
    } = arguments;
    let accumulator = Accumulator::find(target, &arguments.mma)
        .context(target)
        .context(BadUsage)?;
    let comparison = Comparison::cshuffle(target, element, accumulator, waves, repeats)?;
    let ([rows, columns], [down, across]) = (comparison.plain.shape, waves);
    let title = format!(
        "{target}: a {rows} x {columns} tile of {element}, from {down}x{across} waves of {accumulator}"
    );
    if let Some(path) = &arguments.svg {
        fs::write(path, comparison.svg(&title)?).with_context(|| path.display().to_string())?;
    }
    match arguments.format {
        Style::Json => print_json(&comparison, out),
        Style::Table => print_table(&title, &comparison, out),
    }
}

fn print_table(title: &str, comparison: &Comparison, out: &mut dyn Write) -> Result<()> {
    let (store, load) = (comparison.solved.store, comparison.solved.load);
    writeln!(
        out,
        "{title}\nModelled for stores of {} B and loads of {} B a lane.\n",
        store.width, load.width
    )?;
    #[rustfmt::skip]
    let mut table = Table::new(&[
        "layout", "store conflicts", "cycles", "load conflicts", "cycles", "bytes", "XOR terms",
        "byte offset",
    ]);
    for (name, candidate) in comparison.candidates() {
        table.row(&[
            &name,
            &candidate.store.verdict(),
            &candidate.store.cycles,
            &candidate.load.verdict(),
            &candidate.load.cycles,
            &candidate.bytes,
            &candidate.index_terms,
            &candidate.formula(),
        ]);
    }
    table.print(out)?;
    if comparison.assumed() {
        writeln!(
            out,
            "? rests on an assumed grouping of lanes or count of banks"
        )?;
    }
    Ok(())
}
