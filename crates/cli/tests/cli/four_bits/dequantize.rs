//! `dequantize` reads other programs' four-bit and integer layouts.

use safetensors::Dtype::{F32, I8, I32, I64, U8};
use serde_json::json;

use super::{
    BACK, CODES, INT4, MODELOPT, TWO, VALUES, ZERO_POINTS, group_index, integers, model,
    values_times,
};
use crate::{
    convert::{Tensor, assert_holds, checkpoint, floats, with_input},
    program::assert_mentions,
};

#[test]
fn modelopts_folder_becomes_a_plain_model_without_its_activation_scales() {
    let inputs = ["l.input_scale", "l.input_global_scale"].map(|it| (it, F32, &[][..], TWO));
    let folder = model(
        &[&MODELOPT[..], &inputs].concat(),
        json!({"quant_method": "modelopt"}),
    );
    folder.run(BACK, 0);
    let expected: Tensor = ("l.weight", F32, &[1, 16], &values_times(&[6.]));
    assert_holds(&folder.read("out/model.safetensors"), &[expected]);
    assert_eq!(folder.read("out/config.json"), b"{\n}\n");
}

#[test]
fn the_experts_of_gpt_oss_come_back_transposed_and_overflow_is_counted() {
    let tensors: [Tensor; 2] = [
        ("e.down_proj_blocks", U8, &[1, 2, 1, 16], &CODES.repeat(4)),
        ("e.down_proj_scales", U8, &[1, 2, 1], &[126, 141]),
    ];
    let folder = model(&tensors, json!({"quant_method": "mxfp4"}));
    let values = (0..32).flat_map(|k| [0.5, 16384.].map(|scale| VALUES[k % 16] * scale));
    let expected: Tensor = (
        "e.down_proj",
        F32,
        &[1, 32, 2],
        &floats(&Vec::from_iter(values)),
    );
    folder.run(BACK, 0);
    assert_holds(&folder.read("out/model.safetensors"), &[expected]);
    // Times 16384, the codes 4, 6, -4 and -6 exceed f16's largest value, 65504. Each occurs twice.
    let refusal = folder.run("dequantize in half --to f16", 1).err;
    assert_mentions(&refusal, &["8 finite values"]);
    let refusal = folder
        .run("convert in/model.safetensors c --to f32 --transpose", 1)
        .err;
    assert_mentions(&refusal, &["run `wavetile dequantize`"]);
}

#[test]
fn packed_int4_is_read_with_and_without_zero_points() {
    let order: Tensor = (
        "l.weight_g_idx",
        I32,
        &[7],
        &group_index([0, 0, 0, 0, 1, 1, 1]),
    );
    for (extra, values) in [
        (
            order,
            [
                [-8., -7., -6., -5., -8., -6., -4.],
                [4., 8., 12., 16., 40., 48., 56.],
            ],
        ),
        (
            ZERO_POINTS,
            [
                [0., 1., 2., 3., -8., -6., -4.],
                [0., 4., 8., 12., -16., -8., 0.],
            ],
        ),
    ] {
        let folder = model(&[&INT4[..], &[extra]].concat(), integers(4, extra == order));
        folder.run(BACK, 0);
        let expected: Tensor = ("l.weight", F32, &[2, 7], &floats(values.as_flattened()));
        assert_holds(&folder.read("out/model.safetensors"), &[expected]);
    }
}

#[test]
fn int8_is_read_plain_and_packed() {
    let scales: Tensor = ("l.weight_scale", F32, &[1, 1], TWO);
    let lengths = [1_i64, 3].map(i64::to_le_bytes).concat();
    let packed: [Tensor; 3] = [
        ("l.weight_packed", I32, &[1, 1], &[0x00, 0x81, 0xFF, 0]),
        ("l.weight_shape", I64, &[2], &lengths),
        scales,
    ];
    for tensors in [
        &[("l.weight", I8, &[1, 3][..], &[0x80, 1, 0x7F][..]), scales],
        &packed[..],
    ] {
        let folder = model(tensors, integers(8, true));
        folder.run(BACK, 0);
        let expected: Tensor = ("l.weight", F32, &[1, 3], &floats(&[-256., 2., 254.]));
        assert_holds(&folder.read("out/model.safetensors"), &[expected]);
    }
}

#[test]
fn a_shard_finds_its_zero_points_in_another_or_names_the_one_that_is_absent() {
    let folder = with_input(&INT4);
    let config = json!({"quantization_config": integers(4, false)});
    folder.write("config.json", config.to_string());
    let map = json!({"weight_map": {INT4[0].0: "in", ZERO_POINTS.0: "second"}});
    folder.write("model.safetensors.index.json", map.to_string());
    assert_mentions(&folder.run(BACK, 1).err, &[ZERO_POINTS.0, "\"second\""]);
    folder.write("second", checkpoint(&[ZERO_POINTS]));
    folder.run(BACK, 0);
    folder.run("dequantize second rest --to f32", 0);
    assert_holds(&folder.read("rest"), &[]);
}
