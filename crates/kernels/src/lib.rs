//! Ready kernels built on wavetile: convert, transpose and quantise.
