//! Launches the faulty kernels of the checker's tests, so that a GPU's own tools can judge them.

#[path = "../../crates/emu/tests/emulator/planted.rs"]
mod kernels;

use anyhow::Result;
use kernels::{CkFaults, Missing, copy_like_ck, transpose_by_hand, transpose_by_windows};
use wavetile_suite::Device;

/// A kernel, with or without a fault.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Planted {
    /// Two tiles through one LDS buffer, indexed by hand. It has no fault.
    Hand,
    HandNoBarrierBeforeRead,
    HandNoBarrierBeforeReuse,
    /// The same with windows. It has no fault.
    Windows,
    WindowsNoBarrierBeforeRead,
    WindowsNoBarrierBeforeReuse,
    /// CK Tile's copy through LDS. It has no fault.
    Ck,
    /// It gives a wrong output, but has no race.
    CkZeroStrides,
    CkSurplusThreads,
    CkBoth,
}

pub fn run(device: Device, planted: Planted) -> Result<()> {
    let client = &device.open()?;
    let ck = |zero_strides, surplus_threads| {
        copy_like_ck(
            client,
            CkFaults {
                zero_strides,
                surplus_threads,
            },
        )
    };
    let is_right = match planted {
        Planted::Hand => transpose_by_hand(client, Missing::Nothing),
        Planted::HandNoBarrierBeforeRead => transpose_by_hand(client, Missing::BeforeRead),
        Planted::HandNoBarrierBeforeReuse => transpose_by_hand(client, Missing::BeforeReuse),
        Planted::Windows => transpose_by_windows(client, Missing::Nothing),
        Planted::WindowsNoBarrierBeforeRead => transpose_by_windows(client, Missing::BeforeRead),
        Planted::WindowsNoBarrierBeforeReuse => transpose_by_windows(client, Missing::BeforeReuse),
        Planted::Ck => ck(false, false),
        Planted::CkZeroStrides => ck(true, false),
        Planted::CkSurplusThreads => ck(false, true),
        Planted::CkBoth => ck(true, true),
    }?;
    println!(
        "the output on {device} is {}",
        if is_right { "right" } else { "wrong" }
    );
    Ok(())
}
