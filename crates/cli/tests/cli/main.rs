//! Runs the `wavetile` program as a user would.

mod banks;
mod bench;
mod convert;
#[path = "../../../inspect/tests/inspect/fixture.rs"]
mod fixture;
mod folders;
mod four_bits;
mod kernels;
mod layouts;
mod model_files;
mod names;
mod not_finite;
mod program;
mod published;
mod quantize;
mod reports;
