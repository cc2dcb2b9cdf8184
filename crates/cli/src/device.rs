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
        let device = self.device.unwrap_or_else(|| {
            let gpu = Device::gpus().first().copied();
            // Every emulator gives the same bytes, and wider waves are quicker to interpret.
            let device = gpu.unwrap_or(Device::Emulator(Arch::Gfx950));
            let why = if gpu.is_some() {
                ""
            } else {
                ", as this build finds no GPU"
            };
            note(format_args!("using {device}{why}"));
            device
        });
        device.open_unchecked()
    }
}
