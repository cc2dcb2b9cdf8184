//! Cases for products of tiles: any depth, operands from anywhere, and chains.

mod chains;
mod mistakes;
mod operands;

use anyhow::Result;
use cubecl::client::Client;
use fastrand::Rng;
use wavetile::Format;

use crate::{
    Case,
    gemm::tensor::{self, DENSE, Tensor},
};

/// The waves of every workgroup here.
const WAVES: usize = 4;

/// The cases that use the matrix instructions, and so differ on every architecture.
pub(crate) fn instruction_cases() -> Vec<Case> {
    [operands::cases(), chains::cases()].concat()
}

/// The other cases.
pub(crate) fn other_cases() -> Vec<Case> {
    mistakes::cases()
}

/// A dense matrix of integers from -4 to 4.
fn integers(client: &Client, format: Format, shape: [usize; 2]) -> Result<Tensor> {
    Tensor::drawn(client, format, &shape, DENSE, tensor::integer)
}

/// A dense matrix of -1, 0 and 1, most of which are 0.
fn signs(client: &Client, format: Format, shape: [usize; 2]) -> Result<Tensor> {
    let sign = |rng: &mut Rng| f32::from(rng.i8(-4..=4) / 4);
    Tensor::drawn(client, format, &shape, DENSE, sign)
}

/// The product of a row-major M x K and a row-major K x N matrix.
fn product(a: &[f64], b: &[f64], shape: [usize; 3]) -> Vec<f64> {
    let sums = tensor::product(a, b, 1, shape);
    sums.iter().map(|sum| sum.value).collect()
}

/// The transpose of a row-major matrix with rows of `columns`.
fn transposed(values: &[f64], columns: usize) -> Vec<f64> {
    let rows = values.len() / columns;
    Vec::from_iter((0..values.len()).map(|at| values[at % rows * columns + at / rows]))
}
