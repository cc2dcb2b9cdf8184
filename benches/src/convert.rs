//! Times the convert kernel, and describes each job for the peers.

use std::fmt::Write;

use anyhow::Result;
use serde::Serialize;
use wavetile::{Descriptor, Format, Overflow, SECTOR, TensorView};
use wavetile_kernels::{Tiling, convert_tiled};

use crate::timing::{Bench, OURS, Record};

/// One side of a conversion.
struct Side {
    format: Format,
    descriptor: Descriptor,
}

impl Side {
    /// The bytes in the sectors that it touches, for runs that start anywhere in one.
    fn touched(&self) -> usize {
        let (descriptor, size) = (&self.descriptor, self.format.bytes());
        let mut run = 1;
        let longer = |run| {
            (0..descriptor.rank())
                .find(|&axis| descriptor.stride(axis) == Some(run) && descriptor.length(axis) > 1)
        };
        while let Some(axis) = longer(run) {
            run *= descriptor.length(axis);
        }
        let runs = descriptor.elements() / run;
        ((descriptor.span() - descriptor.start()) * size).min(runs * (run * size + SECTOR - size))
    }
}

#[derive(Serialize)]
struct Spec {
    format: &'static str,
    lengths: Vec<usize>,
    strides: Vec<Option<usize>>,
    start: usize,
}

impl From<&Side> for Spec {
    fn from(Side { format, descriptor }: &Side) -> Self {
        let strides = (0..descriptor.rank())
            .map(|axis| descriptor.stride(axis))
            .collect();
        Spec {
            format: format.name(),
            lengths: descriptor.lengths().collect(),
            strides,
            start: descriptor.start(),
        }
    }
}

pub fn run(bench: &Bench, tune: bool) -> Result<()> {
    use Format::{Bf16, E4m3, E4m3Fnuz};
    let jobs = [
        (Bf16, E4m3, false),
        (E4m3, Bf16, false),
        (Bf16, E4m3Fnuz, false),
        (Bf16, Bf16, true),
        (E4m3, E4m3, true),
    ];
    for [rows, columns] in [[16384, 7168], [8191, 4099]] {
        for (from, to, transposes) in jobs {
            let (job, read) = match transposes {
                true => (
                    format!("transpose {from}"),
                    Descriptor::dense(&[rows, columns])?.transpose()?,
                ),
                false => (
                    format!("{from} to {to}"),
                    Descriptor::dense(&[rows, columns])?,
                ),
            };
            let written = Descriptor::dense(&read.lengths().collect::<Vec<_>>())?;
            time(
                bench,
                &format!("{job} {rows}x{columns}"),
                [from, to],
                [read, written],
                tune,
            )?;
        }
    }
    Ok(())
}

/// Times a conversion as users get it, and with `tune` under nearby tilings.
pub fn time(
    bench: &Bench,
    job: &str,
    formats: [Format; 2],
    descriptors: [Descriptor; 2],
    tune: bool,
) -> Result<()> {
    if !bench.options.wants(job) {
        return Ok(());
    }
    let [from, to] = &[0, 1].map(|side| Side {
        format: formats[side],
        descriptor: descriptors[side],
    });
    let (inputs, outputs) = (
        bench.random(from.format, from.descriptor.span())?,
        bench.random(to.format, to.descriptor.span())?,
    );
    let views = |handles: &[_], side: &Side| {
        let view = |handle| TensorView::new(handle, side.format, side.descriptor);
        handles.iter().map(view).collect::<Result<Vec<_>, _>>()
    };
    let (sources, destinations) = (views(&inputs, from)?, views(&outputs, to)?);
    let launch = |set: usize, tiling| {
        Ok(convert_tiled(
            &bench.client,
            &sources[set],
            &destinations[set],
            Overflow::Saturate,
            tiling,
        )?)
    };
    let bytes = from.touched() + to.touched();
    let microseconds = bench.measure(|set| launch(set, None))?;
    bench.confirm(&outputs[0])?;
    let spec = serde_json::json!({ "convert": [Spec::from(from), Spec::from(to)] });
    bench.record(&Record {
        job: job.into(),
        who: OURS.into(),
        microseconds,
        bytes,
        spec: Some(spec),
    })?;
    if tune {
        let mut lines = format!("{job}\n");
        for tiling in neighbours(Tiling::usual(&bench.client, &sources[0], &destinations[0])?) {
            // A tiling whose blocks do not fill its tile is refused, and left out.
            if let Ok(microseconds) = bench.measure(|set| launch(set, Some(tiling))) {
                writeln!(
                    lines,
                    "    {:5.0} GB/s {tiling:?}",
                    bytes as f64 / microseconds / 1e3
                )?;
            }
        }
        print!("{lines}");
    }
    drop((sources, destinations, inputs, outputs));
    Ok(bench.client.memory_cleanup()?)
}

/// The tilings that differ from `usual` by a factor of two in one or two ways.
fn neighbours(usual: Tiling) -> Vec<Tiling> {
    type Change = fn(&mut Tiling, fn(usize) -> usize);
    let changes: [Change; 11] = [
        |it, scale| it.tile[0] = scale(it.tile[0]),
        |it, scale| it.tile[1] = scale(it.tile[1]),
        |it, scale| it.threads = scale(it.threads),
        |it, scale| it.vector = scale(it.vector),
        |it, scale| (it.tile[0], it.threads) = (scale(it.tile[0]), scale(it.threads)),
        |it, scale| (it.tile[1], it.threads) = (scale(it.tile[1]), scale(it.threads)),
        |it, scale| it.block[0] = scale(it.block[0]),
        |it, scale| it.block[1] = scale(it.block[1]),
        |it, scale| it.band = scale(scale(scale(scale(it.band)))),
        |it, scale| it.overlap = if scale(2) < 2 { 0 } else { 2 * it.overlap },
        |it, scale| {
            it.tile = [
                scale(it.tile[0]),
                it.tile[0] * it.tile[1] / scale(it.tile[0]),
            ]
        },
    ];
    let mut tilings = vec![usual];
    for change in changes {
        for scale in [|n: usize| n.div_ceil(2), |n| n * 2] {
            let mut tiling = usual;
            change(&mut tiling, scale);
            let has_effect =
                usual.band > 1 || (tiling.block, tiling.band) == (usual.block, usual.band);
            if has_effect && !tilings.contains(&tiling) {
                tilings.push(tiling);
            }
        }
    }
    tilings
}
