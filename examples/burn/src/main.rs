//! Runs Burn's tensors through the operations of `ops.rs`, and checks the results.
//!
//! Run it with `cargo run --release -p wavetile-burn-example --features cuda -- cuda`, or with `hip`
//! in both places.

mod checks;
mod ops;
mod reference;

use std::{env, process::ExitCode};

use burn::tensor::Device;

fn main() -> ExitCode {
    let device = match env::args().nth(1).as_deref() {
        #[cfg(feature = "cuda")]
        Some("cuda") => Device::cuda(0),
        #[cfg(feature = "hip")]
        Some("hip") => Device::rocm(0),
        _ => {
            eprintln!("give `cuda` or `hip` as the argument, and build with that feature");
            return ExitCode::from(2);
        }
    };
    let mut status = ExitCode::SUCCESS;
    for (name, check) in checks::ALL {
        match check(&device) {
            Ok(()) => println!("ok      {name}"),
            Err(error) => {
                println!("FAILED  {name}: {error:#}");
                status = ExitCode::FAILURE;
            }
        }
    }
    status
}
