//! A CubeCL runtime on the HIP or CUDA driver, for memory and streams that CubeCL does not own.
//!
//! It runs any `#[cube]` kernel through CubeCL's C++ generator and hipRTC or NVRTC. It loads those
//! libraries as the program runs, so it builds with no GPU, no toolkit and no LLVM. It also opens
//! gfx950, which `cubecl-hip` does not.
//!
//! - [`open`] gives a client on a stream of its own.
//! - [`Stream::join`] puts kernels on your stream, and [`Stream::wrap`] lends them your pointers.
//!
//! ```no_run
//! use wavetile::{Format, TensorView};
//! use wavetile_attach::Api;
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let client = wavetile_attach::open(Api::Hip, 0)?;
//! let tensor = TensorView::from_slice(&client, &[1.0_f32, 2.0], &[1, 2])?;
//! assert_eq!(tensor.format(), Format::F32);
//! # Ok(())
//! # }
//! ```
//!
//! Compiled kernels are kept in `wavetile/kernels` in the user's cache folder. Set `WAVETILE_CACHE`
//! to another folder, or to `off`.

pub mod compile;
mod device;
mod driver;
mod error;
mod library;
mod server;
mod stream;

use std::fmt;

use cubecl::client::Client;

pub use self::{error::Error, stream::Stream};

/// The driver of a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Api {
    /// AMD's, with hipRTC as its compiler.
    Hip,
    /// NVIDIA's, with NVRTC as its compiler.
    Cuda,
}

impl fmt::Display for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Api::Hip => "hip",
            Api::Cuda => "cuda",
        })
    }
}

/// The number of GPUs that the driver has. A driver that is not installed is an error.
pub fn device_count(api: Api) -> Result<usize, Error> {
    driver::Driver::get(api)?.device_count()
}

/// The instruction set of the GPU with this `index`. This neither opens it nor needs its compiler.
pub fn isa(api: Api, index: usize) -> Result<compile::Isa, Error> {
    Ok(device::Probe::new(driver::Driver::get(api)?, index)?
        .chip()?
        .1)
}

/// Opens the GPU with this `index`, and returns a client on a new stream of its own.
///
/// Each call gives another stream, with its own thread and its own tensors. They share the compiled
/// kernels, and can compile different ones at the same time.
pub fn open(api: Api, index: usize) -> Result<Client, Error> {
    server::start(device::Device::get(api, index)?, None)
}
