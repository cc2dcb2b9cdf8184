//! Times the kernels of the softmax and RMSNorm examples, and describes each job for the peers.

#[path = "../../crates/kernels/examples/rms_norm/kernel.rs"]
mod rms_norm;
#[allow(clippy::module_inception, reason = "the kernels know it by this name")]
#[path = "../../crates/kernels/examples/rows/mod.rs"]
mod rows;
#[path = "../../crates/kernels/examples/softmax/kernel.rs"]
mod softmax;

use std::fmt::Write;

use anyhow::Result;
use cubecl::server::Handle;
use wavetile::{
    Format::{Bf16, E4m3},
    Overflow, Target, TensorView,
    quant::{Block, QuantizedTensor, Recipe, Scheme},
};

use crate::timing::{Bench, OURS, Record, SETS};
use rms_norm::{Layer, rms_norm};
use rows::Tiling;
use softmax::softmax;

const SHAPES: [[usize; 2]; 4] = [[16384, 7168], [8191, 4099], [64, 7168], [65536, 1024]];

#[derive(Clone, Copy, serde::Serialize)]
enum Kind {
    Softmax,
    RmsNorm,
}

pub fn run(bench: &Bench, tune: bool) -> Result<()> {
    for shape in SHAPES {
        for kind in [Kind::Softmax, Kind::RmsNorm] {
            time(bench, kind, shape, tune)?;
            bench.client.memory_cleanup()?;
        }
    }
    Ok(())
}

fn time(bench: &Bench, kind: Kind, shape @ [rows, columns]: [usize; 2], tune: bool) -> Result<()> {
    let (work, bytes) = match kind {
        Kind::Softmax => ("softmax", 4 * rows * columns),
        Kind::RmsNorm => (
            "add, RMSNorm and fp8",
            7 * rows * columns + 2 * columns + 4 * rows,
        ),
    };
    let job = format!("{work} {rows}x{columns}");
    if !bench.options.wants(&job) {
        return Ok(());
    }
    let (client, (layers, written)) = (&bench.client, layers(bench, shape)?);
    let launch = |set: usize, tiling| {
        let layer = &layers[set];
        Ok(match kind {
            Kind::Softmax => softmax(client, &layer.input, &layer.new_residual, tiling),
            Kind::RmsNorm => rms_norm(client, layer, tiling),
        }?)
    };
    let usual = Tiling::usual(client, columns)?;
    let microseconds = bench.measure(|set| launch(set, usual))?;
    bench.confirm(&written)?;
    bench.record(&Record {
        job: job.clone(),
        who: OURS.into(),
        microseconds,
        bytes,
        spec: Some(serde_json::json!({ "rows": { "kind": kind, "shape": shape } })),
    })?;
    let copy = copy(bench, bytes)?;
    bench.record(&Record {
        job: job.clone(),
        who: "copy".into(),
        microseconds: copy,
        bytes,
        spec: None,
    })?;
    if tune {
        let mut lines = format!("{job}, usually {usual:?}\n");
        for tiling in candidates(&Target::of(client)?, columns) {
            let time = bench.measure(|set| launch(set, tiling))?;
            let share = 100.0 * copy / time;
            writeln!(lines, "  {tiling:?} {time:9.2} us {share:5.1}% of the copy")?;
        }
        print!("{lines}");
    }
    Ok(())
}

/// The tensors of each input set, and a buffer that both kernels write.
fn layers(bench: &Bench, shape: [usize; 2]) -> Result<(Vec<Layer>, Handle)> {
    let scheme = Scheme::new(E4m3, Block::Row, Recipe::DEFAULT)?;
    let random = || bench.random(Bf16, shape[0] * shape[1]);
    let (inputs, residuals, sums) = (random()?, random()?, random()?);
    let weights = bench.random(Bf16, shape[1])?;
    let layer = |set: usize| {
        Ok(Layer {
            input: TensorView::dense(&inputs[set], Bf16, &shape)?,
            residual: TensorView::dense(&residuals[set], Bf16, &shape)?,
            weights: TensorView::dense(&weights[set], Bf16, &shape[1..])?,
            new_residual: TensorView::dense(&sums[set], Bf16, &shape)?,
            output: QuantizedTensor::empty(&bench.client, scheme, &shape)?,
        })
    };
    Ok((
        (0..SETS).map(layer).collect::<Result<_>>()?,
        sums[0].clone(),
    ))
}

/// The microseconds that the convert kernel takes for a copy that moves `bytes` in all.
pub fn copy(bench: &Bench, bytes: usize) -> Result<f64> {
    let elements = (bytes / 4).next_multiple_of(8);
    let views = || -> Result<Vec<_>> {
        let view = |handle| Ok(TensorView::dense(&handle, Bf16, &[elements])?);
        bench
            .random(Bf16, elements)?
            .into_iter()
            .map(view)
            .collect()
    };
    let (client, from, to) = (&bench.client, views()?, views()?);
    bench.measure(|set| {
        Ok(wavetile_kernels::convert(
            client,
            &from[set],
            &to[set],
            Overflow::default(),
        )?)
    })
}

/// Tilings in which a lane holds 8 to 64 elements.
fn candidates(target: &Target, columns: usize) -> Vec<Tiling> {
    let mut tilings = Vec::new();
    for (vector, passes) in [
        (8, 1),
        (8, 2),
        (8, 3),
        (8, 4),
        (8, 7),
        (4, 4),
        (4, 7),
        (16, 1),
        (16, 2),
    ] {
        let waves = columns.div_ceil(target.wave_size * vector * passes);
        let fits = |rows: &usize| rows * waves * target.wave_size <= target.max_threads;
        let heights: &[usize] = if waves <= 2 { &[1, 4, 8] } else { &[1] };
        tilings.extend(heights.iter().copied().filter(fits).map(|rows| Tiling {
            rows,
            waves,
            vector,
        }));
    }
    tilings
}
