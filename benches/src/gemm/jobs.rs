//! The products that are timed. A job's name starts with its group, for `--filter`.

use std::ops::Range;

use fastrand::Rng;
use serde::{Deserialize, Serialize};
use wavetile::Format::{self, Bf16, E4m3, E5m2, F16, F32};

/// The length of a block of scales.
pub const BLOCK: usize = 128;
/// The group of jobs that times the manual's example GEMM, with `Gemm` as its peer.
pub const MANUAL: &str = "manual";

/// How the operands are scaled.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scales {
    None,
    /// One scale for A and one for B.
    Tensor,
    /// One scale for each column of B.
    Columns,
    /// 1x128 blocks of A and 128x128 blocks of B. A's scales are column-major, as cuBLAS wants.
    Blocks,
    /// The same with A's scales row-major, as `quantize` writes them by default.
    RowMajorBlocks,
}

/// A format, written by its name.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Type(pub Format);

impl From<Type> for String {
    fn from(Type(format): Type) -> Self {
        format.to_string()
    }
}

impl TryFrom<String> for Type {
    type Error = wavetile::Error;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        name.parse().map(Type)
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub group: String,
    /// M, N and K.
    pub shape: [usize; 3],
    /// Whether A is stored as K x M, and B as N x K, as a linear layer keeps its weights.
    pub transposed: [bool; 2],
    pub operands: [Type; 2],
    pub scales: Scales,
    /// Whether a bias and tanh GELU follow the product.
    pub gelu: bool,
    /// An e4m3 result has computed scales, in 1x128 blocks.
    pub result: Type,
    /// Whether the operands have no negative values, so that rounding errors do not cancel.
    pub positive: bool,
    /// Whether our GEMM is given a workspace.
    pub workspace: bool,
}

type Operands = ([Format; 2], Scales);

const HALF: Operands = ([F16; 2], Scales::None);
const BRAIN: Operands = ([Bf16; 2], Scales::None);
const FP8: Operands = ([E4m3; 2], Scales::Tensor);
const MIXED_FP8: Operands = ([E4m3, E5m2], Scales::Tensor);
const BLOCKS: Operands = ([E4m3; 2], Scales::Blocks);
const WEIGHTS: Operands = ([Bf16, E4m3], Scales::Columns);

impl Job {
    /// A linear layer's product: B is stored as N x K.
    fn new(group: &str, shape: [usize; 3], (formats, scales): Operands) -> Self {
        Job {
            group: group.into(),
            shape,
            transposed: [false, true],
            operands: formats.map(Type),
            scales,
            gelu: false,
            result: Type(if formats[0] == F16 { F16 } else { Bf16 }),
            positive: false,
            workspace: true,
        }
    }

    fn stored(self, transposed: [bool; 2]) -> Self {
        Job { transposed, ..self }
    }

    fn with_gelu(self, result: Format) -> Self {
        Job {
            gelu: true,
            result: Type(result),
            ..self
        }
    }

    pub fn has_blocks(&self) -> bool {
        matches!(self.scales, Scales::Blocks | Scales::RowMajorBlocks)
    }

    pub fn name(&self) -> String {
        let [m, n, k] = self.shape;
        let order = String::from_iter(self.transposed.map(|it| if it { 'T' } else { 'N' }));
        let formats = match self.operands {
            [a, b] if a == b => a.0.to_string(),
            [a, b] => format!("{}*{}", a.0, b.0),
        };
        let remarks = [
            (self.has_blocks(), " blocks"),
            (self.scales == Scales::RowMajorBlocks, " (by rows)"),
            (self.gelu, " GELU"),
            (self.result.0 == E4m3, " to e4m3"),
            (self.positive, " positive"),
        ];
        let remarks = String::from_iter(remarks.iter().filter(|it| it.0).map(|it| it.1));
        format!("{}: {m}x{n}x{k} {order} {formats}{remarks}", self.group)
    }
}

/// The job that measures the main loop.
#[cfg(feature = "cubek")]
pub fn large() -> Job {
    Job::new("bf16", [8192; 3], BRAIN)
}

/// The products that the GEMM is tuned for.
pub fn table() -> Vec<Job> {
    const LAYERS: [[usize; 3]; 8] = [
        [4096, 4096, 4096],
        [8192, 8192, 8192],
        [4096, 7168, 2048],
        [512, 7168, 7168],
        [128, 7168, 7168],
        [16, 14336, 4096],
        [16, 4096, 14336],
        [128, 256, 65536],
    ];
    const ODD: [usize; 3] = [4095, 4097, 4099];
    let mut jobs = Vec::new();
    for (group, operands) in [("fp8", FP8), ("fp8", BLOCKS), ("bf16", BRAIN)] {
        jobs.extend(LAYERS.map(|shape| Job::new(group, shape, operands)));
    }
    jobs.extend([
        Job::new("bf16", [3632, 2592, 4712], BRAIN).stored([false, false]),
        Job::new("bf16", [190_223, 136, 520], BRAIN),
        Job::new("unaligned", ODD, BRAIN),
        Job::new("unaligned", [5001, 3003, 6005], BRAIN).stored([false, false]),
        Job::new("unaligned", [3071, 6143, 2501], HALF).stored([true, false]),
    ]);
    let few_rows = [[1, 14336, 4096], [16, 14336, 4096], [16, 4096, 14336]];
    jobs.extend(few_rows.map(|shape| Job::new("weights", shape, WEIGHTS)));
    jobs.extend([128, 512].map(|k| Job::new("fused", [16384, 7168, k], BRAIN).with_gelu(E4m3)));
    jobs.push(Job::new("gelu", [8192, 8192, 4096], BRAIN).with_gelu(Bf16));
    jobs.push(Job::new(MANUAL, [4096; 3], BRAIN));
    jobs.extend([ODD, [128, 256, 65536]].map(|shape| Job {
        workspace: false,
        ..Job::new("no-workspace", shape, BRAIN)
    }));
    jobs
}

/// Random problems that were not used for tuning. Any 42 consecutive ones cover every combination of
/// shape family and format.
pub fn seeded(seed: u64, cases: usize) -> Vec<Job> {
    const FAMILIES: [(&str, [Range<usize>; 3]); 7] = [
        ("few rows", [1..65, 4000..16_000, 4000..12_000]),
        ("tall", [50_000..200_000, 16..300, 100..1000]),
        ("long K", [16..400, 64..400, 16_000..100_000]),
        ("medium", [200..2000, 500..4000, 500..4000]),
        ("large", [2000..6000, 2000..6000, 2000..6000]),
        ("odd", [1000..5000, 1000..5000, 1000..5000]),
        ("fused", [1000..12_000, 1000..8000, 64..3000]),
    ];
    const OPERANDS: [Operands; 6] = [BRAIN, FP8, HALF, BLOCKS, WEIGHTS, MIXED_FP8];
    let mut rng = Rng::with_seed(seed);
    let draw = |number: usize| {
        let (family, ranges) = FAMILIES[number % FAMILIES.len()].clone();
        let half = if rng.bool() { F16 } else { Bf16 };
        let operands = match OPERANDS[number % OPERANDS.len()] {
            // The fused peer takes 16-bit operands.
            _ if family == "fused" => ([half; 2], Scales::None),
            WEIGHTS => ([half, E4m3], Scales::Columns),
            BLOCKS if rng.bool() => (BLOCKS.0, Scales::RowMajorBlocks),
            operands => operands,
        };
        let transposed = [rng.bool(), rng.bool()];
        let mut job = Job::new(&format!("seeded {family}"), [0; 3], operands).stored(transposed);
        // Rows are aligned to 16 bytes, and cuBLAS takes block scales without padding.
        let [a, b] = operands.0.map(|format| 16 / format.bytes());
        let m = |least| if transposed[0] { a } else { least };
        let multiples = match family {
            "fused" => [m(1), BLOCK, b],
            _ if job.has_blocks() => [m(4), BLOCK, 4 * BLOCK],
            _ => [m(1), b, b],
        };
        for (axis, range) in ranges.into_iter().enumerate() {
            job.shape[axis] = match family {
                "odd" => rng.usize(range) | 1,
                _ => rng.usize(range).next_multiple_of(multiples[axis]),
            };
        }
        match family {
            "fused" => job.with_gelu(E4m3),
            _ => job,
        }
    };
    (0..cases).map(draw).collect()
}

/// fp8 GEMMs with an f32 result, so that all error comes from accumulation. A GEMM may use split-K
/// for the small result, which shortens each sum.
pub fn accuracy() -> Vec<Job> {
    let mut jobs = Vec::new();
    for shape in [[2048, 2048, 4096], [2048, 2048, 65536], [128, 256, 65536]] {
        for operands in [FP8, BLOCKS] {
            jobs.extend([false, true].map(|positive| Job {
                positive,
                result: Type(F32),
                ..Job::new("error", shape, operands)
            }));
        }
    }
    jobs
}
