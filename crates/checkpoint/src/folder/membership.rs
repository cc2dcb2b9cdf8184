//! Tells whether a single file is one of the weights files of a model folder.

use std::path::{Path, PathBuf};

use super::{CONFIG, Config, Index, name_of, visible_entries};
use crate::file::folder_of;

/// The name that a loader gives a model's weights, up to the first dot, and the config beside them.
/// The loaders are transformers, diffusers, PEFT, and vLLM in Mistral's layout.
const LAYOUTS: [[&str; 2]; 4] = [
    ["model", CONFIG],
    ["diffusion_pytorch_model", CONFIG],
    ["adapter_model", "adapter_config.json"],
    ["consolidated", "params.json"],
];

/// The config of the model whose weights a loader would read from `file`, which need not exist yet.
/// This is `None` for a file that only happens to lie in a model's folder.
pub fn model_config(file: &Path) -> Option<PathBuf> {
    let (folder, name) = (folder_of(file), name_of(file));
    let has_name = |stem: &str| {
        name.strip_prefix(stem).is_some_and(|rest| {
            rest.starts_with('.') || (rest.starts_with('-') && is_one_of_several(rest))
        })
    };
    let is_in_an_index = || {
        let files = visible_entries(folder).unwrap_or_default().into_iter();
        let indexes = files.filter(|it| Index::has_name(&name_of(it)));
        (indexes.filter_map(|it| Index::read(&it).ok()))
            .any(|index| index.weight_map.values().any(|shard| *shard == name))
    };
    let is_named_by = |config: &Path| {
        Config::read(config).is_ok_and(|it| {
            it.get("transformers_weights")
                .is_some_and(|it| *it == *name)
        })
    };
    let configs = LAYOUTS
        .iter()
        .map(|[stem, config]| (stem, folder.join(config)));
    (configs.filter(|(_, config)| config.exists()))
        .find(|(stem, config)| has_name(stem) || is_in_an_index() || is_named_by(config))
        .map(|(_, config)| config)
}

/// Whether a file is named like `model-00001-of-00004.safetensors`.
pub fn is_one_of_several(name: &str) -> bool {
    let count = name.rsplit_once("-of-").and_then(|(_, rest)| {
        let digits = rest.split(|it: char| !it.is_ascii_digit()).next()?;
        digits.parse::<u64>().ok()
    });
    count.is_some_and(|count| count > 1)
}
