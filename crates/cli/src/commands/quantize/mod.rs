//! `wavetile quantize`: gives the float tensors of a checkpoint scales, or re-encodes OCP as FNUZ.

mod loss;
mod notes;
mod plan;
mod work;

use std::io::Write;

use anyhow::{Context, Result};
use glob::Pattern;
use wavetile::{
    Format,
    quant::{self, Recipe, Scheme},
};

use crate::{
    BadUsage,
    checkpoint::{Checkpoint, Files, Output, note_tensors, stream},
    device::DeviceChoice,
    note,
    table::Table,
};
use loss::Loss;
use plan::{Action, Task};
use work::{Job, Worker};

/// Quantise the float tensors of a safetensors file to scaled fp8, or re-encode OCP fp8 as FNUZ
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    files: Files,
    /// The type to write: e4m3, e5m2, e4m3fnuz or e5m2fnuz
    #[arg(long, value_name = "TYPE")]
    to: Format,
    /// What shares a scale: tensor, row, 1x128, 128x128 or mx
    #[arg(long, value_name = "BLOCK")]
    scale: quant::Block,
    /// default, deepseek, deepgemm or aiter; with mx, default or mx-floor
    #[arg(long, value_name = "NAME", default_value = "default")]
    recipe: String,
    /// Round each scale up to a power of two
    #[arg(long)]
    power_of_two: bool,
    /// Map amax to this, not to the type's largest value; vLLM uses 224 for e4m3fnuz
    #[arg(long, value_name = "NUMBER")]
    bound: Option<f32>,
    /// Leave the tensors whose names match as they are; may be repeated
    #[arg(long, value_name = "GLOB")]
    skip: Vec<Pattern>,
    #[command(flatten)]
    device: DeviceChoice,
}

impl Arguments {
    fn scheme(&self) -> Result<Scheme> {
        let recipe = Recipe {
            bound: self.bound,
            ..Recipe::named(&self.recipe, self.scale)?
        };
        let recipe = if self.power_of_two {
            recipe.with_power_of_two()
        } else {
            recipe
        };
        Ok(Scheme::new(self.to, self.scale, recipe)?)
    }
}

pub fn run(arguments: Arguments, out: &mut dyn Write) -> Result<()> {
    let (scheme, files) = (arguments.scheme().context(BadUsage)?, &arguments.files);
    let input = Checkpoint::open(&files.input)?;
    let all = input.with_other_shards()?;
    let tasks = plan::tasks(&input, &all, scheme, &arguments.skip)
        .with_context(|| files.input.display().to_string())?;
    for pattern in arguments
        .skip
        .iter()
        .filter(|it| !all.keys().any(|name| it.matches(name)))
    {
        note(format_args!(
            "note: --skip {:?} matches no tensor",
            pattern.as_str()
        ));
    }
    notes::print(&tasks, &all);
    let entries = tasks.iter().flat_map(|task| task.entries(scheme)).collect();
    let output = Output::create(files, &input, entries)?;
    let worker = Worker {
        client: arguments.device.open()?,
        output,
        scheme,
    };

    let jobs = worker.jobs(&tasks)?;
    let done = stream(&worker.client, &jobs, Job::bytes, |job| worker.run(job))?;
    worker.output.commit()?;

    let mut losses = vec![Loss::default(); tasks.len()];
    jobs.iter()
        .zip(done)
        .for_each(|(job, loss)| losses[job.number] += loss);
    print(&tasks, &losses, out)
}

fn print(tasks: &[Task], losses: &[Loss], out: &mut dyn Write) -> Result<()> {
    let mut table = Table::new(&[
        "action",
        "error",
        "saturated",
        "not finite",
        "shape",
        "tensor",
    ]);
    let (mut changed, mut destroyed) = (false, Vec::new());
    for (Task { tensor, action }, loss) in tasks.iter().zip(losses) {
        let error = if matches!(action, Action::Quantize(_)) && loss.is_unmeasurable() {
            destroyed.push(*tensor);
            "-".to_owned()
        } else {
            format!("{:.2}%", 100.0 * loss.error())
        };
        let action = match action {
            Action::Quantize(_) => "quantised",
            Action::Reencode(_) => "re-encoded",
            Action::Double(_) => "doubled",
            Action::Copy => continue,
        };
        let shape = format!("{:?}", tensor.shape);
        table.row(&[
            &action,
            &error,
            &loss.saturated,
            &loss.not_finite,
            &shape,
            &tensor.name,
        ]);
        changed = true;
    }
    if !changed {
        note("note: there was nothing to quantise, so all is copied unchanged");
    }
    table.print(out)?;
    out.flush()?;
    note_tensors(
        "warning: NaN or infinity in the input destroyed every value that shares its scale",
        destroyed,
    );
    Ok(())
}
