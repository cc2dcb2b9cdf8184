//! Converts between any two strided views, which covers copy, transpose and permute.

mod arrange;
mod tiling;

use cubecl::prelude::*;
use wavetile::{Distribution, Error, Grid, Overflow, Plan, Target, TensorView, View};

use arrange::Arranged;
pub use tiling::Tiling;

#[cube(launch, address_type = "dynamic")]
fn convert_direct(
    source: &View,
    destination: &mut View,
    grid: &Grid,
    #[comptime] held: Distribution,
    #[comptime] overflow: Overflow,
) {
    let origin = grid.origin();
    let tile = source.window(held, &origin).load();
    destination
        .window(held, &origin)
        .store(&tile.convert_with(destination.format(), overflow));
}

#[cube(launch, address_type = "dynamic")]
fn convert_transposing(
    source: &View,
    staging: &mut View,
    destination: &mut View,
    grid: &Grid,
    #[comptime] along_rows: Distribution,
    #[comptime] along_columns: Distribution,
    #[comptime] overflow: Overflow,
) {
    let origin = grid.origin();
    let tile = source.window(along_rows, &origin).load();
    staging
        .first_window(along_rows)
        .store(&tile.convert_with(staging.format(), overflow));
    sync_cube();
    let tile = staging.first_window(along_columns).load();
    let tile = tile.convert_with(destination.format(), overflow);
    destination.window(along_columns, &origin).store(&tile);
}

/// Writes each element of `source` to the same index of `destination`, in its format.
///
/// The two have the same lengths and any strides, so a destination with permuted strides receives
/// a transposition. They must not overlap, unless they are the very same view. The call queues one
/// kernel and does not wait for it.
pub fn convert(
    client: &Client,
    source: &TensorView,
    destination: &TensorView,
    overflow: Overflow,
) -> Result<(), Error> {
    convert_tiled(client, source, destination, overflow, None)
}

/// [`convert`] with a tiling of the caller's choice, for tuning it to a device.
pub fn convert_tiled(
    client: &Client,
    source: &TensorView,
    destination: &TensorView,
    overflow: Overflow,
    tiling: Option<Tiling>,
) -> Result<(), Error> {
    let (from, to) = (source.descriptor(), destination.descriptor());
    if !from.lengths().eq(to.lengths()) {
        let (found, expected) = (to.lengths().collect(), from.lengths().collect());
        return Err(Error::Lengths {
            what: "destination",
            found,
            expected,
        });
    }
    if from.elements() == 0 {
        return Ok(());
    }
    let target = Target::of(client)?;
    let arranged = Arranged::new(source, destination)?;
    let tiling = tiling.unwrap_or_else(|| Tiling::choose(&arranged));

    let mut plan = Plan::for_target(
        target,
        tiling.tile,
        tiling.threads.div_ceil(target.wave_size),
    )?;
    let (input, output) = (
        plan.elementwise_input(&arranged.source)?,
        plan.output(&arranged.destination)?,
    );
    let grid = plan.grid(arranged.source.descriptor().lengths())?;
    let (count, size, addresses) = (grid.cube_count(), plan.cube_dim(), plan.address_type());
    let along_rows = plan.blocked(tiling.read)?;
    let Some([rows, columns]) = tiling.write else {
        convert_direct::launch(
            client, count, size, addresses, input, output, grid, along_rows, overflow,
        );
        return Ok(());
    };

    let [height, width] = tiling.tile;
    let along_columns =
        Distribution::blocked(plan.workgroup(), [width, height], [columns, rows])?.transposed();
    // LDS holds the narrower of the two formats.
    let (from, to) = (source.format(), destination.format());
    let format = if to.bytes() <= from.bytes() { to } else { from };
    let staging = plan.lds_tile(format, &along_rows, &along_columns)?;
    convert_transposing::launch(
        client,
        count,
        size,
        addresses,
        input,
        staging,
        output,
        grid,
        along_rows,
        along_columns,
        overflow,
    );
    Ok(())
}
