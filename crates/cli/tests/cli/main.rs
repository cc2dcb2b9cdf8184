//! Runs the `wavetile` program as a user would.

mod banks;
#[path = "../../../inspect/tests/inspect/fixture.rs"]
mod fixture;
mod program;
mod reports;
