//! Pairs an fp8 tensor with its scales, and a block of it with theirs.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use safetensors::Dtype;
use wavetile::{Format, quant};

use super::{
    BLOCK_ELEMENTS, Block, Tensor, as_scale, foreign_scale_names, scales::TENSOR_SUFFIXES,
};

/// The scales of an fp8 tensor, and the elements that share each.
#[derive(Clone, Copy)]
pub struct Scales<'a> {
    pub tensor: &'a Tensor,
    pub format: Format,
    pub per: quant::Block,
}

/// The name that the scales of `name` are written under.
pub fn scale_name(name: &str, per: quant::Block) -> String {
    let [inverse, plain] = TENSOR_SUFFIXES;
    let suffix = if per == quant::Block::SQUARE_128 {
        inverse
    } else {
        plain
    };
    format!("{name}{suffix}")
}

/// The tensors of `all` that have a name for the scales of `name`.
pub fn named_as_scales<'a>(name: &str, all: &'a BTreeMap<String, Tensor>) -> Vec<&'a Tensor> {
    let named = |suffix| all.get(&format!("{name}{suffix}"));
    TENSOR_SUFFIXES.into_iter().filter_map(named).collect()
}

/// The tensors of `all` that could be the scales of the fp8 tensor `name`, in any known layout.
pub fn own_scales<'a>(name: &str, all: &'a BTreeMap<String, Tensor>) -> Vec<&'a Tensor> {
    let usual = named_as_scales(name, all);
    if !usual.is_empty() {
        return usual;
    }
    (foreign_scale_names(name).filter_map(|name| all.get(&name)))
        .filter(|scales| scales.fp8_format().is_none())
        .collect()
}

impl Tensor {
    /// Its format, if that is one of the four fp8.
    pub fn fp8_format(&self) -> Option<Format> {
        self.format().filter(|format| format.fp8_family().is_some())
    }

    /// Its format, if scales may have it.
    pub fn scale_format(&self) -> Result<Format> {
        match (self.dtype, self.format()) {
            (Dtype::F8_E8M0, _) => Ok(Format::E8m0),
            (_, Some(format)) if format.fp8_family().is_none() => Ok(format),
            (dtype, _) => bail!(
                "the scales {:?} are {dtype}; save them as F32, F16, BF16 or F8_E8M0",
                self.name
            ),
        }
    }
}

impl<'a> Scales<'a> {
    /// Finds them among `all` the tensors of a checkpoint, and reads the blocks off their shape.
    pub fn of(owner: &Tensor, all: &'a BTreeMap<String, Tensor>) -> Result<Self> {
        let (name, shape) = (&owner.name, &owner.shape);
        let tensor = match own_scales(name, all)[..] {
            [tensor] => tensor,
            [] => bail!(
                "the scales of {name:?} are missing: neither {name}_scale nor {name}_scale_inv is \
                 in this file, or in a shard that an index file beside it names; {}",
                match all.values().find_map(|tensor| as_scale(tensor, all)) {
                    Some(scale) =>
                        format!("a layout with that and {:?} is unsupported", scale.name),
                    None => "fp8 with no scales takes `wavetile convert`".to_owned(),
                }
            ),
            [first, second, ..] => bail!(
                "{name:?} has both {:?} and {:?}; remove the stale one",
                first.name,
                second.name
            ),
        };
        // Programs that predate F8_E8M0 save MX's exponents as bytes.
        let format = match tensor.dtype {
            Dtype::U8 if fits(&tensor.shape, shape, quant::Block::MX) => Format::E8m0,
            _ => tensor.scale_format()?,
        };
        // Where two blocks give one shape, they also group the elements alike.
        match quant::Block::NAMED
            .into_iter()
            .find(|&per| fits(&tensor.shape, shape, per))
        {
            Some(per) => Ok(Scales {
                tensor,
                format,
                per,
            }),
            None => bail!(
                "the scales {:?} have the shape {:?}, but those of {shape:?} have {}",
                tensor.name,
                tensor.shape,
                quant::Block::NAMED
                    .map(|per| format!("{:?} ({per})", per.scale_lengths(shape)))
                    .join(" or ")
            ),
        }
    }

    /// Whether they could be those of each `per` of `owner`.
    pub fn are_per(&self, per: quant::Block, owner: &Tensor) -> bool {
        fits(&self.tensor.shape, &owner.shape, per)
    }
}

/// Other programs leave out a last length of 1.
fn fits(scales: &[usize], shape: &[usize], per: quant::Block) -> bool {
    let expected = per.scale_lengths(shape);
    let may_omit = matches!(per, quant::Block::Tensor | quant::Block::Row);
    expected == scales || (may_omit && expected.split_last() == Some((&1, scales)))
}

impl Block {
    /// Cuts a shape so that each block holds whole groups of `per`, or lies within one.
    pub fn cut_per(shape: &[usize], per: quant::Block) -> Vec<Block> {
        let align = per.lengths().map(|length| length.unwrap_or(1));
        Block::cut(shape, BLOCK_ELEMENTS, align[0], align)
    }

    /// The block of scales that goes with this block of elements.
    pub fn of_scales(&self, per: quant::Block) -> Block {
        let [rows, columns] = per.lengths();
        let matrices = (per != quant::Block::Tensor).then_some(1);
        let mut block = self.clone();
        for (axis, group) in [matrices, rows, columns].into_iter().enumerate() {
            let (group, range) = (group.unwrap_or(self.stack[axis]), &self.ranges[axis]);
            block.stack[axis] = self.stack[axis].div_ceil(group);
            block.ranges[axis] = range.start / group..range.end.div_ceil(group);
        }
        block
    }
}
