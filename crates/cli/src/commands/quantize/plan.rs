//! Decides what becomes of each tensor, and refuses what would corrupt a quantised checkpoint.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use glob::Pattern;
use wavetile::{Format, quant::Scheme, target::Fp8Family};

use crate::checkpoint::{
    BLOCK_ELEMENTS, Checkpoint, Entry, Scales, Tensor, as_scale, dtype_of, foreign_scale_names,
    is_activation_scale, is_input_scale, named_as_scales, scale_name,
};

/// Each holds the tensor's format in the input.
#[derive(Clone, Copy)]
pub enum Action {
    Copy,
    Quantize(Format),
    /// OCP codes become FNUZ.
    Reencode(Format),
    /// The scales of a tensor that is re-encoded, here or in another shard.
    Double(Format),
}

pub struct Task<'a> {
    pub tensor: &'a Tensor,
    pub action: Action,
}

impl Task<'_> {
    /// What it writes.
    pub fn entries(&self, scheme: Scheme) -> Vec<Entry> {
        let (Tensor { name, shape, .. }, per) = (self.tensor, scheme.block());
        let codes = Entry {
            dtype: dtype_of(scheme.format()),
            ..self.tensor.into()
        };
        match self.action {
            Action::Copy | Action::Double(_) => vec![self.tensor.into()],
            Action::Reencode(_) => vec![codes],
            Action::Quantize(_) => {
                let (name, dtype) = (scale_name(name, per), dtype_of(scheme.scale_format()));
                vec![
                    codes,
                    Entry {
                        name,
                        dtype,
                        shape: per.scale_lengths(shape),
                    },
                ]
            }
        }
    }
}

struct Planner<'a> {
    /// Of every shard.
    all: &'a BTreeMap<String, Tensor>,
    scheme: Scheme,
    skip: &'a [Pattern],
}

/// One for each tensor of `input`.
pub fn tasks<'a>(
    input: &'a Checkpoint,
    all: &BTreeMap<String, Tensor>,
    scheme: Scheme,
    skip: &[Pattern],
) -> Result<Vec<Task<'a>>> {
    let planner = Planner { all, scheme, skip };
    let task = |tensor| {
        Ok(Task {
            tensor,
            action: planner.action(tensor)?,
        })
    };
    input.tensors.values().map(task).collect()
}

impl Planner<'_> {
    fn skips(&self, tensor: &Tensor) -> bool {
        self.skip
            .iter()
            .any(|pattern| pattern.matches(&tensor.name))
    }

    fn action(&self, tensor: &Tensor) -> Result<Action> {
        let (name, to) = (&tensor.name, self.scheme.format());
        if let Some(scale) = as_scale(tensor, self.all) {
            // Scales follow their tensor, whatever their own names match.
            return match scale.of.map(|owner| &self.all[&owner]) {
                Some(owner) if self.reencodes(owner)? => self.follow(tensor, owner),
                None if to.fp8_family() == Some(Fp8Family::Fnuz) && !self.skips(tensor) => bail!(
                    "{name:?} holds scales, but their tensor is neither in this file nor in a \
                     shard that an index file beside it names, so whether to double them is \
                     unknown; bring that shard, or --skip them"
                ),
                _ => Ok(Action::Copy),
            };
        }
        match tensor.format() {
            Some(from) if self.reencodes(tensor)? => Ok(Action::Reencode(from)),
            Some(from)
                if tensor.shape.len() >= 2 && !self.skips(tensor) && !is_activation_scale(name) =>
            {
                self.check_room_for_scales(tensor)?;
                Ok(Action::Quantize(from))
            }
            _ => Ok(Action::Copy),
        }
    }

    /// What becomes of scales whose `owner` is re-encoded.
    fn follow(&self, scales: &Tensor, owner: &Tensor) -> Result<Action> {
        let (name, own) = (&scales.name, Scales::of(owner, self.all)?);
        if *name == own.tensor.name {
            return Ok(Action::Double(own.format));
        }
        if is_input_scale(name) {
            return Ok(Action::Double(scales.scale_format()?));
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
    fn reencodes(&self, tensor: &Tensor) -> Result<bool> {
        let Some(from) = tensor.fp8_format().filter(|_| !self.skips(tensor)) else {
            return Ok(false);
        };
        let (name, to, per) = (&tensor.name, self.scheme.format(), self.scheme.block());
        // First, since `dequantize` is no remedy for a tensor whose scales cannot be read.
        let scales = Scales::of(tensor, self.all)?;
        ensure!(
            from.fp8_family() == Some(Fp8Family::Ocp) && to == from.sibling(),
            "{name:?} is {from} already, and only e4m3 to e4m3fnuz and e5m2 to e5m2fnuz keep \
             every value; for {to}, run `wavetile dequantize` first"
        );
        ensure!(
            scales.are_per(per, tensor),
            "the scales {:?} have the shape {:?}, not the {:?} of --scale {per}; keep them with \
             --scale {}, or run `wavetile dequantize` first",
            scales.tensor.name,
            scales.tensor.shape,
            per.scale_lengths(&tensor.shape),
            scales.per
        );
        Ok(true)
    }

    fn check_room_for_scales(
        &self,
        Tensor {
            name, shape, bytes, ..
        }: &Tensor,
    ) -> Result<()> {
        if let Some(taken) = named_as_scales(name, self.all).first() {
            bail!(
                "the name {:?} is already taken, and would be read as the scales of {name:?}; \
                 rename it, or --skip {name:?}",
                taken.name
            );
        }
        let lengths = self.scheme.block().scale_lengths(shape);
        let scales = lengths.into_iter().fold(1, usize::saturating_mul);
        ensure!(
            *bytes > 0 || scales <= BLOCK_ELEMENTS,
            "{name:?} is empty, but its shape {shape:?} asks for {scales} scales; --skip it"
        );
        Ok(())
    }
}
