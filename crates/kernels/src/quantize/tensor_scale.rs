//! NVFP4's scale of a whole tensor, from its amax.

use cubecl::prelude::*;
use wavetile::{
    Error, TensorView,
    quant::{Block, TensorScale},
};

use super::{Amax, maxima};

/// Gathers the amax of `source` in the place of its tensor scale, and then turns it into that.
pub(super) fn compute(
    client: &Client,
    source: &TensorView,
    scale: &TensorScale,
) -> Result<(), Error> {
    let amax = Amax::Reset(scale.view());
    let [rows, columns] = source.matrix_lengths().map(usize::next_power_of_two);
    let block = match scale.view().descriptor().rank() {
        1 => Block::Tensor,
        _ => Block::Of(rows, columns),
    };
    scale.view().check_atomic("tensor scale")?;
    maxima::run(client, source, amax, block)?;
    maxima::into_scales(client, scale.view(), scale.scheme())
}
