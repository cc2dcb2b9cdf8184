//! The quantised formats that both transformers and vLLM load, as a table.

use std::collections::{BTreeSet, HashSet};

use anyhow::{Result, bail, ensure};
use safetensors::Dtype;
use serde_json::{Value, json};
use wavetile::{
    Format,
    quant::{Block, Scheme},
};

use crate::{
    file::{Entry, Tensor},
    layers::{absent_layers, experts_of},
};

/// How a loader wants one kind of quantised linear layer to be saved.
#[derive(Debug)]
pub struct LoaderFormat {
    elements: Format,
    block: Block,
    /// The scales of `L.weight` are named `L.weight` and this.
    scale_suffix: &'static str,
    scale_type: Dtype,
    /// Whether transformers also restores the layers of a mixture's experts.
    has_experts: bool,
    method: Method,
}

/// The `quant_method` of a config.
#[derive(Debug)]
enum Method {
    /// DeepSeek's.
    Fp8,
    CompressedTensors {
        format: &'static str,
        weights: Strategy,
        /// Their scales are found as the model runs, so they need no calibration.
        activations: Strategy,
    },
}

/// What shares a scale, in the words of compressed-tensors.
#[derive(Debug)]
enum Strategy {
    Named(&'static str),
    /// So many neighbours in a row, with an E8M0 scale that is saved as a byte.
    Mx(usize),
}

/// The first one fits any linear layer.
const FORMATS: [LoaderFormat; 4] = [
    LoaderFormat {
        elements: Format::E4m3,
        block: Block::Row,
        scale_suffix: "_scale",
        scale_type: Dtype::F32,
        has_experts: true,
        method: Method::CompressedTensors {
            format: "float-quantized",
            weights: Strategy::Named("channel"),
            activations: Strategy::Named("token"),
        },
    },
    LoaderFormat {
        elements: Format::E4m3,
        block: Block::Tensor,
        scale_suffix: "_scale",
        scale_type: Dtype::F32,
        has_experts: true,
        method: Method::CompressedTensors {
            format: "float-quantized",
            weights: Strategy::Named("tensor"),
            activations: Strategy::Named("token"),
        },
    },
    LoaderFormat {
        elements: Format::E4m3,
        block: Block::SQUARE_128,
        scale_suffix: "_scale_inv",
        scale_type: Dtype::F32,
        has_experts: true,
        method: Method::Fp8,
    },
    LoaderFormat {
        elements: Format::E4m3,
        block: Block::MX,
        scale_suffix: "_scale",
        scale_type: Dtype::U8,
        has_experts: false,
        method: Method::CompressedTensors {
            format: "mxfp8-quantized",
            weights: Strategy::Mx(32),
            activations: Strategy::Mx(32),
        },
    },
];

impl LoaderFormat {
    /// The format that saves `scheme`.
    pub fn of(scheme: Scheme) -> Result<&'static Self> {
        let wanted = (scheme.format(), scheme.block());
        let fits = |it: &&Self| {
            (it.elements, it.block) == wanted
                && (it.scale_type == Dtype::U8) == (scheme.scale_format() == Format::E8m0)
        };
        if let Some(format) = FORMATS.iter().find(fits) {
            return Ok(format);
        }
        let fnuz = match wanted.0 {
            Format::E4m3Fnuz => "; on MI300, vLLM and SGLang turn e4m3 into e4m3fnuz themselves",
            _ => "",
        };
        bail!(
            "transformers and vLLM have no common format for --to {} --scale {}; for a folder use \
             {}{fnuz}",
            wanted.0,
            wanted.1,
            FORMATS.each_ref().map(Self::options).join(", or ")
        )
    }

    fn options(&self) -> String {
        format!("--to {} --scale {}", self.elements, self.block)
    }

    /// The scales of `weight`, if the loaders take that layer in this format.
    pub fn scales_of(&self, Tensor { name, shape, .. }: &Tensor) -> Result<Entry> {
        let (block, remedy) = (self.block, FORMATS[0].options());
        let divides = |(length, side): (&usize, Option<usize>)| length % side.unwrap_or(1) == 0;
        ensure!(
            shape.iter().zip(block.lengths()).all(divides),
            "{name:?} has the shape {shape:?}, and the loaders read --scale {block} only if its \
             blocks divide both lengths; use {remedy}, which fits any shape"
        );
        ensure!(
            self.has_experts || experts_of(name).is_none(),
            "{name:?} belongs to an expert, and transformers cannot load experts with --scale \
             {block}; use {remedy}"
        );
        Ok(Entry {
            name: format!("{name}{}", self.scale_suffix),
            dtype: self.scale_type,
            shape: block.scale_lengths(shape),
        })
    }

    /// The `quantization_config`, given the layers that are quantised and those that are left.
    pub fn config(&self, quantised: &[&str], left: &[&str]) -> Value {
        let (mut names, patterns) = left_layers(quantised, left);
        match &self.method {
            Method::Fp8 => {
                // transformers also takes each entry as the end of a layer's name.
                let ends: HashSet<_> = (quantised.iter())
                    .flat_map(|layer| layer.char_indices().map(|(at, _)| &layer[at..]))
                    .collect();
                names.retain(|name| !ends.contains(&**name));
                // transformers 5.0 matches only the start of a name, so `gate` would take in
                // `gate_proj`, and `layers.1` would take in `layers.10`.
                names.extend(patterns.iter().map(|it| format!(r"{it}\b")));
                json!({
                    "quant_method": "fp8",
                    "fmt": self.elements.name(),
                    "activation_scheme": "dynamic",
                    "weight_block_size": self.block.lengths(),
                    "modules_to_not_convert": names,
                })
            }
            Method::CompressedTensors {
                format,
                weights,
                activations,
            } => {
                names.extend(patterns.iter().map(|it| format!(r"re:{it}(\..*)?$")));
                json!({
                    "quant_method": "compressed-tensors",
                    "format": format,
                    "quantization_status": "compressed",
                    "config_groups": { "group_0": {
                        "targets": ["Linear"],
                        "format": format,
                        "weights": self.arguments(weights, false),
                        "input_activations": self.arguments(activations, true),
                    }},
                    "ignore": names,
                })
            }
        }
    }

    fn arguments(&self, strategy: &Strategy, dynamic: bool) -> Value {
        let mut arguments = json!({
            "num_bits": 8 * self.elements.bytes(),
            "type": "float",
            "symmetric": true,
            "dynamic": dynamic,
        });
        match *strategy {
            Strategy::Named(name) => arguments["strategy"] = name.into(),
            Strategy::Mx(size) => {
                arguments["strategy"] = "group".into();
                arguments["group_size"] = size.into();
                arguments["scale_dtype"] = "torch.uint8".into();
            }
        }
        arguments
    }
}

/// A loader expects scales for every linear layer that the config does not exclude. This returns
/// the names to exclude, and regular expressions for the same layers.
///
/// Loaders rename layers, most often by changing the start of a name. So each expression is the
/// shortest run of a name's parts that no quantised layer has, such as `gate` or `vision_tower`.
fn left_layers(quantised: &[&str], left: &[&str]) -> (Vec<String>, BTreeSet<String>) {
    let taken: HashSet<_> = quantised.iter().flat_map(|layer| runs(layer)).collect();
    let (mut names, mut patterns) = (BTreeSet::new(), BTreeSet::new());
    for layer in left.iter().copied().chain(absent_layers()) {
        // Loaders join a layer's experts into one module.
        let module = experts_of(layer).unwrap_or(layer);
        let is_free = |run: &&str| !taken.contains(run) && !run.starts_with(char::is_numeric);
        if let Some(run) = runs(module)
            .filter(is_free)
            .min_by_key(|it| it.split('.').count())
        {
            patterns.insert(format!(r"(.*\.)?{}", escaped(run)));
        }
        let holds_quantised = |it: &&str| {
            it.strip_prefix(module)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        let is_plain = escaped(layer).replace(r"\.", ".") == layer;
        if is_plain && !(taken.contains(module) && quantised.iter().any(holds_quantised)) {
            names.extend([layer, module].map(str::to_owned));
        }
    }
    (names.into_iter().collect(), patterns)
}

/// Each run of consecutive parts of a dotted name, from the left.
fn runs(name: &str) -> impl Iterator<Item = &str> {
    let dots = || name.match_indices('.').map(|(dot, _)| dot);
    let starts = [0].into_iter().chain(dots().map(|dot| dot + 1));
    starts.flat_map(move |start| {
        let ends = dots().chain([name.len()]).filter(move |&end| end > start);
        ends.map(move |end| &name[start..end])
    })
}

/// A regular expression that matches only `text`.
fn escaped(text: &str) -> String {
    let escape = |it: char| {
        [
            (it.is_ascii_punctuation() && it != '_').then_some('\\'),
            Some(it),
        ]
    };
    text.chars().flat_map(escape).flatten().collect()
}
