//! One safetensors file: its header, and blocks of its tensors.

mod block;
mod input;
mod output;
mod staged;

pub use block::Block;
pub use input::{Metadata, Shard, Tensor, Tensors, Version};
pub use output::{Entry, Output};
use safetensors::Dtype;
pub use staged::{folder_of, partial};
use wavetile::Format;

/// The safetensors dtype of a format. safetensors has no four-bit integers, so those are stored as
/// bytes.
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
        Format::E2m1 => Dtype::F4,
        Format::I8 => Dtype::I8,
        Format::U8 | Format::I4 | Format::U4 => Dtype::U8,
        Format::I32 => Dtype::I32,
        Format::U32 => Dtype::U32,
        Format::I64 => Dtype::I64,
    }
}
