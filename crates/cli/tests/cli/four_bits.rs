//! Four-bit files and folders are written and read rightly, or refused with a reason.

use safetensors::Dtype::{BF16, F4, F6_E2M3, F8_E4M3, F8_E8M0, F32, I8, I32, I64, U8};
use serde_json::{Value, json};

use crate::{
    convert::{Tensor, assert_holds, checkpoint, floats, with_input},
    program::{Folder, assert_mentions},
};

const BACK: &str = "dequantize in out --to f32";
const TWO: &[u8] = &2_f32.to_le_bytes();
/// Every e2m1 code once, and the values that the OCP specification gives them.
const CODES: &[u8] = &[0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE];
const VALUES: [f32; 16] = [
    0., 0.5, 1., 1.5, 2., 3., 4., 6., -0., -0.5, -1., -1.5, -2., -3., -4., -6.,
];

fn values_times(factors: &[f32]) -> Vec<u8> {
    let values = factors.iter().flat_map(|by| VALUES.map(|it| it * by));
    floats(&Vec::from_iter(values))
}

/// The cells of the table's line for the tensor `name`, up to its shape.
fn loss<'a>(table: &'a str, name: &str) -> Vec<&'a str> {
    let line = table.lines().find(|line| line.ends_with(name)).unwrap();
    line.split_whitespace().skip(1).take(4).collect()
}

/// The model folder `in`, with this `quantization_config`.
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

#[test]
fn each_mx_rule_gives_its_scales_and_its_loss_and_a_short_last_block_comes_back() {
    let mut row = [0.; 34];
    (row[0], row[1], row[32], row[33]) = (6.5, 0.25, -7., 1.);
    let folder = with_input(&[("w", F32, &[1, 34], &floats(&row))]);
    // The squares of the values sum to 92.3125, and those of the errors to 1.3125 in each case.
    for (recipe, scales, ends, back, saturated) in [
        ("default", [127, 128], [0x07, 0x1E], [6., -8.], "1"),
        ("mx-floor", [127, 127], [0x07, 0x2F], [6., -6.], "2"),
        ("mx-up", [128, 128], [0x05, 0x1E], [6., -8.], "0"),
    ] {
        let line = format!("quantize in q --to e2m1 --scale mx --force --recipe {recipe}");
        let table = folder.run(&line, 0).out;
        assert_eq!(loss(&table, "w"), ["11.92%", saturated, "0", "1"]);
        let codes = [&ends[..1], &[0; 15], &ends[1..]].concat();
        let scales: Tensor = ("w_scale", F8_E8M0, &[1, 2], &scales);
        assert_holds(&folder.read("q"), &[("w", F4, &[1, 34], &codes), scales]);
        folder.run("dequantize q back --to f32 --force", 0);
        (row[0], row[1], row[32]) = (back[0], 0., back[1]);
        assert_holds(&folder.read("back"), &[("w", F32, &[1, 34], &floats(&row))]);
    }
    let refusal = folder.run("convert q out --to f32", 1).err;
    assert_mentions(&refusal, &["\"w_scale\"", "run `wavetile dequantize`"]);
}

#[test]
fn fp8_takes_the_even_rule_only_when_asked() {
    // 448 is 1.75 x 2^8, where the even rule takes the next exponent.
    let folder = with_input(&[("w", F32, &[1, 1], &floats(&[448.]))]);
    for (option, code, scale) in [("", 0x7E, 127), ("--recipe mx-even", 0x76, 128)] {
        folder.run(
            &format!("quantize in q --to e4m3 --scale mx --force {option}"),
            0,
        );
        let scales: Tensor = ("w_scale", F8_E8M0, &[1, 1], &[scale]);
        assert_holds(
            &folder.read("q"),
            &[("w", F8_E4M3, &[1, 1], &[code]), scales],
        );
    }
}

#[test]
fn the_name_of_a_tensor_scale_says_whether_it_divides_or_multiplies() {
    // The amax is 6 x 448 x 4, so the block scales are 448 and 0.5.
    let values = values_times(&[1792., 2.]);
    let source: Tensor = ("w", F32, &[2, 1, 16], &values);
    let folder = with_input(&[source]);
    let scales: [(&str, Tensor); 2] = [
        ("default", ("w_global_scale", F32, &[1], &floats(&[0.25]))),
        ("modelopt", ("w_scale_2", F32, &[], &floats(&[4.]))),
    ];
    for (recipe, tensor_scale) in scales {
        let line = format!("quantize in q --to e2m1 --scale nv --force --recipe {recipe}");
        assert_eq!(
            loss(&folder.run(&line, 0).out, "w"),
            ["0.00%", "0", "0", "0"]
        );
        let codes: Tensor = ("w", F4, &[2, 1, 16], &CODES.repeat(2));
        let scales: Tensor = ("w_scale", F8_E4M3, &[2, 1, 1], &[0x7E, 0x30]);
        folder.run("dequantize q back --to f32 --force", 0);
        assert_holds(&folder.read("q"), &[codes, scales, tensor_scale]);
        assert_holds(&folder.read("back"), &[source]);
    }
}

#[test]
fn fused_layers_share_a_tensor_scale_across_shards_and_nan_in_one_is_reported_for_all() {
    let (large, small) = (values_times(&[1792.]), values_times(&[28.]));
    let weight = |name, values| -> Tensor { (name, F32, &[1, 16], values) };
    let first = [
        weight("h.0.q_proj.weight", &small),
        weight("h.0.o_proj.weight", &small),
    ];
    let second = [
        weight("h.0.k_proj.weight", &large),
        weight("h.1.k_proj.weight", &small),
    ];
    let folder = Folder::new();
    folder.write("m/a.safetensors", checkpoint(&first));
    folder.write("m/b.safetensors", checkpoint(&second));
    let map = json!({"weight_map": {first[0].0: "a.safetensors", second[0].0: "b.safetensors"}});
    folder.write("m/model.safetensors.index.json", map.to_string());
    folder.write("m/config.json", "{}");
    folder.run("quantize m q --to e2m1 --scale nv", 0);

    // Under the divisor 0.25, the small values have the block scale 7.
    let (shared, own) = (floats(&[0.25]), floats(&[16.]));
    let expected: [Tensor; 6] = [
        ("h.0.q_proj.weight_packed", U8, &[1, 8], CODES),
        ("h.0.q_proj.weight_scale", F8_E4M3, &[1, 1], &[0x4E]),
        ("h.0.q_proj.weight_global_scale", F32, &[1], &shared),
        ("h.0.o_proj.weight_packed", U8, &[1, 8], CODES),
        ("h.0.o_proj.weight_scale", F8_E4M3, &[1, 1], &[0x7E]),
        ("h.0.o_proj.weight_global_scale", F32, &[1], &own),
    ];
    assert_holds(&folder.read("q/a.safetensors"), &expected);
    let expected: [Tensor; 6] = [
        ("h.0.k_proj.weight_packed", U8, &[1, 8], CODES),
        ("h.0.k_proj.weight_scale", F8_E4M3, &[1, 1], &[0x7E]),
        ("h.0.k_proj.weight_global_scale", F32, &[1], &shared),
        ("h.1.k_proj.weight_packed", U8, &[1, 8], CODES),
        ("h.1.k_proj.weight_scale", F8_E4M3, &[1, 1], &[0x7E]),
        ("h.1.k_proj.weight_global_scale", F32, &[1], &own),
    ];
    assert_holds(&folder.read("q/b.safetensors"), &expected);
    let config: Value = serde_json::from_slice(&folder.read("q/config.json")).unwrap();
    let weights = json!({
        "num_bits": 4, "type": "float", "symmetric": true, "dynamic": false,
        "strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn",
    });
    assert_eq!(
        config["quantization_config"]["config_groups"]["group_0"],
        json!({
            "targets": ["Linear"], "format": "nvfp4-pack-quantized",
            "weights": weights, "input_activations": null,
        })
    );
    folder.run("dequantize q back --to f32", 0);
    assert_holds(&folder.read("back/a.safetensors"), &first);
    assert_holds(&folder.read("back/b.safetensors"), &second);

    let nan = values_times(&[f32::NAN]);
    folder.write("m/b.safetensors", checkpoint(&[weight(second[0].0, &nan)]));
    let printed = folder.run("quantize m nan --to e2m1 --scale nv", 0);
    assert_eq!(loss(&printed.out, first[0].0), ["-", "0", "16", "0"]);
    assert_eq!(loss(&printed.out, first[1].0), ["0.00%", "0", "0", "0"]);
    assert_mentions(&printed.err, &["destroyed", first[0].0]);
}

#[test]
fn a_folder_in_mxfp4_has_bytes_for_codes_and_scales_and_experts_take_nvfp4_only_when_named() {
    let values = values_times(&[4., 4.]);
    let folder = model(
        &[("h.0.experts.0.w1.weight", F32, &[1, 32], &values)],
        Value::Null,
    );
    folder.run("quantize in q --to e2m1 --scale mx", 0);
    let expected: [Tensor; 2] = [
        (
            "h.0.experts.0.w1.weight_packed",
            U8,
            &[1, 16],
            &CODES.repeat(2),
        ),
        ("h.0.experts.0.w1.weight_scale", U8, &[1, 1], &[129]),
    ];
    assert_holds(&folder.read("q/model.safetensors"), &expected);
    let config = String::from_utf8(folder.read("q/config.json")).unwrap();
    assert_mentions(&config, &["mxfp4-pack-quantized", "torch.uint8"]);

    let nv = "quantize in nv --to e2m1 --scale nv";
    assert_mentions(&folder.run(nv, 1).err, &["belongs to an expert", "--only"]);
    let warning = folder.run(&format!("{nv} --only *.w1"), 0).err;
    assert_mentions(
        &warning,
        &["warning: transformers ignores the tensor scales"],
    );
}

#[test]
fn what_cannot_be_written_in_four_bits_is_refused_with_the_reason() {
    let weight: Tensor = ("h.0.fc1.weight", F32, &[2, 3], &[0; 24]);
    let (file, folder) = (with_input(&[weight]), model(&[weight], Value::Null));
    let taken = with_input(&[("w", F32, &[1, 2], &[0; 8]), ("w_scale_2", F32, &[], TWO)]);
    for (folder, options, status, reason) in [
        (&file, "--scale mx", 1, "needs an even length; --skip it"),
        (&folder, "--scale nv", 1, "blocks of 1 x 16 divide"),
        (
            &folder,
            "--scale nv --recipe modelopt",
            1,
            "leave out --recipe",
        ),
        (&taken, "--scale nv", 1, "\"w_scale_2\" is already taken"),
        (&file, "--scale row", 2, "nv"),
        (&file, "--scale nv --recipe mx-up", 2, "modelopt"),
        (&file, "--scale nv --power-of-two", 2, "use --scale mx"),
    ] {
        let line = format!("quantize in out --to e2m1 {options}");
        assert_mentions(&folder.run(&line, status).err, &[reason]);
        assert_eq!(folder.names(), ["in"]);
    }
    let refusal = file.run("quantize in out --to e4m3 --scale nv", 2).err;
    assert_mentions(&refusal, &["whose codes are e2m1"]);
    let refusal = file.run("convert in out --to e2m1", 1).err;
    assert_mentions(&refusal, &[weight.0, "even length"]);
    for command in [
        "convert in out",
        "quantize in out --scale row",
        "dequantize in out",
    ] {
        for to in ["i4", "i8"] {
            file.run(&format!("{command} --to {to}"), 2);
        }
    }
}

#[test]
fn convert_rounds_to_e2m1_and_reads_rows_that_end_inside_a_byte() {
    let ties = floats(&[0.25, 0.75, 1.25, -2.5, 3.5, 6.9]);
    let ids: Tensor = ("ids", U8, &[3], &[1, 2, 3]);
    let folder = with_input(&[("x", F32, &[2, 3], &ties), ids]);
    let table = folder.run("convert in out --to e2m1 --transpose", 0).out;
    // The squares of the errors sum to 1.4975, and those of the values to 68.2975.
    assert_eq!(loss(&table, "x"), ["14.81%", "0", "0", "1"]);
    assert_holds(
        &folder.read("out"),
        &[("x", F4, &[3, 2], &[0xC0, 0x62, 0x72]), ids],
    );

    let folder = with_input(&[("x", F4, &[2, 3], &CODES[1..4])]);
    folder.run("convert in out --to f32 --transpose", 0);
    let expected = floats(&[1., 3., 1.5, 4., 2., 6.]);
    assert_holds(&folder.read("out"), &[("x", F32, &[3, 2], &expected)]);
    let refusal = folder.run("dequantize in back --to f32", 1).err;
    assert_mentions(&refusal, &["are missing", "`wavetile convert`"]);
}

#[test]
fn overflow_and_nan_reach_e2m1_only_when_allowed() {
    for (value, refusal, warning) in [
        (7., "1 finite value", "overflowed"),
        (f32::NAN, "1 NaN", "NaN became"),
    ] {
        let folder = with_input(&[("x", F32, &[2], &floats(&[value, 1.]))]);
        let line = "convert in out --to e2m1";
        assert_mentions(&folder.run(line, 1).err, &[refusal, "--allow-overflow"]);
        assert_mentions(
            &folder.run(&format!("{line} --no-saturate"), 1).err,
            &["only saturate"],
        );
        assert_eq!(folder.names(), ["in"]);
        let notes = folder.run(&format!("{line} --allow-overflow"), 0).err;
        assert_mentions(&notes, &[warning]);
        assert!(!notes.contains("infinity"), "{notes}");
    }
}

const MODELOPT: [Tensor; 3] = [
    ("l.weight", U8, &[1, 8], CODES),
    ("l.weight_scale", F8_E4M3, &[1, 1], &[0x44]),
    ("l.weight_scale_2", F32, &[], TWO),
];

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
    // 4 and 6 of either sign, twice each, pass 65504.
    let refusal = folder.run("dequantize in half --to f16", 1).err;
    assert_mentions(&refusal, &["8 finite values"]);
    let refusal = folder
        .run("convert in/model.safetensors c --to f32 --transpose", 1)
        .err;
    assert_mentions(&refusal, &["run `wavetile dequantize`"]);
}

/// Two rows of seven codes, -8 to -2 and 1 to 7, in groups of four.
const INT4: [Tensor; 3] = [
    (
        "l.weight_packed",
        I32,
        &[2, 1],
        &[0x10, 0x32, 0x54, 0x06, 0xA9, 0xCB, 0xED, 0x0F],
    ),
    ("l.weight_shape", I32, &[2], &[2, 0, 0, 0, 7, 0, 0, 0]),
    // 1, 2, 4 and 8.
    (
        "l.weight_scale",
        BF16,
        &[2, 2],
        &[0x80, 0x3F, 0, 0x40, 0x80, 0x40, 0, 0x41],
    ),
];
/// -8 and 0 for the first row, and 1 and 7 for the second.
const ZERO_POINTS: Tensor = (
    "l.weight_zero_point",
    I32,
    &[1, 2],
    &[0x90, 0, 0, 0, 0xF8, 0, 0, 0],
);

fn group_index(groups: [i32; 7]) -> Vec<u8> {
    groups.map(i32::to_le_bytes).concat()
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
fn a_file_whose_parts_are_missing_or_disagree_is_refused() {
    let [codes, scales, multiplier] = MODELOPT;
    let packed: Tensor = ("l.weight_packed", U8, &[1, 8], CODES);
    let blocks: Tensor = ("e_blocks", U8, &[1, 1, 1, 16], &[0; 16]);
    let mark = br#"{"format": "nvfp4"}"#;
    let cases: [(&[Tensor], &str); 19] = [
        (&[codes, scales], "its tensor scale is missing"),
        (&[codes, multiplier], "without \"l.weight_scale\""),
        (&[packed], "without \"l.weight_scale\""),
        (&[blocks], "without \"e_scales\""),
        (
            &[("e_scales", U8, &[1, 1], &[0])],
            "whose codes are missing",
        ),
        (&[scales, multiplier], "whose codes are missing"),
        (
            &[blocks, ("e_scales", U8, &[1, 1, 2], &[0; 2])],
            "needs [1, 1, 1]",
        ),
        (
            &[codes, scales, (multiplier.0, F32, &[2], &[0; 8])],
            "one value for the tensor",
        ),
        (
            &[
                codes,
                scales,
                multiplier,
                ("l.weight_global_scale", F32, &[], TWO),
            ],
            "has both",
        ),
        (
            &[codes, (scales.0, U8, &[1, 1], &[0]), multiplier],
            "\"l.weight_scale_2\" beside",
        ),
        (
            &[codes, (scales.0, F32, &[1, 1], TWO), multiplier],
            "are F32, an unsupported",
        ),
        (
            &[
                codes,
                scales,
                multiplier,
                ("l.weight_zero_point", U8, &[1], &[1]),
            ],
            "zero_point",
        ),
        (
            &[
                codes,
                scales,
                multiplier,
                ("l.pre_quant_scale", F32, &[1], TWO),
            ],
            "pre_quant_scale",
        ),
        (
            &[
                codes,
                scales,
                multiplier,
                ("l.comfy_quant", U8, &[19], mark),
            ],
            "ComfyUI",
        ),
        (
            &[packed, scales, multiplier, ("l.weight", F32, &[], TWO)],
            "hold this weight",
        ),
        (
            &[
                (packed.0, U8, &[1, 24], &[0; 24]),
                (scales.0, U8, &[1, 1], &[0]),
            ],
            "fp6",
        ),
        (
            &[
                ("w", F6_E2M3, &[1, 4], &[0; 3]),
                ("w_scale", F8_E8M0, &[1, 1], &[0]),
            ],
            "fp6",
        ),
        (&[("l.qweight", I32, &[1, 1], &[0; 4])], "GPTQ, AWQ"),
        (&INT4, "state one `num_bits`"),
    ];
    for (tensors, reason) in cases {
        let folder = with_input(tensors);
        assert_mentions(&folder.run(BACK, 1).err, &[reason]);
        assert_eq!(folder.names(), ["in"]);
    }
}

#[test]
fn a_folder_that_would_be_read_wrongly_is_refused() {
    let [codes, lengths, scales] = INT4;
    let order: Tensor = (
        "l.weight_g_idx",
        I32,
        &[7],
        &group_index([0, 1, 0, 0, 1, 0, 1]),
    );
    let longer: Tensor = (lengths.0, I32, &[2], &[2, 0, 0, 0, 9, 0, 0, 0]);
    let (int4, points) = (|| integers(4, true), ZERO_POINTS.0);
    let fp6 = json!({"quant_method": "compressed-tensors", "format": "mxfp6-pack-quantized"});
    let cases: [(&[Tensor], Value, &str); 10] = [
        (&INT4, integers(4, false), "without \"l.weight_zero_point\""),
        (&INT4, integers(3, true), "integers of 3 bits"),
        (
            &INT4,
            json!({"quant_method": "awq"}),
            "\"awq\" is unsupported",
        ),
        (&INT4, fp6, "\"mxfp6-pack-quantized\" is unsupported"),
        (&[codes, scales], int4(), "without \"l.weight_shape\""),
        (
            &[codes, longer, scales],
            int4(),
            "does not fit the lengths [2, 9]",
        ),
        (
            &[codes, lengths, (scales.0, F32, &[3, 1], &[0; 12])],
            int4(),
            "have the shape [3, 1]",
        ),
        (&[codes, lengths, scales, order], int4(), "activation order"),
        (
            &[codes, lengths, scales, (points, I32, &[2, 1], &[0; 8])],
            int4(),
            "need [1, 2]",
        ),
        (
            &[codes, lengths, scales, (points, I8, &[2, 2], &[8; 4])],
            int4(),
            "fit in 4 bits",
        ),
    ];
    for (tensors, config, reason) in cases {
        let folder = model(tensors, config);
        assert_mentions(&folder.run(BACK, 1).err, &[reason]);
        assert_eq!(folder.names(), ["in"]);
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
