//! The kernels of a conversion.

use cubecl::prelude::*;
use wavetile::{Axis, Distribution, Grid, Lds, LdsLayout, Overflow, View, Workgroup};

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
    // The tile passes through LDS in the narrower of the two formats.
    let narrower = comptime!(if to.bits() <= from.bits() { to } else { from });
    let tile = source.window(read, &origin).load();
    let tile = tile.convert_with(narrower, overflow).redistribute(written);
    destination
        .window(written, &origin)
        .store(&tile.convert_with(to, overflow));
}

/// The width of each region of [`convert_region`] is a multiple of this, so it keeps the alignment
/// of its rows.
pub(super) const WIDTH_UNIT: usize = 32;

/// Copies a region of `rows` by `units * WIDTH_UNIT` elements. The grid numbers the regions.
#[cube(launch, address_type = "dynamic")]
pub(super) fn convert_region(
    source: &View,
    destination: &mut View,
    grid: &Grid,
    rows: usize,
    units: usize,
    #[comptime] workgroup: Workgroup,
    #[comptime] overflow: Overflow,
) {
    let (number, columns) = (grid.origin(), units * WIDTH_UNIT);
    let origin = number.with(number.row() * rows, number.column() * columns);
    let to = destination.region(&origin, rows, columns);
    to.copy_from(&source.region(&origin, rows, columns), workgroup, overflow);
}

/// How a tile is loaded from the source, and its row-major layout in LDS.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Staging {
    pub read: Distribution,
    pub layout: LdsLayout,
}

/// Transposes a tile into LDS, and copies its rows to the destination from there.
#[cube(launch, address_type = "dynamic")]
pub(super) fn convert_staged(
    source: &View,
    lds: &Lds,
    destination: &mut View,
    grid: &Grid,
    #[comptime] staging: Staging,
    #[comptime] overflow: Overflow,
) {
    let (origin, staged, read) = (grid.origin(), lds.view(staging.layout), staging.read);
    let tile = source.window(read, &origin).load();
    let tile = tile.convert_with(staged.format(), overflow);
    staged.first_window(read).store(&tile);
    sync_cube();
    let shape = comptime!(read.shape());
    let to = destination.region(&origin, comptime!(shape[0]), comptime!(shape[1]));
    to.copy_from(&staged, comptime!(read.workgroup()), overflow);
}

/// The lines that each tile of [`convert_packed`] holds.
#[derive(CubeType, CubeLaunch)]
pub(super) struct Lines {
    count: usize,
    /// They have `units * unit` rows of the source. The unit tells the kernel their alignment.
    units: usize,
    #[cube(comptime)]
    unit: usize,
    /// Whether `count` is 1, which saves a division for each vector.
    #[cube(comptime)]
    is_single: bool,
}

/// For a destination whose rows are short and lie end to end, in *lines* of many rows. Each row of
/// `destination` is one line. A tile's rows are packed in LDS, and copied out as lines.
///
/// The grid's rows number the groups of `lines`, and its columns number the parts of a long line.
#[cube(launch, address_type = "dynamic")]
pub(super) fn convert_packed(
    source: &View,
    lds: &Lds,
    destination: &mut View,
    grid: &Grid,
    lines: &Lines,
    #[comptime] staging: Staging,
    #[comptime] overflow: Overflow,
) {
    let (number, read) = (grid.origin(), staging.read);
    let (height, width) = (comptime!(read.shape()[0]), source.length(Axis::Columns));
    let (count, part) = (lines.count, number.column() * height);
    let origin = number.with(number.row() * count, part * width);
    let to = if comptime!(lines.is_single) {
        destination.region(&origin, 1usize, height * width)
    } else {
        destination.region(&origin, count, height * width)
    };
    let first = number.row() * lines.units * lines.unit + part;
    let tile = source.window(read, &number.with(first, 0usize)).load();
    let format = comptime!(staging.layout.format());
    lds.packed_view(staging.layout, width)
        .first_window(read)
        .store(&tile.convert_with(format, overflow));
    sync_cube();
    let packed = lds.dense_view(format, to.length(Axis::Rows), to.length(Axis::Columns));
    to.copy_from(&packed, comptime!(read.workgroup()), overflow);
}
