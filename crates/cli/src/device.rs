//! The `--device` option of the commands that work on files.

use anyhow::Result;
use cubecl::client::Client;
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
