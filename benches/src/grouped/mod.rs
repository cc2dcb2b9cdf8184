//! Times the grouped GEMMs of a mixture of experts, interleaved with their peers.

pub mod jobs;
mod layer;

use anyhow::Result;
use wavetile::{Format, TensorView, lds::Boxes};
use wavetile_kernels::{GroupedGemm, Tuning};

use crate::{
    timing::{Bench, OURS, SETS},
    turns::{Peers, Turns},
};
use jobs::{Job, Kind, Shape};
use layer::Layer;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    peers: Peers,
    /// Uses random shapes and uneven groups from this seed, which were not used for tuning.
    #[arg(long)]
    seed: Option<u64>,
    /// The number of random shapes.
    #[arg(long, default_value_t = 20, requires = "seed")]
    cases: usize,
    /// One shape of your own: the routed rows, the experts, and the N and K of the gated weights.
    #[arg(long, num_args = 4, conflicts_with = "seed")]
    shape: Option<Vec<usize>>,
    /// The products to time for each shape.
    #[arg(long, value_delimiter = ',', default_value = "gate,gate-fp8")]
    kinds: Vec<Kind>,
    /// Also times this many of the best candidates, and the best one that needs no workspace.
    #[arg(long)]
    tune: Option<usize>,
}

pub fn run(bench: &Bench, arguments: &Arguments) -> Result<()> {
    let shapes = match (arguments.seed, arguments.shape.as_deref()) {
        (Some(seed), _) => jobs::drawn(seed, arguments.cases),
        (_, Some(&[rows, experts, n, k])) => vec![Shape::even(rows, experts, [n, k])],
        _ => jobs::USUAL.into(),
    };
    let mut turns = Turns::start(bench, &arguments.peers)?;
    for shape in shapes {
        for &kind in &arguments.kinds {
            let job = Job::new(shape, kind)?;
            if bench.options.wants(&job.name()) {
                time(bench, &mut turns, &job, arguments.tune)?;
                bench.client.memory_cleanup()?;
            }
        }
    }
    Ok(())
}

fn time(bench: &Bench, turns: &mut Turns, job: &Job, tune: Option<usize>) -> Result<()> {
    let client = &bench.client;
    let layers = (0..SETS).map(|set| Layer::new(client, job, set));
    let layers = layers.collect::<Result<Vec<_>>>()?;
    let Layer { gemm, epilogue, .. } = &layers[0];
    // Other candidates may gather first, even if the usual one does not.
    let gathered =
        job.indices.len() * (job.weights[1] * job.formats[0].bytes()).next_multiple_of(Boxes::LINE);
    let bytes = gemm.workspace_bytes(client, epilogue)?.max(gathered);
    let workspace = TensorView::empty(client, Format::U8, &[bytes])?;
    let lent = gemm.clone().with_workspace(&workspace);
    let mut tunings = lent.candidates(client, epilogue)?;
    tunings.truncate(tune.unwrap_or(0));
    let unlent = gemm.candidates(client, epilogue)?.into_iter().next();
    tunings.extend(unlent.filter(|it| tune.is_some() && !tunings.contains(it)));
    let sampler = |tuning: Option<Tuning>| {
        let tuned = |gemm: GroupedGemm| tuning.into_iter().fold(gemm, GroupedGemm::tuned);
        let gemms = layers
            .iter()
            .map(|it| tuned(it.gemm.clone().with_workspace(&workspace)));
        let (gemms, layers) = (Vec::from_iter(gemms), &layers);
        layers[0].spoil(client)?;
        let sampler =
            bench.sampler(move |set| Ok(gemms[set].launch(client, &layers[set].epilogue)?))?;
        layers[0].check(client, job)?;
        Ok((
            tuning.map_or(OURS.into(), |it| format!("{OURS} {it}")),
            sampler,
        ))
    };
    let ours = [None]
        .into_iter()
        .chain(tunings.into_iter().map(Some))
        .map(sampler);
    turns.time(
        &job.name(),
        job.bytes(),
        &ours.collect::<Result<Vec<_>>>()?,
        job,
    )
}
