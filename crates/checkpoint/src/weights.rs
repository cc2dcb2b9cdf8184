//! Loads the tensors of a checkpoint onto a device, each with its scales.

use std::path::Path;

use anyhow::{Context, Result};
use cubecl::client::Client;
use wavetile::{
    Format, TensorView,
    quant::{Block, QuantizedTensor, Recipe, Scheme},
};

use crate::{
    Checkpoint,
    checkpoint::Model,
    file::Tensor,
    run::upload,
    scales::{Scales, any_is_scaled, as_scale},
};

/// The tensors of a safetensors file or a model folder, for use in kernels.
///
/// It reads every layout of fp8 that [`Dequantize`](crate::Dequantize) does.
pub struct Weights {
    checkpoint: Checkpoint,
    model: Model,
    /// Whether the checkpoint has scales at all, or lacks a shard that could hold some.
    has_scales: bool,
    has_scaled_fp8: bool,
}

/// A tensor on a device. A linear layer's weight is N x K, so a GEMM takes its transpose.
#[derive(Clone, Debug)]
pub enum Weight {
    /// A tensor with no scales, in the format of the file. A scalar has the lengths `[1]`.
    Plain(TensorView),
    /// fp8 codes with their scales. A file does not say which recipe computed those, so the scheme
    /// has the default one for its block.
    Quantized(QuantizedTensor),
}

impl Weights {
    /// Reads the headers of a file or a folder.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let checkpoint = Checkpoint::open(path)?;
        let model = checkpoint.model()?;
        let all = &model.tensors;
        Ok(Weights {
            has_scales: !model.is_complete
                || all.values().any(|tensor| as_scale(tensor, all).is_some()),
            has_scaled_fp8: any_is_scaled(all),
            checkpoint,
            model,
        })
    }

    /// The names of its tensors, scales included, in alphabetical order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.model.tensors.keys().map(String::as_str)
    }

    /// Copies the tensor `name` and its scales to the device.
    pub fn load(&self, client: &Client, name: &str) -> Result<Weight> {
        self.checkpoint.named(|| {
            let tensor = (self.model.tensors.get(name))
                .with_context(|| format!("there is no tensor {name:?}"))?;
            let format = tensor.format().with_context(|| {
                format!(
                    "{name:?} is {}, which is none of wavetile's formats",
                    tensor.dtype
                )
            })?;
            let scales = match self.has_scales && format.fp8_family().is_some() {
                true => Scales::if_any(tensor, &self.model, self.has_scaled_fp8)?,
                false => None,
            };
            let lengths = if tensor.shape.is_empty() {
                &[1]
            } else {
                &tensor.shape[..]
            };
            let values = view(client, tensor, format, lengths)?;
            match scales {
                None => Ok(Weight::Plain(values)),
                Some(scales) => self
                    .with_scales(client, name, &values, &scales)
                    .map(Weight::Quantized),
            }
        })
    }

    /// Copies to the device the `scales` of the tensor `name`, whose `codes` are there.
    fn with_scales(
        &self,
        client: &Client,
        name: &str,
        codes: &TensorView,
        scales: &Scales,
    ) -> Result<QuantizedTensor> {
        if let Some(folder) = &self.checkpoint.folder {
            folder.config.check_plain_fp8()?;
        }
        let block = scales.grouping.block(&scales.tensor.shape);
        let block = block.with_context(|| {
            format!("the matrices of {name:?} share scales in a way that no block describes")
        })?;
        let lengths = block.scale_lengths(&Vec::from_iter(codes.descriptor().lengths()));
        let scales = view(client, &scales.tensor, scales.format, &lengths)?;
        stored_tensor(codes, &scales, block)
    }
}

/// The codes and the scales from a file, under the default recipe for their `block`.
pub(crate) fn stored_tensor(
    codes: &TensorView,
    scales: &TensorView,
    block: Block,
) -> Result<QuantizedTensor> {
    let scheme = Scheme::new(codes.format(), block, Recipe::default_for(block))?;
    Ok(QuantizedTensor::new(codes, scales, scheme)?)
}

fn view(client: &Client, tensor: &Tensor, format: Format, lengths: &[usize]) -> Result<TensorView> {
    let handle = upload(client, tensor.read_all()?);
    Ok(TensorView::dense(&handle, format, lengths)?)
}
