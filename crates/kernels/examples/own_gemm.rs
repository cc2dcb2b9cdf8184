//! A short GEMM of your own, which gains bias, GELU and fp8 output from one epilogue call.
//!
//! Run it with `cargo run -p wavetile-kernels --example own_gemm`.

mod layer;

use cubecl::prelude::*;
use wavetile::{
    Arch, Axis, Epilogue, Format, Grid, Lds, Plan, Product, Staging, TensorView, Tile, View, launch,
};
use wavetile_emu::Emulator;

use layer::{K, Layer, M, N, values};

const DEPTH: usize = 64;

#[cube(launch, address_type = "dynamic")]
fn gemm(
    a: &View,
    b: &View,
    lds: &Lds,
    epilogue: &mut Epilogue,
    grid: &Grid,
    #[comptime] staging: Staging,
) {
    let (origin, stage) = (grid.origin(), lds.stage(staging, 0));
    let mut a_window = a.window(staging.a(), &origin.with(origin.row(), 0));
    let mut b_window = b.window(staging.b(), &origin.with(0, origin.column()));
    let mut sums = Tile::splat(staging.product().accumulators(), 0.0);
    for _ in 0..a_window.steps(Axis::Columns) {
        stage.a().store(&a_window.load());
        stage.b().store(&b_window.load());
        stage.sync();
        sums = stage.start_product(&sums).finish();
        sync_cube();
        a_window.step(0, 1);
        b_window.step(1, 0);
    }
    epilogue.store(&sums, &origin, lds);
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for arch in [Arch::Gfx942, Arch::Gfx1201, Arch::Sm90] {
        let client = Emulator::new(arch).client();
        let layer = Layer::new(&client)?;
        let a = TensorView::from_slice(&client, &values(M * K), &[M, K])?;
        let b = TensorView::from_slice(&client, &values(N * K), &[N, K])?.transpose()?;

        let mut plan = Plan::new(&client, [64, 128], 4)?;
        let product = Product::new(&plan, [4, 1], [Format::F16; 2])?;
        let staging = Staging::new(plan.target(), product, [&a, &b], DEPTH)?;
        let lds = plan.lds_block(staging.bytes())?;
        let (a, b, grid) = (plan.input(&a)?, plan.input(&b)?, plan.grid([M, N])?);
        let epilogue = plan.epilogue(&layer.spec)?;
        launch!(plan, gemm(a, b, lds, epilogue, grid, staging))?;

        layer.check(&client, arch)?;
    }
    Ok(())
}
