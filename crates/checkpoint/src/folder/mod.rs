//! A model folder: its config, its shards with their index, and the files that go with them.

mod config;
mod loaders;
mod membership;
mod output;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
pub use config::Config;
pub use loaders::LoaderFormat;
pub use membership::{is_one_of_several, model_config};
pub use output::{FolderOutput, check_replaceable};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::file::{Shard, Version};

pub const CONFIG: &str = "config.json";
pub const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// Other copies of the weights have these extensions. They would not match the new config.
const WEIGHT_EXTENSIONS: [&str; 16] = [
    "safetensors",
    "bin",
    "pt",
    "pth",
    "ckpt",
    "h5",
    "keras",
    "msgpack",
    "ot",
    "onnx",
    "onnx_data",
    "gguf",
    "tflite",
    "mlmodel",
    "nemo",
    "npz",
];
/// These files describe the input's quantisation, so they are not copied.
const QUANTIZATION_FILES: [&str; 5] = [
    "hf_quant_config.json",
    "quant_config.json",
    "quantize_config.json",
    "quantization_config.json",
    "recipe.yaml",
];

/// Says which shard holds each tensor.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Index {
    #[serde(default)]
    metadata: Value,
    pub weight_map: BTreeMap<String, String>,
}

impl Index {
    pub fn has_name(name: &str) -> bool {
        name.contains(".safetensors.") && name.contains(".index.") && name.ends_with("json")
    }

    pub fn read(path: &Path) -> Result<Self> {
        let index = config::read_json(path).and_then(|text| Ok(serde_json::from_str(&text)?));
        index.with_context(|| format!("{}: not a checkpoint's index", path.display()))
    }
}

#[derive(Clone, Debug)]
pub struct Folder {
    pub path: PathBuf,
    pub config: Config,
    index: Option<Index>,
    /// The tokenizer's files and the like, which are copied. Paths start at the folder.
    companions: Vec<(PathBuf, Version)>,
    /// The files and folders that are not copied.
    pub left_out: Vec<PathBuf>,
}

impl Folder {
    /// Finds the weights as transformers does.
    pub fn open(path: &Path) -> Result<(Self, Vec<Shard>)> {
        let (has, shown) = (
            |name| path.join(name).symlink_metadata().is_ok(),
            path.display(),
        );
        ensure!(
            has(CONFIG),
            "{shown}: not a model's folder, as it has no {CONFIG}; name {}",
            match has("snapshots") {
                true => "one of the folders in its `snapshots`",
                false => "the folder that has one, or one .safetensors file",
            }
        );
        let config = Config::read(&path.join(CONFIG))?;
        if let Some(name) = config.get("transformers_weights") {
            ensure!(
                name == if has(WEIGHTS) { WEIGHTS } else { INDEX },
                "{shown}: its config's `transformers_weights` names the weights {name}; rename them \
                 to {WEIGHTS} or {INDEX}, and remove that key"
            );
        }
        let (index, shards) = if has(WEIGHTS) {
            (None, vec![Shard::open(&path.join(WEIGHTS))?])
        } else if has(INDEX) {
            let index = Index::read(&path.join(INDEX))?;
            let shards = open_shards(path, &index).with_context(|| shown.to_string())?;
            (Some(index), shards)
        } else {
            bail!(
                "{shown}: it has neither {WEIGHTS} nor {INDEX}; weights in any other form, such as \
                 pytorch_model.bin, must be saved as safetensors first"
            );
        };
        let mut folder = Folder {
            path: path.to_owned(),
            config,
            index,
            companions: Vec::new(),
            left_out: Vec::new(),
        };
        let mut rewritten = BTreeSet::from([path.join(CONFIG), path.join(INDEX)]);
        rewritten.extend(shards.iter().map(|shard| shard.path.clone()));
        let tensors = shards.iter().flat_map(|shard| shard.tensors.values());
        let bytes = tensors.map(|it| it.bytes as u64).sum();
        for entry in visible_entries(path)? {
            if !rewritten.contains(&entry) {
                folder.sort(&entry, bytes)?;
            }
        }
        Ok((folder, shards))
    }

    /// Decides whether a file or a whole folder is copied. The model's weights take `bytes`.
    fn sort(&mut self, entry: &Path, bytes: u64) -> Result<()> {
        let mut files = Vec::new();
        list_files(entry, &mut files)?;
        let relative = |path: &Path| path.strip_prefix(&self.path).map(Path::to_owned);
        // sentence-transformers keeps further layers in folders such as `2_Dense`.
        let is_module = entry.is_dir()
            && self.path.join("modules.json").exists()
            && (name_of(entry).split_once('_')).is_some_and(|it| it.0.parse::<u8>().is_ok());
        let is_needed = is_module || is_accessory(entry, bytes);
        if !is_needed && files.iter().any(|file| is_stale(file) || file.is_dir()) {
            self.left_out.push(relative(entry)?);
            return Ok(());
        }
        for file in files {
            let facts = file
                .metadata()
                .with_context(|| file.display().to_string())?;
            match facts.is_file() {
                true => self
                    .companions
                    .push((relative(&file)?, Version::of(&facts))),
                false => self.left_out.push(relative(&file)?),
            }
        }
        Ok(())
    }

    /// The files that a new folder is made from, apart from the shards.
    pub fn sources(&self) -> impl Iterator<Item = PathBuf> {
        let names = self.companions.iter().map(|(name, _)| name.as_path());
        (names.chain([Path::new(CONFIG)])).map(|name| self.path.join(name))
    }
}

fn name_of(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

/// Whether a file holds weights or describes the input's weights, and so would be out of date in
/// the output.
fn is_stale(file: &Path) -> bool {
    let name = name_of(file).to_lowercase();
    // The name of a copy of the model may continue after its extension, as in `model.onnx.data`.
    let parts = if name.contains("model") {
        usize::MAX
    } else {
        1
    };
    let mut extensions = name.trim_end_matches(".index.json").rsplit('.').take(parts);
    extensions.any(|it| WEIGHT_EXTENSIONS.contains(&it))
        || Index::has_name(&name)
        || QUANTIZATION_FILES.contains(&&*name)
}

/// Whether a file holds extra weights that the model loads, and is not a copy of the main weights,
/// which take `bytes`. Examples are an adapter, and a small PyTorch file such as the voices of
/// Qwen2.5-Omni in `spk_dict.pt`.
fn is_accessory(file: &Path, bytes: u64) -> bool {
    let name = name_of(file);
    let is_small = file.metadata().is_ok_and(|it| it.len() < bytes / 100);
    name.starts_with("adapter_model.")
        || (name.ends_with(".pt") && !name.contains("model") && is_small)
}

/// Leaves out `.git`, `.cache` and the like.
fn visible_entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = folder
        .read_dir()
        .and_then(|entries| entries.map(|it| Ok(it?.path())).collect());
    let mut entries: Vec<PathBuf> = entries.with_context(|| folder.display().to_string())?;
    entries.retain(|entry| !name_of(entry).starts_with('.'));
    entries.sort();
    Ok(entries)
}

/// Adds `entry`, or the files within it. A link to a folder is not followed, as it may loop.
fn list_files(entry: &Path, files: &mut Vec<PathBuf>) -> Result<()> {
    if !entry.is_dir() || entry.is_symlink() {
        files.push(entry.to_owned());
        return Ok(());
    }
    (visible_entries(entry)?.iter()).try_for_each(|entry| list_files(entry, files))
}

/// Opens the shards that `index` names, and checks that they hold each of its tensors once.
fn open_shards(folder: &Path, index: &Index) -> Result<Vec<Shard>> {
    let (mut shards, mut homes) = (Vec::new(), BTreeMap::new());
    for name in index.weight_map.values().collect::<BTreeSet<_>>() {
        ensure!(
            name_of(Path::new(name)) == *name && name.ends_with(".safetensors"),
            "{INDEX} names the shard {name:?}, which is not a .safetensors file in this folder"
        );
        ensure!(
            folder.join(name).exists(),
            "the shard {name:?} is missing, though {INDEX} names it; finish the download"
        );
        let shard = Shard::open(&folder.join(name))?;
        for tensor in shard.tensors.keys() {
            if let Some(other) = homes.insert(tensor.clone(), name) {
                bail!("{tensor:?} is in both {other:?} and {name:?}; remove the stale one");
            }
        }
        shards.push(shard);
    }
    match index.weight_map.iter().find(|it| !homes.contains_key(it.0)) {
        Some((tensor, shard)) => bail!("{INDEX} puts {tensor:?} in {shard:?}, which lacks it"),
        None => Ok(shards),
    }
}
