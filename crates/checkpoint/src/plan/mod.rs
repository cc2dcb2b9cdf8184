//! Decides what becomes of each tensor, before anything is written.

mod convert;
mod dequantize;
mod entries;
mod model;
mod notes;
mod quantize;
mod selection;

use std::{collections::BTreeSet, path::PathBuf};

use anyhow::Result;
pub use convert::Convert;
pub use dequantize::Dequantize;
pub(crate) use entries::Entries;
pub(crate) use notes::{Notes, listed};
pub use quantize::Quantize;
use serde_json::Value;
use wavetile::{Format, Overflow, quant::Scheme};

use crate::{
    Checkpoint,
    checkpoint::Model,
    file::{Entry, Metadata, Tensor, dtype_of},
    folder::FolderOutput,
    quantized::QuantizedWeight,
    scales::Marks,
};

/// What will be written for each tensor of a checkpoint. Making a plan writes nothing.
#[derive(Debug)]
#[must_use = "nothing is written until `write`"]
pub struct Plan {
    pub(crate) shards: Vec<ShardPlan>,
    pub(crate) folder: Option<FolderOutput>,
    /// Every file that is read, none of which may be replaced.
    pub(crate) inputs: BTreeSet<PathBuf>,
    /// What to advise if the new format cannot hold a value, or `None` if that is allowed.
    pub(crate) overflow_remedy: Option<&'static str>,
    /// Whether the output must not become a weights file of a model folder, because transformers
    /// would load it wrongly there.
    pub(crate) must_stand_alone: bool,
    notes: Notes,
}

#[derive(Debug)]
pub(crate) struct ShardPlan {
    pub source: PathBuf,
    pub metadata: Metadata,
    pub tasks: Vec<Task>,
}

#[derive(Debug)]
pub(crate) struct Task {
    pub tensor: Tensor,
    pub action: Action,
}

/// `from` is the tensor's format in the input.
#[derive(Debug)]
pub(crate) enum Action {
    Copy,
    Convert {
        from: Format,
        to: Format,
        transpose: bool,
        overflow: Overflow,
    },
    Quantize {
        from: Format,
        scheme: Scheme,
        entries: Box<Entries>,
    },
    Dequantize {
        to: Format,
        weight: Box<QuantizedWeight>,
    },
    /// OCP codes become FNUZ.
    Reencode {
        from: Format,
    },
    /// The scales of a tensor that is re-encoded, here or in another shard.
    Double {
        from: Format,
    },
}

impl Task {
    /// The tensors that this task writes.
    fn entries(&self) -> Vec<Entry> {
        let same = Entry::from(&self.tensor);
        let with = |format| Entry {
            dtype: dtype_of(format),
            ..same.clone()
        };
        let transposed_if = |transpose: bool, mut entry: Entry| {
            if let (true, [.., rows, columns]) = (transpose, &mut entry.shape[..]) {
                std::mem::swap(rows, columns);
            }
            vec![entry]
        };
        match &self.action {
            Action::Copy | Action::Double { .. } => vec![same],
            &Action::Convert { to, transpose, .. } => transposed_if(transpose, with(to)),
            Action::Quantize { entries, .. } => entries.all(),
            Action::Dequantize { to, weight } => {
                let entry = Entry {
                    name: weight.name.clone(),
                    dtype: dtype_of(*to),
                    shape: weight.shape.clone(),
                };
                transposed_if(weight.is_transposed, entry)
            }
            Action::Reencode { from } => vec![with(from.sibling())],
        }
    }
}

impl ShardPlan {
    pub fn entries(&self) -> Vec<Entry> {
        self.tasks.iter().flat_map(Task::entries).collect()
    }
}

impl Plan {
    /// A tensor for which `decide` gives no action is dropped.
    fn new(
        input: &Checkpoint,
        model: &Model,
        mut decide: impl FnMut(&Tensor) -> Result<Option<Action>>,
    ) -> Result<Self> {
        let mut shards = Vec::new();
        for shard in &input.shards {
            let mut tasks = Vec::new();
            for tensor in shard.tensors.values() {
                let task = |action| Task {
                    tensor: tensor.clone(),
                    action,
                };
                tasks.extend(decide(tensor)?.map(task));
            }
            shards.push(ShardPlan {
                source: shard.path.clone(),
                metadata: shard.metadata.clone(),
                tasks,
            });
        }
        let mut inputs = BTreeSet::from([input.path.clone()]);
        inputs.extend(model.tensors.values().map(|it| it.path().to_owned()));
        inputs.extend(input.folder.iter().flat_map(|folder| folder.sources()));
        Ok(Plan {
            shards,
            folder: None,
            inputs,
            overflow_remedy: None,
            must_stand_alone: false,
            notes: Notes::default(),
        })
    }

    /// What the plan does that a user may not expect, such as the tensors that it leaves alone.
    /// Each line starts with `note:` or `warning:`.
    pub fn notes(&self) -> &[String] {
        &self.notes.0
    }

    fn tasks(&self) -> impl Iterator<Item = &Task> + Clone {
        self.shards.iter().flat_map(|shard| &shard.tasks)
    }

    /// The tensors whose action passes `test`.
    fn tensors(&self, test: fn(&Action) -> bool) -> Vec<Tensor> {
        let tasks = self.tasks().filter(|task| test(&task.action));
        tasks.map(|task| task.tensor.clone()).collect()
    }

    /// If the input is a folder, the output is one too, with this `quantization_config`.
    fn write_folder(&mut self, input: &Checkpoint, quantization: Option<&Value>) -> Result<()> {
        if let Some(source) = input.folder.clone() {
            self.notes.names(
                "note: other weights, old quantisation settings and special files are not copied",
                source.left_out.iter().map(|path| path.to_string_lossy()),
            );
            let config = source.config.with_quantization(quantization)?;
            self.folder = Some(FolderOutput { source, config });
        }
        Ok(())
    }

    /// Drops the marks and the metadata that describe a quantisation which the output lacks.
    fn drop_marks(&mut self) {
        let mut dropped = Vec::new();
        for shard in &mut self.shards {
            let marks = shard.tasks.extract_if(.., |it| Marks::is_mark(&it.tensor));
            dropped.extend(marks.map(|task| task.tensor.name));
        }
        self.notes.names(
            "note: the marks of a quantised checkpoint are dropped",
            dropped,
        );
        self.drop_metadata();
    }

    fn drop_metadata(&mut self) {
        let shards = self.shards.iter_mut();
        let keys: BTreeSet<_> = shards
            .flat_map(|it| Marks::remove_from(&mut it.metadata))
            .collect();
        self.notes.names(
            "note: this metadata describes the old format, and is dropped",
            keys,
        );
    }
}
