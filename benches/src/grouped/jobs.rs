//! The shapes of the expert layers, and how their tokens are routed.

use anyhow::{Result, ensure};
use fastrand::Rng;
use serde::Serialize;
use wavetile::Format::{self, Bf16, E4m3, F32};
use wavetile_suite::bench::routing::{TOP, experts_per_token, offsets, route};

/// The maximum number of weights in a random shape, so that several peers fit in device memory.
const MOST_WEIGHTS: usize = 400 << 20;

pub const USUAL: [Shape; 3] = [
    Shape::even(32768, 32, [4096, 7168]),
    Shape::even(8192, 128, [1536, 2048]),
    Shape::even(512, 128, [1536, 2048]),
];

#[derive(Clone, Copy)]
pub struct Shape {
    rows: usize,
    experts: usize,
    /// The N and K of the gated weights. N counts both halves.
    weights: [usize; 2],
    /// Expert `n` is chosen in proportion to `(n + 1)^-skew`.
    skew: f32,
}

impl Shape {
    /// Each expert is as likely as any other.
    pub const fn even(rows: usize, experts: usize, weights: [usize; 2]) -> Self {
        Shape {
            rows,
            experts,
            weights,
            skew: 0.0,
        }
    }
}

/// `count` random shapes like those of published models. Half of them have skewed routing.
pub fn drawn(seed: u64, count: usize) -> Vec<Shape> {
    let mut rng = Rng::with_seed(seed);
    let shapes = std::iter::repeat_with(|| Shape {
        rows: TOP * 2_f32.powf(4.0 + 8.0 * rng.f32()) as usize,
        experts: [8, 16, 32, 60, 64, 128, 160, 256][rng.usize(..8)],
        weights: [256 * rng.usize(3..=16), 512 * rng.usize(2..=14)],
        skew: [0.0, 1.0][rng.usize(..2)],
    });
    let fits = |it: &Shape| it.experts * it.weights[0] * it.weights[1] <= MOST_WEIGHTS;
    shapes.filter(fits).take(count).collect()
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Kind {
    /// The gather, the product and SiLU(gate) * up, in bf16.
    Gate,
    /// The same with both operands in block-scaled e4m3.
    GateFp8,
    /// The same with a result in 1x128 e4m3 too.
    GateToFp8,
    /// The same as `gate`, but with weights in block-scaled e4m3.
    GateFp8Weights,
    /// The down projection, weighted and summed in f32 for each token.
    Down,
    /// The same with both operands in block-scaled e4m3.
    DownFp8,
}

/// One product, with what a peer needs to run the same.
#[derive(Serialize)]
pub struct Job {
    pub is_gate: bool,
    /// Whether A and B are both bf16.
    is_bf16: bool,
    pub tokens: usize,
    /// The N and K of each expert's weights.
    pub weights: [usize; 2],
    /// The rows of each expert.
    pub sizes: Vec<usize>,
    /// The token of each row.
    #[serde(skip)]
    pub indices: Vec<i32>,
    /// The formats of A, B and the result.
    #[serde(skip)]
    pub formats: [Format; 3],
    #[serde(skip)]
    is_skewed: bool,
}

impl Job {
    pub fn new(shape: Shape, kind: Kind) -> Result<Self> {
        let Shape {
            rows,
            experts,
            weights: [n, k],
            skew,
        } = shape;
        let top = experts_per_token(experts);
        ensure!(
            [rows, experts, n, k].iter().all(|&it| it > 0) && rows % top == 0 && n % 2 == 0,
            "a shape needs lengths above 0, an even N, and {top} rows for each token"
        );
        let (is_gate, formats) = match kind {
            Kind::Gate => (true, [Bf16; 3]),
            Kind::GateFp8 => (true, [E4m3, E4m3, Bf16]),
            Kind::GateToFp8 => (true, [E4m3; 3]),
            Kind::GateFp8Weights => (true, [Bf16, E4m3, Bf16]),
            Kind::Down => (false, [Bf16, Bf16, F32]),
            Kind::DownFp8 => (false, [E4m3, E4m3, F32]),
        };
        let lists = route(rows, experts, skew);
        Ok(Job {
            is_gate,
            is_bf16: formats[1] == Bf16,
            tokens: rows / top,
            weights: if is_gate { [n, k] } else { [k, n / 2] },
            sizes: lists.iter().map(Vec::len).collect(),
            indices: lists.concat(),
            formats,
            is_skewed: skew > 0.0,
        })
    }

    pub fn name(&self) -> String {
        let ([a, b, d], [n, k]) = (self.formats, self.weights);
        let (work, skew) = (
            ["down", "gate"][usize::from(self.is_gate)],
            ["", " skewed"][usize::from(self.is_skewed)],
        );
        let (rows, experts) = (self.indices.len(), self.sizes.len());
        format!("{work} {rows} on {experts} of {n}x{k}{skew} {a}*{b}>{d}")
    }

    /// The lengths of A and of the result.
    pub fn lengths(&self) -> [[usize; 2]; 2] {
        let (rows, [n, k]) = (self.indices.len(), self.weights);
        match self.is_gate {
            true => [[self.tokens, k], [rows, n / 2]],
            false => [[rows, k], [self.tokens, n]],
        }
    }

    /// The bytes of A, of the weights of the experts that have rows, and of the result.
    pub fn bytes(&self) -> usize {
        let busy = self.sizes.iter().filter(|&&size| size > 0).count();
        let [a, b, d] = [self.lengths()[0], self.weights, self.lengths()[1]]
            .map(|[rows, columns]| rows * columns);
        let sizes = self.formats.map(Format::bytes);
        a * sizes[0] + busy * b * sizes[1] + d * sizes[2]
    }

    /// The first row of each expert, and then the end.
    pub fn offsets(&self) -> Vec<i32> {
        offsets(self.sizes.iter().copied())
    }
}
