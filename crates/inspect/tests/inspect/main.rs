//! Tests of the binary reader, the occupancy model and the counter reader.

mod binaries;
mod counters;
mod fixture;
mod llvm;
mod occupancy;
