//! `quantize` and `dequantize` write the right bytes, and never corrupt a quantised checkpoint.

use safetensors::Dtype::{BF16, F8_E4M3, F8_E4M3FNUZ, F8_E5M2, F8_E8M0, F16, F32, I8};

use crate::{
    convert::{Tensor, assert_holds, checkpoint, floats, with_input},
    program::assert_mentions,
};

/// Encodes values as bf16 by truncation, so each must be exact in bf16.
fn bf16(values: &[f32]) -> Vec<u8> {
    let top = |value: &f32| ((value.to_bits() >> 16) as u16).to_le_bytes();
    values.iter().flat_map(top).collect()
}

#[test]
fn every_scale_is_written_under_its_name_and_dequantises_back() {
    // The weight is a stack of two 1 x 130 matrices. In each, the first 128 elements have one value
    // and the last 2 have another.
    let spread = |[a, b, c, d]: [f32; 4]| [&[a; 128][..], &[b; 2], &[c; 128], &[d; 2]].concat();
    let weight = bf16(&spread([448., -896., 1792., 224.]));
    let codes = |codes: [u8; 4]| {
        spread(codes.map(f32::from))
            .iter()
            .map(|&it| it as u8)
            .collect::<Vec<_>>()
    };
    let (own, blocks) = ([0x7E, 0xFE, 0x7E, 0x7E], floats(&[1., 2., 4., 0.5]));
    let exponents = [127, 127, 127, 127, 128, 129, 129, 129, 129, 126];
    let cases: [(&str, [u8; 4], Tensor); 5] = [
        (
            "tensor",
            [0x6E, 0xF6, 0x7E, 0x66],
            ("w_scale", F32, &[1], &floats(&[4.])),
        ),
        (
            "row",
            [0x76, 0xFE, 0x7E, 0x66],
            ("w_scale", F32, &[2, 1, 1], &floats(&[2., 4.])),
        ),
        ("1x128", own, ("w_scale", F32, &[2, 1, 2], &blocks)),
        ("128x128", own, ("w_scale_inv", F32, &[2, 1, 2], &blocks)),
        ("mx", own, ("w_scale", F8_E8M0, &[2, 1, 5], &exponents)),
    ];
    let input: [Tensor; 4] = [
        ("w", BF16, &[2, 1, 130], &weight),
        ("bias", F32, &[1], &floats(&[3.])),
        ("lm_head.weight", F32, &[1, 1], &floats(&[5.])),
        ("ids", I8, &[1, 2], &[1, 2]),
    ];
    let folder = with_input(&input);
    let devices = ["emu:gfx942", "emu:gfx1201"].into_iter().cycle();
    for ((scale, expected, scales), device) in cases.into_iter().zip(devices) {
        let options = format!("--force --device {device}");
        let printed = folder.run(
            &format!("quantize in q --to e4m3 --scale {scale} --skip lm_* {options}"),
            0,
        );
        assert_mentions(&printed.out, &["quantised  0.00%  0 ", "[2, 1, 130]  w"]);
        let weight: Tensor = ("w", F8_E4M3, &[2, 1, 130], &codes(expected));
        assert_holds(
            &folder.read("q"),
            &[&[weight, scales], &input[1..]].concat(),
        );
        folder.run(&format!("dequantize q back --to bf16 {options}"), 0);
        assert_holds(&folder.read("back"), &input);
    }
}

#[test]
fn the_error_and_the_saturated_elements_are_printed() {
    let folder = with_input(&[("a", F32, &[1, 2], &floats(&[500., -375.]))]);
    let printed = folder.run(
        "quantize in q --to e4m3 --scale mx --recipe mx-floor --skip typo",
        0,
    );
    let words = |line: &str| {
        line.split_whitespace()
            .take(4)
            .collect::<Vec<_>>()
            .join(" ")
    };
    let rows: Vec<_> = printed.out.lines().skip(1).map(words).collect();
    // The scale is 1, so 500 saturates to 448 and -375 rounds to -384. The input's norm is 625.
    let error = 100.0 * 52_f64.hypot(9.0) / 625.0;
    assert_eq!(rows, [format!("quantised {error:.2}% 1 0")]);
    assert_mentions(&printed.err, &["\"typo\" matches no tensor"]);
}

#[test]
fn a_scale_that_spans_several_jobs_is_found_from_them_all() {
    let columns = (1 << 22) + 3;
    let with_last = |most: &[u8], last: &[u8]| [&most.repeat(columns - 1), last].concat();
    let weight = with_last(&bf16(&[2.]), &bf16(&[-896.]));
    let folder = with_input(&[
        ("w", BF16, &[1, columns], &weight),
        ("none", F32, &[0, 4], &[]),
    ]);
    let codes = with_last(&[0x38], &[0xFE]);
    let least = floats(&[1e-10 / 448.]);
    let shapes: [(&str, &[usize], Tensor); 2] = [
        ("tensor", &[1], ("none_scale", F32, &[1], &least)),
        ("row", &[1, 1], ("none_scale", F32, &[0, 1], &[])),
    ];
    for (scale, shape, unused) in shapes {
        folder.run(
            &format!("quantize in q --to e4m3 --scale {scale} --force --device emu:gfx950"),
            0,
        );
        let expected: [Tensor; 4] = [
            ("w", F8_E4M3, &[1, columns], &codes),
            ("w_scale", F32, shape, &floats(&[2.])),
            ("none", F8_E4M3, &[0, 4], &[]),
            unused,
        ];
        assert_holds(&folder.read("q"), &expected);
    }
}

#[test]
fn ocp_is_reencoded_with_its_scales_and_its_input_scale_doubled_across_shards() {
    let (half, one) = (floats(&[0.5]), floats(&[1.]));
    let folder = with_input(&[
        (
            "a.weight",
            F8_E4M3,
            &[1, 5],
            &[0x7E, 0x80, 0x01, 0xFE, 0x7F],
        ),
        ("b.weight_scale", BF16, &[], &bf16(&[3.])),
        ("kept.weight", F8_E4M3, &[1, 1], &[0x80]),
        ("kept.weight_scale", F32, &[1, 1], &half),
    ]);
    let other: [Tensor; 3] = [
        ("a.weight_scale", F32, &[1], &half),
        ("a.input_scale", F32, &[1, 1], &floats(&[0.25])),
        ("b.weight", F8_E4M3, &[1, 1], &[0x38]),
    ];
    folder.write("other", checkpoint(&other));
    let request = "--to e4m3fnuz --scale tensor --skip kept.weight";
    assert_mentions(
        &folder.run(&format!("quantize in q {request}"), 1).err,
        &["a.weight", "missing"],
    );
    assert_mentions(
        &folder.run(&format!("quantize other q {request}"), 1).err,
        &["whether to double"],
    );

    let index = r#"{"weight_map": {"a.weight": "in", "b.weight": "other"}}"#;
    folder.write("model.safetensors.index.json", index);
    folder.run(&format!("quantize in q {request}"), 0);
    let expected: [Tensor; 4] = [
        (
            "a.weight",
            F8_E4M3FNUZ,
            &[1, 5],
            &[0x7E, 0x00, 0x01, 0xFE, 0x80],
        ),
        ("b.weight_scale", BF16, &[], &bf16(&[6.])),
        ("kept.weight", F8_E4M3, &[1, 1], &[0x80]),
        ("kept.weight_scale", F32, &[1, 1], &half),
    ];
    assert_holds(&folder.read("q"), &expected);
    folder.run(&format!("quantize other r {request}"), 0);
    let expected: [Tensor; 3] = [
        ("a.weight_scale", F32, &[1], &one),
        ("a.input_scale", F32, &[1, 1], &half),
        ("b.weight", F8_E4M3FNUZ, &[1, 1], &[0x38]),
    ];
    assert_holds(&folder.read("r"), &expected);

    folder.run("dequantize other s --to f32", 0);
    assert_holds(
        &folder.read("s"),
        &[other[1], ("b.weight", F32, &[1, 1], &floats(&[3.]))],
    );
}

#[test]
fn what_would_corrupt_a_checkpoint_is_refused_and_nothing_is_written() {
    let one = floats(&[1.]);
    let fp8 = |dtype| -> Tensor { ("w", dtype, &[1, 2], &[0x38; 2]) };
    let scale: Tensor = ("w_scale", F32, &[1], &one);
    let (fnuz, back) = (
        "quantize in q --to e4m3fnuz --scale tensor",
        "dequantize in q --to bf16",
    );
    let misshapen: Tensor = ("w_scale_inv", F32, &[2, 1], &[0; 8]);
    let cases: [(&[Tensor], &str, &str); 15] = [
        (
            &[
                ("l.weight", F8_E4M3, &[1, 1], &[0x38]),
                ("l.weight_scale", F32, &[1], &one),
                ("l.scale", F32, &[1], &one),
            ],
            fnuz,
            "whether to double",
        ),
        (
            &[fp8(F8_E4M3FNUZ), scale],
            "quantize in q --to e4m3 --scale tensor",
            "dequantize` first",
        ),
        (
            &[fp8(F8_E4M3), scale],
            "quantize in q --to e4m3 --scale tensor",
            "dequantize` first",
        ),
        (&[fp8(F8_E5M2), scale], fnuz, "dequantize` first"),
        (
            &[fp8(F8_E4M3), scale],
            "quantize in q --to e4m3fnuz --scale 128x128",
            "with --scale tensor",
        ),
        (&[fp8(F8_E4M3)], fnuz, "are missing"),
        (&[fp8(F8_E4M3)], back, "are missing"),
        (&[fp8(F8_E4M3), misshapen], fnuz, "the shape [2, 1]"),
        (&[fp8(F8_E4M3), misshapen], back, "the shape [2, 1]"),
        (&[fp8(F8_E4M3), scale, misshapen], back, "both"),
        (&[fp8(F8_E4M3), ("w_scale", I8, &[1], &[1])], back, "are I8"),
        (
            &[fp8(F8_E4M3), ("w_scale", F8_E8M0, &[1], &[0xFE])],
            fnuz,
            "too large to double",
        ),
        (
            &[fp8(F8_E4M3), ("w_scale", F16, &[1], &[0, 0x78])],
            fnuz,
            "too large to double",
        ),
        (&[("w", F32, &[1, 1], &one), scale], fnuz, "already taken"),
        (
            &[("w", F32, &[1 << 40, 0], &[])],
            "quantize in q --to e4m3 --scale row",
            "is empty",
        ),
    ];
    for (tensors, line, phrase) in cases {
        let folder = with_input(tensors);
        assert_mentions(&folder.run(line, 1).err, &[phrase]);
        assert_eq!(folder.names(), ["in"], "{line}");
    }
}

#[test]
fn an_option_that_the_command_cannot_take_is_bad_usage() {
    let folder = with_input(&[]);
    for (line, cause) in [
        ("quantize in q --to bf16 --scale row", "not an fp8 type"),
        ("quantize in q --to e4m3 --scale row --recipe foo", "foo"),
        ("quantize in q --to e4m3 --scale row --bound 999", "999"),
        ("dequantize in q --to e4m3", "is an fp8 type"),
    ] {
        assert_mentions(&folder.run(line, 2).err, &[cause]);
    }
}

#[test]
fn a_file_keeps_its_sensitive_tensors_unless_only_names_them() {
    let left: [(&str, &[usize]); 12] = [
        ("model.embed_tokens.weight", &[2, 2]),
        ("wte.weight", &[2, 2]),
        ("shared.weight", &[2, 2]),
        ("pos_embed", &[1, 2, 40]),
        ("lm_head.weight", &[2, 2]),
        ("classifier.1.weight", &[2, 2]),
        ("h.0.mlp.gate.weight", &[2, 2]),
        ("h.0.router.layer.weight", &[2, 2]),
        ("h.0.q_norm.weight", &[2, 2]),
        ("h.0.experts.down_proj_bias", &[2, 2]),
        ("down.0.weight", &[2, 2, 3, 3]),
        ("h.0.conv1d.weight", &[2, 1, 40]),
    ];
    let taken: [(&str, &[usize]); 6] = [
        ("anything", &[2, 2]),
        ("h.0.attn.c_attn.weight", &[2, 2]),
        ("h.0.experts.gate_up_proj", &[2, 2, 4]),
        ("h.0.mlp.gate_proj.weight", &[2, 2]),
        ("h.0.norm1.linear.weight", &[2, 2]),
        ("h.0.shared_expert.up_proj.weight", &[2, 2]),
    ];
    let zeros = [0; 320];
    let tensors = left.iter().chain(&taken).map(|&(name, shape)| -> Tensor {
        (
            name,
            F32,
            shape,
            &zeros[..4 * shape.iter().product::<usize>()],
        )
    });
    let folder = with_input(&tensors.collect::<Vec<_>>());
    let run = |options: &str| {
        let printed = folder.run(
            &format!("quantize in q --force --to e4m3 --scale row {options}"),
            0,
        );
        let name = |line: &str| line.rsplit(' ').next().unwrap().to_owned();
        (
            printed.out.lines().skip(1).map(name).collect::<Vec<_>>(),
            printed.err,
        )
    };
    let (names, notes) = run("");
    assert_eq!(names, taken.map(|it| it.0));
    assert_mentions(&notes, &left.map(|it| it.0));
    assert_eq!(
        run("--only wte* --only down* --skip down*").0,
        ["wte.weight"]
    );
    assert_eq!(run("--only *").0.len(), left.len() + taken.len());
}

#[test]
fn reencoding_takes_an_fp8_tensor_whatever_its_name() {
    let codes: Tensor = ("lm_head.weight", F8_E4M3, &[1, 1], &[0x38]);
    let folder = with_input(&[codes, ("lm_head.weight_scale", F32, &[1], &floats(&[1.]))]);
    let printed = folder.run("quantize in q --to e4m3fnuz --scale tensor", 0);
    assert_mentions(&printed.out, &["re-encoded", "doubled"]);
}

#[test]
fn a_files_matrices_are_told_from_its_other_tensors_in_any_frameworks_names() {
    let taken = "w normal_proj.weight norm1.linear.weight time_embed.0.weight dense/kernel h.0.output.weight";
    let left = "lm_heads.0.weight language_model.output.weight emb.0.weight codebook.weight \
                blk.0.ffn_gate_inp.weight h.0.gate.kernel h.0.norm.gamma h.0.ln1.weight \
                embed.W_E unembed.W_U dense/bias";
    let one = floats(&[1.; 40]);
    let names = taken.split(' ').chain(left.split(' '));
    let mut tensors: Vec<Tensor> = names.map(|name| (name, F32, &[40, 1][..], &*one)).collect();
    tensors.push(("stem.kernel", F32, &[1, 1, 1, 40], &one));
    let out = with_input(&tensors)
        .run("quantize in out --to e4m3 --scale row", 0)
        .out;
    let found = out
        .lines()
        .skip(1)
        .filter_map(|line| line.rsplit(' ').next());
    let mut expected: Vec<_> = taken.split(' ').collect();
    expected.sort_unstable();
    assert_eq!(found.collect::<Vec<_>>(), expected);
}
