//! `wavetile bench`: times the ready kernels against a plain copy, and prints a report that can be
//! pasted into a bug.

use std::{io::Write, time::Instant};

use anyhow::{Context, Result, ensure};
use cubecl::client::Client;
use wavetile::Target;
use wavetile_suite::{
    Device,
    bench::{
        Figures, Job, Size, is_refusal, jobs,
        timing::{SAMPLES, SETS},
    },
};

use crate::{
    device::run_to_end,
    header::{print_build, print_device},
    table::or,
};

/// Time the ready kernels and compare them with a plain copy, in about a minute
#[derive(clap::Args)]
pub struct Arguments {
    /// hip[:N], cuda[:N] or emu:ARCH [default: the first GPU]
    #[arg(long, value_name = "D")]
    device: Option<Device>,
    /// Run only the jobs whose name contains this text
    #[arg(long, value_name = "TEXT")]
    filter: Option<String>,
}

pub fn run(Arguments { device, filter }: Arguments, out: &mut dyn Write) -> Result<()> {
    let start = Instant::now();
    let (device, client) = match device {
        Some(device) => (device, device.open_unchecked()?),
        None => Device::first_gpu(|error| crate::note(format_args!("{error:#}"))).context(
            "this program finds no GPU to time; `--device hip` or `--device cuda` says why, and \
             `--device emu:gfx942` tries the command without one",
        )?,
    };
    let size = match device {
        Device::Emulator(_) => Size::Tiny,
        _ => Size::Full,
    };
    let mut jobs = jobs(&client, size)?;
    if let Some(text) = &filter {
        let names = Vec::from_iter(jobs.iter().map(Job::name)).join("; ");
        jobs.retain(|job| job.name().contains(text));
        ensure!(
            !jobs.is_empty(),
            "no job has `{text}` in its name; the jobs are: {names}"
        );
    }
    print_build(out)?;
    print_device(device, &Target::of(&client)?, &client, out)?;
    print_method(size, out)?;
    let failed = print_rows(&client, &mut jobs, out)?;
    writeln!(out, "\nfinished in {:.0} s", start.elapsed().as_secs_f64())?;
    ensure!(failed == 0, "{failed} of {} jobs failed", jobs.len());
    Ok(())
}

fn print_method(size: Size, out: &mut dyn Write) -> Result<()> {
    match size {
        Size::Full => writeln!(
            out,
            "A time is the median of {SAMPLES} samples of graph replays over {SETS} or more rotating \
             random inputs."
        ),
        Size::Tiny => writeln!(
            out,
            "These times are the emulator's, on tiny shapes. They mean nothing for the chip."
        ),
    }?;
    Ok(writeln!(
        out,
        "The copy is a plain kernel that moves as many bytes. Each result is spot-checked on the host.\n"
    )?)
}

/// Runs the jobs, prints each row as it finishes, and returns how many failed.
fn print_rows(client: &Client, jobs: &mut [Job], out: &mut dyn Write) -> Result<usize> {
    // A job's shape can only shrink, so the column widths are known before any job has run.
    let widest = |cell: fn(&Job) -> usize| jobs.iter().map(cell).max().unwrap_or_default();
    let (names, shapes) = (widest(|it| it.name().len()), widest(|it| it.shape().len()));
    let titles = aligned(["us", "GB/s", "of copy", "TFLOP/s"].map(String::from));
    writeln!(out, "{:names$}  {:shapes$}{titles}", "job", "shape")?;
    let mut failed = 0;
    for job in jobs {
        // Print the name first, so that it is the last line if the driver crashes the process.
        write!(out, "{:names$}  ", job.name())?;
        out.flush()?;
        let result = match run_to_end(client, || job.measure(client)) {
            Ok(figures) => aligned(cells(figures)),
            Err(error) if is_refusal(&error) => format!("  refused: {error:#}"),
            Err(error) => {
                failed += 1;
                format!("  FAILED: {error:#}")
            }
        };
        let result = result.trim_end().replace('\n', "\n    ");
        writeln!(out, "{:shapes$}{result}", job.shape())?;
        out.flush()?;
    }
    Ok(failed)
}

fn cells(figures: Figures) -> [String; 4] {
    let share = |[ours, copy]: [f64; 2]| format!("{:.0}%", 100.0 * ours / copy);
    [
        Some(rounded(figures.microseconds)),
        figures.bandwidths.map(|[ours, _]| rounded(ours)),
        figures.bandwidths.map(share),
        figures.teraflops.map(rounded),
    ]
    .map(|cell| or(cell, "-"))
}

/// Formats to three significant digits, but keeps the whole integer part and at most five decimals.
fn rounded(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 5.0) as usize;
    format!("{value:.decimals$}")
}

fn aligned(cells: [String; 4]) -> String {
    cells.map(|cell| format!("  {cell:>7}")).concat()
}
