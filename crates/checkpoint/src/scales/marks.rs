//! What a file says of its own quantisation: ComfyUI's marks, and the text in a header.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{Stated, split_name};
use crate::file::{Metadata, Shard, Tensor, Tensors};

/// ComfyUI marks a checkpoint as scaled fp8 with an fp8 tensor of this name, which holds no data.
const FILE_MARK: &str = "scaled_fp8";
/// It describes a layer in a tensor of this name, which holds JSON.
const LAYER_MARK: &str = "comfy_quant";
/// Or it describes all layers under this key of the header.
const HEADER_MARK: &str = "_quantization_metadata";
const LARGEST_MARK: usize = 1 << 20;

/// ComfyUI's descriptions of each layer, by the layer's name.
#[derive(Default)]
pub struct Marks(BTreeMap<String, Vec<Value>>);

impl Marks {
    pub fn of(shards: &[Shard], tensors: &Tensors) -> Result<Self> {
        let mut marks = Marks::default();
        let texts = shards
            .iter()
            .filter_map(|it| it.metadata.as_ref()?.get(HEADER_MARK));
        for text in texts {
            let described: Value = serde_json::from_str(text)
                .with_context(|| format!("{HEADER_MARK} in its header is not JSON"))?;
            for (layer, mark) in described["layers"].as_object().into_iter().flatten() {
                marks.0.entry(layer.clone()).or_default().push(mark.clone());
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
                marks.0.entry(layer).or_default().push(mark);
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

    /// Those of the layer of the tensor `name`. A header may leave out the start of a layer's name.
    pub fn of_tensor(&self, name: &str) -> impl Iterator<Item = &Value> {
        let layer = split_name(name).0.trim_end_matches('.');
        let endings = layer
            .match_indices('.')
            .map(move |(dot, _)| &layer[dot + 1..]);
        let names = [layer].into_iter().chain(endings);
        names.filter_map(|name| self.0.get(name)).flatten()
    }

    /// The block that a mark gives the fp8 tensor `name`. It fails for a format whose scales are
    /// not in row-major order.
    pub fn block_of(&self, name: &str) -> Result<Option<Stated>> {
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
                });
            }
        }
        Ok(stated)
    }

    /// Removes the keys of a header that describe a quantisation, and returns them.
    pub fn remove_from(metadata: &mut Metadata) -> Vec<String> {
        // torchao describes each tensor under its own name, and lists those names.
        let is_torchao =
            (metadata.iter().flatten()).any(|(_, text)| text.contains("\"Float8Tensor\""));
        let describes = |key: &String, text: &mut String| {
            key.to_lowercase().contains("quant")
                || (is_torchao && (key == "tensor_names" || text.contains("\"_type\"")))
        };
        let Some(metadata) = metadata else {
            return Vec::new();
        };
        let removed = metadata.extract_if(.., describes);
        removed.map(|(key, _)| key).collect()
    }
}
