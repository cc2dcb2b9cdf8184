//! A kernel of your own: bf16 in global memory, through LDS, to transposed registers, to e4m3.
//!
//! Run it with `cargo run --release -p wavetile-kernels --example transpose`.

use cubecl::prelude::*;
use half::bf16;
use wavetile::{Arch, Distribution, Format, Grid, Plan, TensorView, View, launch};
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
        let (source, target) = (
            client.create_from_slice(bf16::as_bytes(&matrix)),
            client.empty(6),
        );

        let mut plan = Plan::new(&client, [64, 64], 4)?;
        let input = plan.input(&TensorView::dense(&source, Format::Bf16, &[2, 3])?)?;
        let output = plan.output(&TensorView::dense(&target, Format::E4m3, &[3, 2])?)?;
        let (grid, rows) = (plan.grid([2, 3])?, plan.blocked([4, 8])?);
        let lds = plan.lds_tile(Format::Bf16, &rows, &rows.transposed())?;
        launch!(plan, transpose(input, lds, output, grid, rows))?;

        let bytes = client.read_one(target)?;
        println!(
            "{arch}, {} threads: {:02x?}",
            plan.workgroup().threads(),
            &bytes[..]
        );
        // 1 4, 2 5 and 3 6 in e4m3.
        assert_eq!(bytes[..], [0x38, 0x48, 0x40, 0x4a, 0x44, 0x4c]);
    }
    Ok(())
}
