//! Times the quantisation kernels from bf16 to e4m3 and back, and describes each job for the peers.

use anyhow::Result;
use cubecl::server::Handle;
use fastrand::Rng;
use wavetile::{
    Descriptor,
    Format::{Bf16, E4m3},
    TensorView,
    quant::{Block, QuantizedTensor, Recipe, Scheme},
};
use wavetile_kernels::{Amax, Extras, dequantize, quantize, quantize_both, quantize_with};

use crate::timing::{Bench, OURS, Record};

const ALIGNED: [usize; 2] = [16384, 7168];
const ODD: [usize; 2] = [8191, 4099];

#[derive(Clone, Copy, PartialEq, serde::Serialize)]
enum Kind {
    Quantize,
    Dequantize,
    /// Quantises a matrix and its transpose, each with its own scales.
    Both,
    /// Multiplies by a supplied inverse scale, as the Triton peer does. It also writes a transposed
    /// copy and the amax.
    Cast,
    /// The same, but by an exact division, which no peer makes.
    #[serde(rename = "Cast")]
    DividingCast,
}

#[derive(Clone, Copy)]
struct Job {
    kind: Kind,
    block: Block,
    shape: [usize; 2],
    /// Unused elements after each row of the bf16 tensor.
    padding: usize,
    /// Whether the scales are column-major. The peers have no such form.
    has_transposed_scales: bool,
}

/// The jobs that were tuned, or with a `seed`, `cases` that were not.
pub fn run(bench: &Bench, seed: Option<u64>, cases: usize) -> Result<()> {
    let jobs = seed.map_or_else(usual, |seed| drawn(seed, cases));
    for job in jobs.iter().filter(|job| bench.options.wants(&job.name())) {
        job.time(bench)?;
        bench.client.memory_cleanup()?;
    }
    Ok(())
}

fn usual() -> Vec<Job> {
    use Kind::{Both, Cast, Dequantize, DividingCast, Quantize};
    let mut jobs = Vec::new();
    for kind in [Quantize, Dequantize] {
        jobs.extend(Block::NAMED.map(|block| Job::new(kind, block, ALIGNED)));
    }
    jobs.extend([Block::ROW_128, Block::MX].map(|block| Job::new(Both, block, ALIGNED)));
    jobs.push(Job {
        has_transposed_scales: true,
        ..Job::new(Both, Block::ROW_128, ALIGNED)
    });
    jobs.push(Job::new(Both, Block::ROW_128, ODD));
    for kind in [Cast, DividingCast] {
        jobs.extend([ALIGNED, ODD].map(|shape| Job::new(kind, Block::Tensor, shape)));
    }
    for shape in [ODD, [1, 7168], [16, 7168], [64, 7168]] {
        jobs.extend([Block::Row, Block::ROW_128].map(|block| Job::new(Quantize, block, shape)));
    }
    jobs.push(Job {
        padding: 1,
        ..Job::new(Quantize, Block::ROW_128, ALIGNED)
    });
    jobs
}

fn drawn(seed: u64, cases: usize) -> Vec<Job> {
    use Kind::{Both, Cast, Dequantize, Quantize};
    let mut rng = Rng::with_seed(seed);
    let job = |number: usize| {
        let kind = [Quantize, Dequantize, Quantize, Both, Quantize, Cast][number % 6];
        let block = match kind {
            Cast => Block::Tensor,
            Both => [Block::ROW_128, Block::MX][rng.usize(..2)],
            _ => Block::NAMED[rng.usize(..Block::NAMED.len())],
        };
        let multiple = [1, 8, 128][rng.usize(..3)];
        let columns = (2_f64.powf(7.0 + 8.0 * rng.f64()) as usize).next_multiple_of(multiple);
        let rows = (rng.usize(24 << 20..64 << 20) / columns).next_multiple_of(multiple);
        Job {
            padding: [0, 0, 1, 8][rng.usize(..4)],
            ..Job::new(kind, block, [rows, columns])
        }
    };
    (0..cases).map(job).collect()
}

/// The tensors of one launch.
struct Set {
    wide: TensorView,
    /// The quantised tensor and its transpose.
    quantized: [QuantizedTensor; 2],
}

impl Job {
    fn new(kind: Kind, block: Block, shape: [usize; 2]) -> Self {
        Job {
            kind,
            block,
            shape,
            padding: 0,
            has_transposed_scales: false,
        }
    }

    fn name(&self) -> String {
        let (block, [rows, columns]) = (self.block, self.shape);
        let work = match self.kind {
            Kind::Quantize => format!("quantise {block}"),
            Kind::Dequantize => format!("dequantise {block}"),
            Kind::Both => format!("quantise {block}, both orientations"),
            Kind::Cast => "cast, transposed copy and amax".to_owned(),
            Kind::DividingCast => "divide, transposed copy and amax".to_owned(),
        };
        match self.padding {
            0 if self.has_transposed_scales => {
                format!("{work}, column-major scales {rows}x{columns}")
            }
            0 => format!("{work} {rows}x{columns}"),
            padding => format!("{work} {rows}x{columns}, pitch {}", columns + padding),
        }
    }

    fn bytes(&self, scheme: Scheme) -> usize {
        let elements = self.shape[0] * self.shape[1];
        let scales: usize = self.block.scale_lengths(&self.shape).iter().product();
        let scaled = elements + scales * scheme.scale_format().bytes();
        match (self.kind, self.block) {
            (Kind::Both | Kind::Cast | Kind::DividingCast, _) => 2 * elements + 2 * scaled,
            // A computed scale for the whole tensor takes two reads.
            (Kind::Quantize, Block::Tensor) => 4 * elements + scaled,
            _ => 2 * elements + scaled,
        }
    }

    /// Each is quantised once, so that its codes and scales are real ones.
    fn sets(&self, bench: &Bench) -> Result<Vec<Set>> {
        let (client, [rows, columns], block) = (&bench.client, self.shape, self.block);
        let scheme = Scheme::new(E4m3, block, Recipe::named("default", block)?)?;
        let descriptor = Descriptor::new(&self.shape, &[columns + self.padding, 1])?;
        let empty = |lengths: [usize; 2]| {
            let tensor = QuantizedTensor::empty(client, scheme, &lengths)?;
            if !self.has_transposed_scales {
                return Ok(tensor);
            }
            let [down, across] = tensor.scales().matrix_lengths();
            let scales = TensorView::empty(client, scheme.scale_format(), &[across, down])?;
            QuantizedTensor::new(tensor.codes(), &scales.transpose()?, scheme)
        };
        let set = |input: Handle| {
            let wide = TensorView::new(&input, Bf16, descriptor)?;
            let quantized = [empty([rows, columns])?, empty([columns, rows])?];
            quantize(client, &wide, &quantized[0])?;
            Ok(Set { wide, quantized })
        };
        bench
            .random(Bf16, descriptor.span())?
            .into_iter()
            .map(set)
            .collect()
    }

    fn launch(&self, bench: &Bench, set: &Set) -> Result<()> {
        let (client, [first, second]) = (&bench.client, &set.quantized);
        Ok(match self.kind {
            Kind::Quantize => quantize(client, &set.wide, first),
            Kind::Dequantize => dequantize(client, first, &set.wide),
            Kind::Both => quantize_both(client, &set.wide, first, second),
            Kind::Cast | Kind::DividingCast => {
                let extras = Extras {
                    inverse_scales: (self.kind == Kind::Cast).then(|| first.scales()),
                    transposed: Some(second.codes()),
                    amax: Some(Amax::Reset(second.scales())),
                };
                quantize_with(client, &set.wide, first, extras)
            }
        }?)
    }

    fn time(&self, bench: &Bench) -> Result<()> {
        let sets = self.sets(bench)?;
        let microseconds = bench.measure(|set| self.launch(bench, &sets[set]))?;
        let Set {
            wide,
            quantized: [first, _],
        } = &sets[0];
        let written = if self.kind == Kind::Dequantize {
            wide
        } else {
            first.codes()
        };
        // A failed launch is an error here.
        written.slice(0, 0..1)?.to_vec::<f32>(&bench.client)?;
        let spec = serde_json::json!({ "quantize": {
            "kind": self.kind,
            "block": self.block.to_string(),
            "shape": self.shape,
            "padding": self.padding,
        }});
        let (job, bytes) = (self.name(), self.bytes(first.scheme()));
        bench.record(&Record {
            job,
            who: OURS.into(),
            microseconds,
            bytes,
            spec: (!self.has_transposed_scales).then_some(spec),
        })
    }
}
