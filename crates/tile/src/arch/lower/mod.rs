//! How each instruction is spelled for its vendor, and how CubeCL's two back ends emit that.
//!
//! To add an instruction, give it a row in `amd` or `ptx`; `cpp` and `llvm` know none by name.

mod amd;
mod cpp;
#[cfg(any(feature = "hip", feature = "cuda"))]
mod llvm;
mod ptx;
