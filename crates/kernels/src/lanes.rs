//! How the convert and the quantise kernels deal a tile out to lanes.

use wavetile::{Distribution, Error, Plan, WIDEST_ACCESS};

/// The run for elements of two sizes. Stores are whole and side by side; loads are whole too, up to
/// two at a time.
pub(crate) fn run_between(loaded: usize, stored: usize) -> usize {
    (WIDEST_ACCESS / stored).min(2 * WIDEST_ACCESS / loaded)
}

/// [`Plan::blocked`], but with neighbouring lanes down a column.
pub(crate) fn down_columns(
    plan: &Plan,
    [rows, columns]: [usize; 2],
) -> Result<Distribution, Error> {
    let [height, width] = plan.tile();
    Ok(Distribution::blocked(plan.workgroup(), [width, height], [columns, rows])?.transposed())
}
