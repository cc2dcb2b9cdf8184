//! Cases for views, windows, tiles and the convert kernel.

mod addressing;
mod huge;
mod load_and_convert;
mod overlapping;
mod refusals;
pub(crate) mod strided;
mod tiles;

use crate::Case;

pub(crate) fn cases() -> Vec<Case> {
    [
        addressing::cases(),
        huge::cases(),
        load_and_convert::cases(),
        overlapping::cases(),
        refusals::cases(),
        tiles::cases(),
    ]
    .into_iter()
    .flatten()
    .collect()
}
