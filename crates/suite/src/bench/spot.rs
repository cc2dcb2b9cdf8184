//! Spot checks: picks a few elements of a large result, reads them back, and compares them.

use anyhow::{Result, ensure};
use cubecl::client::Client;
use fastrand::Rng;
use wavetile::TensorView;

/// Up to `count` indices along an axis of `length`, including the first and the last.
pub fn sample(length: usize, count: usize) -> Vec<usize> {
    let mut rng = Rng::with_seed(length as u64);
    let drawn = (2..count).map(|_| rng.usize(..length));
    let mut places = Vec::from_iter(drawn.chain([0, length - 1]));
    places.sort_unstable();
    places.dedup();
    places
}

/// The elements of `tensor` whose first indices are `index`.
pub fn read(client: &Client, tensor: &TensorView, index: &[usize]) -> Result<Vec<f64>> {
    let mut part = tensor.clone();
    for (axis, &place) in index.iter().enumerate() {
        part = part.slice(axis, place..place + 1)?;
    }
    Ok(match part.format().is_integer() {
        true => Vec::from_iter(part.to_vec::<i8>(client)?.into_iter().map(f64::from)),
        false => Vec::from_iter(part.to_vec::<f32>(client)?.into_iter().map(f64::from)),
    })
}

/// The square root of the mean of their squares.
pub fn root_mean_square(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    (values.map(|value| value * value).sum::<f64>() / count).sqrt()
}

/// One element of a result.
pub struct Spot {
    /// Its row and column.
    pub place: [usize; 2],
    /// What the device wrote.
    pub found: f64,
    /// What the host computed.
    pub expected: f64,
}

/// Fails if an element's error exceeds `rounding` times its magnitude, plus `slack` times the root
/// mean square of all the expected values.
pub fn ensure_near(spots: &[Spot], rounding: f64, slack: f64) -> Result<()> {
    let slack = slack * root_mean_square(spots.iter().map(|it| it.expected));
    for &Spot {
        place,
        found,
        expected,
    } in spots
    {
        ensure!(
            (found - expected).abs() <= rounding * expected.abs() + slack,
            "WRONG RESULT: {place:?} is {found}, not {expected}"
        );
    }
    Ok(())
}

/// Fails unless one `row` of a matrix holds exactly the `expected` values.
pub(super) fn ensure_row(
    client: &Client,
    matrix: &TensorView,
    row: usize,
    expected: &[f32],
) -> Result<()> {
    let found = read(client, matrix, &[row])?;
    let spot = |(column, found): (usize, f64)| Spot {
        place: [row, column],
        found,
        expected: expected[column].into(),
    };
    let spots = Vec::from_iter(found.into_iter().enumerate().map(spot));
    ensure_near(&spots, 0.0, 0.0)
}
