//! The emulator and its checker, tested through raw CubeCL kernels.

mod atomics;
mod bounds;
mod checker;
mod device;
mod execution;
mod planted;
mod races;
mod support;
mod waves;
