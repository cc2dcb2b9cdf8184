//! A kernel of your own: bf16 in global memory, through LDS, to transposed registers, to e4m3.
//!
//! Run it with `cargo run --release -p wavetile-kernels --example transpose`.

use cubecl::prelude::*;
use wavetile::{Arch, Distribution, Format, Grid, Plan, TensorView, View, half::bf16, launch};
use wavetile_emu::Emulator;

#[cube(launch, address_type = "dynamic")]
fn transpose(
    input: &View,
    lds: &mut View,
    output: &mut View,
    grid: &Grid,
    #[comptime] rows: Distribution,
) {
    let origin = grid.origin();
    let tile = input.window(rows, &origin).load();
    lds.first_window(rows).store(&tile);
    sync_cube();
    let turned = lds.first_window(rows).load_transposed();
    output.window(rows, &origin.transposed()).store(&turned);
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for arch in [Arch::Gfx942, Arch::Gfx1201] {
        let client = Emulator::new(arch).client();
        let matrix = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0].map(bf16::from_f32);
        let source = TensorView::from_slice(&client, &matrix, &[2, 3])?;
        let target = TensorView::empty(&client, Format::E4m3, &[3, 2])?;

        let mut plan = Plan::new(&client, [64, 64], 4)?;
        let (input, output) = (plan.input(&source)?, plan.output(&target)?);
        let (grid, rows) = (plan.grid([2, 3])?, plan.blocked([4, 8])?);
        let lds = plan.lds_tile(Format::Bf16, &rows, &rows.transposed())?;
        launch!(plan, transpose(input, lds, output, grid, rows))?;

        let values = target.to_vec::<f32>(&client)?;
        println!("{arch}, {} threads: {values:?}", plan.workgroup().threads());
        assert_eq!(values, [1.0, 4.0, 2.0, 5.0, 3.0, 6.0]);
    }
    Ok(())
}
