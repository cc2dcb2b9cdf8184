//! The convolution itself: an im2col view of the images, and an ordinary GEMM on that view.

use cubecl::prelude::*;
use wavetile::{
    Axis, Epilogue, EpilogueSpec, Error, Grid, Lds, Output, Plan, Product, Staging, TensorView,
    Tile, View, launch,
};

/// The height and the width of a filter.
pub const TAPS: usize = 3;
/// The number of columns of the im2col matrix in one step of the GEMM.
const DEPTH: usize = 32;

/// Images of `[n, h, w, c]` as a matrix with one row for each pixel. The row holds the 3 x 3 x c
/// values around that pixel, with zeros beyond the image. Nothing is copied.
pub fn patches(images: &TensorView) -> Result<TensorView, Error> {
    let [height, width] = [1, 2].map(|axis| images.descriptor().length(axis));
    images
        .pad(1, 1, 1)?
        .pad(2, 1, 1)? // [n, h + 2, w + 2, c]
        .embed(2, &[width, TAPS], &[1, 1])?
        .embed(1, &[height, TAPS], &[1, 1])? // [n, h, 3, w, 3, c]
        .permute(&[0, 1, 3, 2, 4, 5])? // [n, h, w, 3, 3, c]
        .merge(0)?
        .merge(0)? // [n * h * w, 3, 3, c]
        .merge(1)?
        .merge(1)
}

#[cube(launch, address_type = "dynamic")]
fn multiply(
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

/// Convolves `images` of `[n, h, w, c]` with `filters` of `[k, 3, 3, c]`, into an `output` of
/// `[n, h, w, k]`. If the channels of a pixel fill whole vectors, every load is 16 bytes wide.
pub fn convolve(
    client: &Client,
    images: &TensorView,
    filters: &TensorView,
    output: &TensorView,
) -> Result<(), Error> {
    let (a, b) = (patches(images)?, filters.merge(1)?.merge(1)?.transpose()?);
    let output = output.merge(0)?.merge(0)?;

    let mut plan = Plan::new(client, [128, 64], 4)?;
    let product = Product::new(&plan, [4, 1], [a.format(), b.format()])?;
    let staging = Staging::new(plan.target(), product, [&a, &b], DEPTH)?;
    let lds = plan.lds_block(staging.bytes())?;
    let (a, b) = (plan.input(&a)?, plan.input(&b)?);
    let grid = plan.grid(output.matrix_lengths())?;
    let epilogue = plan.epilogue(&EpilogueSpec::new(Output::new(&output)))?;
    launch!(plan, multiply(a, b, lds, epilogue, grid, staging))
}
