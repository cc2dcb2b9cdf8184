//! Plans the multiplication of each quantised tensor by its scales.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Result, bail, ensure};
use safetensors::Dtype;
use wavetile::{Format, Overflow};

use super::{Action, Plan};
use crate::{
    Checkpoint,
    checkpoint::Model,
    file::{Tensor, Tensors},
    quantized::{QuantizedWeight, is_packed_name},
    scales::{
        Marks, Scales, any_is_scaled, as_scale, companion_owner_names, is_activation_scale,
        is_quantised, is_scale_like, own_scales, zero_points,
    },
};

/// Multiplies the quantised tensors of a file or a folder by their scales, and drops the scales.
///
/// It reads fp8, MXFP4, NVFP4, and the int4 and int8 of compressed-tensors.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Dequantize {
    to: Format,
    /// Whether a finite product that is too large for the format saturates. Otherwise it is an error.
    pub allow_overflow: bool,
    /// Whether zero points, second scales and group indices beside fp8 are copied as unrelated
    /// tensors. Otherwise they are an error, since the values may depend on them.
    pub scales_only: bool,
}

impl Dequantize {
    /// The quantised tensors become `to`, which is f32, f16 or bf16.
    pub fn new(to: Format) -> Result<Self> {
        ensure!(
            to != Format::E2m1,
            "{to} is a four-bit type; dequantise to f32, f16 or bf16"
        );
        ensure!(
            Format::ALL.contains(&to),
            "{to} holds only scales or integers; dequantise to a float type"
        );
        ensure!(
            to.fp8_family().is_none(),
            "{to} is an fp8 type; dequantise to f32, f16 or bf16"
        );
        Ok(Dequantize {
            to,
            allow_overflow: false,
            scales_only: false,
        })
    }

    /// Plans the dequantisation. Refuses any layout that could be read wrongly.
    pub fn plan(&self, input: &Checkpoint) -> Result<Plan> {
        let mut model = input.model()?;
        model.scales_only = self.scales_only;
        let (all, to) = (&model.tensors, self.to);
        let mut packed = input.named(|| {
            if let Some(folder) = &input.folder {
                folder.config.check_readable()?;
            }
            let packed = packed_weights(input, &model)?;
            refuse_other_layouts(input, all, &packed)?;
            Ok(packed)
        })?;
        let owners = all.values().filter(|tensor| tensor.fp8_format().is_some());
        let spent = owners.flat_map(|it| {
            own_scales(&it.name, all)
                .into_iter()
                .chain(zero_points(it, all).filter(|_| !self.scales_only))
        });
        let mut spent: HashSet<_> = spent.map(|scales| scales.name.clone()).collect();
        spent.extend(packed.values().flat_map(|it| it.companions()).cloned());
        let has_packed = !packed.is_empty();
        let is_scaled = any_is_scaled(all);
        // With no `quantization_config`, a loader has no place for these.
        let is_unused = |it: &Tensor| input.folder.is_some() && is_activation_scale(&it.name);

        let decide = |tensor: &Tensor| {
            if spent.contains(&tensor.name) || is_unused(tensor) {
                return Ok(None);
            }
            if let Some(weight) = packed.remove(&tensor.name).map(Box::new) {
                return Ok(Some(Action::Dequantize { to, weight }));
            }
            let Some(from) = tensor.fp8_format().filter(|_| !Marks::is_mark(tensor)) else {
                return Ok(Some(Action::Copy));
            };
            Ok(Some(
                match Scales::if_any(tensor, &model, is_scaled || has_packed)? {
                    Some(scales) => Action::Dequantize {
                        to,
                        weight: Box::new(QuantizedWeight::new(tensor, from, scales)),
                    },
                    None => Action::Convert {
                        from,
                        to,
                        transpose: false,
                        overflow: Overflow::Saturate,
                    },
                },
            ))
        };
        let mut plan = input.named(|| {
            ensure!(
                input.folder.is_none() || is_scaled || has_packed,
                "it has no quantised tensor with scales, so there is nothing to dequantise"
            );
            Plan::new(input, &model, decide)
        })?;
        if !self.allow_overflow {
            plan.overflow_remedy =
                Some("use --to f32, or let those values saturate with --allow-overflow");
        }

        let copied = plan.tensors(|action| matches!(action, Action::Copy));
        let is_scale = |it: &&Tensor| is_activation_scale(&it.name) || as_scale(it, all).is_some();
        let is_packed_scale =
            |it: &&Tensor| is_quantised(it) && is_scale_like(&it.name) && !Marks::is_mark(it);
        if input.folder.is_some()
            && let Some(Tensor { name, .. }) =
                copied.iter().find(|it| is_scale(it) || is_packed_scale(it))
        {
            return input.named(|| bail!("{name:?} holds scales in an unsupported layout"));
        }
        if spent.is_empty() {
            plan.notes
                .add("note: there is no quantised tensor, so every tensor is copied unchanged");
        }
        plan.drop_marks();
        plan.notes.unknown_floats(&copied);
        let unscaled = plan.tensors(|action| matches!(action, Action::Convert { .. }));
        plan.notes.tensors(
            "note: these fp8 tensors have no scales, so they are only cast",
            &unscaled,
        );
        plan.notes.tensors(
            "note: these scales are kept as they are, and suit only the type that they came with",
            copied.iter().filter(is_scale),
        );
        plan.notes.tensors(
            "note: the scales of activations are dropped",
            input.tensors().filter(|it| is_unused(it)),
        );
        plan.write_folder(input, None)?;
        Ok(plan)
    }
}

/// The four-bit and integer weights that have a tensor in `input`, by the names of their codes.
fn packed_weights(input: &Checkpoint, model: &Model) -> Result<BTreeMap<String, QuantizedWeight>> {
    let owners = input
        .tensors()
        .flat_map(|it| companion_owner_names(&it.name));
    let owners: HashSet<_> = owners.collect();
    let mut weights = BTreeMap::new();
    for (name, tensor) in &model.tensors {
        if input.holds(name) || owners.contains(name) {
            weights.extend(QuantizedWeight::find(tensor, model)?.map(|it| (name.clone(), it)));
        }
    }
    Ok(weights)
}

/// Refuses codes that are neither fp8 nor among the `packed` weights. They would otherwise be
/// copied as if they had been dequantised.
fn refuse_other_layouts(
    input: &Checkpoint,
    all: &Tensors,
    packed: &BTreeMap<String, QuantizedWeight>,
) -> Result<()> {
    const READ: &str = "wavetile reads fp8, MXFP4, NVFP4 and the integers of compressed-tensors, \
                        but not GPTQ, AWQ or fp6";
    let is_read = |it: &Tensor| it.fp8_format().is_some() || packed.contains_key(&it.name);
    let companions: HashSet<_> = packed.values().flat_map(|it| it.companions()).collect();
    for tensor in all.values().filter(|it| !companions.contains(&it.name)) {
        let Tensor { name, dtype, .. } = tensor;
        match as_scale(tensor, all).map(|scale| scale.of.map(|owner| &all[&owner])) {
            Some(Some(owner)) => ensure!(
                is_read(owner) || !(input.holds(name) || input.holds(&owner.name)),
                "{:?} is {} with the scales {name:?}, an unsupported layout; {READ}",
                owner.name,
                owner.dtype,
            ),
            scale => ensure!(
                !(input.holds(name)
                    && tensor.shape.len() >= 2
                    && match dtype {
                        Dtype::U8 => is_scale_like(name),
                        dtype => *dtype == Dtype::F8_E4M3 && scale.is_some(),
                    }),
                "{name:?} holds scales whose codes are missing, or are in an unsupported layout; \
                 {READ}"
            ),
        }
    }
    for tensor @ Tensor { name, .. } in input.tensors().filter(|it| !is_read(it)) {
        ensure!(
            tensor.format() != Some(Format::E2m1),
            "the scales of {name:?} are missing, as there is no {:?}; e2m1 with no scales takes \
             `wavetile convert`",
            format!("{name}_scale")
        );
        ensure!(
            !(is_quantised(tensor) && is_packed_name(name)),
            "{name:?} holds packed codes in an unsupported layout; {READ}"
        );
    }
    Ok(())
}
