//! Plans a cast, and perhaps a transposition, of the float tensors of a file.

use anyhow::{Result, bail, ensure};
use wavetile::{Format, Overflow};

use super::{Action, Plan, entries::check_whole_bytes};
use crate::{
    Checkpoint,
    checkpoint::Model,
    file::Tensor,
    quantized::QuantizedWeight,
    scales::{Marks, Scales, as_scale, is_activation_scale},
};

/// Rounds every float tensor of a file to another format.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Convert {
    /// The format to write.
    pub to: Format,
    /// Whether to swap the last two axes of every float tensor that has two.
    pub transpose: bool,
    /// What happens to a value that the new format cannot hold: a finite value that is too large, an
    /// infinity, or in e2m1 a NaN. With `None`, such a value is an error. Otherwise this sets the
    /// result in fp8, and in f16 and bf16 the result is infinity. e2m1 can only saturate.
    pub overflow: Option<Overflow>,
}

impl Convert {
    /// A conversion to `to` that does not transpose, and that treats overflow as an error.
    pub fn new(to: Format) -> Self {
        Convert {
            to,
            transpose: false,
            overflow: None,
        }
    }

    /// Plans the conversion. Refuses a file that has quantised tensors, since a cast would round
    /// their scales too.
    pub fn plan(&self, input: &Checkpoint) -> Result<Plan> {
        let model = input.model_if_quantised()?;
        let mut plan = input.named(|| {
            ensure!(
                input.folder.is_none(),
                "it is a folder, and `convert` takes one .safetensors file"
            );
            ensure!(
                Format::ALL.contains(&self.to) || self.to == Format::E2m1,
                "{} holds only scales or integers; convert to a float type",
                self.to
            );
            ensure!(
                self.to != Format::E2m1 || self.overflow != Some(Overflow::NonFinite),
                "e2m1 has neither NaN nor infinity, so it can only saturate; use --allow-overflow \
                 in place of --no-saturate"
            );
            refuse_scales(input, &model)?;
            Plan::new(input, &model, |tensor| self.action(tensor).map(Some))
        })?;
        if self.overflow.is_none() {
            plan.overflow_remedy = Some(
                "use a wider type or `wavetile quantize`, or accept the loss with --allow-overflow",
            );
        }
        let changes_codes = |it: &Tensor| ![it.wide_format(), Some(self.to)].contains(&it.format());
        if input
            .tensors()
            .any(|it| changes_codes(it) || Marks::is_mark(it))
        {
            plan.drop_marks();
        }
        plan.notes.unknown_floats(input.tensors());
        plan.notes.tensors(
            "note: the scales of activations are copied, not converted",
            input.tensors().filter(|it| is_activation_scale(&it.name)),
        );
        Ok(plan)
    }

    fn action(&self, tensor: &Tensor) -> Result<Action> {
        let (name, to) = (&tensor.name, self.to);
        let is_data = !is_activation_scale(name);
        let transpose = is_data && self.transpose && tensor.shape.len() >= 2;
        ensure!(
            !(transpose && tensor.is_unknown_float()),
            "{name:?} is {}, which wavetile cannot transpose; save it as F32",
            tensor.dtype
        );
        Ok(match tensor.format() {
            Some(from) if is_data && (transpose || from != to) => {
                if to == Format::E2m1 {
                    let mut shape = tensor.shape.clone();
                    if let (true, [.., rows, columns]) = (transpose, &mut shape[..]) {
                        std::mem::swap(rows, columns);
                    }
                    let remedy = "use a wider type, or `wavetile quantize`, which can --skip it";
                    check_whole_bytes(name, &shape, remedy)?;
                }
                Action::Convert {
                    from,
                    to,
                    transpose,
                    // e5m2 is the only fp8 format with an infinity, and saturation would lose it.
                    overflow: self.overflow.unwrap_or(match to {
                        Format::E5m2 => Overflow::NonFinite,
                        _ => Overflow::Saturate,
                    }),
                }
            }
            _ => Action::Copy,
        })
    }
}

/// Refuses a scale that `input` holds, or that another shard holds for one of its tensors.
fn refuse_scales(input: &Checkpoint, model: &Model) -> Result<()> {
    let all = &model.tensors;
    let mut scales = all.values().filter_map(|tensor| as_scale(tensor, all));
    let here = |name: &String| input.holds(name);
    let Some(scale) = scales.find(|it| here(&it.name) || it.of.as_ref().is_some_and(here)) else {
        return Ok(());
    };
    let name = scale.name;
    let Some(owner) = scale.of.map(|owner| &all[&owner]) else {
        bail!(
            "{name:?} holds scales, and a cast or a transpose would corrupt them; their tensor was \
             not found, so put its shard and the index beside this file and run `wavetile \
             dequantize`, or else the layout is unsupported"
        );
    };
    let remedy = match owner.fp8_format() {
        Some(_) => Scales::of(owner, model).map(|_| {
            "run `wavetile dequantize` first, or `wavetile quantize` to re-encode OCP fp8 as FNUZ"
                .to_owned()
        }),
        None => QuantizedWeight::find(owner, model).map(|weight| match weight {
            Some(_) => "run `wavetile dequantize` first".to_owned(),
            None => format!("scaled {} is an unsupported layout", owner.dtype),
        }),
    };
    let remedy = remedy.unwrap_or_else(|cause| {
        format!("nor can `dequantize` read this unsupported layout: {cause:#}")
    });
    bail!(
        "{name:?} holds the scales of {:?}, and a cast or a transpose would corrupt them; {remedy}",
        owner.name
    )
}
