//! What `convert`, `quantize` and `dequantize` share: their arguments, the progress bar and the table
//! of errors.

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
    /// The file or folder to write; it is written completely or not at all
    #[arg(value_name = "OUT")]
    output: PathBuf,
    /// Replace OUT if it is a file, an empty folder, or a folder that wavetile wrote
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    device: DeviceChoice,
}

impl Files {
    /// Opens the input, plans the output with `plan`, writes it, and passes the changed tensors to
    /// `print`.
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
        // The notes come last, so that a long table does not push them off the screen.
        plan.notes().iter().chain(&report.notes).for_each(note);
        Ok(())
    }
}

/// Stops glibc from returning freed buffers to the system. On an emulator, each block of a tensor
/// passes through several new buffers of a few megabytes, whose page faults would otherwise take a
/// third of the run time.
fn keep_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    for (option, megabytes) in [(libc::M_MMAP_THRESHOLD, 32), (libc::M_TOP_PAD, 64)] {
        // SAFETY: `mallopt` takes no pointers, and holds the allocator's lock while it sets the option.
        unsafe { libc::mallopt(option, megabytes << 20) };
    }
}

/// Prints a table with the error of each changed tensor. `too_large` is the title of the column that
/// counts the values that overflowed or saturated.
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
