//! The sample tensors and helpers that the tests of four-bit checkpoints share.

mod convert;
mod dequantize;
mod quantize_files;
mod quantize_folders;
mod unreadable;
mod unwritable;

use safetensors::Dtype::{BF16, F8_E4M3, F32, I32, U8};
use serde_json::{Value, json};

use crate::{
    convert::{Tensor, checkpoint, floats},
    program::Folder,
};

const BACK: &str = "dequantize in out --to f32";
const TWO: &[u8] = &2_f32.to_le_bytes();
/// All 16 e2m1 codes in order, packed two to a byte.
const CODES: &[u8] = &[0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE];
/// The values of those codes, from the OCP specification.
const VALUES: [f32; 16] = [
    0., 0.5, 1., 1.5, 2., 3., 4., 6., -0., -0.5, -1., -1.5, -2., -3., -4., -6.,
];

fn values_times(factors: &[f32]) -> Vec<u8> {
    let values = factors.iter().flat_map(|by| VALUES.map(|it| it * by));
    floats(&Vec::from_iter(values))
}

/// The error and the three counts that the printed table gives for the tensor `name`.
fn loss<'a>(table: &'a str, name: &str) -> Vec<&'a str> {
    let line = table.lines().find(|line| line.ends_with(name)).unwrap();
    line.split_whitespace().skip(1).take(4).collect()
}

/// Creates the model folder `in`, with this `quantization_config`.
fn model(tensors: &[Tensor], quantization: Value) -> Folder {
    let folder = Folder::new();
    folder.write("in/model.safetensors", checkpoint(tensors));
    let config = json!({"quantization_config": quantization});
    folder.write("in/config.json", config.to_string());
    folder
}

fn integers(bits: usize, symmetric: bool) -> Value {
    let weights = json!({"type": "int", "num_bits": bits, "symmetric": symmetric, "group_size": 4});
    json!({"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}})
}

const MODELOPT: [Tensor; 3] = [
    ("l.weight", U8, &[1, 8], CODES),
    ("l.weight_scale", F8_E4M3, &[1, 1], &[0x44]),
    ("l.weight_scale_2", F32, &[], TWO),
];

/// An int4 weight with the rows -8 to -2 and 1 to 7. Each group of four columns shares a scale.
const INT4: [Tensor; 3] = [
    (
        "l.weight_packed",
        I32,
        &[2, 1],
        &[0x10, 0x32, 0x54, 0x06, 0xA9, 0xCB, 0xED, 0x0F],
    ),
    ("l.weight_shape", I32, &[2], &[2, 0, 0, 0, 7, 0, 0, 0]),
    // The scales are 1, 2, 4 and 8.
    (
        "l.weight_scale",
        BF16,
        &[2, 2],
        &[0x80, 0x3F, 0, 0x40, 0x80, 0x40, 0, 0x41],
    ),
];
/// Zero points for `INT4`: -8 and 0 for the first row, and 1 and 7 for the second.
const ZERO_POINTS: Tensor = (
    "l.weight_zero_point",
    I32,
    &[1, 2],
    &[0x90, 0, 0, 0, 0xF8, 0, 0, 0],
);

fn group_index(groups: [i32; 7]) -> Vec<u8> {
    groups.map(i32::to_le_bytes).concat()
}
