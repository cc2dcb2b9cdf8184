//! A CubeCL runtime on the CPU with wave32 or wave64, and a checker for wave and LDS faults.
//!
//! Any `#[cube]` kernel runs through an ordinary [`Client`](cubecl::client::Client):
//!
//! ```
//! use cubecl::prelude::*;
//!
//! #[cube(launch)]
//! fn count_lanes(out: &mut [u32]) {
//!     out[UNIT_POS as usize] = plane_sum(1u32);
//! }
//!
//! # fn main() {
//! wavetile_emu::on_both_wave_sizes(|client| {
//!     let out = client.empty(64 * 4);
//!     // SAFETY: the buffer holds 64 words.
//!     let arg = unsafe { BufferArg::from_raw_parts(out.clone(), 64) };
//!     count_lanes::launch(client, CubeCount::new_single(), CubeDim::new_1d(64), arg);
//!     let wave_size = client.properties().hardware.plane_size_max;
//!     assert_eq!(u32::from_bytes(&client.read_one(out).unwrap()), [wave_size; 64]);
//! });
//! # }
//! ```
//!
//! The emulator proves a kernel's logic. It says nothing of a GPU's compiler or speed.

mod check;
mod compile;
mod emulator;
mod fault;
mod hardware;
mod lanes;
mod matrix;
mod moves;
mod program;
mod record;
mod report;
mod run;
mod runtime;
mod scaled;

pub use emulator::{DEFAULT_STEP_LIMIT, Emulator, on_both_wave_sizes};
pub use fault::Fault;
pub use record::{Launch, LdsAccess, SyncKind, SyncPoint, Trace, WaveAccess};
pub use report::{Access, AccessKind, LdsBarrier, Memory, Report, Thread, Wait, WaitCause};
pub use runtime::{EmulatorDevice, EmulatorRuntime, EmulatorServer};
