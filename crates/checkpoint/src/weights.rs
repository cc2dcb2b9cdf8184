//! Loads the tensors of a checkpoint onto a device, each with its scales.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use cubecl::client::Client;
use wavetile::{Format, TensorView, quant::QuantizedTensor};

use crate::{
    Checkpoint,
    checkpoint::Model,
    file::Tensor,
    quantized::QuantizedWeight,
    run::upload,
    scales::{Scales, any_is_scaled, as_scale, suffix},
};

/// The tensors of a safetensors file or a model folder, for use in kernels.
///
/// It reads every layout that [`Dequantize`](crate::Dequantize) does.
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
    /// Codes with their scales, and with a tensor scale or zero points if they have those. A file
    /// does not say which recipe computed the scales, so the scheme has the default recipe.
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
    ///
    /// A packed weight is also found under the name that it has in the plain model, such as
    /// `L.weight` for `L.weight_packed`. Its lengths count elements, and end in N x K.
    pub fn load(&self, client: &Client, name: &str) -> Result<Weight> {
        self.checkpoint.named(|| {
            let named = |suffix| self.model.tensors.get(&format!("{name}{suffix}"));
            let tensor = (["", suffix::PACKED, suffix::BLOCKS]
                .into_iter()
                .find_map(named))
            .with_context(|| format!("there is no tensor {name:?}"))?;
            let Some(weight) = self.quantized(tensor)? else {
                ensure!(tensor.name == name, "there is no tensor {name:?}");
                return plain(client, tensor).map(Weight::Plain);
            };
            if let Some(folder) = &self.checkpoint.folder {
                folder.config.check_readable()?;
            }
            let block = weight.block().with_context(|| {
                format!("the matrices of {name:?} share scales in a way that no block describes")
            })?;
            weight
                .read_all(block)?
                .upload(client)
                .map(Weight::Quantized)
        })
    }

    /// The weight whose codes `tensor` holds, if it has scales.
    fn quantized(&self, tensor: &Tensor) -> Result<Option<QuantizedWeight>> {
        let (model, name) = (&self.model, &tensor.name);
        let Some(format) = tensor.fp8_format() else {
            let weight = QuantizedWeight::find(tensor, model)?;
            ensure!(
                weight.is_some() || !self.has_scales || tensor.format() != Some(Format::E2m1),
                "the scales of {name:?} are missing, as there is no {:?}",
                format!("{name}{}", suffix::SCALE)
            );
            return Ok(weight);
        };
        // NVFP4's block scales are fp8 themselves.
        if !self.has_scales || as_scale(tensor, &model.tensors).is_some() {
            return Ok(None);
        }
        let scales = Scales::if_any(tensor, model, self.has_scaled_fp8)?;
        Ok(scales.map(|scales| QuantizedWeight::new(tensor, format, scales)))
    }
}

fn plain(client: &Client, tensor: &Tensor) -> Result<TensorView> {
    let Tensor {
        name, dtype, shape, ..
    } = tensor;
    let format = (tensor.format()).with_context(|| {
        format!("{name:?} is {dtype}, which is none of wavetile's float formats")
    })?;
    let lengths = if shape.is_empty() { &[1] } else { &shape[..] };
    let handle = upload(client, tensor.read_all()?);
    Ok(TensorView::dense(&handle, format, lengths)?)
}
