//! Cases for scaled fp8: every recipe against NumPy, any layout against the reference, and the
//! inputs that broke other libraries.

mod embedded;
mod layouts;
mod mistakes;
pub(crate) mod oracle;
mod pitfalls;
pub(crate) mod reference;
pub(crate) mod tensors;
mod transposed;

use anyhow::Result;
use cubecl::client::Client;
use wavetile::quant::Block;
use wavetile_kernels::{dequantize, quantize};

use crate::{Case, Outcome, case::case};
use tensors::{Pair, Tensor, dense};

pub(crate) fn cases() -> Vec<Case> {
    let recipes = vec![
        case!(slow every_recipe_per_tensor_quantises_as_numpy_does),
        case!(slow every_recipe_per_row_quantises_as_numpy_does),
        case!(slow every_recipe_in_1x128_blocks_quantises_as_numpy_does),
        case!(slow every_recipe_in_128x128_blocks_quantises_as_numpy_does),
        case!(slow every_mx_recipe_quantises_as_numpy_does),
    ];
    [
        recipes,
        pitfalls::cases(),
        layouts::cases(),
        embedded::cases(),
        mistakes::cases(),
        transposed::cases(),
    ]
    .concat()
}

fn as_numpy_does(client: &Client, block: Block) -> Result<Outcome> {
    oracle::check(block, |trial| {
        let layout = dense(trial.source, &trial.lengths);
        let source = Tensor::new(client, layout.clone(), &trial.input)?;
        let pair = Pair::new(client, &trial.lengths, trial.scheme, dense)?;
        quantize(client, &source.view, &pair.tensor)?;
        let restored = Tensor::new(client, layout, &[])?;
        dequantize(client, &pair.tensor, &restored.view)?;
        let scales = bytemuck::cast_slice(&pair.scales.values()?).to_vec();
        Ok([pair.codes.read()?, scales, restored.read()?])
    })?;
    Ok(Outcome::Passed)
}

fn every_recipe_per_tensor_quantises_as_numpy_does(client: &Client) -> Result<Outcome> {
    as_numpy_does(client, Block::Tensor)
}

fn every_recipe_per_row_quantises_as_numpy_does(client: &Client) -> Result<Outcome> {
    as_numpy_does(client, Block::Row)
}

fn every_recipe_in_1x128_blocks_quantises_as_numpy_does(client: &Client) -> Result<Outcome> {
    as_numpy_does(client, Block::ROW_128)
}

fn every_recipe_in_128x128_blocks_quantises_as_numpy_does(client: &Client) -> Result<Outcome> {
    as_numpy_does(client, Block::SQUARE_128)
}

fn every_mx_recipe_quantises_as_numpy_does(client: &Client) -> Result<Outcome> {
    as_numpy_does(client, Block::MX)
}
