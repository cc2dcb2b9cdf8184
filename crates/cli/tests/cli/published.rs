//! `dequantize` reads the scale layouts of published checkpoints, or refuses them.

use std::collections::HashMap;

use safetensors::{
    Dtype::{F8_E4M3, F8_E8M0, F32, U8},
    SafeTensors,
    tensor::TensorView,
};
use serde_json::json;

use crate::{
    convert::{Tensor, assert_holds, checkpoint, floats, with_input},
    program::{Folder, assert_mentions},
};

const BACK: &str = "dequantize in out --to f32";
const TWO: &[u8] = &2_f32.to_le_bytes();
const SCALED: [Tensor; 2] = [
    ("a.weight", F8_E4M3, &[1, 1], &[0x38]),
    ("a.weight_scale", F32, &[], TWO),
];

/// A checkpoint in which every code has the value 1, and the scales are 1, 2, 3 and so on.
fn ones(shape: &[usize], scales: &[usize]) -> Vec<u8> {
    let counting: Vec<_> = (1..=scales.iter().product())
        .map(|n: usize| n as f32)
        .collect();
    checkpoint(&[
        ("w", F8_E4M3, shape, &vec![0x38; shape.iter().product()]),
        ("w_scale", F32, scales, &floats(&counting)),
    ])
}

/// Asserts that each element of the file `out` equals the row-major number of its block, counted
/// from 1. `block` gives the block's length along each axis.
#[track_caller]
fn assert_blocks(folder: &Folder, shape: &[usize], block: &[usize]) {
    let number = |mut index: usize| {
        let (mut number, mut stride) = (1, 1);
        for (&length, &side) in shape.iter().zip(block).rev() {
            number += index % length / side * stride;
            (index, stride) = (index / length, stride * length.div_ceil(side));
        }
        number as f32
    };
    let expected: Vec<_> = (0..shape.iter().product()).map(number).collect();
    assert_holds(
        &folder.read("out"),
        &[("w", F32, shape, &floats(&expected))],
    );
}

#[test]
fn with_no_config_the_shapes_give_the_block() {
    let cases: [[&[usize]; 3]; 11] = [
        [&[192, 192], &[2, 2], &[128, 128]],
        [&[3, 1024], &[3, 2], &[1, 512]],
        [&[256, 256], &[2, 1, 2, 1], &[128, 128]],
        [&[128, 256], &[1, 1, 2, 1], &[128, 128]],
        [&[5, 5], &[5], &[1, 5]],
        [&[5, 7], &[7], &[5, 1]],
        [&[5, 7], &[1, 7], &[5, 1]],
        [&[3, 5, 7], &[3], &[1, 5, 7]],
        [&[3, 5, 7], &[5, 1], &[3, 1, 7]],
        [&[4, 2, 3, 3], &[4, 1, 1, 1], &[1, 2, 3, 3]],
        [&[4, 6], &[1, 1, 1], &[4, 6]],
    ];
    let devices = ["emu:gfx942", "emu:gfx1201"].into_iter().cycle();
    for ([shape, scales, block], device) in cases.into_iter().zip(devices) {
        let folder = Folder::new();
        folder.write("in", ones(shape, scales));
        folder.run(&format!("{BACK} --device {device}"), 0);
        assert_blocks(&folder, shape, block);
    }
}

#[test]
fn a_shape_that_two_blocks_would_give_is_refused() {
    let cases: [[&[usize]; 2]; 5] = [
        // These two are the transposed scales of 128x128 and of 1x128.
        [&[256, 512], &[4, 2]],
        [&[8, 512], &[4, 8]],
        [&[2, 768], &[2, 2]],
        [&[2, 1000], &[2, 3]],
        [&[4, 5, 4], &[4]],
    ];
    for [shape, scales] in cases {
        let folder = Folder::new();
        folder.write("in", ones(shape, scales));
        assert_mentions(&folder.run(BACK, 1).err, &["weight_block_size"]);
    }
}

#[test]
fn a_config_beside_the_file_gives_the_block() {
    let groups = |weights| json!({"config_groups": {"group_0": {"weights": weights}}});
    // The first tensor is large enough to be split into several jobs.
    let cases: [(_, [&[usize]; 3]); 4] = [
        (
            json!({"weight_block_size": [96, 96]}),
            [&[2200, 2000], &[23, 21], &[96, 96]],
        ),
        (
            json!({"weight_block_size": [96, 96]}),
            [&[192, 192], &[2, 2], &[96, 96]],
        ),
        (
            groups(json!({"block_structure": [3, 5]})),
            [&[2, 7, 11], &[2, 3, 3], &[1, 3, 5]],
        ),
        (
            groups(json!({"group_size": 384})),
            [&[2, 768], &[2, 2], &[1, 384]],
        ),
    ];
    for (config, [shape, scales, block]) in cases {
        let folder = Folder::new();
        folder.write(
            "config.json",
            json!({"quantization_config": config}).to_string(),
        );
        folder.write("in", ones(shape, scales));
        folder.run(BACK, 0);
        assert_blocks(&folder, shape, block);

        // Only the model's own file must agree with the config.
        for (name, status) in [("in", 0), ("model.safetensors", 1)] {
            folder.write(name, ones(&[2, 1024], &[2, 8]));
            folder.run(&format!("dequantize {name} out --to f32 --force"), status);
        }
    }
}

#[test]
fn a_stated_block_is_found_at_any_depth_and_never_passed_over() {
    let with = |config: serde_json::Value| {
        let folder = Folder::new();
        folder.write("m/config.json", config.to_string());
        folder.write("m/model.safetensors", ones(&[192, 192], &[2, 2]));
        folder
    };
    let stating = |block| json!({"quantization_config": {"weight_block_size": block}});
    for config in [
        json!({"llm_config": stating(json!([96, 96]))}),
        json!({"thinker_config": {"text_config": stating(json!([96.0, 96.0]))}}),
        json!({"quantization_config": {"weight": [{"block_size": [96, 96]}]}}),
    ] {
        let folder = with(config);
        folder.run("dequantize m/model.safetensors out --to f32", 0);
        assert_blocks(&folder, &[192, 192], &[96, 96]);
        folder.run("dequantize m back --to f32", 0);
        let config = String::from_utf8(folder.read("back/config.json")).unwrap();
        assert!(!config.contains("quantization"), "{config}");
    }
    for block in [json!(96), json!([96]), json!([96, -1])] {
        let refusal = with(stating(block))
            .run("dequantize m back --to f32", 1)
            .err;
        assert_mentions(&refusal, &["[ROWS, COLUMNS]"]);
    }
}

#[test]
fn a_header_tells_of_swizzled_scales_and_loses_only_what_describes_a_quantisation() {
    let with = |entries: &[(&str, &str)]| {
        let entries = entries.iter().map(|&(key, text)| (key.into(), text.into()));
        let views = SCALED.map(|(name, dtype, shape, bytes)| {
            (name, TensorView::new(dtype, shape.to_vec(), bytes).unwrap())
        });
        let folder = Folder::new();
        folder.write(
            "in",
            safetensors::serialize(views, Some(entries.collect())).unwrap(),
        );
        folder
    };
    let torchao = |swizzled: bool| {
        json!({"_type": "MXTensor", "_data": {"is_swizzled_scales": swizzled}}).to_string()
    };
    let comfyui = r#"{"layers": {"model.diffusion_model.a": {"format": "mxfp8"}}}"#;
    for entry in [
        ("a.weight", &*torchao(true)),
        ("_quantization_metadata", comfyui),
    ] {
        assert_mentions(&with(&[entry]).run(BACK, 1).err, &["swizzle"]);
    }
    let folder = with(&[
        ("a.weight", &torchao(false)),
        ("tensor_names", "[]"),
        ("quant_method", "fp8"),
        ("isQuantized", "true"),
        ("quantile", "0.5"),
    ]);
    folder.run(BACK, 0);
    let (_, header) = SafeTensors::read_metadata(&folder.read("out")).unwrap();
    assert!(header.metadata().as_ref().unwrap().keys().eq(["quantile"]));
}

#[test]
fn unscaled_fp8_is_cast_only_if_its_scales_cannot_be_elsewhere() {
    let plain: [Tensor; 3] = [
        ("b.weight", F8_E4M3, &[1, 1], &[0x40]),
        ("a.bias", F8_E4M3, &[1], &[0x40]),
        ("b.bias", F32, &[1], TWO),
    ];
    let tensors = [&SCALED[..], &plain].concat();
    let folder = with_input(&tensors);
    assert_mentions(&folder.run(BACK, 0).err, &["only cast", "\"b.weight\""]);
    let wide = [SCALED[0], plain[0], plain[1], plain[2]].map(|it| (it.0, F32, it.2, TWO));
    assert_holds(&folder.read("out"), &wide);

    let index = json!({"weight_map": {"a.weight": "in", "x": "absent"}});
    folder.write("model.safetensors.index.json", index.to_string());
    assert_mentions(&folder.run(&format!("{BACK} --force"), 1).err, &["a shard"]);
    folder.write("m-1-of-2", checkpoint(&tensors));
    assert_mentions(
        &folder.run("dequantize m-1-of-2 o --to f32", 1).err,
        &["a shard"],
    );

    for other in [
        "b.alpha",
        "b.input_scale",
        "b.weight.absmax",
        "b.quantizer.scale",
        "b.quantizer.amax",
        "b.scale.weight",
        "b_scale",
    ] {
        let folder = with_input(&[&tensors[..], &[(other, F32, &[], TWO)]].concat());
        assert_mentions(&folder.run(BACK, 1).err, &[other, "unsupported"]);
    }
}

#[test]
fn a_further_factor_is_refused_and_zero_points_of_zero_are_dropped() {
    for name in ["a.weight_scale_2", "a.weight_zero_point"] {
        let folder = with_input(&[SCALED[0], SCALED[1], (name, F32, &[], TWO)]);
        assert_mentions(
            &folder.run(BACK, 1).err,
            &[name, "unsupported", "--scales-only"],
        );
        // `quantize` writes such a file if its input has a tensor of this name beside a float weight.
        folder.run(&format!("{BACK} --scales-only"), 0);
        let expected = [("a.weight", F32, &[1, 1][..], TWO), (name, F32, &[], TWO)];
        assert_holds(&folder.read("out"), &expected);
    }
    let folder = with_input(&[
        SCALED[0],
        SCALED[1],
        ("a.weight_zero_point", F8_E4M3, &[], &[0]),
    ]);
    folder.run(BACK, 0);
    assert_holds(&folder.read("out"), &[("a.weight", F32, &[1, 1], TWO)]);
}

#[test]
fn comfyui_mxfp8_is_refused_and_no_mark_outlives_its_format() {
    let marked = |format: &str, in_header: bool| {
        let mark = json!({"format": format}).to_string();
        let mut views = vec![
            (
                "model.a.weight",
                TensorView::new(F8_E4M3, vec![128, 128], &[0x38; 128 * 128]),
            ),
            (
                "model.a.weight_scale",
                TensorView::new(F8_E8M0, vec![128, 4], &[128; 512]),
            ),
        ];
        let mut metadata = HashMap::from([("format".to_owned(), "pt".to_owned())]);
        if in_header {
            let text = format!(r#"{{"layers": {{"a": {mark}}}}}"#);
            metadata.insert("_quantization_metadata".to_owned(), text);
        } else {
            views.push((
                "model.a.comfy_quant",
                TensorView::new(U8, vec![mark.len()], mark.as_bytes()),
            ));
        }
        let views = views.into_iter().map(|(name, view)| (name, view.unwrap()));
        let folder = Folder::new();
        folder.write("in", safetensors::serialize(views, Some(metadata)).unwrap());
        folder
    };
    for in_header in [false, true] {
        assert_mentions(
            &marked("mxfp8", in_header).run(BACK, 1).err,
            &["\"mxfp8\"", "swizzles"],
        );
        let folder = marked("float8_e4m3fn", in_header);
        let refusal = folder
            .run("quantize in out --to e4m3fnuz --scale mx", 1)
            .err;
        assert_mentions(&refusal, &["the mark would become false"]);
        folder.run(BACK, 0);
        let out = folder.read("out");
        assert_holds(
            &out,
            &[("model.a.weight", F32, &[128, 128], &TWO.repeat(128 * 128))],
        );
        let (_, header) = SafeTensors::read_metadata(&out).unwrap();
        assert_eq!(header.metadata().as_ref().unwrap().len(), 1);
    }
}

#[test]
fn a_product_that_overflows_is_refused_unless_that_is_allowed() {
    let scale = floats(&[1000.]);
    let folder = with_input(&[
        ("w", F8_E4M3, &[1, 2], &[0x7E, 0x38]),
        ("w_scale", F32, &[], &scale),
    ]);
    assert_mentions(
        &folder.run("dequantize in out --to f16", 1).err,
        &["\"w\" has 1 finite value"],
    );
    folder.run("dequantize in out --to f16 --allow-overflow", 0);
}

/// The first release's `quantize` wrote this file, in five runs with `--power-of-two`.
#[test]
fn a_file_of_format_version_1_opens_whole() {
    let folder = Folder::new();
    folder.write("in", include_bytes!("../data/version-1.safetensors"));
    folder.run(BACK, 0);
    let source = |rows: usize, columns: usize| {
        let value = |at: usize| {
            let (row, column) = (at / columns, at % columns);
            [1., -1.][column % 2] * (1 << (row / 2 % 3 + column / 32 % 4)) as f32
        };
        floats(&(0..rows * columns).map(value).collect::<Vec<_>>())
    };
    let (wide, tall) = (source(3, 130), source(130, 2));
    let names = ["tensor", "row", "1x128", "128x128", "mx"]
        .map(|scale| ["embed", "conv"].map(|layer| format!("{scale}.{layer}.weight")));
    let expected = names.each_ref().map(|[embed, conv]| -> [Tensor; 2] {
        [
            (embed, F32, &[3, 130], &wide),
            (conv, F32, &[1, 1, 130, 2], &tall),
        ]
    });
    assert_holds(&folder.read("out"), expected.as_flattened());
}
