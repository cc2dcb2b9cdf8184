//! The jobs that the command line chooses, and what a peer needs to run the same.

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use fastrand::Rng;
use serde::Serialize;
use serde_json::{Value, json};
use wavetile::{
    Format::{self, Bf16, E4m3, F16, F32, I4, I8},
    quant::{Block, Recipe, Scheme},
};
use wavetile_suite::bench::timing::sets_for;

use crate::grouped::jobs as routing;

/// The input sets of a job hold about this many bytes, which is eight times an H100's L2 cache.
const ROTATED_BYTES: usize = 400 << 20;

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// `quantize_blocks`, with NVFP4's tensor scale supplied.
    Quantize,
    /// `dequantize`.
    Dequantize,
    /// The GEMM on quantised weights.
    Gemm,
    /// The gather, the grouped GEMM on quantised weights, and SiLU(gate) * up.
    Experts,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Weights {
    Mxfp4,
    Nvfp4,
    /// int4 with a scale for each group.
    Int4,
    /// int4 with a scale and a zero point for each group.
    Int4Zp,
    /// int8 with a scale for each row.
    Int8,
    Mxfp8,
}

/// The options that choose the jobs.
#[derive(clap::Args)]
pub struct Choice {
    /// The kinds of job.
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "quantize,dequantize,gemm,experts"
    )]
    kinds: Vec<Kind>,
    /// The formats of the weights. Each kind has its own default.
    #[arg(long, value_delimiter = ',')]
    formats: Vec<Weights>,
    /// The rows of activations, or the routed rows. Each kind has its own default.
    #[arg(long, value_delimiter = ',', conflicts_with = "seed")]
    rows: Vec<usize>,
    /// The lengths of the weights. Each kind has its own default.
    #[arg(long, value_name = "NxK", value_delimiter = ',', value_parser = lengths, conflicts_with = "seed")]
    shapes: Vec<[usize; 2]>,
    /// The number of experts.
    #[arg(long, default_value_t = 128, conflicts_with = "seed")]
    experts: usize,
    /// Uses random shapes from this seed, which were not used for tuning. They cycle through the
    /// formats.
    #[arg(long)]
    seed: Option<u64>,
    /// The number of random shapes for each kind.
    #[arg(long, default_value_t = 12, requires = "seed")]
    cases: usize,
    /// The format of the activations, and of the unquantised side of a conversion: bf16 or f16.
    #[arg(long, default_value = "bf16")]
    activations: Format,
    /// The format of the scales of integers: bf16, f16 or f32.
    #[arg(long, default_value = "bf16")]
    scales: Format,
    /// The number of int4 weights that share a scale.
    #[arg(long, default_value_t = 128)]
    group: usize,
    /// Stores the quantised weights as K x N.
    #[arg(long)]
    k_by_n: bool,
}

fn lengths(text: &str) -> Result<[usize; 2]> {
    let (n, k) = (text.split_once('x')).context("a shape is two lengths, such as 14336x4096")?;
    Ok([n.parse()?, k.parse()?])
}

enum Shape {
    /// The rows of activations, which a conversion ignores, and the weights' N and K.
    Dense(usize, [usize; 2]),
    Routed(routing::Shape),
}

impl Choice {
    pub fn jobs(&self) -> Result<Vec<Job>> {
        ensure!(
            [Bf16, F16].contains(&self.activations),
            "--activations is bf16 or f16"
        );
        let mut jobs = Vec::new();
        for &kind in &self.kinds {
            let formats = self.formats(kind);
            if let Some(seed) = self.seed {
                for (shape, &format) in drawn(kind, seed, self.cases)
                    .iter()
                    .zip(formats.iter().cycle())
                {
                    jobs.push(self.job(kind, format, shape)?);
                }
                continue;
            }
            for shape in self.shapes(kind) {
                for &format in &formats {
                    jobs.push(self.job(kind, format, &shape)?);
                }
            }
        }
        Ok(jobs)
    }

    fn formats(&self, kind: Kind) -> Vec<Weights> {
        use Weights::{Int4, Int4Zp, Int8, Mxfp4, Nvfp4};
        match kind {
            Kind::Quantize | Kind::Dequantize => {
                given_or(&self.formats, &[Mxfp4, Nvfp4, Int4, Int8])
            }
            Kind::Gemm => given_or(&self.formats, &[Mxfp4, Nvfp4, Int4, Int4Zp]),
            Kind::Experts => given_or(&self.formats, &[Mxfp4]),
        }
    }

    fn shapes(&self, kind: Kind) -> Vec<Shape> {
        let (counts, lengths) = match kind {
            Kind::Quantize | Kind::Dequantize => {
                (vec![1], given_or(&self.shapes, &[[16384, 7168]]))
            }
            Kind::Gemm => (
                given_or(&self.rows, &[1, 16, 4096]),
                given_or(&self.shapes, &[[14336, 4096], [4096, 14336]]),
            ),
            Kind::Experts => (
                given_or(&self.rows, &[512]),
                given_or(&self.shapes, &[[1536, 2048]]),
            ),
        };
        let mut shapes = Vec::new();
        for rows in counts {
            shapes.extend(lengths.iter().map(|&weights| match kind {
                Kind::Experts => Shape::Routed(routing::Shape::even(rows, self.experts, weights)),
                _ => Shape::Dense(rows, weights),
            }));
        }
        shapes
    }

    fn scheme(&self, format: Weights) -> Result<Scheme> {
        let integers = |codes: Format, block: Block| -> Result<Scheme> {
            let scheme = Scheme::new(codes, block, Recipe::INTEGER)?;
            Ok(match self.scales {
                F32 => scheme,
                narrow => scheme.with_scale_format(narrow)?,
            })
        };
        Ok(match format {
            Weights::Mxfp4 => Scheme::MXFP4,
            Weights::Nvfp4 => Scheme::NVFP4,
            Weights::Int4 => integers(I4, Block::Of(1, self.group))?,
            Weights::Int4Zp => integers(I4, Block::Of(1, self.group))?.with_zero_points()?,
            Weights::Int8 => integers(I8, Block::Row)?,
            Weights::Mxfp8 => Scheme::usual(E4m3, Block::MX)?,
        })
    }

    fn job(&self, kind: Kind, format: Weights, shape: &Shape) -> Result<Job> {
        let (rows, weights, routing) = match *shape {
            Shape::Dense(rows, weights) => (rows, weights, None),
            Shape::Routed(shape) => {
                let routing = routing::Job::new(shape, routing::Kind::Gate)?;
                (routing.indices.len(), routing.weights, Some(routing))
            }
        };
        ensure!(
            rows > 0 && !weights.contains(&0),
            "a shape needs lengths above 0"
        );
        let [n, k] = weights;
        let work = match (kind, &routing) {
            (Kind::Quantize, _) => format!("quantise {n}x{k}"),
            (Kind::Dequantize, _) => format!("dequantise {n}x{k}"),
            (_, None) => format!("gemm {rows}x{n}x{k}"),
            (_, Some(routing)) => format!("experts {rows} on {} of {n}x{k}", routing.sizes.len()),
        };
        let has_groups = matches!(format, Weights::Int4 | Weights::Int4Zp);
        let is_integer = has_groups || format == Weights::Int8;
        let remarks = [
            (
                has_groups && self.group != 128,
                format!(" 1x{}", self.group),
            ),
            (
                is_integer && self.scales != Bf16,
                format!(" {} scales", self.scales),
            ),
            (
                self.activations != Bf16,
                format!(" on {}", self.activations),
            ),
            (self.k_by_n, " KxN".to_owned()),
        ];
        let remarks = String::from_iter(remarks.into_iter().filter(|it| it.0).map(|it| it.1));
        let value = format.to_possible_value().expect("none is hidden");
        Ok(Job {
            name: format!("{work} {}{remarks}", value.get_name()),
            kind,
            scheme: self.scheme(format)?,
            wide: self.activations,
            rows,
            weights,
            routing,
            k_by_n: self.k_by_n,
        })
    }
}

fn given_or<T: Clone>(given: &[T], usual: &[T]) -> Vec<T> {
    Vec::from(if given.is_empty() { usual } else { given })
}

/// Random shapes. Two thirds of the GEMMs have at most 64 rows, and K is a multiple of 128.
fn drawn(kind: Kind, seed: u64, cases: usize) -> Vec<Shape> {
    if kind == Kind::Experts {
        return Vec::from_iter(routing::drawn(seed, cases).into_iter().map(Shape::Routed));
    }
    let mut rng = Rng::with_seed(seed);
    let shape = |number: usize| {
        let exponent = if number % 3 == 2 {
            6.0 + 6.0 * rng.f32()
        } else {
            6.0 * rng.f32()
        };
        let multiple = [8, 128, 256][rng.usize(..3)];
        let n = rng.usize(2048..20_000).next_multiple_of(multiple);
        let k = rng.usize(2048..16_000).next_multiple_of(multiple.max(128));
        Shape::Dense(exponent.exp2() as usize, [n, k])
    };
    (0..cases).map(shape).collect()
}

pub struct Job {
    pub name: String,
    pub kind: Kind,
    pub scheme: Scheme,
    /// The format of the activations, or of the unquantised side of a conversion.
    pub wide: Format,
    /// The rows of a product's result.
    pub rows: usize,
    /// N and K.
    pub weights: [usize; 2],
    pub routing: Option<routing::Job>,
    pub k_by_n: bool,
}

impl Job {
    /// The number of weights that share a scale.
    pub fn group(&self) -> usize {
        self.scheme.block().lengths()[1].unwrap_or(self.weights[1])
    }

    /// The lengths of all of the weights, with K last.
    pub fn weight_lengths(&self) -> Vec<usize> {
        let experts = self.routing.iter().map(|it| it.sizes.len());
        experts.chain(self.weights).collect()
    }

    /// The lengths of a product's activations and of its result.
    pub fn lengths(&self) -> [[usize; 2]; 2] {
        let [n, k] = self.weights;
        let dense = [[self.rows, k], [self.rows, n]];
        self.routing.as_ref().map_or(dense, routing::Job::lengths)
    }

    /// The bytes moved, counting one read of each input and one write of each output. An expert with
    /// no rows is not read.
    pub fn bytes(&self) -> usize {
        let ([n, k], codes) = (self.weights, self.scheme.format());
        let blocks = n * k.div_ceil(self.group());
        let zero_points = if self.scheme.has_zero_points() {
            blocks
        } else {
            0
        };
        let matrix =
            codes.bytes_for(n * k + zero_points) + blocks * self.scheme.scale_format().bytes();
        let busy = |it: &routing::Job| it.sizes.iter().filter(|&&size| size > 0).count();
        let wide = match self.kind {
            Kind::Quantize | Kind::Dequantize => n * k,
            Kind::Gemm | Kind::Experts => self.lengths().iter().map(|it| it[0] * it[1]).sum(),
        };
        self.routing.as_ref().map_or(1, busy) * matrix + wide * self.wide.bytes()
    }

    /// The number of input sets that the job cycles through.
    pub fn sets(&self) -> usize {
        sets_for(self.bytes(), ROTATED_BYTES)
    }

    /// The job as peers/four_bits_jobs.py takes it.
    pub fn spec(&self) -> Value {
        let codes = match self.scheme.format() {
            I4 => "int4",
            I8 => "int8",
            float => float.name(),
        };
        json!({
            "name": self.name,
            "kind": self.kind,
            "scheme": {
                "codes": codes,
                "group": self.group(),
                "scales": self.scheme.scale_format().name(),
                "zero_points": self.scheme.has_zero_points(),
            },
            "wide": self.wide.name(),
            "rows": self.rows,
            "weights": self.weights,
            "experts": self.routing,
            "k_by_n": self.k_by_n,
            "bytes": self.bytes(),
            "sets": self.sets(),
        })
    }
}
