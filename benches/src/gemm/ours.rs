//! The worker that runs our GEMM.

#[path = "../../../crates/kernels/examples/own_gemm/kernel.rs"]
pub mod manual;

use std::{collections::HashMap, io, slice};

use anyhow::{Context, Result};
use cubecl::client::Client;
use serde_json::{Value, json};
use wavetile::{
    Activation, Axis, EpilogueSpec, Format, Output, TensorView,
    quant::{Block, QuantizedTensor, Recipe, Scheme},
};
use wavetile_kernels::{Gemm, Tuning};
use wavetile_suite::bench::noise::spoil;

use super::{
    jobs::{BLOCK, Job, MANUAL, Scales},
    reference::{Input, Places, inputs},
    worker::{Reply, Request, Task, Tune},
};
use crate::timing::{Bench, OURS, SETS, Sampler};

/// The name of `Gemm` when it runs as the peer.
const READY: &str = "ready GEMM";
/// Candidates may need up to this many bytes of workspace.
const ROOM: usize = 1 << 29;

/// Queues a task on the input set of that number.
type Launch<'a> = Box<dyn Fn(usize) -> Result<()> + 'a>;

/// The tensors of one input set.
struct Tensors {
    operands: [TensorView; 2],
    gemm: Gemm,
    epilogue: EpilogueSpec,
    result: TensorView,
    result_scales: Option<TensorView>,
}

impl Input {
    fn create(self, client: &Client) -> Result<TensorView> {
        let ([rows, columns], format) = (self.lengths, self.format);
        let handle = client.empty(rows * columns * format.bytes());
        self.noise.fill(client, &handle, format, rows * columns)?;
        Ok(match self.column_major {
            true => TensorView::dense(&handle, format, &[columns, rows])?.transpose()?,
            false => TensorView::dense(&handle, format, &[rows, columns])?,
        })
    }
}

fn quantized(codes: &TensorView, scales: &TensorView, block: Block) -> Result<QuantizedTensor> {
    let scheme = Scheme::new(codes.format(), block, Recipe::DEFAULT)?;
    Ok(QuantizedTensor::new(codes, scales, scheme)?)
}

impl Tensors {
    fn new(client: &Client, job: &Job, set: usize) -> Result<Self> {
        let [a, b, a_scales, b_scales, bias] = inputs(job, set).map(|input| input.create(client));
        let (a, b, a_scales, b_scales) = (a?, b?, a_scales?, b_scales?);
        let ([m, n, _], format) = (job.shape, job.result.0);
        let result = TensorView::empty(client, format, &[m, n])?;
        let result_scales = (format == Format::E4m3)
            .then(|| TensorView::empty(client, Format::F32, &[m, n.div_ceil(BLOCK)]))
            .transpose()?;
        let mut epilogue = EpilogueSpec::new(match &result_scales {
            Some(scales) => Output::quantized(&quantized(&result, scales, Block::ROW_128)?),
            None => Output::new(&result),
        });
        if job.scales == Scales::Tensor {
            epilogue = epilogue.scales(Axis::Rows, &a_scales);
        }
        if let Scales::Tensor | Scales::Columns = job.scales {
            epilogue = epilogue.scales(Axis::Columns, &b_scales);
        }
        if job.gelu {
            epilogue = (epilogue.bias(Axis::Columns, &bias?)).activation(Activation::GeluTanh);
        }
        let gemm = match job.has_blocks() {
            true => Gemm::quantized(
                &quantized(&a, &a_scales, Block::ROW_128)?,
                &quantized(&b, &b_scales, Block::SQUARE_128)?,
            ),
            false => Gemm::new(&a, &b),
        };
        Ok(Tensors {
            operands: [a, b],
            gemm,
            epilogue,
            result,
            result_scales,
        })
    }

    /// Overwrites the result, so that a launch cannot pass its check with an earlier launch's result.
    fn spoil(&self, client: &Client) -> Result<()> {
        spoil(client, &self.result)
    }

    /// The names of the job's variants: the default tuning, and each additional tuning.
    fn entrants(&self, client: &Client, job: &Job, tune: &Tune) -> Result<Vec<String>> {
        if job.group == MANUAL {
            return Ok(vec![OURS.into(), READY.into()]);
        }
        let mut tunings = tune.tunings.clone();
        if tune.candidates > 0 {
            let mut gemm = self.gemm.clone();
            if job.workspace {
                gemm = gemm.with_workspace(&TensorView::empty(client, Format::U8, &[ROOM])?);
            }
            let candidates = gemm.candidates(client, &self.epilogue)?;
            tunings.extend(
                candidates
                    .iter()
                    .take(tune.candidates)
                    .map(Tuning::to_string),
            );
        }
        let mut names = vec![OURS.to_owned()];
        for name in tunings.iter().map(|tuning| format!("{OURS} {tuning}")) {
            if !names.contains(&name) {
                names.push(name);
            }
        }
        Ok(names)
    }

    fn read(&self, client: &Client, places: &Places) -> Result<Value> {
        let mut values = Vec::new();
        for &row in &places.rows {
            let read = |view: &TensorView| view.slice(0, row..row + 1)?.to_vec::<f32>(client);
            let codes = read(&self.result)?;
            let scales = self.result_scales.as_ref().map(read).transpose()?;
            let scale = |column: usize| scales.as_ref().map_or(1.0, |it| it[column / BLOCK]);
            let value = |&column: &usize| f64::from(codes[column] * scale(column));
            values.extend(places.columns.iter().map(value));
        }
        Ok(json!(values))
    }
}

/// The input sets share one workspace, as they do with cuBLAS.
fn launcher<'a>(client: &'a Client, task: &Task, sets: &[Tensors]) -> Result<Launch<'a>> {
    let epilogues = Vec::from_iter(sets.iter().map(|set| set.epilogue.clone()));
    if task.job.group == MANUAL && task.who == OURS {
        let operands = Vec::from_iter(sets.iter().map(|set| set.operands.clone()));
        return Ok(Box::new(move |set| {
            let [a, b] = &operands[set];
            Ok(manual::multiply(client, a, b, &epilogues[set])?)
        }));
    }
    let mut gemms = Vec::from_iter(sets.iter().map(|set| set.gemm.clone()));
    if let Some((OURS, tuning)) = task.who.split_once(' ') {
        let tuning = tuning.parse()?;
        gemms = Vec::from_iter(gemms.into_iter().map(|gemm| gemm.tuned(tuning)));
    }
    let bytes = gemms[0].workspace_bytes(client, &epilogues[0])?;
    if task.job.workspace && bytes > 0 {
        let workspace = TensorView::empty(client, Format::U8, &[bytes])?;
        gemms = Vec::from_iter(
            gemms
                .into_iter()
                .map(|gemm| gemm.with_workspace(&workspace)),
        );
    }
    Ok(Box::new(move |set| {
        Ok(gemms[set].launch(client, &epilogues[set])?)
    }))
}

struct Server<'a> {
    bench: &'a Bench,
    samplers: HashMap<String, Sampler<'a>>,
    /// The input sets that the loaded tasks share.
    sets: Vec<Tensors>,
}

impl Server<'_> {
    fn answer(&mut self, request: Request) -> Result<Value> {
        let client = &self.bench.client;
        match request {
            Request::List { job, tune } => Ok(json!(
                Tensors::new(client, &job, 0)?.entrants(client, &job, &tune)?
            )),
            Request::Run(task) => {
                let tensors = Tensors::new(client, &task.job, 0)?;
                tensors.spoil(client)?;
                launcher(client, &task, slice::from_ref(&tensors))?(0)?;
                tensors.read(client, &task.places)
            }
            Request::Load(task) => {
                for set in self.sets.len()..SETS {
                    self.sets.push(Tensors::new(client, &task.job, set)?);
                }
                self.sets[0].spoil(client)?;
                let sampler = self.bench.sampler(launcher(client, &task, &self.sets)?)?;
                self.samplers.insert(task.who, sampler);
                self.sets[0].read(client, &task.places)
            }
            Request::Sample { who } => {
                let sampler = self.samplers.get(&who).context("it is not loaded")?;
                Ok(json!(sampler.sample_in_turn()?))
            }
            Request::Clear => {
                self.samplers.clear();
                self.sets.clear();
                client.memory_cleanup()?;
                Ok(Value::Null)
            }
        }
    }
}

/// Answers each line of the standard input.
pub fn serve(bench: &Bench) -> Result<()> {
    let mut server = Server {
        bench,
        samplers: HashMap::new(),
        sets: Vec::new(),
    };
    let probe = || bench.confirm(&bench.random(Format::F32, 1024)?[0]);
    for line in io::stdin().lines() {
        let reply = match server.answer(serde_json::from_str(&line?)?) {
            Ok(value) => Reply::Done(value),
            Err(error) if probe().is_ok() => Reply::Failed(format!("{error:#}")),
            Err(error) => Reply::Broken(format!("{error:#}")),
        };
        println!("{}", serde_json::to_string(&reply)?);
    }
    Ok(())
}
