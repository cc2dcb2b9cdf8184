//! What the commands on checkpoints share: their paths, the progress bar and the table of losses.

use std::{io::Write, path::PathBuf};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use wavetile::{Target, target::RuntimeKind};
use wavetile_checkpoint::{Change, Checkpoint, Destination, Operation, Plan};

use crate::{
    device::DeviceChoice,
    note,
    table::{Table, or},
};

/// The arguments that every command on a checkpoint takes.
#[derive(clap::Args)]
pub struct Files {
    /// The safetensors file to read; `quantize` and `dequantize` also take a model's folder
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// The file or folder to write; it appears whole or not at all
    #[arg(value_name = "OUT")]
    output: PathBuf,
    /// Replace OUT if it is a file, an empty folder, or a folder that wavetile wrote
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    device: DeviceChoice,
}

impl Files {
    /// Writes what `plan` makes of the input, and hands the changes to `print`.
    pub fn rewrite(
        &self,
        plan: impl FnOnce(&Checkpoint) -> Result<Plan>,
        print: impl FnOnce(&[Change]) -> Result<()>,
    ) -> Result<()> {
        let plan = plan(&Checkpoint::open(&self.input)?)?;
        let mut destination = Destination::new(&self.output);
        destination.force = self.force;
        let client = self.device.open()?;
        if Target::of(&client)?.runtime == RuntimeKind::Emulator {
            keep_freed_memory();
        }

        let template = "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";
        let bar = ProgressBar::no_length().with_style(ProgressStyle::with_template(template)?);
        let report = plan.write(&client, &destination, |done, total| {
            bar.set_length(total);
            bar.set_position(done);
        });
        bar.finish_and_clear();
        let report = report?;
        print(&report.changes)?;
        // They come last, where a long table does not push them off the screen.
        plan.notes().iter().chain(&report.notes).for_each(note);
        Ok(())
    }
}

/// On an emulator, each block of a tensor passes through several new buffers of a few megabytes.
/// glibc would hand each one back to the system, and the page faults would take a third of the time.
fn keep_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    for (option, megabytes) in [(libc::M_MMAP_THRESHOLD, 32), (libc::M_TOP_PAD, 64)] {
        // SAFETY: it takes two numbers, and sets a threshold of the allocator under its lock.
        unsafe { libc::mallopt(option, megabytes << 20) };
    }
}

/// Prints what each change cost. `too_large` heads the count of values that were too large.
pub fn print_losses(changes: &[Change], too_large: &str, out: &mut dyn Write) -> Result<()> {
    let header = [
        "action",
        "error",
        too_large,
        "not finite",
        "became zero",
        "shape",
        "tensor",
    ];
    let mut table = Table::new(&header);
    for Change {
        name,
        shape,
        operation,
        loss,
        ..
    } in changes
    {
        let action = match operation {
            Operation::Convert => "converted",
            Operation::Quantize => "quantised",
            Operation::Dequantize => "dequantised",
            Operation::Reencode => "re-encoded",
            Operation::Double => "doubled",
        };
        let error = loss.error().map(|error| format!("{:.2}%", 100.0 * error));
        table.row(&[
            &action,
            &or(error, "-"),
            &loss.overflowed,
            &loss.not_finite,
            &loss.zeroed,
            &format!("{shape:?}"),
            name,
        ]);
    }
    table.print(out)?;
    Ok(out.flush()?)
}
