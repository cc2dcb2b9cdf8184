//! Opens a file or a model folder, and finds what lies beside a file: other shards and a config.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use safetensors::Dtype;

use crate::{
    file::{Shard, Tensor, Tensors, folder_of},
    folder::{CONFIG, Config, Folder, Index, WEIGHTS, is_one_of_several},
    quantized::is_packed_name,
    scales::{Marks, Stated, companion_owner_names, is_quantised, is_scale_like, named_as_scales},
};

/// One safetensors file, or a model folder as Hugging Face's hub has it.
///
/// Its files stay open, and only their headers are in memory.
#[derive(Debug)]
pub struct Checkpoint {
    pub(crate) path: PathBuf,
    pub(crate) shards: Vec<Shard>,
    pub(crate) folder: Option<Folder>,
}

/// Everything that is known about the model that a checkpoint belongs to. The checkpoint may be
/// just one shard of that model.
pub(crate) struct Model {
    pub tensors: Tensors,
    /// Whether no shard is missing.
    pub is_complete: bool,
    pub stated: Stated,
    pub marks: Marks,
    /// Whether zero points, second scales and group indices are unrelated to the fp8 beside them.
    pub scales_only: bool,
}

impl Checkpoint {
    /// Checks each header, and that a folder has every tensor that its index lists.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref().to_owned();
        let (folder, shards) = match path.is_dir() {
            true => Folder::open(&path).map(|(folder, shards)| (Some(folder), shards))?,
            false => (None, vec![Shard::open(&path)?]),
        };
        Ok(Checkpoint {
            path,
            shards,
            folder,
        })
    }

    pub(crate) fn tensors(&self) -> impl Iterator<Item = &Tensor> + Clone {
        self.shards.iter().flat_map(|shard| shard.tensors.values())
    }

    pub(crate) fn holds(&self, name: &str) -> bool {
        (self.shards.iter()).any(|shard| shard.tensors.contains_key(name))
    }

    /// Runs `work`, and adds the checkpoint's name to its error.
    pub(crate) fn named<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        work().with_context(|| self.path.display().to_string())
    }

    /// As [`Checkpoint::model`], but other shards are opened only if they could affect how a single
    /// file is read.
    pub(crate) fn model_if_quantised(&self) -> Result<Model> {
        let suspect = |tensor: &Tensor| {
            let name = &tensor.name;
            is_quantised(tensor) || is_scale_like(name) || name.contains("weight.")
        };
        self.model_with(self.tensors().any(suspect))
    }

    /// For a file, this includes the shards that an index file beside it names. A shard may be
    /// absent unless that would separate a tensor of the file from its scales.
    pub(crate) fn model(&self) -> Result<Model> {
        self.model_with(true)
    }

    fn model_with(&self, other_shards: bool) -> Result<Model> {
        let own = self.tensors().map(|it| (it.name.clone(), it.clone()));
        let mut tensors: Tensors = own.collect();
        let (is_complete, stated) = match &self.folder {
            Some(folder) => (true, Stated::of(&folder.config, true)),
            None if other_shards => self.add_surroundings(&mut tensors)?,
            None => (false, Stated::default()),
        };
        Ok(Model {
            marks: self.named(|| Marks::of(&self.shards, &tensors))?,
            tensors,
            is_complete,
            stated,
            scales_only: false,
        })
    }

    /// Adds the other shards of a file. Returns whether none is missing, and what a config states.
    fn add_surroundings(&self, tensors: &mut Tensors) -> Result<(bool, Stated)> {
        let (folder, own) = (folder_of(&self.path), self.path.file_name());
        let mut listed = BTreeMap::new();
        // A folder that cannot be listed has no index that could be found.
        for entry in folder.read_dir().into_iter().flatten() {
            let path = entry?.path();
            if !Index::has_name(&path.file_name().unwrap_or_default().to_string_lossy()) {
                continue;
            }
            let index = Index::read(&path)?;
            let shards: BTreeSet<_> = index.weight_map.values().map(Path::new).collect();
            if !shards.iter().any(|shard| shard.file_name() == own) {
                continue;
            }
            for shard in shards.into_iter().filter(|it| it.file_name() != own) {
                if folder.join(shard).exists() {
                    for (name, tensor) in Shard::open(&folder.join(shard))?.tensors {
                        tensors.entry(name).or_insert(tensor);
                    }
                }
            }
            listed.extend(index.weight_map);
        }
        let (is_listed, name) = (!listed.is_empty(), own.unwrap_or_default());
        listed.retain(|name, _| !tensors.contains_key(name));
        self.named(|| self.check_none_is_needed(&listed, tensors))?;
        let is_complete = match is_listed {
            true => listed.is_empty(),
            false => !is_one_of_several(&name.to_string_lossy()),
        };

        // The config describes only the model's own files. Any other file in the folder may be
        // unrelated.
        let (config, is_own) = (folder.join(CONFIG), is_listed || name == WEIGHTS);
        let has_codes = |it: &Tensor| {
            it.fp8_format().is_some()
                || (is_quantised(it) && is_packed_name(&it.name))
                || (it.dtype == Dtype::I8 && !named_as_scales(&it.name, tensors).is_empty())
        };
        let is_needed = tensors.values().any(has_codes);
        let stated = match (is_needed && config.exists()).then(|| Config::read(&config)) {
            Some(Ok(config)) => Stated::of(&config, is_own),
            Some(Err(error)) if is_own => return Err(error),
            _ => Stated::default(),
        };
        Ok((is_complete, stated))
    }

    /// `absent` gives the shard of each tensor that an index lists and that was not `found`.
    fn check_none_is_needed(
        &self,
        absent: &BTreeMap<String, String>,
        found: &Tensors,
    ) -> Result<()> {
        let refuse = |here: &str, there: &str| {
            bail!(
                "{here:?} goes with {there:?}, which the index puts in {:?}, but that shard is \
                 missing or lacks it; put the shard beside this file",
                absent[there]
            )
        };
        for scale in absent.keys() {
            let quantised_here = |name: &String| self.holds(name) && is_quantised(&found[name]);
            if let Some(owner) = companion_owner_names(scale)
                .into_iter()
                .find(quantised_here)
            {
                return refuse(&owner, scale);
            }
        }
        for Tensor { name: scale, .. } in self.tensors() {
            let known = |name: &String| found.contains_key(name) || absent.contains_key(name);
            let owner = companion_owner_names(scale).into_iter().find(known);
            if let Some(owner) = owner.filter(|owner| absent.contains_key(owner)) {
                return refuse(scale, &owner);
            }
        }
        Ok(())
    }
}
