//! Cases for what tiles compute: operators, integers, reductions with indices, and variables.

mod arithmetic;
mod indexed;
mod integers;
mod misuse;
mod places;
mod variables;

use anyhow::{Context, Result};
use cubecl::prelude::*;
use wavetile::{Distribution, Format, Origin, TensorView, Tile, View};

use crate::{
    Case, reference,
    windows::harness::{Setup, expect},
};

pub(crate) fn cases() -> Vec<Case> {
    [
        arithmetic::cases(),
        indexed::cases(),
        integers::cases(),
        misuse::cases(),
        places::cases(),
        variables::cases(),
    ]
    .concat()
}

/// A dense matrix of `format`, whose elements are `element(row, column)`.
fn matrix(
    client: &Client,
    format: Format,
    [rows, columns]: [usize; 2],
    element: impl Fn(usize, usize) -> f64,
) -> Result<TensorView> {
    let values = (0..rows * columns).map(|at| element(at / columns, at % columns));
    let bytes = reference::encode_exact(&values.collect::<Vec<_>>(), format, Default::default());
    let handle = client.create_from_slice(&bytes);
    Ok(TensorView::dense(&handle, format, &[rows, columns])?)
}

/// For a kernel of one workgroup that [`put`]s `count` results.
fn setup(client: &Client, tile: [usize; 2], source: &TensorView, count: usize) -> Result<Setup> {
    let mut setup = Setup::new(client, tile, source, &[1, 1])?;
    let target = client.create_from_slice(&vec![0xee; 4 * count * tile[0] * tile[1]]);
    let view = TensorView::dense(&target, Format::F32, &[count * tile[0], tile[1]])?;
    (setup.output, setup.target) = (setup.plan.output(&view)?, target);
    Ok(setup)
}

/// Stores a tile, broadcast to `held`, as result `number` of its kernel.
#[cube]
fn put(output: &mut View, #[comptime] number: usize, tile: &Tile, #[comptime] held: Distribution) {
    let origin = Origin::at(comptime!(number * held.shape()[0]), 0usize);
    output.window(held, &origin).store(&tile.broadcast(held));
}

/// What a result must hold at a row and a column.
type Expected<'a> = &'a dyn Fn(usize, usize) -> f32;

/// Checks the results that a kernel has [`put`], each in the first `rows` rows of its `tile`.
fn check(found: &[f32], tile: [usize; 2], rows: usize, results: &[Expected<'_>]) -> Result<()> {
    anyhow::ensure!(found.len() == results.len() * tile[0] * tile[1]);
    for (number, (found, result)) in found.chunks(tile[0] * tile[1]).zip(results).enumerate() {
        let expected = (0..rows * tile[1]).map(|at| result(at / tile[1], at % tile[1]));
        expect(&found[..rows * tile[1]], &expected.collect::<Vec<_>>())
            .with_context(|| format!("result {number}"))?;
    }
    Ok(())
}
