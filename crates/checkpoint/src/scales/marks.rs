//! A file's description of its own quantisation: ComfyUI's markers, and the metadata in its header.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{Stated, split_name};
use crate::{
    file::{Metadata, Shard, Tensor, Tensors},
    layers::layer_of,
};

/// ComfyUI marks a checkpoint as scaled fp8 with an fp8 tensor of this name, which holds no data.
const FILE_MARK: &str = "scaled_fp8";
/// It describes a layer in a tensor of this name, which holds JSON.
const LAYER_MARK: &str = "comfy_quant";
/// Or it describes all layers under this key of the header.
const HEADER_MARK: &str = "_quantization_metadata";
const LARGEST_MARK: usize = 1 << 20;

/// What a checkpoint says of the formats of its layers.
#[derive(Default)]
pub struct Marks {
    /// ComfyUI's descriptions, by the layer's name.
    layers: BTreeMap<String, Vec<Value>>,
    /// The names that torchao gives the tensors whose scales it has swizzled.
    swizzled: BTreeSet<String>,
}

/// The layer of the tensor `name`, and each shorter name that it ends in.
fn endings(name: &str) -> impl Iterator<Item = &str> {
    let layer = layer_of(name);
    let shorter = layer
        .match_indices('.')
        .map(move |(dot, _)| &layer[dot + 1..]);
    [layer].into_iter().chain(shorter)
}

impl Marks {
    pub fn of(shards: &[Shard], tensors: &Tensors) -> Result<Self> {
        let mut marks = Marks::default();
        let known: HashSet<_> = tensors.keys().flat_map(|name| endings(name)).collect();
        for (key, text) in shards.iter().flat_map(|it| it.metadata.iter().flatten()) {
            let described = serde_json::from_str::<Value>(text);
            if key == HEADER_MARK {
                let described = described
                    .with_context(|| format!("{HEADER_MARK} in its header is not JSON"))?;
                for (layer, mark) in described["layers"].as_object().into_iter().flatten() {
                    // The header's names may also have a prefix that the tensors' names lack.
                    let name = format!("{layer}.weight");
                    if let Some(layer) = endings(&name).find(|it| known.contains(it)) {
                        marks
                            .layers
                            .entry(layer.to_owned())
                            .or_default()
                            .push(mark.clone());
                    }
                }
            } else if described.is_ok_and(|it| it["_data"]["is_swizzled_scales"] == true) {
                marks.swizzled.insert(layer_of(key).to_owned());
            }
        }
        for tensor in tensors.values() {
            if let (layer, LAYER_MARK) = split_name(&tensor.name) {
                let name = &tensor.name;
                ensure!(
                    tensor.bytes <= LARGEST_MARK,
                    "{name:?} is too large for a mark"
                );
                let mark = serde_json::from_slice(&tensor.read_all()?)
                    .with_context(|| format!("{name:?} is not JSON"))?;
                let layer = layer.trim_end_matches('.').to_owned();
                marks.layers.entry(layer).or_default().push(mark);
            }
        }
        Ok(marks)
    }

    /// Whether `tensor` describes others, and holds no data.
    pub fn is_mark(tensor: &Tensor) -> bool {
        match split_name(&tensor.name).1 {
            FILE_MARK => tensor.fp8_format().is_some(),
            last => last == LAYER_MARK,
        }
    }

    /// The markers of the layer that holds the tensor `name`. A header may omit the start of a
    /// layer's name.
    pub fn of_tensor(&self, name: &str) -> impl Iterator<Item = &Value> {
        endings(name).filter_map(|it| self.layers.get(it)).flatten()
    }

    /// The block that a mark gives the quantised tensor `name`. It fails for a format whose scales
    /// are not in row-major order.
    pub fn block_of(&self, name: &str) -> Result<Option<Stated>> {
        ensure!(
            !self.swizzled.contains(layer_of(name)),
            "torchao has swizzled the scales of {name:?}, which is an unsupported layout"
        );
        let mut stated = None;
        for mark in self.of_tensor(name) {
            let format = mark
                .as_str()
                .or(mark["format"].as_str())
                .unwrap_or_default();
            ensure!(
                format.starts_with("float8_"),
                "{name:?} is in ComfyUI's format {format:?}, an unsupported layout; only its \
                 float8 formats keep their scales in row-major order, and mxfp8 swizzles them"
            );
            if let Some(side @ 1..) = mark["group_size"].as_u64() {
                stated = Some(Stated {
                    blocks: vec![[side as usize; 2]],
                    is_binding: true,
                    ..Stated::default()
                });
            }
        }
        Ok(stated)
    }

    /// Removes the keys of a header that describe a quantisation, and returns them.
    pub fn remove_from(metadata: &mut Metadata) -> Vec<String> {
        // torchao describes each tensor under its own name, and lists those names.
        let is_torchao = metadata.as_ref().is_some_and(|it| {
            it.contains_key("tensor_names") && it.values().any(|text| text.contains("\"_type\""))
        });
        // `quant_method` and `isQuantized` name a quantisation, and `quantile` does not.
        let names_one = |key: &str| {
            let mut rests = key.split("quant").skip(1);
            rests.any(|rest| {
                rest.starts_with("iz")
                    || rest.starts_with("is")
                    || !rest.starts_with(['a', 'i', 'u'])
            })
        };
        let describes = |key: &String, text: &mut String| {
            names_one(&key.to_lowercase())
                || (is_torchao && (key == "tensor_names" || text.contains("\"_type\"")))
        };
        let Some(metadata) = metadata else {
            return Vec::new();
        };
        let removed = metadata.extract_if(.., describes);
        removed.map(|(key, _)| key).collect()
    }
}
