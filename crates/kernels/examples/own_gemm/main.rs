//! A short GEMM of your own, which gains bias, GELU and fp8 output from one epilogue call.
//!
//! Run it with `cargo run -p wavetile-kernels --example own_gemm`.

mod kernel;
#[path = "../layer/mod.rs"]
mod layer;

use wavetile::{Arch, TensorView};
use wavetile_emu::Emulator;

use layer::{K, Layer, M, N, values};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for arch in [Arch::Gfx942, Arch::Gfx1201, Arch::Sm90] {
        let client = Emulator::new(arch).client();
        let layer = Layer::new(&client)?;
        let a = TensorView::from_slice(&client, &values(M * K), &[M, K])?;
        let b = TensorView::from_slice(&client, &values(N * K), &[N, K])?.transpose()?;
        kernel::multiply(&client, &a, &b, &layer.spec)?;
        layer.check(&client, arch)?;
    }
    Ok(())
}
