//! `wavetile counters`: prints the input file for `rocprofv3`, and analyses its output.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{Read, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use wavetile::Arch;
use wavetile_inspect::counters::{self, Options, Outcome, Report};

use super::lds::{print_legend, warn, workgroups};
use crate::{
    BadUsage, note,
    table::{Table, or, print_json, printable},
};

/// Print the input file for rocprofv3, or read its counter CSV or kernel trace
#[derive(clap::Args)]
pub struct Arguments {
    /// The architecture that is profiled, such as gfx942
    #[arg(long, value_name = "ARCH")]
    target: Arch,
    /// A counter_collection.csv or kernel_trace.csv; without one, the input file is printed
    #[arg(value_name = "FILE.csv")]
    file: Option<PathBuf>,
    /// Report only the kernel with this name
    #[arg(long, value_name = "NAME", requires = "file")]
    kernel: Option<String>,
    /// The launch's dynamic LDS [default: unknown]
    #[arg(long, value_name = "BYTES", requires = "file")]
    dynamic: Option<u32>,
    /// How to print the report
    #[arg(long, value_enum, default_value = "table", requires = "file")]
    format: Style,
}

#[derive(Clone, clap::ValueEnum)]
enum Style {
    Table,
    Json,
}

pub fn run(arguments: Arguments, out: &mut dyn Write) -> Result<()> {
    let input_file = counters::input_file(arguments.target).context(BadUsage)?;
    if let Some(caveat) = counters::caveat(arguments.target) {
        note(format_args!("note: {caveat}"));
    }
    let Some(path) = &arguments.file else {
        return Ok(write!(out, "{input_file}")?);
    };
    let options = Options {
        dynamic_lds: arguments.dynamic.map(|bytes| bytes as usize),
        kernel: arguments.kernel,
    };
    let report = read_text(path)
        .and_then(|text| Ok(counters::analyse(arguments.target, &text, &options)?))
        .with_context(|| path.display().to_string())?;
    match arguments.format {
        Style::Table if report.checks.is_empty() => print_occupancy(&report, out)?,
        Style::Table => {
            print_conflicts(&report, out)?;
            if report.kernels.iter().any(|k| !k.occupancy.is_empty()) {
                writeln!(out)?;
                print_occupancy(&report, out)?;
            }
        }
        Style::Json => print_json(&report, out)?,
    }
    out.flush()?;
    for kernel in &report.kernels {
        for launch in &kernel.occupancy {
            warn(&kernel.kernel, &launch.warnings);
        }
    }
    ensure!(report.passed(), "the counters fail a check");
    Ok(())
}

fn read_text(path: &Path) -> Result<String> {
    const SQLITE: &[u8] = b"SQLite format 3\0";
    // A database can take gigabytes, so check the magic number before reading the rest.
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    (&file).take(SQLITE.len() as u64).read_to_end(&mut bytes)?;
    ensure!(
        bytes != SQLITE,
        "this is a rocpd (SQLite) database, not CSV; convert it with `rocpd convert -i {} \
         --output-format csv`, or give rocprofv3 `--output-format csv`",
        shell_word(&path.to_string_lossy())
    );
    file.read_to_end(&mut bytes)?;
    String::from_utf8(bytes).map_err(|_| anyhow!("not UTF-8 text; save it as \"CSV UTF-8\""))
}

/// Quotes the text for a shell if it needs that, so that the user can paste the command.
fn shell_word(text: &str) -> String {
    match (text.chars()).all(|it| it.is_alphanumeric() || "/._-".contains(it)) {
        true => text.to_owned(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}

fn print_conflicts(report: &Report, out: &mut dyn Write) -> Result<()> {
    let mut table = Table::new(&[
        "dispatches",
        "conflicts per access",
        "conflicts per LDS instruction",
        "kernel",
    ]);
    let ratio = |value: Option<f64>| or(value.map(|value| format!("{value:.3}")), "-");
    for kernel in &report.kernels {
        table.row(&[
            &kernel.dispatches,
            &ratio(kernel.conflicts_per_access),
            &ratio(kernel.conflicts_per_instruction),
            &kernel.kernel,
        ]);
    }
    table.print(out)?;
    if (report.kernels.iter()).any(|kernel| {
        kernel.conflicts_per_access.is_none() || kernel.conflicts_per_instruction.is_none()
    }) {
        writeln!(out, "- a counter is lacking, or there was no LDS access")?;
    }
    writeln!(out)?;
    for check in &report.checks {
        let (result, detail) = match &check.outcome {
            Outcome::Passed => ("passed", String::new()),
            Outcome::Failed(detail) => ("FAILED", format!(": {}", printable(detail))),
            Outcome::NotChecked(detail) => ("not checked", format!(": {detail}")),
        };
        writeln!(out, "{result:11}  {}{detail}", check.check)?;
    }
    Ok(())
}

fn print_occupancy(report: &Report, out: &mut dyn Write) -> Result<()> {
    #[rustfmt::skip]
    let mut table = Table::new(&[
        "wave", "workgroup", "static LDS", "dynamic LDS", "allocated", "VGPRs", "SGPRs",
        "workgroups", "limited by", "kernel",
    ]);
    let mut doubts = BTreeSet::new();
    for kernel in &report.kernels {
        for row in &kernel.occupancy {
            doubts.extend(row.doubts.iter().copied());
            let assumed = if row.wave_size_assumed { "*" } else { "" };
            table.row(&[
                &format!("{}{assumed}", row.wave_size),
                &row.workgroup_size,
                &row.static_lds,
                &or(row.dynamic_lds, "unknown"),
                &row.allocated_lds,
                &row.vgprs,
                &row.sgprs,
                &workgroups(
                    row.workgroups_per_cu,
                    row.unit,
                    row.upper_bound,
                    row.table_assumed,
                ),
                &row.limited_by,
                &kernel.kernel,
            ]);
        }
    }
    table.print(out)?;
    let rows = || report.kernels.iter().flat_map(|kernel| &kernel.occupancy);
    if rows().any(|row| row.wave_size_assumed) {
        let remedy = "for a wave64 kernel, run `wavetile lds` on the binary";
        writeln!(out, "* assumed: HIP's wave size on this target; {remedy}")?;
    }
    print_legend(doubts, rows().any(|row| row.table_assumed), out)
}
