//! Names and shapes the tensors that a quantised weight is written as.

use anyhow::{Result, bail, ensure};
use safetensors::Dtype;
use wavetile::{Format, quant::Scheme};

use crate::{
    file::{Entry, Tensor, Tensors, dtype_of},
    scales::{named_as_scales, scale_name, suffix},
};

/// The most bytes of scales that an empty tensor may ask for.
const MOST_IDLE_SCALES: usize = 1 << 24;

/// Beside a four-bit weight, a tensor with one of these suffixes would be read as a part of it.
const FOUR_BIT_PARTS: [&str; 5] = [
    suffix::PACKED,
    suffix::DIVISOR,
    suffix::MULTIPLIER,
    suffix::ZERO_POINT,
    suffix::GROUP_INDEX,
];

#[derive(Debug)]
pub struct Entries {
    pub codes: Entry,
    pub scales: Entry,
    pub tensor_scale: Option<Entry>,
}

impl Entries {
    /// The entries for a weight in a single file. A tensor scale gets the name and the shape that
    /// its recipe's library uses.
    pub fn new(weight: &Tensor, scheme: Scheme) -> Self {
        let (suffix, shape) = match scheme == Scheme::NVFP4_MODELOPT {
            true => (suffix::MULTIPLIER, vec![]),
            false => (suffix::DIVISOR, vec![1]),
        };
        Entries {
            codes: Entry {
                dtype: dtype_of(scheme.format()),
                ..weight.into()
            },
            scales: Entry {
                name: scale_name(&weight.name, scheme.block()),
                dtype: dtype_of(scheme.scale_format()),
                shape: scheme.block().scale_lengths(&weight.shape),
            },
            tensor_scale: scheme.has_tensor_scale().then(|| Entry {
                name: format!("{}{suffix}", weight.name),
                dtype: Dtype::F32,
                shape,
            }),
        }
    }

    pub fn all(&self) -> Vec<Entry> {
        let all = [&self.codes, &self.scales].into_iter();
        all.chain(&self.tensor_scale).cloned().collect()
    }

    /// Refuses a `weight` that could not be written, or read back, among `all` the tensors.
    pub fn check_room(&self, weight: &Tensor, scheme: Scheme, all: &Tensors) -> Result<()> {
        let Tensor { name, shape, .. } = weight;
        let mut taken = named_as_scales(name, all);
        if scheme.format() == Format::E2m1 {
            check_whole_bytes(name, shape, "--skip it")?;
            taken.extend(
                FOUR_BIT_PARTS
                    .iter()
                    .filter_map(|it| all.get(&format!("{name}{it}"))),
            );
        }
        if let Some(taken) = taken.first() {
            bail!(
                "the name {:?} is already taken, and would be read as the scales of {name:?}; \
                 rename it, or --skip {name:?}",
                taken.name
            );
        }
        ensure!(
            weight.bytes > 0 || self.scales.bytes() <= MOST_IDLE_SCALES,
            "{name:?} is empty, but its shape {shape:?} asks for scales of the shape {:?}; \
             --skip it",
            self.scales.shape
        );
        Ok(())
    }
}

/// Refuses a shape for e2m1 whose rows would end inside a byte. PyTorch could not load it.
pub fn check_whole_bytes(name: &str, shape: &[usize], remedy: &str) -> Result<()> {
    ensure!(
        shape.last().is_some_and(|columns| columns % 2 == 0),
        "{name:?} would have the shape {shape:?}, but a file packs e2m1 in pairs along the last \
         axis, so that needs an even length; {remedy}"
    );
    Ok(())
}
