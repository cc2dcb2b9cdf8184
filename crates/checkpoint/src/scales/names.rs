//! Tells the scales of quantised tensors from data, by the names that checkpoints give them.

use safetensors::Dtype;
use wavetile::quant;

use crate::file::{Tensor, Tensors};

/// What follows a weight's name in the names of the tensors that hold it.
pub mod suffix {
    pub const SCALE: &str = "_scale";
    /// NVFP4's tensor scale, as compressed-tensors has it.
    pub const DIVISOR: &str = "_global_scale";
    /// NVFP4's tensor scale, as ModelOpt has it.
    pub const MULTIPLIER: &str = "_scale_2";
    pub const ZERO_POINT: &str = "_zero_point";
    /// The group of each column.
    pub const GROUP_INDEX: &str = "_g_idx";
    /// compressed-tensors' packed codes.
    pub const PACKED: &str = "_packed";
    /// The lengths that packed codes stand for.
    pub const SHAPE: &str = "_shape";
    /// gpt-oss's codes.
    pub const BLOCKS: &str = "_blocks";
    /// gpt-oss's scales.
    pub const BLOCK_SCALES: &str = "_scales";
}

/// The scales of `NAME` are `NAME` and one of these.
const TENSOR_SUFFIXES: [&str; 2] = ["_scale_inv", suffix::SCALE];
/// Other programs' names: the last part of a weight's name, and the last part of the name of its
/// scales.
const OTHER_LAYOUTS: [[&str; 2]; 5] = [
    ["weight", "scale"],
    ["weight", "scale_weight"],
    ["weight", "qscale_weight"],
    ["_data", "_scale"],
    ["_weight_qdata", "_weight_scale"],
];
const LAYER_WEIGHTS: [&str; 7] = [
    "weight",
    "qweight",
    "weight_packed",
    "blocks",
    "weight._data",
    "_data",
    "_weight_qdata",
];
/// What the name of the scale of a layer's input ends in.
const INPUT_SCALES: [&str; 4] = [
    "input_scale",
    "activation_scale",
    "scale_input",
    "qscale_act",
];
/// The last parts of the names of other scales, and zero points, that belong to no weight.
const OTHER_ACTIVATIONS: [&str; 8] = [
    "input_global_scale",
    "input_zero_point",
    "output_zero_point",
    "input_scale_ub",
    "output_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
];
/// Endings that always mean a scale, even if the scaled tensor is missing. `logit_scale`, in
/// contrast, is data.
const CERTAIN_ENDINGS: [&str; 3] = ["_scale_inv", "weight_scale", "input_scale"];

/// A tensor that holds scales, and the quantised tensor that they belong to, if that was found.
pub struct Scale {
    pub name: String,
    pub of: Option<String>,
}

/// A name's layer, with its dot, and its last part.
pub fn split_name(name: &str) -> (&str, &str) {
    name.split_at(name.rfind('.').map_or(0, |dot| dot + 1))
}

/// Whether `name` is the scale of a layer's input, which goes with the type of its weight.
pub fn is_input_scale(name: &str) -> bool {
    INPUT_SCALES.iter().any(|end| name.ends_with(end))
}

/// Whether `name` scales activations, and so must not be treated as data, even beside a float
/// weight.
pub fn is_activation_scale(name: &str) -> bool {
    is_input_scale(name) || OTHER_ACTIVATIONS.contains(&split_name(name).1)
}

/// The names that other programs give the scales of `name`.
pub fn foreign_scale_names(name: &str) -> impl Iterator<Item = String> {
    let (layer, last) = split_name(name);
    let layouts = OTHER_LAYOUTS.iter().filter(move |[of, _]| *of == last);
    layouts.map(move |[_, scales]| format!("{layer}{scales}"))
}

/// The name that the scales of `name` are written under in a single file.
pub fn scale_name(name: &str, per: quant::Block) -> String {
    let [inverse, plain] = TENSOR_SUFFIXES;
    match per {
        quant::Block::SQUARE_128 => format!("{name}{inverse}"),
        _ => format!("{name}{plain}"),
    }
}

/// The tensors of `all` that have a name for the scales of `name`.
pub fn named_as_scales<'a>(name: &str, all: &'a Tensors) -> Vec<&'a Tensor> {
    let named = |suffix| all.get(&format!("{name}{suffix}"));
    TENSOR_SUFFIXES.into_iter().filter_map(named).collect()
}

/// The tensors of `all` that could be the scales of the fp8 tensor `name`, in any known layout.
pub fn own_scales<'a>(name: &str, all: &'a Tensors) -> Vec<&'a Tensor> {
    let usual = named_as_scales(name, all);
    if !usual.is_empty() {
        return usual;
    }
    (foreign_scale_names(name).filter_map(|name| all.get(&name)))
        .filter(|scales| scales.fp8_format().is_none())
        .collect()
}

/// Whether its type is one that quantised weights have.
pub fn is_quantised(tensor: &Tensor) -> bool {
    use Dtype::{BF16, BOOL, F16, F32, F64, I64};
    !matches!(tensor.dtype, F64 | F32 | F16 | BF16 | I64 | BOOL)
}

pub fn is_scale_like(name: &str) -> bool {
    let last = split_name(name).1;
    last.contains("scale") || matches!(last, "SCB" | "biases")
}

/// The names of the tensors that `name` would be a scale of, the likeliest first.
pub fn owner_names(name: &str) -> Vec<String> {
    let (layer, last) = split_name(name);
    let mut owners = Vec::new();
    owners.extend((name.strip_suffix(suffix::DIVISOR)).map(str::to_owned));
    owners.extend(
        (name.strip_suffix(suffix::BLOCK_SCALES)).map(|it| format!("{it}{}", suffix::BLOCKS)),
    );
    if let Some((stem, _)) = last.rsplit_once("_scale") {
        owners.push(format!("{layer}{stem}"));
        // Fused experts: `w13_input_scale` goes with `w13` or `w13_weight`.
        if let Some((weight, "input" | "activation")) = stem.rsplit_once('_') {
            owners.extend(["", "_weight"].map(|end| format!("{layer}{weight}{end}")));
        }
    }
    if is_scale_like(name) {
        owners.extend(LAYER_WEIGHTS.map(|weight| format!("{layer}{weight}")));
    }
    // `WEIGHT.absmax`, and `WEIGHT.quant_state.nf4`.
    let parents = name.rmatch_indices('.').take(2);
    owners.extend(parents.map(|(dot, _)| name[..dot].to_owned()));
    owners
}

/// As [`owner_names`], but `name` may also be another tensor that goes with a quantised one.
pub fn companion_owner_names(name: &str) -> Vec<String> {
    let suffixes = [suffix::ZERO_POINT, suffix::GROUP_INDEX, suffix::SHAPE];
    match suffixes.iter().find_map(|it| name.strip_suffix(it)) {
        Some(weight) => vec![weight.to_owned(), format!("{weight}{}", suffix::PACKED)],
        None => owner_names(name),
    }
}

/// `tensor` as a scale, if it is one among `all` the tensors of its checkpoint.
pub fn as_scale(tensor: &Tensor, all: &Tensors) -> Option<Scale> {
    let name = &tensor.name;
    let owners: Vec<_> = (owner_names(name).iter())
        .filter_map(|owner| all.get(owner))
        .collect();
    let owner = owners.iter().find(|owner| {
        // No program gives fp8 scales to an fp8 tensor, or four-bit scales to any tensor. Such a
        // tensor is therefore data that was cast with its neighbour.
        let cast_alike = (tensor.fp8_format().is_some() && owner.fp8_format().is_some())
            || tensor.dtype == Dtype::F4;
        let named_for_it = |end| name.strip_suffix(end) == Some(&owner.name);
        is_quantised(owner) && (!cast_alike || TENSOR_SUFFIXES.into_iter().any(named_for_it))
    });
    let orphan = owners.is_empty() && CERTAIN_ENDINGS.iter().any(|end| name.ends_with(end));
    (owner.is_some() || orphan || tensor.dtype == Dtype::F8_E8M0).then(|| Scale {
        name: name.clone(),
        of: owner.map(|owner| owner.name.clone()),
    })
}
