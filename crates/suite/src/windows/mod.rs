//! Cases for views, windows, tiles and the convert kernel.

mod addressing;
mod far_rows;
pub(crate) mod harness;
mod huge;
mod load_and_convert;
mod mistakes;
mod overhang;
mod overlapping;
mod refusals;
pub(crate) mod strided;
mod tiles;
mod values;

use crate::Case;

pub(crate) use far_rows::instruction_cases;

pub(crate) fn cases() -> Vec<Case> {
    [
        addressing::cases(),
        far_rows::cases(),
        huge::cases(),
        load_and_convert::cases(),
        mistakes::cases(),
        overhang::cases(),
        overlapping::cases(),
        refusals::cases(),
        tiles::cases(),
        values::cases(),
    ]
    .into_iter()
    .flatten()
    .collect()
}
