//! One kernel for each form of conversion.

use cubecl::prelude::*;
use wavetile::{Axis, Distribution, Grid, Lds, LdsLayout, Overflow, View};

#[cube(launch, address_type = "dynamic")]
pub(super) fn convert_direct(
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
pub(super) fn convert_transposing(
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

/// Short rows would be stored in parts of a sector. They are laid end to end in LDS instead, and
/// stored as one long row, which is how `destination` sees each matrix.
#[cube(launch, address_type = "dynamic")]
pub(super) fn convert_packing(
    source: &View,
    lds: &Lds,
    destination: &mut View,
    grid: &Grid,
    #[comptime] rows: Staged,
    #[comptime] line: Staged,
    #[comptime] overflow: Overflow,
) {
    let (origin, columns) = (grid.origin(), source.length(Axis::Columns));
    let (start, count) = (
        origin.row() * columns,
        comptime!(rows.held.shape()[0]) * columns,
    );
    let tile = source.window(rows.held, &origin).load();
    let tile = tile.convert_with(destination.format(), overflow);
    lds.packed_view(rows.layout, columns)
        .first_window(rows.held)
        .store(&tile);
    sync_cube();
    let tile = lds
        .packed_view(line.layout, count)
        .first_window(line.held)
        .load();
    let part = destination.until(Axis::Columns, start + count);
    part.window(line.held, &origin.with(0usize, start))
        .store(&tile);
}

/// A tile in registers, and its plain layout in LDS.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Staged {
    pub held: Distribution,
    pub layout: LdsLayout,
}
