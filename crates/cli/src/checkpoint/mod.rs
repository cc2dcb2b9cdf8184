//! Streams safetensors files through a device, in memory that does not grow with them.
//!
//! A command opens a [`Checkpoint`], lists what it will write and creates the [`Output`], cuts
//! each tensor into [`Block`]s, hands those to [`stream`], and commits the output.

mod block;
mod input;
mod notes;
mod output;
mod scaled;
mod scales;
mod staged;
mod streaming;

use std::path::PathBuf;

pub use block::Block;
pub use input::{Checkpoint, Tensor};
pub use notes::{note_tensors, note_unknown_floats};
pub use output::{Entry, Output};
use safetensors::Dtype;
pub use scaled::{Scales, named_as_scales, own_scales, scale_name};
pub use scales::{
    as_scale, first_scale, foreign_scale_names, is_activation_scale, is_input_scale, split_name,
};
pub use streaming::{BLOCK_ELEMENTS, stream, upload};
use wavetile::Format;

/// The arguments that every command on a checkpoint takes.
#[derive(clap::Args)]
pub struct Files {
    /// The safetensors file to read
    #[arg(value_name = "IN")]
    pub input: PathBuf,
    /// The safetensors file to write; it appears whole or not at all
    #[arg(value_name = "OUT")]
    pub output: PathBuf,
    /// Replace OUT if it exists
    #[arg(long)]
    pub force: bool,
}

/// What safetensors calls a format.
pub fn dtype_of(format: Format) -> Dtype {
    match format {
        Format::F32 => Dtype::F32,
        Format::F16 => Dtype::F16,
        Format::Bf16 => Dtype::BF16,
        Format::E4m3 => Dtype::F8_E4M3,
        Format::E5m2 => Dtype::F8_E5M2,
        Format::E4m3Fnuz => Dtype::F8_E4M3FNUZ,
        Format::E5m2Fnuz => Dtype::F8_E5M2FNUZ,
        Format::E8m0 => Dtype::F8_E8M0,
    }
}
