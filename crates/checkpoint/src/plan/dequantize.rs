//! Plans the multiplication of each fp8 tensor by its scales.

use std::collections::HashSet;

use anyhow::{Result, bail, ensure};
use wavetile::{Format, Overflow};

use super::{Action, Plan};
use crate::{
    Checkpoint,
    file::{Tensor, Tensors},
    scales::{
        Marks, Scales, any_is_scaled, as_scale, is_activation_scale, is_quantised, is_scale_like,
        own_scales, zero_points,
    },
};

/// Multiplies the fp8 tensors of a file or a folder by their scales, and drops the scales.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Dequantize {
    to: Format,
    /// Whether a finite product that is too large for the format saturates. Otherwise it is an error.
    pub allow_overflow: bool,
    /// Whether zero points, second scales and group indices are copied as unrelated tensors.
    /// Otherwise they are an error, since the values may depend on them.
    pub scales_only: bool,
}

impl Dequantize {
    /// The fp8 tensors become `to`, which is f32, f16 or bf16.
    pub fn new(to: Format) -> Result<Self> {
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

    /// Refuses any layout that it could read wrongly.
    pub fn plan(&self, input: &Checkpoint) -> Result<Plan> {
        let mut model = input.model()?;
        model.scales_only = self.scales_only;
        let (all, to) = (&model.tensors, self.to);
        let owners = all.values().filter(|tensor| tensor.fp8_format().is_some());
        let spent = owners.flat_map(|it| {
            own_scales(&it.name, all)
                .into_iter()
                .chain(zero_points(it, all).filter(|_| !self.scales_only))
        });
        let spent: HashSet<_> = spent.map(|scales| &scales.name).collect();
        let is_scaled = any_is_scaled(all);
        // With no `quantization_config`, a loader has no place for these.
        let is_unused = |it: &Tensor| input.folder.is_some() && is_activation_scale(&it.name);

        let decide = |tensor: &Tensor| {
            if spent.contains(&tensor.name) || is_unused(tensor) {
                return Ok(None);
            }
            let Some(from) = tensor.fp8_format().filter(|_| !Marks::is_mark(tensor)) else {
                return Ok(Some(Action::Copy));
            };
            Ok(Some(match Scales::if_any(tensor, &model, is_scaled)? {
                Some(scales) => Action::Dequantize { from, to, scales },
                None => Action::Convert {
                    from,
                    to,
                    transpose: false,
                    overflow: Overflow::Saturate,
                },
            }))
        };
        let mut plan = input.named(|| {
            refuse_other_layouts(input, all)?;
            if let Some(folder) = &input.folder {
                folder.config.check_plain_fp8()?;
                ensure!(
                    is_scaled,
                    "it has no fp8 tensor with scales, so there is nothing to dequantise"
                );
            }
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
                .add("note: there is no fp8 tensor, so every tensor is copied unchanged");
        }
        plan.drop_marks();
        let unscaled = plan.tensors(|action| matches!(action, Action::Convert { .. }));
        plan.notes.tensors(
            "note: these fp8 tensors have no scales, so they are only cast",
            &unscaled,
        );
        plan.notes.tensors(
            "note: these scales are kept as they are, and suit only the fp8 type that they came with",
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

/// Integers with scales would otherwise be copied as if they had been dequantised.
fn refuse_other_layouts(input: &Checkpoint, all: &Tensors) -> Result<()> {
    for scale in all.values().filter_map(|tensor| as_scale(tensor, all)) {
        let Some(owner) = scale.of.map(|owner| &all[&owner]) else {
            continue;
        };
        if owner.fp8_format().is_none() && (input.holds(&scale.name) || input.holds(&owner.name)) {
            bail!(
                "{:?} is {} with the scales {:?}, an unsupported layout; only fp8 is dequantised",
                owner.name,
                owner.dtype,
                scale.name
            );
        }
    }
    Ok(())
}
