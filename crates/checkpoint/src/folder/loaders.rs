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
    file::{Entry, Tensor, dtype_of},
    layers::{absent_layers, experts_of},
    plan::Entries,
    scales::suffix,
};

/// How a loader wants one kind of quantised linear layer to be saved.
#[derive(Debug)]
pub struct LoaderFormat {
    elements: Format,
    block: Block,
    /// The suffix that is added to `L.weight` to name its scales.
    scale_suffix: &'static str,
    scale_type: Dtype,
    experts: Experts,
    method: Method,
}

/// Which loaders restore the layers of a mixture's experts.
#[derive(Debug, PartialEq, Eq)]
enum Experts {
    Both,
    /// transformers loads them without their tensor scales.
    NotTransformers,
    Refused,
}

/// The `quant_method` of a config.
#[derive(Debug)]
enum Method {
    /// DeepSeek's method.
    Fp8,
    CompressedTensors {
        format: &'static str,
        weights: Strategy,
        /// Activation scales are computed as the model runs, so they need no calibration. With
        /// `None`, activations are not quantised.
        activations: Option<Strategy>,
    },
}

/// What shares a scale, in the words of compressed-tensors.
#[derive(Debug)]
enum Strategy {
    Named(&'static str),
    /// This many consecutive elements of a row share an E8M0 scale, which is saved as a byte.
    Mx(usize),
    /// This many consecutive elements of a row share an e4m3 scale. The whole tensor has a second
    /// scale.
    Nv(usize),
}

/// The first one fits any linear layer.
const FORMATS: [LoaderFormat; 6] = [
    LoaderFormat {
        elements: Format::E4m3,
        block: Block::Row,
        scale_suffix: "_scale",
        scale_type: Dtype::F32,
        experts: Experts::Both,
        method: Method::CompressedTensors {
            format: "float-quantized",
            weights: Strategy::Named("channel"),
            activations: Some(Strategy::Named("token")),
        },
    },
    LoaderFormat {
        elements: Format::E4m3,
        block: Block::Tensor,
        scale_suffix: "_scale",
        scale_type: Dtype::F32,
        experts: Experts::Both,
        method: Method::CompressedTensors {
            format: "float-quantized",
            weights: Strategy::Named("tensor"),
            activations: Some(Strategy::Named("token")),
        },
    },
    LoaderFormat {
        elements: Format::E4m3,
        block: Block::SQUARE_128,
        scale_suffix: "_scale_inv",
        scale_type: Dtype::F32,
        experts: Experts::Both,
        method: Method::Fp8,
    },
    LoaderFormat {
        elements: Format::E4m3,
        block: Block::MX,
        scale_suffix: "_scale",
        scale_type: Dtype::U8,
        experts: Experts::Refused,
        method: Method::CompressedTensors {
            format: "mxfp8-quantized",
            weights: Strategy::Mx(32),
            activations: Some(Strategy::Mx(32)),
        },
    },
    LoaderFormat {
        elements: Format::E2m1,
        block: Block::MX,
        scale_suffix: "_scale",
        scale_type: Dtype::U8,
        experts: Experts::Both,
        method: Method::CompressedTensors {
            format: "mxfp4-pack-quantized",
            weights: Strategy::Mx(32),
            activations: None,
        },
    },
    LoaderFormat {
        elements: Format::E2m1,
        block: Block::NV,
        scale_suffix: "_scale",
        scale_type: Dtype::F8_E4M3,
        experts: Experts::NotTransformers,
        method: Method::CompressedTensors {
            format: "nvfp4-pack-quantized",
            weights: Strategy::Nv(16),
            activations: None,
        },
    },
];

impl LoaderFormat {
    /// The format that saves `scheme`.
    pub fn of(scheme: Scheme) -> Result<&'static Self> {
        ensure!(
            scheme != Scheme::NVFP4_MODELOPT,
            "a folder is written in compressed-tensors' layout, whose tensor scale divides, and \
             that of --recipe modelopt multiplies; leave out --recipe, or quantise a single file"
        );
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

    /// Whether transformers would load the tensor `name` wrongly, though vLLM would not.
    pub fn is_lost_in_transformers(&self, name: &str) -> bool {
        self.experts == Experts::NotTransformers && experts_of(name).is_some()
    }

    /// The tensors that `weight` becomes, if the loaders take that layer in this format.
    pub fn entries(&self, weight: &Tensor, scheme: Scheme) -> Result<Entries> {
        let (Tensor { name, shape, .. }, block) = (weight, self.block);
        let remedy = FORMATS[0].options();
        let divides = |(length, side): (&usize, Option<usize>)| length % side.unwrap_or(1) == 0;
        ensure!(
            shape.iter().zip(block.lengths()).all(divides),
            "{name:?} has the shape {shape:?}, and the loaders read --scale {block} only if its \
             blocks of {} x {} divide both lengths; --skip it, or use {remedy}, which fits any \
             shape",
            block.lengths()[0].unwrap_or(1),
            block.lengths()[1].unwrap_or(1),
        );
        ensure!(
            self.experts != Experts::Refused || experts_of(name).is_none(),
            "{name:?} belongs to an expert, and transformers cannot load experts with --scale \
             {block}; use {remedy}"
        );
        let codes = match self.elements {
            Format::E2m1 => Entry {
                name: format!("{name}{}", suffix::PACKED),
                dtype: Dtype::U8,
                shape: vec![shape[0], shape[1] / 2],
            },
            format => Entry {
                dtype: dtype_of(format),
                ..weight.into()
            },
        };
        let scales = Entry {
            name: format!("{name}{}", self.scale_suffix),
            dtype: self.scale_type,
            shape: block.scale_lengths(shape),
        };
        Ok(Entries {
            codes,
            scales,
            ..Entries::new(weight, scheme)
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
                // transformers 5.0 matches only the start of a name, so `gate` would also match
                // `gate_proj`, and `layers.1` would also match `layers.10`.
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
                let activations = activations.as_ref().map(|it| self.arguments(it, true));
                names.extend(patterns.iter().map(|it| format!(r"re:{it}(\..*)?$")));
                json!({
                    "quant_method": "compressed-tensors",
                    "format": format,
                    "quantization_status": "compressed",
                    "config_groups": { "group_0": {
                        "targets": ["Linear"],
                        "format": format,
                        "weights": self.arguments(weights, false),
                        "input_activations": activations,
                    }},
                    "ignore": names,
                })
            }
        }
    }

    fn arguments(&self, strategy: &Strategy, dynamic: bool) -> Value {
        let mut arguments = json!({
            "num_bits": self.elements.bits(),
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
            Strategy::Nv(size) => {
                arguments["strategy"] = "tensor_group".into();
                arguments["group_size"] = size.into();
                arguments["scale_dtype"] = "torch.float8_e4m3fn".into();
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
