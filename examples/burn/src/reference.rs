//! The expected results, in f64 on the host.

/// A list of rows.
pub type Matrix = Vec<Vec<f64>>;

/// Multiples of 1/64 between -2 and 2, which every float type of Burn holds exactly.
pub fn random([rows, columns]: [usize; 2], seed: u64) -> Matrix {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut value = || f64::from(random.i8(..)) / 64.0;
    (0..rows)
        .map(|_| (0..columns).map(|_| value()).collect())
        .collect()
}

/// `f` of each row.
pub fn map_rows(matrix: &Matrix, f: impl Fn(&[f64]) -> Vec<f64>) -> Matrix {
    matrix.iter().map(|row| f(row)).collect()
}

/// `silu(gate) * up`.
pub fn swiglu(gate: &Matrix, up: &Matrix) -> Matrix {
    let value = |(g, u): (&f64, &f64)| g * u / (1.0 + (-g).exp());
    let rows = gate.iter().zip(up);
    rows.map(|(gate, up)| gate.iter().zip(up).map(value).collect())
        .collect()
}

/// `x` times the transpose of `weights`.
pub fn linear(x: &Matrix, weights: &Matrix) -> Matrix {
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum();
    map_rows(x, |row| weights.iter().map(|it| dot(row, it)).collect())
}
