//! `wavetile check`: runs the device suite, and prints a report that is fit to paste into a bug.

use std::{
    io::Write,
    num::NonZeroUsize,
    panic::{self, AssertUnwindSafe},
    sync::{Mutex, PoisonError, mpsc},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use cubecl::{client::Client, future::block_on};
use wavetile::{Arch, Target, target::run_as};
use wavetile_suite::{Case, Device, Outcome, cases};

use crate::{
    header::{print_build, print_device},
    table::{Table, or},
};

/// The device memory that each case is allowed when several run at once. Few take as much.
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
    /// Run an NVIDIA GPU with the kernels and the LDS of an older chip, such as sm_80
    #[arg(long = "as", value_name = "ARCH", requires = "devices")]
    older: Option<Arch>,
    /// Run this many cases at once on a GPU that wavetile-attach opens [default: one for each core,
    /// as far as the GPU's memory allows]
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
    /// Counts a case, and returns what to print for it.
    fn count(&mut self, result: Result<(Outcome, Duration)>) -> String {
        let (count, text) = match result {
            Ok((Outcome::Passed, time)) => (&mut self.passed, format!("ok ({time:.1?})")),
            Ok((Outcome::Skipped(reason), _)) => (&mut self.skipped, format!("skipped: {reason}")),
            Err(error) => (&mut self.failed, format!("FAILED\n{error:#}")),
        };
        *count += 1;
        text.trim_end().replace('\n', "\n      ")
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
    let named = !devices.is_empty();
    if !named {
        devices = [&Device::BOTH_WAVE_SIZES[..], &Device::gpus()].concat();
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
                let mut tally = Tally {
                    wave_size: Some(target.wave_size),
                    ..Tally::default()
                };
                let chosen = Vec::from_iter(chosen);
                match &clients(device, client, jobs, chosen.len())?[..] {
                    [client] => run_in_order(client, &chosen, &mut tally, out)?,
                    clients => run_at_once(clients, &chosen, &mut tally, out)?,
                }
                tally
            }
            // A machine may have a GPU's driver and not its compiler, which is no fault of ours.
            Err(error) if is_gpu && !named && device.is_attached() => {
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

/// A client for each case that may run at once. Most of a case's time goes to compiling, which each
/// client of `wavetile-attach` does on a thread of its own.
fn clients(
    device: Device,
    first: Client,
    jobs: Option<NonZeroUsize>,
    cases: usize,
) -> Result<Vec<Client>> {
    let room = first.properties().memory.max_memory().unwrap_or(0) / MEMORY_OF_JOB;
    let usual = || {
        thread::available_parallelism()
            .map_or(1, usize::from)
            .min(room as usize)
    };
    let jobs = match device.is_attached() {
        true => jobs.map_or_else(usual, usize::from).min(cases),
        false => 1,
    };
    let others = (1..jobs).map(|_| device.open());
    [Ok(first)].into_iter().chain(others).collect()
}

fn run_in_order(
    client: &Client,
    cases: &[&Case],
    tally: &mut Tally,
    out: &mut dyn Write,
) -> Result<()> {
    for case in cases {
        // If the driver takes the process down, the last line names the case.
        write!(out, "  {} ... ", case.name)?;
        out.flush()?;
        writeln!(out, "{}", tally.count(run_case(case, client)))?;
    }
    Ok(())
}

/// Prints the cases as they finish.
fn run_at_once(
    clients: &[Client],
    cases: &[&Case],
    tally: &mut Tally,
    out: &mut dyn Write,
) -> Result<()> {
    let (waiting, (report, reports)) = (Mutex::new(cases.iter()), mpsc::channel());
    let next = || {
        waiting
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .next()
    };
    thread::scope(|scope| {
        for client in clients {
            let report = report.clone();
            let run = move |case: &&Case| report.send((case.name, run_case(case, client))).ok();
            scope.spawn(move || std::iter::from_fn(next).try_for_each(run));
        }
        drop(report);
        for (name, result) in reports {
            writeln!(out, "  {name} ... {}", tally.count(result))?;
            out.flush()?;
        }
        anyhow::Ok(())
    })?;
    if tally.failed > 0 {
        let advice =
            "a kernel that faults fails the cases beside it too; `--jobs 1` tells them apart";
        writeln!(out, "  ({advice})")?;
    }
    Ok(())
}

/// How a case ended, and the time that it took.
fn run_case(case: &Case, client: &Client) -> Result<(Outcome, Duration)> {
    let start = Instant::now();
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| (case.run)(client)));
    // A launch whose output the case never read may have failed, and is not the next one's fault.
    let synced = block_on(client.sync());
    let outcome = outcome.map_err(|_| anyhow!("it panicked; standard error has the message"))??;
    synced?;
    // Other clients cannot use what this one's pools keep.
    client.memory_cleanup()?;
    Ok((outcome, start.elapsed()))
}
