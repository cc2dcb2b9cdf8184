//! `wavetile lds`: reports the LDS, registers and occupancy of each kernel in a binary.

use std::{io::Write, path::PathBuf};

use anyhow::{Context, Result};
use wavetile_inspect::{
    counters::Doubt,
    lds::{self, KernelLds, Launch},
};

use crate::{
    note,
    table::{Table, or, print_json},
};

/// Report the LDS, registers and occupancy of the kernels in an AMD binary
#[derive(clap::Args)]
pub struct Arguments {
    /// A code object, an offload bundle (plain or compressed), or a host library
    file: PathBuf,
    /// Report only the kernels with this name, exactly as it appears in the file
    #[arg(long, value_name = "NAME")]
    kernel: Option<String>,
    /// The launch's dynamic LDS [default: unknown]
    #[arg(long, value_name = "BYTES")]
    dynamic: Option<u32>,
    /// The launch's threads per workgroup [default: each kernel's declared maximum]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1024))]
    workgroup: Option<u32>,
    /// How to print the report
    #[arg(long, value_enum, default_value = "table")]
    format: Style,
}

#[derive(Clone, clap::ValueEnum)]
enum Style {
    Table,
    Csv,
    Json,
}

pub fn run(arguments: Arguments, out: &mut dyn Write) -> Result<()> {
    let launch = Launch {
        dynamic_lds: arguments.dynamic.map(|bytes| bytes as usize),
        workgroup_size: arguments.workgroup.map(|threads| threads as usize),
    };
    let rows = lds::report(&arguments.file, arguments.kernel.as_deref(), launch)
        .with_context(|| arguments.file.display().to_string())?;
    match arguments.format {
        Style::Table => print_table(&rows, out)?,
        Style::Csv => csv(&rows).print_csv(out)?,
        Style::Json => print_json(&rows, out)?,
    }
    out.flush()?;
    for row in &rows {
        warn(&row.kernel, &row.warnings);
    }
    Ok(())
}

pub(super) fn warn(kernel: &str, warnings: &[String]) {
    for warning in warnings {
        note(format_args!("warning: {kernel}: {warning}"));
    }
}

/// Formats an occupancy, such as `<= 4 per WGP?`. `<=` marks an upper bound, and `?` marks a figure
/// that rests on assumed hardware limits.
pub(super) fn workgroups(count: usize, unit: &str, upper_bound: bool, assumed: bool) -> String {
    let bound = if upper_bound { "<= " } else { "" };
    format!(
        "{bound}{count} per {unit}{}",
        if assumed { "?" } else { "" }
    )
}

/// Prints the legend for the `<=` and `?` marks of [`workgroups`].
pub(super) fn print_legend(
    doubts: impl IntoIterator<Item = Doubt>,
    assumed: bool,
    out: &mut dyn Write,
) -> Result<()> {
    for doubt in doubts {
        let remedy = match doubt {
            Doubt::DynamicLds => "give it with --dynamic BYTES",
            _ => "run `wavetile lds` on the binary",
        };
        writeln!(out, "<= an upper bound, as {doubt}; {remedy}")?;
    }
    if assumed {
        writeln!(out, "? the target's registers and wave slots are assumed")?;
    }
    Ok(())
}

fn print_table(rows: &[KernelLds], out: &mut dyn Write) -> Result<()> {
    #[rustfmt::skip]
    let mut table = Table::new(&[
        "target", "wave", "workgroup", "static LDS", "dynamic LDS", "allocated", "VGPRs", "SGPRs",
        "scratch", "workgroups", "limited by", "kernel",
    ]);
    for row in rows {
        let assumed = if row.workgroup_size_assumed { "*" } else { "" };
        let fit = (row.workgroups_per_cu.zip(row.unit))
            .map(|(count, unit)| workgroups(count, unit, row.upper_bound, row.table_assumed));
        table.row(&[
            &format!("{}{}", row.target, row.features),
            &row.wave_size,
            &format!("{}{assumed}", row.workgroup_size),
            &row.static_lds,
            &or(row.dynamic_lds, "unknown"),
            &or(row.allocated_lds, "-"),
            &row.vgprs,
            &row.sgprs,
            &row.scratch,
            &or(fit, "-"),
            &or(row.limited_by, "-"),
            &row.kernel,
        ]);
    }
    table.print(out)?;
    let any = |test: fn(&KernelLds) -> bool| rows.iter().any(test);
    if any(|row| row.workgroup_size_assumed) {
        let remedy = "give the launch's with --workgroup N";
        writeln!(out, "* assumed: the kernel's declared maximum; {remedy}")?;
    }
    if any(|row| row.unit.is_none()) {
        writeln!(out, "- the target is not in wavetile's table")?;
    }
    print_legend(
        any(|row| row.upper_bound).then_some(Doubt::DynamicLds),
        any(|row| row.table_assumed),
        out,
    )
}

fn csv(rows: &[KernelLds]) -> Table {
    #[rustfmt::skip]
    let mut table = Table::new(&[
        "target", "kernel", "wave_size", "workgroup_size", "workgroup_size_assumed", "static_lds",
        "dynamic_lds", "allocated_lds", "vgprs", "agprs", "sgprs", "scratch", "workgroups_per_cu",
        "unit", "waves_per_simd", "limited_by", "upper_bound", "table_assumed", "warnings",
        "features",
    ]);
    for row in rows {
        table.row(&[
            &row.target,
            &row.kernel,
            &row.wave_size,
            &row.workgroup_size,
            &row.workgroup_size_assumed,
            &row.static_lds,
            &or(row.dynamic_lds, "unknown"),
            &or(row.allocated_lds, ""),
            &row.vgprs,
            &row.agprs,
            &row.sgprs,
            &row.scratch,
            &or(row.workgroups_per_cu, ""),
            &or(row.unit, ""),
            &or(row.waves_per_simd, ""),
            &or(row.limited_by, ""),
            &row.upper_bound,
            &row.table_assumed,
            &row.warnings.join("; "),
            &row.features,
        ]);
    }
    table
}
