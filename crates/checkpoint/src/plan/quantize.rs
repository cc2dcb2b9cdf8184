//! Plans the quantisation of a single file, and refuses what would corrupt a quantised one.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use glob::Pattern;
use wavetile::{
    Format,
    quant::{Block, Scheme},
    target::Fp8Family,
};

use super::{Action, Entries, Plan};
use crate::{
    Checkpoint,
    checkpoint::Model,
    file::Tensor,
    folder::{Config, model_config},
    layers::Role,
    scales::{
        Marks, Scales, as_scale, foreign_scale_names, has_shape_of, is_activation_scale,
        is_input_scale, owner_names, scale_format, split_name,
    },
};

/// Quantises the matrices of a file, or the linear layers of a model folder. In a file it also
/// re-encodes scaled OCP fp8 as FNUZ, and then leaves the float matrices as they are by default.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Quantize {
    /// The format, the block and the recipe.
    pub scheme: Scheme,
    /// If this is not empty, the tensors that match are quantised instead of the default choice.
    pub only: Vec<Pattern>,
    /// The tensors that match are left as they are.
    pub skip: Vec<Pattern>,
    /// Whether the output is for a loader other than transformers. Without this, it is an error to
    /// write what transformers would load wrongly, such as one shard of a model folder by itself.
    pub other_loader: bool,
}

impl Quantize {
    /// A quantisation of the default choice of tensors.
    pub fn new(scheme: Scheme) -> Self {
        Quantize {
            scheme,
            only: Vec::new(),
            skip: Vec::new(),
            other_loader: false,
        }
    }

    /// Refuses a scheme that no checkpoint is written in. The schemes are fp8, MXFP4 and NVFP4.
    pub fn check_scheme(&self) -> Result<()> {
        let (scheme, format) = (self.scheme, self.scheme.format());
        let is_mx = scheme.block() == Block::MX && scheme.recipe().is_mx();
        match format {
            Format::E2m1 => ensure!(
                is_mx || (scheme.block() == Block::NV && scheme.has_tensor_scale()),
                "e2m1 is saved as MXFP4 or NVFP4; use --scale mx or --scale nv"
            ),
            _ if format.is_integer() => bail!("{format} is not written; use an fp8 type or e2m1"),
            _ => ensure!(
                scheme.block() != Block::NV,
                "--scale nv is NVFP4, whose codes are e2m1; for {format} use --scale mx"
            ),
        }
        Ok(())
    }

    /// Plans the quantisation. For a model folder, or one of its weights files, it refuses anything
    /// that transformers or vLLM would load wrongly.
    pub fn plan(&self, input: &Checkpoint) -> Result<Plan> {
        self.check_scheme()?;
        let model = input.model()?;
        input.named(|| match &input.folder {
            Some(folder) => self.plan_folder(input, &model, &folder.config),
            None => self.plan_file(input, &model),
        })
    }

    fn plan_file(&self, input: &Checkpoint, model: &Model) -> Result<Plan> {
        let (all, config) = (&model.tensors, model_config(&input.path));
        // The author of a quantised checkpoint chose which matrices stay in floats.
        let keeps_floats = self.only.is_empty() && self.reencodes_model(model, config.as_deref());
        let mut plan = Plan::new(input, model, |it| {
            self.action(it, model, keeps_floats).map(Some)
        })?;
        let changes = plan.tasks().any(|it| !matches!(it.action, Action::Copy));
        plan.must_stand_alone = changes && !self.other_loader;
        if let Some(config) = config.filter(|_| plan.must_stand_alone) {
            bail!(
                "it holds weights of the model that {config:?} describes, and transformers and vLLM \
                 load wrong weights from a file that was quantised or re-encoded by itself; {}, or \
                 pass --other-loader if neither will load the result",
                match keeps_floats {
                    true => "give them the OCP model as it is, which vLLM re-encodes on MI300",
                    false => "quantise the whole folder",
                }
            );
        }
        for idle in self.idle_patterns(all) {
            plan.notes.add(format!("note: {idle}"));
        }
        let copied = plan.tensors(|action| matches!(action, Action::Copy));
        let reencodes = (plan.tasks())
            .any(|it| matches!(it.action, Action::Reencode { .. } | Action::Double { .. }));
        let left = copied
            .iter()
            .filter(|it| is_float_matrix(it) && as_scale(it, all).is_none());
        match keeps_floats {
            true => plan.notes.tensors(
                "note: re-encoding leaves these matrices in floats; to quantise them too, use --only",
                left,
            ),
            false => self.note_left(left, &mut plan.notes),
        }
        plan.notes.unknown_floats(&copied);
        plan.notes.tensors(
            "note: these are in e2m1 already, and stay as they are",
            copied.iter().filter(|it| it.format() == Some(Format::E2m1)),
        );

        if reencodes {
            plan.drop_metadata();
            plan.notes.tensors(
                "note: these are named like scales, but stay as they are, not doubled",
                (copied.iter()).filter(|it| split_name(&it.name).1.contains("scale")),
            );
        } else if !changes {
            plan.notes
                .add("note: there is nothing to quantise, so all is copied unchanged");
        }
        Ok(plan)
    }

    /// Whether some tensor of the model is re-encoded, in this shard or in another one.
    fn reencodes_model(&self, model: &Model, config: Option<&Path>) -> bool {
        let (to, all) = (self.scheme.format(), &model.tensors);
        let is_reencoded = |it: &Tensor| {
            it.fp8_format() == Some(to.sibling()) && as_scale(it, all).is_none() && !self.skips(it)
        };
        // The shards that hold fp8 may be absent.
        let is_said_to_be_quantised = || {
            let config = config.and_then(|it| Config::read(it).ok());
            config.is_some_and(|it| it.quantizations().next().is_some())
        };
        to.fp8_family() == Some(Fp8Family::Fnuz)
            && (all.values().any(is_reencoded) || (!model.is_complete && is_said_to_be_quantised()))
    }

    fn action(&self, tensor: &Tensor, model: &Model, keeps_floats: bool) -> Result<Action> {
        let (name, scheme, all) = (&tensor.name, self.scheme, &model.tensors);
        if let Some(scale) = as_scale(tensor, all) {
            let to_fnuz = scheme.format().fp8_family() == Some(Fp8Family::Fnuz);
            // Scales are treated as their tensor is, whichever patterns their own names match.
            return match scale.of.map(|owner| &all[&owner]) {
                Some(owner) if self.reencodes(owner, model)? => self.follow(tensor, owner, model),
                None if to_fnuz && !self.skips(tensor) => bail!(
                    "{name:?} holds scales, but their tensor is neither in this file nor in a \
                     shard that an index file beside it names, so whether to double them is \
                     unknown; bring that shard, or --skip them"
                ),
                _ => Ok(Action::Copy),
            };
        }
        let is_taken = |it: &Tensor| {
            let by_default = || !keeps_floats && Role::of(it) == Role::Matrix;
            is_float_matrix(it) && self.choice(it).unwrap_or_else(by_default)
        };
        if is_input_scale(name) && !self.is_named_by_skip(tensor) {
            let weight = owner_names(name).iter().find_map(|it| all.get(it));
            if let Some(Tensor { name: weight, .. }) = weight.filter(|it| is_taken(it)) {
                bail!(
                    "{name:?} scales the input of the float weight {weight:?}, so the type that it was \
                     calibrated for is unknown; if it suits {}, --skip it to keep it as it is; FNUZ \
                     needs twice OCP's value, which re-encoding the OCP checkpoint gives",
                    scheme.format()
                );
            }
        }
        match tensor.format() {
            Some(from) if self.reencodes(tensor, model)? => Ok(Action::Reencode { from }),
            Some(from) if is_taken(tensor) => {
                let entries = Box::new(Entries::new(tensor, scheme));
                check_unmarked(tensor, model)?;
                entries.check_room(tensor, scheme, all)?;
                Ok(Action::Quantize {
                    from,
                    scheme,
                    entries,
                })
            }
            _ => Ok(Action::Copy),
        }
    }

    fn skips(&self, tensor: &Tensor) -> bool {
        self.choice(tensor) == Some(false)
    }

    /// What becomes of scales whose `owner` is re-encoded.
    fn follow(&self, scales: &Tensor, owner: &Tensor, model: &Model) -> Result<Action> {
        let (name, own) = (&scales.name, Scales::of(owner, model)?);
        if *name == own.tensor.name {
            return Ok(Action::Double { from: own.format });
        }
        if is_input_scale(name) {
            return scale_format(scales).map(|from| Action::Double { from });
        }
        ensure!(
            self.skips(scales) || foreign_scale_names(&owner.name).all(|rival| rival != *name),
            "{name:?} is named like a scale of {:?}, which has {:?} already, so whether to double \
             it is unknown; --skip it to keep it as it is",
            owner.name,
            own.tensor.name
        );
        Ok(Action::Copy)
    }

    /// An fp8 tensor is skipped, re-encoded or refused.
    fn reencodes(&self, tensor: &Tensor, model: &Model) -> Result<bool> {
        let Some(from) = tensor.fp8_format().filter(|_| !self.skips(tensor)) else {
            return Ok(false);
        };
        let (name, to, per) = (&tensor.name, self.scheme.format(), self.scheme.block());
        // Check the scales first, since `dequantize` cannot help with a tensor whose scales cannot
        // be read.
        let scales = (!Marks::is_mark(tensor))
            .then(|| Scales::of(tensor, model))
            .transpose()?;
        check_unmarked(tensor, model)?;
        ensure!(
            from.fp8_family() == Some(Fp8Family::Ocp) && to == from.sibling(),
            "{name:?} is {from} already, and only e4m3 to e4m3fnuz and e5m2 to e5m2fnuz keep \
             every value; for {to}, run `wavetile dequantize` first"
        );
        // If no --scale gives the shape of these scales, they are accepted under any --scale.
        let fits = |scales: &Tensor, per| has_shape_of(&scales.shape, &tensor.shape, per);
        if let Some(Scales { tensor: scales, .. }) = &scales
            && let Some(found) = Block::NAMED.into_iter().find(|&per| fits(scales, per))
        {
            ensure!(
                fits(scales, per),
                "the scales {:?} have the shape {:?}, not the {:?} of --scale {per}; keep them \
                 with --scale {found}, or run `wavetile dequantize` first",
                scales.name,
                scales.shape,
                per.scale_lengths(&tensor.shape),
            );
        }
        Ok(true)
    }
}

/// Whether it is data in f32, f16 or bf16, with two axes or more.
pub(super) fn is_float_matrix(tensor: &Tensor) -> bool {
    tensor.wide_format().is_some() && tensor.shape.len() >= 2 && !is_activation_scale(&tensor.name)
}

/// Refuses a tensor with a ComfyUI marker, because the marker would still name the old format.
fn check_unmarked(tensor: &Tensor, model: &Model) -> Result<()> {
    ensure!(
        !Marks::is_mark(tensor) && model.marks.of_tensor(&tensor.name).next().is_none(),
        "ComfyUI has marked {:?} with a format, and the mark would become false; run `wavetile \
         dequantize` first, which drops the marks",
        tensor.name
    );
    Ok(())
}
