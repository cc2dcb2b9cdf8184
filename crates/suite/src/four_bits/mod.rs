//! Cases for e2m1, int4 and uint4, and for the schemes with four-bit or integer codes.

mod epilogues;
mod formats;
mod layouts;
mod lds;
mod mistakes;
mod oracle;
mod recipes;
pub(crate) mod reference;
mod schemes;
mod sharing;
mod tensors;
mod tiles;
mod windows;

use crate::Case;
use sharing::share;

pub(crate) fn cases() -> Vec<Case> {
    [
        formats::cases(),
        layouts::cases(),
        windows::cases(),
        lds::cases(),
        tiles::cases(),
        recipes::cases(),
        schemes::cases(),
        epilogues::cases(),
        mistakes::cases(),
    ]
    .concat()
}
