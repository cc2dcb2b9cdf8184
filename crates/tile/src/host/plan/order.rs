//! The order in which workgroups take a grid's tiles, so that they share more in the caches.

use cubecl::{prelude::*, std::FastDivmod};

use super::scalars::{self, Scalars};

/// The tile that workgroup `number` takes, of `tiles` in all.
///
/// The hardware assigns workgroups to chiplets round-robin, and each chiplet has its own L2 cache.
/// This order gives each chiplet one range of consecutive tiles. The first `tiles % chiplets`
/// ranges are one tile longer than the others. Every tile is taken exactly once, on whichever
/// chiplets the workgroups really run.
#[cube]
pub(super) fn number_by_chiplet(number: usize, tiles: usize, #[comptime] chiplets: usize) -> usize {
    let chiplet = number % chiplets;
    chiplet * (tiles / chiplets) + chiplet.min(tiles % chiplets) + number / chiplets
}

/// A matrix's rows of tiles, grouped into bands. All bands except the last have the same height.
#[derive(Clone, CubeType)]
#[expand(derive(Clone))]
pub(super) struct Bands {
    /// The tiles in one band.
    tiles: FastDivmod<usize>,
    /// The height of a band in tiles, as a number and as a divisor.
    rows: usize,
    height: FastDivmod<usize>,
    /// The number of the last band, and its height.
    last: usize,
    last_height: FastDivmod<usize>,
}

/// The row and the column of tile `number` of a matrix.
#[cube]
pub(super) fn place_in_bands(bands: &Bands, number: usize) -> (usize, usize) {
    let (band, within) = bands.tiles.div_mod(number);
    let (column, row) = bands.height.div_mod(within);
    let (last_column, last_row) = bands.last_height.div_mod(within);
    let is_last = band == bands.last;
    (
        band * bands.rows + select(is_last, last_row, row),
        select(is_last, last_column, column),
    )
}

/// Passes the bands of a matrix of `rows` by `columns` tiles, each at most `most` tiles high.
pub(super) fn push_bands(scalars: &mut Scalars<'_>, most: usize, [rows, columns]: [usize; 2]) {
    let rows = rows.max(1);
    // Bands of nearly equal height leave no thin one at the end.
    let height = rows.div_ceil(rows.div_ceil(most.max(1)));
    let last = (rows - 1) / height;
    scalars.push_divisor(height * columns);
    scalars.push(height);
    scalars.push_divisor(height);
    scalars.push(last);
    scalars.push_divisor(rows - last * height);
}

/// The kernel's next parameters, from [`push_bands`].
pub(super) fn bands(builder: &mut KernelBuilder) -> BandsExpand {
    BandsExpand {
        tiles: scalars::divisor(builder),
        rows: scalars::number(builder),
        height: scalars::divisor(builder),
        last: scalars::number(builder),
        last_height: scalars::divisor(builder),
    }
}
