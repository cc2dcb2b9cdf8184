//! The emulator and its checker, tested through raw CubeCL kernels.

mod execution;
mod support;
