//! A quantised weight of a checkpoint: the tensors that hold it, and how they are read.

mod layouts;
mod parts;

pub use layouts::is_packed_name;
pub use parts::Parts;
use wavetile::{
    Format,
    quant::{Block, Recipe, Scheme},
};

use crate::{file::Tensor, scales::Scales};

/// Where each part of a quantised weight lies, whichever program wrote it.
#[derive(Clone, Debug)]
pub struct QuantizedWeight {
    /// The name that it has in a model that is not quantised.
    pub name: String,
    /// Its lengths in elements, in the order of the codes.
    pub shape: Vec<usize>,
    /// Whether a model that is not quantised has the last two axes in the other order.
    pub is_transposed: bool,
    pub format: Format,
    pub scales: Scales,
    codes: Tensor,
    /// NVFP4's scale for the whole tensor, and the scheme that says how it is applied.
    tensor_scale: Option<(Tensor, Scheme)>,
    zero_points: Option<Tensor>,
    /// The names of further tensors that belong to it and do not affect its values.
    others: Vec<String>,
}

impl QuantizedWeight {
    /// Codes with the weight's own name and shape, whose values are the codes times the scales.
    pub fn new(codes: &Tensor, format: Format, scales: Scales) -> Self {
        QuantizedWeight {
            name: codes.name.clone(),
            shape: codes.shape.clone(),
            is_transposed: false,
            format,
            scales,
            codes: codes.clone(),
            tensor_scale: None,
            zero_points: None,
            others: Vec::new(),
        }
    }

    /// The names of all its tensors but the codes.
    pub fn companions(&self) -> impl Iterator<Item = &String> {
        let tensor_scale = self.tensor_scale.iter().map(|(tensor, _)| tensor);
        let tensors = [&self.scales.tensor].into_iter();
        let tensors = tensors.chain(tensor_scale).chain(&self.zero_points);
        tensors.map(|tensor| &tensor.name).chain(&self.others)
    }

    /// The block of elements that share a scale. This is `None` if some but not all of the matrices
    /// share their scales.
    pub fn block(&self) -> Option<Block> {
        let Scales {
            tensor, grouping, ..
        } = &self.scales;
        self.fixed_block().or_else(|| grouping.block(&tensor.shape))
    }

    /// A block that the kernels take, each of which has one scale.
    pub fn kernel_block(&self) -> Block {
        (self.fixed_block()).unwrap_or_else(|| self.scales.grouping.kernel_block())
    }

    /// MXFP4 and NVFP4 each have one block.
    fn fixed_block(&self) -> Option<Block> {
        (self.format == Format::E2m1).then_some(match self.tensor_scale {
            Some(_) => Block::NV,
            None => Block::MX,
        })
    }

    /// A file does not say which recipe computed its scales, so the scheme has the default recipe.
    fn scheme(&self, block: Block) -> anyhow::Result<Scheme> {
        Ok(match (&self.tensor_scale, self.format) {
            (Some((_, scheme)), _) => *scheme,
            (None, Format::I4 | Format::I8) => {
                let scheme = Scheme::new(self.format, block, Recipe::INTEGER)?;
                let scheme = scheme.with_scale_format(self.scales.format)?;
                match self.zero_points {
                    Some(_) => scheme.with_zero_points()?,
                    None => scheme,
                }
            }
            (None, format) => Scheme::usual(format, block)?,
        })
    }
}
