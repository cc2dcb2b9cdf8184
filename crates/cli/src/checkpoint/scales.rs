//! Tells the scales of quantised tensors from data, by the names that checkpoints give them.

use std::collections::BTreeMap;

use anyhow::Result;
use safetensors::Dtype;

use super::{Checkpoint, Tensor};

/// The scales of `NAME` are `NAME` and one of these.
pub(super) const TENSOR_SUFFIXES: [&str; 2] = ["_scale_inv", "_scale"];
/// The scales of a layer stand beside its weight under one of these names.
const LAYER_SCALES: [&str; 6] = [
    "input_scale",
    "weight_scale",
    "scale",
    "scales",
    "scale_weight",
    "scale_input",
];
const LAYER_WEIGHTS: [&str; 3] = ["weight", "qweight", "weight_packed"];
/// Endings that mean a scale even when its tensor is nowhere to be seen. `logit_scale` is data.
const CERTAIN_ENDINGS: [&str; 3] = ["_scale_inv", "weight_scale", "input_scale"];

/// A tensor that holds scales, and the quantised tensor that they belong to, if that was found.
pub struct Scale {
    pub name: String,
    pub of: Option<String>,
}

/// A scale that `file` holds, or that another shard holds for one of `file`'s tensors.
pub fn first_scale(file: &Checkpoint) -> Result<Option<Scale>> {
    let suspect = |tensor: &Tensor| is_quantised(tensor) || tensor.name.contains("scale");
    if !file.tensors.values().any(suspect) {
        return Ok(None);
    }
    let all = file.with_other_shards()?;
    let here = |name: &String| file.tensors.contains_key(name);
    let mut scales = all.values().filter_map(|tensor| as_scale(tensor, &all));
    Ok(scales.find(|scale| here(&scale.name) || scale.of.as_ref().is_some_and(here)))
}

fn is_quantised(tensor: &Tensor) -> bool {
    use Dtype::{BF16, BOOL, F16, F32, F64, I64};
    !matches!(tensor.dtype, F64 | F32 | F16 | BF16 | I64 | BOOL)
}

/// `tensor` as a scale, if it is one among `all` the tensors of its checkpoint.
pub fn as_scale(tensor: &Tensor, all: &BTreeMap<String, Tensor>) -> Option<Scale> {
    let name = &tensor.name;
    let (layer, last) = name.split_at(name.rfind('.').map_or(0, |dot| dot + 1));
    let mut owners: Vec<_> = (TENSOR_SUFFIXES.iter())
        .filter_map(|suffix| all.get(name.strip_suffix(suffix)?))
        .collect();
    if LAYER_SCALES.contains(&last) {
        owners.extend(
            LAYER_WEIGHTS
                .iter()
                .filter_map(|w| all.get(&format!("{layer}{w}"))),
        );
    }
    let owner = owners.iter().find(|owner| is_quantised(owner));
    let orphan = owners.is_empty() && CERTAIN_ENDINGS.iter().any(|end| name.ends_with(end));
    (owner.is_some() || orphan || tensor.dtype == Dtype::F8_E8M0).then(|| Scale {
        name: name.clone(),
        of: owner.map(|owner| owner.name.clone()),
    })
}
