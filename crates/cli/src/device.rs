//! Choosing a device, and running work on it.

use std::panic::{self, AssertUnwindSafe};

use anyhow::{Result, anyhow};
use cubecl::{client::Client, future::block_on};
use wavetile::Arch;
use wavetile_suite::Device;

use crate::note;

#[derive(clap::Args)]
pub struct DeviceChoice {
    /// hip[:N], cuda[:N] or emu:ARCH [default: the first GPU, else the emulator]
    #[arg(long, value_name = "D")]
    device: Option<Device>,
}

impl DeviceChoice {
    /// Opens the requested device. With no `--device`, it opens the first GPU or else an emulator, and
    /// prints which.
    pub fn open(&self) -> Result<Client> {
        if let Some(device) = self.device {
            return device.open_unchecked();
        }
        if let Some((gpu, client)) = Device::first_gpu(|error| note(format_args!("{error:#}"))) {
            note(format_args!("using {gpu}"));
            return Ok(client);
        }
        // Every emulator gives the same bytes, and wider waves are quicker to interpret.
        let emulator = Device::Emulator(Arch::Gfx950);
        note(format_args!("using {emulator}, as there is no GPU to use"));
        emulator.open_unchecked()
    }
}

/// Runs one test case or benchmark job, and turns a panic into an error. It then waits for the device,
/// so that a fault in a launch whose output was never read is not blamed on the next case or job.
pub fn run_to_end<T>(client: &Client, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    let synced = block_on(client.sync());
    let value = result.map_err(|_| anyhow!("it panicked; standard error has the message"))??;
    synced?;
    Ok(value)
}
