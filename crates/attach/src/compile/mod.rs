//! From a `#[cube]` kernel to code for a GPU, through CubeCL's C++ generator and hipRTC or NVRTC.
//!
//! None of the public items needs a GPU. `wavetile-inspect` compiles with them too, so the code that
//! it shows is the code that runs.

mod cache;
mod kernels;
mod rtc;
mod source;

pub(crate) use kernels::{Kernel, Kernels};
pub use rtc::{Rtc, hip_options};
pub use source::{Generator, Source};
pub use wavetile_server::Isa;
