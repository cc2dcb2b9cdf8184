//! Compiles recorded launches with no GPU, so that what is inspected is what a launch would build.
//!
//! ```
//! use cubecl::prelude::*;
//! use wavetile::Arch;
//! use wavetile_inspect::compile::{Source, record};
//!
//! #[cube(launch)]
//! fn reverse(data: &mut [u32]) {
//!     let mut lds = Shared::<[u32]>::new_slice(256usize);
//!     lds[UNIT_POS as usize] = data[UNIT_POS as usize];
//!     sync_cube();
//!     data[UNIT_POS as usize] = lds[255 - UNIT_POS as usize];
//! }
//!
//! # fn main() -> Result<(), wavetile_inspect::Error> {
//! let launches = record(Arch::Gfx942, |client| {
//!     // SAFETY: the buffer holds 256 words.
//!     let data = unsafe { BufferArg::from_raw_parts(client.empty(1024), 256) };
//!     reverse::launch(client, CubeCount::new_single(), CubeDim::new_1d(256), data);
//!     Ok::<_, wavetile::Error>(())
//! })?;
//! let source = Source::new(&launches[0])?;
//! assert_eq!((source.needs.wave_size, source.needs.dynamic_lds), (64, 1024));
//! # Ok(())
//! # }
//! ```

mod clang;
mod code_object;
mod disassembly;
mod flow;
mod hiprtc;
mod instruction;
mod llvm;
mod rocm;
mod source;

pub use clang::Clang;
pub use code_object::{CodeObject, Compiler};
use cubecl::client::Client;
pub use disassembly::Disassembly;
pub(crate) use flow::Cycle;
pub use instruction::{Instruction, Kind};
pub use source::{Needs, Source};
use wavetile::{Arch, Descriptor, Format, TensorView};
use wavetile_emu::Emulator;
pub use wavetile_emu::Launch;

/// Records the launches that `work` makes on a device of `arch`, without running them.
pub fn record<E>(
    arch: Arch,
    work: impl FnOnce(&Client) -> Result<(), E>,
) -> Result<Vec<Launch>, E> {
    let emulator = Emulator::new(arch).without_checker().recording();
    work(&emulator.client())?;
    Ok(emulator.take_launches())
}

/// A dense tensor with no contents, for a launch that is only recorded.
pub fn placeholder(
    client: &Client,
    format: Format,
    lengths: &[usize],
) -> Result<TensorView, wavetile::Error> {
    let descriptor = Descriptor::dense(lengths)?;
    TensorView::new(
        &client.empty(descriptor.span() * format.bytes()),
        format,
        descriptor,
    )
}
