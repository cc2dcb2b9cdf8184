//! Prints the header of the `check` and `bench` reports, which describes the build and the device.

use std::{
    env::consts::{ARCH, OS},
    io::{self, Write},
};

use cubecl::client::Client;
use wavetile::Target;
use wavetile_suite::Device;

use crate::table::or;

/// Prints the version, the system and the GPU features of this build.
pub fn print_build(out: &mut dyn Write) -> io::Result<()> {
    let features = [
        ("hip", cfg!(feature = "hip")),
        ("hip-cpp", cfg!(feature = "hip-cpp")),
        ("cuda", cfg!(feature = "cuda")),
        ("cuda-cpp", cfg!(feature = "cuda-cpp")),
    ];
    let features: Vec<_> = features.iter().filter(|f| f.1).map(|f| f.0).collect();
    let features = if features.is_empty() {
        "none".to_owned()
    } else {
        features.join(", ")
    };
    let version = env!("CARGO_PKG_VERSION");
    writeln!(
        out,
        "wavetile {version} on {OS} {ARCH}; GPU features: {features}"
    )
}

/// Prints the device's name, wave size, LDS size, instruction set and runtime.
pub fn print_device(
    device: Device,
    target: &Target,
    client: &Client,
    out: &mut dyn Write,
) -> io::Result<()> {
    let identity = &client.properties().identity;
    let what = match device {
        Device::Emulator(_) => "emulated on the CPU".to_owned(),
        _ => format!("{} ({})", identity.name, identity.fingerprint),
    };
    let instructions = or(target.instruction_set(), "portable");
    writeln!(
        out,
        "{device}: {what}, wave size {}, {} bytes of LDS, {instructions} instructions, runtime {}",
        target.wave_size,
        target.lds_limit,
        client.name()
    )
}
