//! `wavetile check`: runs the device suite, and prints a report that can be pasted into a bug.

mod case;
mod workers;

use std::{io::Write, num::NonZeroUsize, thread};

use anyhow::{Context, Result, ensure};
use cubecl::client::Client;
use wavetile::{Arch, Target, target::run_as};
use wavetile_suite::{Case, Device, cases};

use self::case::{Ending, run_case};
use crate::{
    header::{print_build, print_device},
    note,
    table::{Table, or},
};

/// The device memory to budget for each worker process. Most cases need less.
const MEMORY_OF_JOB: u64 = 4 << 30;

/// Run the device suite on emulators and GPUs
#[derive(clap::Args)]
pub struct Arguments {
    /// hip[:N], cuda[:N] or emu:ARCH; may be repeated. A GPU named here runs every case
    /// [default: a wave32 and a wave64 emulator, and each GPU]
    #[arg(long = "device", value_name = "D")]
    devices: Vec<Device>,
    /// Run every case on every device, not only the quick ones
    #[arg(long)]
    all: bool,
    /// Run the cases, quick or not, whose name contains this text
    #[arg(long, value_name = "TEXT")]
    filter: Option<String>,
    /// Make an NVIDIA GPU use the kernels and the LDS limit of an older chip, such as sm_80
    #[arg(long = "as", value_name = "ARCH", requires = "devices")]
    older: Option<Arch>,
    /// Run this many cases at once, each in a process of its own [default: 1 on an emulator; on a
    /// GPU, one for each core, as far as its memory allows]
    #[arg(long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
}

#[derive(Default)]
struct Tally {
    wave_size: Option<usize>,
    passed: usize,
    skipped: usize,
    failed: usize,
}

impl Tally {
    fn count(&mut self, ending: &Ending) {
        match ending {
            Ending::Passed(_) => self.passed += 1,
            Ending::Skipped(_) => self.skipped += 1,
            Ending::Failed(_) => self.failed += 1,
        }
    }
}

pub fn run(arguments: Arguments, out: &mut dyn Write) -> Result<()> {
    let Arguments {
        mut devices,
        all,
        filter,
        older,
        jobs,
    } = arguments;
    let mut cases = cases();
    if let Some(text) = &filter {
        cases.retain(|case| case.name.contains(text));
        ensure!(!cases.is_empty(), "no case has `{text}` in its name");
    }
    if let Some(device) = workers::assigned_device() {
        return workers::serve(&open(device, older)?.1, &cases, out);
    }
    let named = !devices.is_empty();
    if !named {
        let gpus = Device::find_gpus(|error| note(format_args!("{error:#}")));
        devices = [&Device::BOTH_WAVE_SIZES[..], &gpus].concat();
    }
    print_build(out)?;

    let mut summary = Table::new(&[
        "device",
        "wave size",
        "passed",
        "skipped",
        "failed",
        "result",
    ]);
    let mut failures = Vec::new();
    for device in devices {
        let is_gpu = !matches!(device, Device::Emulator(_));
        let every = all || filter.is_some() || (named && is_gpu);
        let chosen = cases.iter().filter(|case| every || case.quick);
        writeln!(out)?;
        let tally = match open(device, older) {
            Ok((target, client)) => {
                print_device(device, &target, &client, out)?;
                out.flush()?;
                let jobs = jobs.map_or_else(|| usual_jobs(device, &client), usize::from);
                Tally {
                    wave_size: Some(target.wave_size),
                    ..run_cases(device, &client, chosen.collect(), jobs, out)?
                }
            }
            Err(error) if !named && Device::lacks_software(&error) => {
                writeln!(out, "{device}: skipped: {error:#}")?;
                continue;
            }
            Err(error) => {
                writeln!(out, "{device}: not opened")?;
                failures.push(format!("{error:#}"));
                Tally::default()
            }
        };
        if tally.failed > 0 {
            failures.push(format!("{} failed on {device}", tally.failed));
        }
        let result = match tally {
            Tally {
                wave_size: None, ..
            } => "NOT OPENED",
            Tally { failed: 1.., .. } => "FAILED",
            Tally { passed: 0, .. } => "nothing ran",
            _ => "ok",
        };
        let wave_size = or(tally.wave_size, "-");
        summary.row(&[
            &device,
            &wave_size,
            &tally.passed,
            &tally.skipped,
            &tally.failed,
            &result,
        ]);
    }
    writeln!(out)?;
    summary.print(out)?;
    ensure!(failures.is_empty(), "{}", failures.join("; "));
    Ok(())
}

fn open(device: Device, older: Option<Arch>) -> Result<(Target, Client)> {
    let client = device.open()?;
    if let Some(arch) = older {
        run_as(client.properties(), arch).context(device)?;
    }
    Ok((Target::of(&client)?, client))
}

/// The default for `--jobs`. An emulator gets one process, because it already runs a kernel's
/// workgroups on all cores.
fn usual_jobs(device: Device, client: &Client) -> usize {
    if matches!(device, Device::Emulator(_)) {
        return 1;
    }
    let room = client.properties().memory.max_memory().unwrap_or(0) / MEMORY_OF_JOB;
    thread::available_parallelism()
        .map_or(1, usize::from)
        .min(room as usize)
}

fn run_cases(
    device: Device,
    client: &Client,
    mut cases: Vec<&Case>,
    jobs: usize,
    out: &mut dyn Write,
) -> Result<Tally> {
    let (mut tally, jobs) = (Tally::default(), jobs.min(cases.len()));
    if jobs > 1 {
        cases = workers::run(device, jobs, cases, |case, ending| {
            tally.count(&ending);
            writeln!(out, "  {} ... {ending}", case.name)?;
            Ok(out.flush()?)
        })?;
    }
    for case in cases {
        // Print the name first, so that it is the last line if the driver crashes the process.
        write!(out, "  {} ... ", case.name)?;
        out.flush()?;
        let ending = run_case(case, client);
        tally.count(&ending);
        writeln!(out, "{ending}")?;
    }
    Ok(tally)
}
