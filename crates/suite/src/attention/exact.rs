//! One query's attention in f64, and the error that a kernel may have.

use anyhow::{Result, ensure};
use wavetile::Format;

/// The exact result for one query.
pub struct Row {
    /// For each column, the weighted sum of the values, and that of their magnitudes. It is empty if the
    /// sequence has no key.
    columns: Vec<[f64; 2]>,
    log_sum_exp: f64,
}

/// `score` turns a key's dot product and index into its score, or gives `None` if the key is masked.
pub fn attend(
    query: &[f64],
    keys: &[Vec<f64>],
    values: &[Vec<f64>],
    score: impl Fn(f64, usize) -> Option<f64>,
) -> Row {
    let product = |key: &Vec<f64>| key.iter().zip(query).map(|(k, q)| k * q).sum();
    let scores = (keys.iter().map(product).zip(0..).zip(values))
        .filter_map(|((product, key), value)| Some((score(product, key)?, value)));
    let scores = Vec::from_iter(scores);
    let peak = scores.iter().fold(f64::MIN, |peak, it| peak.max(it.0));
    let total: f64 = scores.iter().map(|it| (it.0 - peak).exp()).sum();
    let mut columns = vec![[0.0; 2]; values.first().map_or(0, Vec::len)];
    for (score, values) in scores {
        let weight = (score - peak).exp() / total;
        for ([sum, magnitude], value) in columns.iter_mut().zip(values) {
            *sum += weight * value;
            *magnitude += weight * value.abs();
        }
    }
    Row {
        columns,
        log_sum_exp: total.ln() + peak,
    }
}

impl Row {
    /// Checks a kernel's result, whose weights and elements were each rounded once to `format`.
    pub fn check_values(&self, found: &[f32], format: Format) -> Result<()> {
        let bits = if format == Format::F16 { 11 } else { 8 };
        // This allows for two roundings, and a little more for the f32 sums and the approximate
        // exponential.
        let tolerance = 2.0 * 0.5_f64.powi(bits) + 1e-4;
        for (column, &found) in found.iter().enumerate() {
            let [sum, magnitude] = self.columns.get(column).copied().unwrap_or_default();
            // A tiny result is subnormal in f16.
            let bound = tolerance * magnitude + magnitude.min(1e-7);
            ensure!(
                (f64::from(found) - sum).abs() <= bound,
                "column {column} is {found}, not {sum}"
            );
        }
        Ok(())
    }

    /// Checks a kernel's log-sum-exp.
    pub fn check_log_sum_exp(&self, log_sum_exp: f32) -> Result<()> {
        let (found, exact) = (f64::from(log_sum_exp), self.log_sum_exp);
        ensure!(
            found == exact
                || (found - exact).abs() < 1e-3_f64.max(1e-5 * found.abs().min(exact.abs())),
            "the log-sum-exp is {found}, not {exact}"
        );
        Ok(())
    }
}
