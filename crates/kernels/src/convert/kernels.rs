//! The kernels of a conversion.

use cubecl::prelude::*;
use wavetile::{Axis, Distribution, Grid, Lds, LdsLayout, Overflow, View};

/// Loads a tile as `read`. If the destination runs down the columns, it is stored as `written`.
#[cube(launch, address_type = "dynamic")]
pub(super) fn convert_tile(
    source: &View,
    destination: &mut View,
    grid: &Grid,
    #[comptime] read: Distribution,
    #[comptime] written: Option<Distribution>,
    #[comptime] overflow: Overflow,
) {
    let (origin, from, to) = (grid.origin(), source.format(), destination.format());
    let written = comptime!(written.unwrap_or(read));
    // The tile moves in the narrower of the two formats.
    let narrower = comptime!(if to.bits() <= from.bits() { to } else { from });
    let tile = source.window(read, &origin).load();
    let tile = tile.convert_with(narrower, overflow).redistribute(written);
    destination
        .window(written, &origin)
        .store(&tile.convert_with(to, overflow));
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
