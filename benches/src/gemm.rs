//! Times the bf16 GEMM with and without its epilogue, and describes each job for the peers.

use std::fmt::Write;

use anyhow::{Result, ensure};
use cubecl::server::Handle;
use fastrand::Rng;
use serde::Serialize;
use wavetile::{
    Activation, Axis, EpilogueSpec, Format, Output, TensorView,
    quant::{Block, QuantizedTensor, Recipe, Scheme},
};
use wavetile_kernels::{Gemm, GemmTiling};
use wavetile_suite::reference::decode;

use crate::timing::{Bench, OURS, Record};

/// What follows the product.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Ending {
    /// A bf16 store.
    Plain,
    /// Bias, tanh GELU and a bf16 store.
    Gelu,
    /// Bias, tanh GELU and e4m3 in 1x128 blocks.
    Fp8,
}

#[derive(Clone, Copy, Serialize)]
pub struct Job {
    /// M, N and K.
    #[serde(rename = "gemm")]
    pub shape: [usize; 3],
    /// Whether A is stored as K x M, and B as N x K, as a linear layer keeps its weights.
    transposed: [bool; 2],
    ending: Ending,
}

const fn linear(shape: [usize; 3], ending: Ending) -> Job {
    Job {
        shape,
        transposed: [false, true],
        ending,
    }
}

/// The job that measures the main loop.
pub const LARGE: Job = linear([8192; 3], Ending::Plain);

const JOBS: [Job; 5] = [
    linear([16384, 7168, 128], Ending::Fp8),
    linear([16384, 7168, 512], Ending::Fp8),
    LARGE,
    linear([8192, 8192, 4096], Ending::Plain),
    linear([8192, 8192, 4096], Ending::Gelu),
];

pub fn run(bench: &Bench, tune: bool) -> Result<()> {
    JOBS.iter()
        .try_for_each(|job| job.time(bench, &job.name(), tune))
}

/// Products that nothing was tuned for, drawn from a seed.
pub fn sweep(bench: &Bench, seed: u64, cases: usize, tune: bool) -> Result<()> {
    let rng = &mut Rng::with_seed(seed);
    for number in 0..cases {
        let any_order = [rng.bool(), rng.bool()];
        let mut length = |range: std::ops::Range<usize>, multiple: usize| {
            rng.usize(range).next_multiple_of(multiple)
        };
        let (family, job) = match number % 5 {
            0 => (
                "few rows",
                linear(
                    [
                        length(1..65, 1),
                        length(4000..16_000, 64),
                        length(4000..8000, 64),
                    ],
                    Ending::Plain,
                ),
            ),
            1 => (
                "tall",
                linear(
                    [
                        length(50_000..200_000, 1),
                        length(16..200, 8),
                        length(100..1000, 8),
                    ],
                    Ending::Plain,
                ),
            ),
            2 => (
                "fused",
                linear(
                    [
                        length(1000..12_000, 1),
                        length(1000..8000, 128),
                        length(200..3000, 8),
                    ],
                    Ending::Fp8,
                ),
            ),
            3 => (
                "odd",
                Job {
                    transposed: any_order,
                    ..linear([(); 3].map(|()| length(2000..5000, 2) + 1), Ending::Plain)
                },
            ),
            _ => (
                "aligned",
                Job {
                    transposed: any_order,
                    ..linear([(); 3].map(|()| length(2000..6000, 8)), Ending::Plain)
                },
            ),
        };
        job.time(bench, &format!("sweep {family}: {}", job.name()), tune)?;
    }
    Ok(())
}

/// One buffer for each input set, and the views of them.
struct Tensors {
    handles: Vec<Handle>,
    views: Vec<TensorView>,
}

impl Tensors {
    fn new(
        bench: &Bench,
        format: Format,
        [rows, columns]: [usize; 2],
        transposed: bool,
    ) -> Result<Self> {
        let handles = bench.random(format, rows * columns)?;
        let view = |handle| match transposed {
            true => TensorView::dense(handle, format, &[columns, rows])?.transpose(),
            false => TensorView::dense(handle, format, &[rows, columns]),
        };
        Ok(Tensors {
            views: handles.iter().map(view).collect::<Result<_, _>>()?,
            handles,
        })
    }

    /// The element of the first set at each row and column.
    fn read(&self, bench: &Bench) -> Result<impl Fn(usize, usize) -> f64> {
        let (bytes, view) = (
            bench.client.read_one(self.handles[0].clone())?,
            &self.views[0],
        );
        Ok(move |row, column| {
            let (offset, size) = (
                view.descriptor().offset(&[row, column]),
                view.format().bytes(),
            );
            f64::from(
                decode(
                    &bytes[offset.expect("it is inside") * size..][..size],
                    view.format(),
                )[0],
            )
        })
    }
}

impl Job {
    pub fn name(&self) -> String {
        let ([m, n, k], [a, b]) = (
            self.shape,
            self.transposed.map(|it| if it { 'T' } else { 'N' }),
        );
        let ending = match self.ending {
            Ending::Plain => "bf16",
            Ending::Gelu => "bias, GELU, bf16",
            Ending::Fp8 => "bias, GELU, 1x128 e4m3",
        };
        format!("gemm {m}x{n}x{k} {a}{b}, {ending}")
    }

    fn time(&self, bench: &Bench, name: &str, tune: bool) -> Result<()> {
        if !bench.options.wants(name) {
            return Ok(());
        }
        let Job {
            shape: [m, n, k],
            transposed,
            ending,
        } = *self;
        let scheme = Scheme::new(Format::E4m3, Block::ROW_128, Recipe::DEFAULT)?;
        let tensors @ [a, b, bias, d, scales] = &[
            Tensors::new(bench, Format::Bf16, [m, k], transposed[0])?,
            Tensors::new(bench, Format::Bf16, [k, n], transposed[1])?,
            Tensors::new(bench, Format::Bf16, [1, n], false)?,
            Tensors::new(
                bench,
                if ending == Ending::Fp8 {
                    Format::E4m3
                } else {
                    Format::Bf16
                },
                [m, n],
                false,
            )?,
            Tensors::new(bench, Format::F32, [m, n.div_ceil(128)], false)?,
        ];
        let launch = |set: usize, tiling: Option<GemmTiling>| {
            let mut epilogue = EpilogueSpec::new(match ending {
                Ending::Fp8 => Output::quantized(&QuantizedTensor::new(
                    &d.views[set],
                    &scales.views[set],
                    scheme,
                )?),
                _ => Output::new(&d.views[set]),
            });
            if ending != Ending::Plain {
                epilogue = epilogue
                    .bias(Axis::Columns, &bias.views[set])
                    .activation(Activation::GeluTanh);
            }
            let gemm = tiling
                .into_iter()
                .fold(Gemm::new(&a.views[set], &b.views[set]), Gemm::tiled);
            Ok(gemm.launch(&bench.client, &epilogue)?)
        };
        let microseconds = bench.measure(|set| launch(set, None))?;
        self.check(bench, tensors)?;
        let spec = Some(serde_json::to_value(self)?);
        bench.record(&Record {
            job: name.into(),
            who: OURS.into(),
            microseconds,
            bytes: 0,
            spec,
        })?;
        let mut lines = format!("{name}\n");
        for tiling in self.candidates().into_iter().filter(|_| tune) {
            let microseconds = bench.measure(|set| launch(set, Some(tiling)))?;
            bench.confirm(&d.handles[0])?;
            let GemmTiling {
                tile,
                waves,
                depth,
                stages,
            } = tiling;
            writeln!(
                lines,
                "    {microseconds:9.1} us {tile:?} {waves:?} {depth} x {stages}"
            )?;
        }
        if tune {
            print!("{lines}");
        }
        Ok(())
    }

    /// Compares some elements with f64, since a race may show only at full size and speed.
    fn check(&self, bench: &Bench, [a, b, bias, d, scales]: &[Tensors; 5]) -> Result<()> {
        let ([m, n, k], mut rng) = (self.shape, Rng::with_seed(1));
        let (a, b, bias, d, scales) = (
            a.read(bench)?,
            b.read(bench)?,
            bias.read(bench)?,
            d.read(bench)?,
            scales.read(bench)?,
        );
        for _ in 0..64 {
            let (row, column) = (rng.usize(0..m), rng.usize(0..n));
            let mut expected: f64 = (0..k).map(|i| a(row, i) * b(i, column)).sum();
            if self.ending != Ending::Plain {
                let z = expected + bias(0, column);
                expected = z / 2.0 * (1.0 + (0.797_884_56 * (z + 0.044715 * z.powi(3))).tanh());
            }
            let (found, step) = match self.ending {
                Ending::Fp8 => (d(row, column) * scales(row, column / 128), 1.0 / 16.0),
                _ => (d(row, column), 1.0 / 256.0),
            };
            let is_near = (found - expected).abs() <= step * expected.abs() + 0.02;
            ensure!(
                is_near,
                "{}: [{row}, {column}] is {found}, not {expected}",
                self.name()
            );
        }
        Ok(())
    }

    /// Other tilings for Hopper.
    fn candidates(&self) -> Vec<GemmTiling> {
        let rows: &[_] = match self.shape {
            [..=64, _, _] => &[
                ([16, 32], [1, 4], 128, 6),
                ([32, 32], [2, 2], 128, 6),
                ([64, 32], [4, 1], 128, 4),
                ([64, 64], [4, 1], 64, 6),
                ([64, 128], [4, 1], 64, 8),
            ],
            _ => &[
                ([128, 256], [8, 1], 64, 4),
                ([128, 128], [4, 1], 64, 2),
                ([128, 128], [8, 1], 64, 3),
                ([64, 128], [4, 1], 64, 2),
                // This one takes `mma.sync`.
                ([128, 128], [2, 2], 64, 3),
            ],
        };
        let tiling = |&(tile, waves, depth, stages): &_| GemmTiling {
            tile,
            waves,
            depth,
            stages,
        };
        rows.iter().map(tiling).collect()
    }
}
