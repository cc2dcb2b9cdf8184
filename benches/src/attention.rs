//! Times the ready attention and the example, in turns with their peers, and checks a few rows of each
//! of our results against f64.

#[path = "../../crates/kernels/examples/attention/kernel.rs"]
mod example;

use std::fmt;

use anyhow::{Context, Result};
use serde_json::json;
use wavetile::{
    Descriptor,
    Format::{self, Bf16, E4m3, F16, F32, U8},
    TensorView,
};
use wavetile_kernels::{Attention, attention::AttentionTiling};
use wavetile_suite::attention::exact::attend;

use crate::{
    indexed::shuffled,
    noise::Noise,
    timing::{Bench, OURS, SETS},
    turns::{Peers, Turns},
};

const PAGE: usize = 16;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    peers: Peers,
    /// Draws shapes that were not used for tuning.
    #[arg(long)]
    seed: Option<u64>,
    /// How many to draw.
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

/// Where the keys and the values lie. The peers always get a dense cache of 16 bits.
#[derive(Clone, Copy, PartialEq)]
enum Cache {
    Dense,
    /// Dense, with lengths on the device.
    Cut,
    Paged(Format),
}

#[derive(Clone, Copy)]
struct Job {
    format: Format,
    cache: Cache,
    /// The batch, the heads of the queries and of the keys, the queries, the keys and the depth.
    shape: [usize; 6],
    is_causal: bool,
    /// Whether the queries of all the sequences lie end to end, with offsets on the device.
    is_packed: bool,
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [batch, heads, key_heads, queries, keys, depth] = self.shape;
        let mask = if self.is_causal { "causal" } else { "full" };
        write!(
            f,
            "{} {batch}x{heads}/{key_heads} {queries}x{keys} d{depth} {mask}",
            self.format
        )?;
        if self.is_packed {
            f.write_str(" packed")?;
        }
        match self.cache {
            Cache::Dense => f.write_str(" dense"),
            Cache::Cut => f.write_str(" with lengths"),
            Cache::Paged(format) => write!(f, " paged {format}"),
        }
    }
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

/// Whole sequences, with 8,000 to 32,000 tokens in all.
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

/// The tensors of one job. Tensor `n` of input set 0 holds the noise of seed `n << 28`.
struct Tensors {
    job: Job,
    inputs: Vec<[TensorView; 3]>,
    results: Vec<TensorView>,
    table: Vec<i32>,
}

fn noise(tensor: usize, set: usize) -> Noise {
    Noise {
        seed: (tensor << 28 | set << 30) as u32,
        positive: false,
    }
}

impl Tensors {
    fn new(bench: &Bench, job: Job) -> Result<Self> {
        let (client, [batch, heads, key_heads, queries, keys, depth]) = (&bench.client, job.shape);
        let of_queries = match job.is_packed {
            true => (job.format, [batch, queries, heads, depth]),
            false => (job.format, [batch, heads, queries, depth]),
        };
        let of_keys = match job.cache {
            Cache::Paged(format) => (format, [batch * keys / PAGE, PAGE, key_heads, depth]),
            _ => (job.format, [batch, key_heads, keys, depth]),
        };
        let tensor = |number: usize, set| {
            let (format, lengths) = if number == 0 { of_queries } else { of_keys };
            let elements = lengths.iter().product::<usize>();
            let handle = client.empty(elements * format.bytes());
            noise(number, set).fill(client, &handle, format, elements)?;
            let tensor = TensorView::dense(&handle, format, &lengths)?;
            Ok::<_, anyhow::Error>(match job.is_packed && number == 0 {
                true => tensor.merge(0)?,
                false => tensor,
            })
        };
        Ok(Tensors {
            job,
            inputs: (0..SETS)
                .map(|set| Ok([tensor(0, set)?, tensor(1, set)?, tensor(2, set)?]))
                .collect::<Result<_>>()?,
            results: (0..SETS).map(|set| tensor(0, set)).collect::<Result<_>>()?,
            table: shuffled(batch * keys / PAGE),
        })
    }

    /// The attention of each input set, with a workspace.
    fn attentions(&self, bench: &Bench, tiling: Option<AttentionTiling>) -> Result<Vec<Attention>> {
        let (client, [batch, .., queries, keys, _]) = (&bench.client, self.job.shape);
        let lengths = TensorView::from_slice(client, &vec![keys as i32; batch], &[batch])?;
        let offsets = Vec::from_iter((0..=batch).map(|it| (it * queries) as i32));
        let offsets = TensorView::from_slice(client, &offsets, &[batch + 1])?;
        let one = TensorView::from_slice(client, &[1.0_f32], &[1])?;
        let attention = |[q, k, v]: &[TensorView; 3]| {
            let mut attention = match self.job.cache {
                Cache::Dense => Attention::new(q, k, v),
                Cache::Cut => Attention::new(q, k, v).key_lengths(&lengths),
                Cache::Paged(_) => {
                    let table = TensorView::from_slice(client, &self.table, &[batch, keys / PAGE])?;
                    Attention::new(q, k, v).paged(&table, &lengths)
                }
            };
            if self.job.is_packed {
                attention = attention.packed_queries(&offsets);
            }
            if k.format() != q.format() {
                attention = attention.cache_scales(&one, &one);
            }
            if self.job.is_causal {
                attention = attention.causal();
            }
            if let Some(tiling) = tiling {
                attention = attention.tiled(tiling);
            }
            let bytes = attention.workspace_bytes(client, &self.results[0])?;
            Ok(attention.with_workspace(&TensorView::empty(client, U8, &[bytes.max(16)])?))
        };
        self.inputs.iter().map(attention).collect()
    }

    /// Checks some rows of the first result, and then spoils it for the next kernel.
    fn check(&self, bench: &Bench) -> Result<()> {
        let [batch, heads, key_heads, queries, keys, depth] = self.job.shape;
        let values = [0, 1, 2].map(|it| noise(it, 0).on_host(self.inputs[0][it].format()));
        let row = |tensor: usize, row: usize| {
            Vec::from_iter((row * depth..(row + 1) * depth).map(&values[tensor]))
        };
        for (sequence, head, query) in [(0, 1, queries / 3), (batch - 1, heads - 1, queries - 1)] {
            let key_head = head / (heads / key_heads);
            let key_row = |key: usize| match self.job.cache {
                Cache::Paged(_) => {
                    (self.table[(sequence * keys + key) / PAGE] as usize * PAGE + key % PAGE)
                        * key_heads
                        + key_head
                }
                _ => (sequence * key_heads + key_head) * keys + key,
            };
            let visible = if self.job.is_causal { query + 1 } else { keys };
            let [k, v] =
                [1, 2].map(|it| Vec::from_iter((0..visible).map(|key| row(it, key_row(key)))));
            let number = match self.job.is_packed {
                true => (sequence * queries + query) * heads + head,
                false => (sequence * heads + head) * queries + query,
            };
            let q = row(0, number);
            let exact = attend(&q, &k, &v, |product, _| {
                Some(product / (depth as f64).sqrt())
            });
            let found = Descriptor::dense(&[depth])?.offset_by(number * depth)?;
            let found = self.results[0].with_descriptor(found)?;
            let copy = TensorView::empty(&bench.client, F32, &[depth])?;
            wavetile_kernels::convert(&bench.client, &found, &copy, Default::default())?;
            exact.check_values(&copy.to_vec(&bench.client)?, self.job.format)?;
        }
        Ok(wavetile_kernels::convert(
            &bench.client,
            &self.inputs[0][0],
            &self.results[0],
            Default::default(),
        )?)
    }
}

fn time(bench: &Bench, turns: &mut Turns, job: Job, arguments: &Arguments) -> Result<()> {
    let (client, tensors, name) = (&bench.client, &Tensors::new(bench, job)?, job.to_string());
    let mut ours = Vec::new();
    let mut add = |who: String, sampler| {
        tensors.check(bench).context(who.clone())?;
        ours.push((who, sampler));
        Ok::<_, anyhow::Error>(())
    };
    let others = arguments.tilings.iter().filter(|it| name.contains(&it.0));
    for tiling in [None].into_iter().chain(others.map(|it| Some(it.1))) {
        let attentions = tensors.attentions(bench, tiling)?;
        let who = tiling.map_or(OURS.into(), |it| {
            format!(
                "{OURS} {},{},{},{}",
                it.queries, it.keys, it.waves, it.stages
            )
        });
        add(
            who,
            bench.sampler(move |set| Ok(attentions[set].launch(client, &tensors.results[set])?))?,
        )?;
    }
    if job.cache == Cache::Dense && !job.is_packed {
        let launch = move |set: usize| {
            let inputs = tensors.inputs[set].each_ref();
            Ok(example::attention(
                client,
                inputs,
                job.is_causal,
                &tensors.results[set],
            )?)
        };
        add(format!("{OURS} example"), bench.sampler(launch)?)?;
    }
    let [batch, _, key_heads, queries, keys, depth] = job.shape;
    let cached = 2 * batch * key_heads * keys * depth * tensors.inputs[0][1].format().bytes();
    let spec =
        json!({ "shape": job.shape, "format": job.format.to_string(), "causal": job.is_causal });
    turns.time(&name, if queries == 1 { cached } else { 0 }, &ours, &spec)
}
