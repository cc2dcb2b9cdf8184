//! Times `Attention` and the attention example, interleaved with their peers. It checks a few rows of
//! each wavetile result against f64.

#[path = "../../crates/kernels/examples/attention/kernel.rs"]
mod example;

use anyhow::{Context, Result};
use serde_json::json;
use wavetile::{
    Format::{Bf16, E4m3, F16, U8},
    TensorView,
};
use wavetile_kernels::attention::AttentionTiling;
use wavetile_suite::bench::{
    attention::{Cache, Problem as Job, Tensors},
    noise::spoil,
};

use crate::{
    timing::{Bench, OURS, SETS},
    turns::{Peers, Turns},
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    peers: Peers,
    /// Uses random shapes from this seed, which were not used for tuning.
    #[arg(long)]
    seed: Option<u64>,
    /// The number of random shapes.
    #[arg(long, default_value_t = 20, requires = "seed")]
    cases: usize,
    /// Also times this tiling, on the jobs whose names contain TEXT. It may be repeated.
    #[arg(long = "tiling", value_name = "TEXT:QUERIES,KEYS,WAVES,STAGES", value_parser = tiling)]
    tilings: Vec<(String, AttentionTiling)>,
}

fn tiling(text: &str) -> Result<(String, AttentionTiling)> {
    let (jobs, numbers) = text.rsplit_once(':').context("it has no colon")?;
    let numbers = numbers
        .split(',')
        .map(str::parse)
        .collect::<Result<Vec<_>, _>>()?;
    let [queries, keys, waves, stages] =
        numbers.try_into().ok().context("it needs four numbers")?;
    Ok((
        jobs.into(),
        AttentionTiling {
            queries,
            keys,
            waves,
            stages,
        },
    ))
}

fn usual_jobs() -> Vec<Job> {
    let job = |[batch, queries, keys, depth]: [usize; 4], is_causal, cache| Job {
        format: Bf16,
        cache,
        shape: [batch, 32, 8, queries, keys, depth],
        is_causal,
        is_packed: false,
    };
    let mut jobs = vec![
        job([2, 8192, 8192, 128], false, Cache::Dense),
        job([2, 8192, 8192, 128], true, Cache::Dense),
        job([16, 1024, 1024, 128], true, Cache::Dense),
        job([4, 4096, 4096, 64], true, Cache::Dense),
        job([4, 4096, 4096, 128], true, Cache::Cut),
        job([4, 4096, 4096, 128], true, Cache::Paged(Bf16)),
    ];
    for shape in [
        [4, 4096, 4096, 128],
        [16, 1024, 1024, 128],
        [4, 4096, 4096, 64],
    ] {
        jobs.extend([Cache::Dense, Cache::Paged(Bf16)].map(|cache| Job {
            is_packed: true,
            ..job(shape, true, cache)
        }));
    }
    for shape in [[64, 1, 4096, 128], [1, 1, 32768, 128]] {
        jobs.extend([Bf16, E4m3].map(|format| job(shape, false, Cache::Paged(format))));
    }
    jobs
}

/// A random job on whole sequences, with 8,000 to 32,000 tokens in all.
fn drawn_job(rng: &mut fastrand::Rng) -> Job {
    let length = 2_f64.powf(8.0 + 5.5 * rng.f64()) as usize;
    let (key_heads, group) = ([2, 4, 8][rng.usize(..3)], [1, 2, 4, 7][rng.usize(..4)]);
    Job {
        format: [Bf16, F16][rng.usize(..2)],
        cache: Cache::Dense,
        shape: [
            rng.usize(8000..32000).div_ceil(length),
            key_heads * group,
            key_heads,
            length,
            length,
            64 << rng.usize(..2),
        ],
        is_causal: rng.bool(),
        is_packed: false,
    }
}

pub fn run(bench: &Bench, arguments: &Arguments) -> Result<()> {
    let jobs = arguments.seed.map_or_else(usual_jobs, |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        (0..arguments.cases).map(|_| drawn_job(&mut rng)).collect()
    });
    let mut turns = Turns::start(bench, &arguments.peers)?;
    for job in jobs
        .into_iter()
        .filter(|it| bench.options.wants(&it.to_string()))
    {
        time(bench, &mut turns, job, arguments).with_context(|| job.to_string())?;
        bench.client.memory_cleanup()?;
    }
    Ok(())
}

/// The peers always get a dense 16-bit KV cache.
fn time(bench: &Bench, turns: &mut Turns, job: Job, arguments: &Arguments) -> Result<()> {
    let (client, name) = (&bench.client, job.to_string());
    let sets = (0..SETS).map(|number| Tensors::new(client, job, number));
    let sets = &sets.collect::<Result<Vec<_>>>()?;
    spoil(client, &sets[0].result)?;
    let mut ours = Vec::new();
    let mut add = |who: String, sampler| {
        sets[0].check(client).context(who.clone())?;
        spoil(client, &sets[0].result)?;
        ours.push((who, sampler));
        Ok::<_, anyhow::Error>(())
    };
    let others = arguments.tilings.iter().filter(|it| name.contains(&it.0));
    for tiling in [None].into_iter().chain(others.map(|it| Some(it.1))) {
        let attention = |set: &Tensors| {
            let mut attention = set.attention(client)?;
            if let Some(tiling) = tiling {
                attention = attention.tiled(tiling);
            }
            let bytes = attention.workspace_bytes(client, &set.result)?;
            Ok(attention.with_workspace(&TensorView::empty(client, U8, &[bytes.max(16)])?))
        };
        let attentions = sets.iter().map(attention).collect::<Result<Vec<_>>>()?;
        let who = tiling.map_or(OURS.into(), |it| {
            format!(
                "{OURS} {},{},{},{}",
                it.queries, it.keys, it.waves, it.stages
            )
        });
        add(
            who,
            bench.sampler(move |set| Ok(attentions[set].launch(client, &sets[set].result)?))?,
        )?;
    }
    if job.cache == Cache::Dense && !job.is_packed {
        let launch = move |set: usize| {
            let inputs = sets[set].inputs.each_ref();
            Ok(example::attention(
                client,
                inputs,
                job.is_causal,
                &sets[set].result,
            )?)
        };
        add(format!("{OURS} example"), bench.sampler(launch)?)?;
    }
    let ([.., queries, _, _], cached) = (job.shape, job.cache_bytes());
    let spec =
        json!({ "shape": job.shape, "format": job.format.to_string(), "causal": job.is_causal });
    turns.time(&name, if queries == 1 { cached } else { 0 }, &ours, &spec)
}
