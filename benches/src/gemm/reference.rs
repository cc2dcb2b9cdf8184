//! A job's inputs, and a sample of its results in f64. Each input element is a hash of its offset, so
//! all processes have the same inputs and no large tensor is read back.

use anyhow::{Result, ensure};
use fastrand::Rng;
use serde::{Deserialize, Serialize};
use wavetile::Format;
use wavetile_suite::bench::{noise::Noise, spot::root_mean_square};

use super::jobs::{BLOCK, Job, Scales};

/// An input matrix. Its elements are `noise` in the order in which they are stored.
#[derive(Clone, Copy)]
pub struct Input {
    pub format: Format,
    pub lengths: [usize; 2],
    pub column_major: bool,
    pub noise: Noise,
}

/// A, B, their scales and the bias of one input set. peers/gemm.py makes the same.
pub fn inputs(job: &Job, set: usize) -> [Input; 5] {
    let ([m, n, k], [a, b]) = (job.shape, job.operands);
    let [k_blocks, n_blocks] = [k, n].map(|length| length.div_ceil(BLOCK));
    let [a_scales, b_scales] = match job.scales {
        Scales::None | Scales::Tensor => [[1, 1]; 2],
        Scales::Columns => [[1, 1], [1, n]],
        Scales::Blocks | Scales::RowMajorBlocks => [[m, k_blocks], [k_blocks, n_blocks]],
    };
    let mut number = 5 * set as u32;
    [
        (a.0, [m, k], job.transposed[0], job.positive),
        (b.0, [k, n], job.transposed[1], job.positive),
        (Format::F32, a_scales, job.scales == Scales::Blocks, true),
        (Format::F32, b_scales, job.has_blocks(), true),
        (Format::Bf16, [1, n], false, false),
    ]
    .map(|(format, lengths, column_major, positive)| {
        number += 1;
        let seed = number.wrapping_mul(0x9e37_79b9);
        Input {
            format,
            lengths,
            column_major,
            noise: Noise { seed, positive },
        }
    })
}

impl Input {
    /// The element at each row and column. An axis of length 1 is broadcast.
    fn elements(self) -> impl Fn(usize, usize) -> f64 {
        let ([rows, columns], element) = (self.lengths, self.noise.on_host(self.format));
        move |row, column| match self.column_major {
            true => element(column.min(columns - 1) * rows + row.min(rows - 1)),
            false => element(row.min(rows - 1) * columns + column.min(columns - 1)),
        }
    }
}

/// The elements of a result that are compared: each of these columns in each of these rows.
#[derive(Clone, Serialize, Deserialize)]
pub struct Places {
    pub rows: Vec<usize>,
    pub columns: Vec<usize>,
}

pub struct Reference {
    pub places: Places,
    expected: Vec<f64>,
    /// How far rounding to the result's format may move a value, relative to that value.
    rounding: f64,
}

impl Reference {
    /// Samples `counts` rows and columns of the first input set, including the first and the last.
    pub fn new(job: &Job, counts: [usize; 2]) -> Self {
        let ([m, n, k], mut rng) = (job.shape, Rng::with_seed(1));
        let [rows, columns] = [(m, counts[0]), (n, counts[1])].map(|(length, count)| {
            let mut picked: Vec<_> = (2..count).map(|_| rng.usize(..length)).collect();
            picked.extend([0, length - 1]);
            picked.sort_unstable();
            picked.dedup();
            picked
        });
        let [a, b, a_scale, b_scale, bias] = inputs(job, 0).map(Input::elements);
        let scaled_row = |&row: &usize| {
            let scale = |i| match job.scales {
                Scales::None | Scales::Columns => 1.0,
                _ => a_scale(row, i / BLOCK),
            };
            Vec::from_iter((0..k).map(|i| a(row, i) * scale(i)))
        };
        let scaled_column = |&column: &usize| {
            let scale = |i| match job.scales {
                Scales::None => 1.0,
                Scales::Columns => b_scale(0, column),
                _ => b_scale(i / BLOCK, column / BLOCK),
            };
            Vec::from_iter((0..k).map(|i| b(i, column) * scale(i)))
        };
        let (rights, mut expected) = (Vec::from_iter(columns.iter().map(scaled_column)), vec![]);
        for left in rows.iter().map(scaled_row) {
            for (right, &column) in rights.iter().zip(&columns) {
                let sum = left.iter().zip(right).map(|(a, b)| a * b).sum();
                expected.push(match job.gelu {
                    true => gelu(sum + bias(0, column)),
                    false => sum,
                });
            }
        }
        Reference {
            places: Places { rows, columns },
            expected,
            // A peer may round to bf16 first.
            rounding: match job.result.0 {
                Format::E4m3 => 1.0 / 16.0 + 1.0 / 128.0,
                _ => 1.0 / 128.0,
            },
        }
    }

    /// Fails if the error of a `found` value is larger than rounding can explain.
    pub fn check(&self, found: &[Option<f64>]) -> Result<()> {
        ensure!(found.len() == self.expected.len(), "values are missing");
        let slack = 0.02 * root_mean_square(self.expected.iter().copied());
        let Places { rows, columns } = &self.places;
        for (index, (error, expected)) in self.differences(found).zip(&self.expected).enumerate() {
            ensure!(
                error.abs() <= self.rounding * expected.abs() + slack,
                "WRONG RESULT: [{}, {}] is {}, not {expected}",
                rows[index / columns.len()],
                columns[index % columns.len()],
                expected + error
            );
        }
        Ok(())
    }

    /// The relative error in the Frobenius norm, and the largest error divided by the largest value.
    pub fn errors(&self, found: &[Option<f64>]) -> [f64; 2] {
        let expected = || self.expected.iter().copied();
        [
            root_mean_square(self.differences(found)) / root_mean_square(expected()),
            largest(self.differences(found)) / largest(expected()),
        ]
    }

    /// JSON has no NaN or infinity, so `None` stands for them.
    fn differences(&self, found: &[Option<f64>]) -> impl ExactSizeIterator<Item = f64> {
        let pairs = found.iter().zip(&self.expected);
        pairs.map(|(found, expected)| found.unwrap_or(f64::NAN) - expected)
    }
}

fn gelu(z: f64) -> f64 {
    z / 2.0 * (1.0 + (0.797_884_56 * (z + 0.044715 * z.powi(3))).tanh())
}

fn largest(values: impl Iterator<Item = f64>) -> f64 {
    values.map(f64::abs).fold(0.0, f64::max)
}
