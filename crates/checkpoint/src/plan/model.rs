//! Plans the quantisation of a model folder, in a format that its loaders restore.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};

use super::{Action, Plan, Quantize, quantize::is_float_matrix};
use crate::{
    Checkpoint,
    checkpoint::Model,
    file::Tensor,
    folder::{Config, LoaderFormat},
    layers::{
        Role, could_be_linear, experts_of, fused_set, is_conv1d, is_known_linear, is_unrestored,
        layer_of,
    },
    scales::as_scale,
};

impl Quantize {
    pub(super) fn plan_folder(
        &self,
        input: &Checkpoint,
        model: &Model,
        config: &Config,
    ) -> Result<Plan> {
        let (all, scheme) = (&model.tensors, self.scheme);
        let format = LoaderFormat::of(scheme)?;
        let is_quantised =
            |it: &Tensor| it.format() != it.wide_format() || as_scale(it, all).is_some();
        ensure!(
            config.quantizations().next().is_none() && !all.values().any(is_quantised),
            "it is quantised already; start from the original model, or run `wavetile dequantize` \
             first"
        );
        if let Some(idle) = self.idle_patterns(all).first() {
            let example = all.keys().rfind(|name| name.ends_with(".weight"));
            bail!(
                "{idle}; a pattern must match a whole name, such as {:?}, and `*` matches any text",
                example.map_or("lm_head.weight", String::as_str)
            );
        }

        let mut plan = Plan::new(input, model, |tensor| {
            let is_taken = || {
                self.choice(tensor)
                    .unwrap_or_else(|| is_known_linear(tensor, config))
            };
            let Some(from) = tensor
                .format()
                .filter(|_| is_float_matrix(tensor) && is_taken())
            else {
                return Ok(Some(Action::Copy));
            };
            check_restorable(tensor, config)?;
            ensure!(
                self.other_loader || !format.is_lost_in_transformers(&tensor.name),
                "{:?} belongs to an expert, and transformers loads experts without NVFP4's tensor \
                 scales; use --scale mx, or pass --other-loader if only vLLM will load the model",
                tensor.name
            );
            let entries = Box::new(format.entries(tensor, scheme)?);
            entries.check_room(tensor, scheme, all)?;
            Ok(Some(Action::Quantize {
                from,
                scheme,
                entries,
            }))
        })?;
        let taken = plan.tensors(|action| matches!(action, Action::Quantize { .. }));
        let copied = plan.tensors(|action| matches!(action, Action::Copy));
        let left: Vec<_> = copied.iter().filter(|it| it.shape.len() >= 2).collect();
        if taken.is_empty() {
            bail!("{}", self.why_nothing_is_taken(&left, config));
        }
        ensure!(
            self.other_loader || !is_unrestored(config.model_type()),
            "transformers loses the scales of a {} model as it loads it; pass --other-loader if \
             transformers will not load this one",
            config.model_type()
        );
        if let Some([one, other]) = parted(&taken, &left, |name| experts_of(name).map(|it| (it, 0)))
        {
            bail!(
                "{one:?} would be quantised and {other:?} would not, but the loaders join a \
                 layer's experts into one tensor; take all of them or none"
            );
        }
        if let Some([one, other]) = parted(&taken, &left, fused_set) {
            plan.notes.add(format!(
                "warning: vLLM will refuse this model, as it joins {one:?}, which is quantised, \
                 with {other:?}, which is not"
            ));
        }
        plan.notes.tensors(
            "warning: these are quantised as --only asks, but a loader may drop their scales with \
             no error, so check the model's output",
            taken.iter().filter(|it| !is_known_linear(it, config)),
        );
        plan.notes.tensors(
            "warning: transformers ignores the tensor scales of experts, so load this model in \
             vLLM, or use --scale mx",
            taken
                .iter()
                .filter(|it| format.is_lost_in_transformers(&it.name)),
        );
        self.note_left(
            left.iter().copied().filter(|it| is_float_matrix(it)),
            &mut plan.notes,
        );
        plan.notes.unknown_floats(&copied);
        let unknown = left
            .iter()
            .filter(|it| Role::of(it) == Role::Matrix && self.choice(it).is_none());
        if unknown.map(|it| it.bytes).sum::<usize>() > taken.iter().map(|it| it.bytes).sum() {
            plan.notes.add("warning: the matrices that are left are larger than those that are quantised, so the model shrinks little");
        }

        let quantised: Vec<_> = taken.iter().map(|it| layer_of(&it.name)).collect();
        let mut left: Vec<_> = left.iter().map(|it| layer_of(&it.name)).collect();
        left.retain(|layer| !layer.is_empty());
        plan.write_folder(input, Some(&format.config(&quantised, &left)))?;
        Ok(plan)
    }

    fn why_nothing_is_taken(&self, left: &[&Tensor], config: &Config) -> String {
        let model_type = config.model_type();
        let cause = if left.iter().any(|it| is_conv1d(it, config)) {
            "its layers are GPT-2's Conv1D, whose scales the loaders drop".to_owned()
        } else if !self.only.is_empty() || left.iter().any(|it| is_known_linear(it, config)) {
            "--only and --skip leave no linear layer".to_owned()
        } else if is_unrestored(model_type) {
            format!("transformers loses the scales of a {model_type} model as it loads it")
        } else {
            "no tensor is known to be a linear layer that the loaders restore; if you know of \
             some, name them with --only"
                .to_owned()
        };
        format!("there is nothing to quantise, as {cause}")
    }
}

/// Refuses a tensor whose scales the loaders are known to drop, even if the user names it.
fn check_restorable(tensor: &Tensor, config: &Config) -> Result<()> {
    let is_untied = config
        .get("tie_word_embeddings")
        .is_some_and(|it| *it == false);
    let what = match Role::of(tensor) {
        _ if !could_be_linear(tensor) => "not the weight of a linear layer",
        _ if is_conv1d(tensor, config) => "the weight of a Conv1D layer",
        Role::Matrix => return Ok(()),
        Role::Head if is_untied => return Ok(()),
        Role::Head => "an output head that may be tied to the embedding",
        Role::Embedding => "an embedding",
        Role::Router => "a router",
        Role::NormOrBias | Role::Convolution => "not the weight of a linear layer",
    };
    bail!(
        "{:?} is {what}, so the loaders would drop its scales; narrow --only, or --skip it",
        tensor.name
    )
}

/// Finds one tensor that is `taken` and one that is `left`, where both belong to the same set.
fn parted<'a>(
    taken: &'a [Tensor],
    left: &[&'a Tensor],
    set_of: impl Fn(&'a str) -> Option<(&'a str, usize)>,
) -> Option<[&'a str; 2]> {
    let member = |it: &'a Tensor| Some((set_of(&it.name)?, &*it.name));
    let sets: BTreeMap<_, _> = taken.iter().filter_map(member).collect();
    let mut others = left.iter().copied().filter_map(member);
    others.find_map(|(set, other)| Some([*sets.get(&set)?, other]))
}
