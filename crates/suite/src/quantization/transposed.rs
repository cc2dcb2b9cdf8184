//! Transposed outputs, whose tiles pass through LDS from one wave to another.

use anyhow::Result;
use cubecl::client::Client;
use wavetile::{
    Format::{Bf16, E4m3, F32},
    quant::{Block, Recipe, Scheme},
};
use wavetile_kernels::{Extras, quantize, quantize_with};

use super::{
    reference,
    tensors::{Pair, Tensor, dense},
};
use crate::{Case, Outcome, case::case, reference::decode, windows::strided::Strided};

const LENGTHS: [usize; 2] = [128, 192];

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(computed_scales_reach_a_column_major_output),
        case!(a_supplied_scale_reaches_a_column_major_output),
    ]
}

fn column_major(format: wavetile::Format, lengths: &[usize]) -> Strided {
    Strided::nested(format, lengths, &[1, 0], 0)
}

/// A row-major source, with its values.
fn source(client: &Client) -> Result<(Tensor<'_>, Vec<f32>)> {
    let layout = dense(Bf16, &LENGTHS);
    let bytes = layout.random(&mut fastrand::Rng::with_seed(5));
    Ok((Tensor::new(client, layout, &bytes)?, decode(&bytes, Bf16)))
}

fn computed_scales_reach_a_column_major_output(client: &Client) -> Result<Outcome> {
    let (source, values) = source(client)?;
    let scheme = Scheme::new(E4m3, Block::Of(32, 1), Recipe::DEFAULT)?;
    let pair = Pair::new(client, &LENGTHS, scheme, column_major)?;
    quantize(client, &source.view, &pair.tensor)?;
    pair.expect(&values)?;
    Ok(Outcome::Passed)
}

fn a_supplied_scale_reaches_a_column_major_output(client: &Client) -> Result<Outcome> {
    let (source, values) = source(client)?;
    let scheme = Scheme::new(E4m3, Block::Tensor, Recipe::DEFAULT)?;
    let scale = Tensor::of(client, dense(F32, &[1]), &[0.75])?;
    let codes = Tensor::new(client, column_major(E4m3, &LENGTHS), &[])?;
    let pair = Pair::of(codes, scale, scheme)?;
    quantize_with(client, &source.view, &pair.tensor, Extras::default())?;
    pair.codes.expect(&reference::quantize_with(
        &values,
        &LENGTHS,
        &[0.75],
        scheme,
    ))?;
    Ok(Outcome::Passed)
}
