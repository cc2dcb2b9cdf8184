//! The kernels that the scenarios launch.

use anyhow::Result;
use cubecl::{prelude::*, server::Handle};
use wavetile::{
    Distribution, EpilogueSpec, Format, Grid, Output, Overflow, Plan, TensorView, View, launch,
};
use wavetile_kernels::Gemm;

use crate::driver::Ran;

/// The size of each buffer below.
pub const BYTES: usize = 1 << 15;

/// A launch that reads the first buffer, perhaps reads the second, and writes the third.
pub type Work = fn(&Client, &[Handle; 3]) -> Result<()>;

#[cube(launch)]
fn scale_rows(input: &Tensor<f32>, output: &mut [f32], factor: f32, tag: u32) {
    let mut lds = Shared::<[f32]>::new_slice(96usize);
    let (thread, row) = (UNIT_POS as usize, CUBE_POS % input.shape(0));
    lds[thread] = input[row * input.stride(0) + thread];
    sync_cube();
    output[ABSOLUTE_POS] = lds[95 - thread] * factor + f32::cast_from(tag);
}

pub const FACTOR: f32 = 1.75;
pub const GRID: [u32; 3] = [7, 5, 2];

/// A plain CubeCL kernel on a tensor of 61 x 96 with rows 100 apart. `tag` tells its launches apart.
pub fn scale(client: &Client, [input, _, output]: &[Handle; 3], grid: [u32; 3], tag: u32) {
    // SAFETY: each buffer has more than this many elements.
    let (input, output) = unsafe {
        (
            TensorArg::from_raw_parts(input.clone(), [100, 1].into(), [61, 96].into()),
            BufferArg::from_raw_parts(output.clone(), 70 * 96),
        )
    };
    let (grid, workgroup) = (
        CubeCount::Static(grid[0], grid[1], grid[2]),
        CubeDim::new_3d(16, 3, 2),
    );
    scale_rows::launch(client, grid, workgroup, input, output, FACTOR, tag);
}

/// The word of a launch's `info` with this index.
pub fn word(ran: &Ran, index: usize) -> u32 {
    u32::from_le_bytes(ran.info()[4 * index..][..4].try_into().unwrap())
}

/// The `tag` of each launch of [`scale`]. CubeCL packs scalars by type, in steps of 8 bytes: the
/// tensor's length and rank, then the factor, then the tag.
pub fn tags(launches: &[Ran]) -> Vec<u32> {
    launches.iter().map(|ran| word(ran, 4)).collect()
}

#[cube(launch, address_type = "dynamic")]
fn transpose_tile(
    input: &View,
    lds: &mut View,
    output: &mut View,
    grid: &Grid,
    #[comptime] held: Distribution,
) {
    let origin = grid.origin();
    lds.first_window(held)
        .store(&input.window(held, &origin).load());
    sync_cube();
    output
        .window(held, &origin.transposed())
        .store(&lds.first_window(held).load_transposed());
}

/// A user's tile kernel.
pub fn transpose(client: &Client, [input, _, output]: &[Handle; 3]) -> Result<()> {
    let input = TensorView::dense(input, Format::F32, &[48, 80])?;
    let output = TensorView::dense(output, Format::F32, &[80, 48])?;
    let mut plan = Plan::new(client, [16, 16], 2)?;
    let (input, output, held) = (plan.input(&input)?, plan.output(&output)?, plan.raked(1)?);
    let lds = plan.lds_tile(Format::F32, &held, &held.transposed())?;
    Ok(launch!(
        plan,
        transpose_tile(input, lds, output, plan.grid([48, 80])?, held)
    )?)
}

/// f32 to bf16.
pub fn convert(client: &Client, [input, _, output]: &[Handle; 3]) -> Result<()> {
    let input = TensorView::dense(input, Format::F32, &[BYTES / 4])?;
    let output = TensorView::dense(output, Format::Bf16, &[BYTES / 4])?;
    Ok(wavetile_kernels::convert(
        client,
        &input,
        &output,
        Overflow::Saturate,
    )?)
}

/// A product of f16.
pub fn gemm(client: &Client, [a, b, c]: &[Handle; 3]) -> Result<()> {
    let matrix = |handle| TensorView::dense(handle, Format::F16, &[128, 128]);
    let (a, b, c) = (matrix(a)?, matrix(b)?.transpose()?, matrix(c)?);
    Ok(Gemm::new(&a, &b).launch(client, &EpilogueSpec::new(Output::new(&c)))?)
}
