//! Compile CubeCL kernels for AMD targets with no GPU, and read code objects and counters.
