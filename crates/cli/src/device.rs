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
    /// Opens the device that was asked for, or names the one that stands in for no choice.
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

/// Runs one case or job, and waits for the device. A panic becomes an error, and a fault in a launch
/// whose output was never read is reported now, and not with the next piece of work.
pub fn run_to_end<T>(client: &Client, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    let synced = block_on(client.sync());
    let value = result.map_err(|_| anyhow!("it panicked; standard error has the message"))??;
    synced?;
    Ok(value)
}
