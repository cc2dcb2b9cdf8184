//! Computes NVFP4's tensor scale from the amax of the whole tensor.

use cubecl::prelude::*;
use wavetile::{
    Error, TensorView,
    quant::{Block, TensorScale},
};

use super::{Amax, maxima};

/// Writes the amax of `source` to the memory of `scale`, and then converts it in place to the
/// tensor scale.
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
