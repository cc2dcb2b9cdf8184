//! Cases for views, windows, tiles and the convert kernel.

mod addressing;
mod atomics;
mod far_rows;
pub(crate) mod harness;
mod huge;
mod indexed;
mod indices;
mod load_and_convert;
mod mistakes;
mod origins;
mod overhang;
mod overlapping;
mod padding;
mod ranges;
mod refusals;
pub(crate) mod regions;
pub(crate) mod strided;
mod tiles;
mod values;

use crate::Case;

pub(crate) fn instruction_cases() -> Vec<Case> {
    [far_rows::instruction_cases(), padding::instruction_cases()].concat()
}

pub(crate) fn cases() -> Vec<Case> {
    [
        addressing::cases(),
        atomics::cases(),
        far_rows::cases(),
        huge::cases(),
        indexed::cases(),
        indices::cases(),
        load_and_convert::cases(),
        mistakes::cases(),
        origins::cases(),
        overhang::cases(),
        overlapping::cases(),
        padding::cases(),
        ranges::cases(),
        refusals::cases(),
        regions::cases(),
        tiles::cases(),
        values::cases(),
    ]
    .into_iter()
    .flatten()
    .collect()
}
