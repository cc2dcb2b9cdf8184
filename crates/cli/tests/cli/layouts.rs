//! Other programs' quantised checkpoints are read correctly, or refused with a remedy that works.

use safetensors::Dtype::{BF16, F8_E4M3, F8_E4M3FNUZ, F8_E8M0, F32, F64, I8, I32, U8};

use crate::{
    convert::{Tensor, assert_holds, checkpoint, floats, with_input},
    program::assert_mentions,
};

const HALF: &[u8] = &0.5_f32.to_le_bytes();
const ONE: &[u8] = &1_f32.to_le_bytes();
/// An e4m3 weight whose only element is 1.
const WEIGHT: Tensor = ("l.weight", F8_E4M3, &[1, 1], &[0x38]);
const REENCODE: &str = "quantize in fnuz --to e4m3fnuz --scale tensor";

#[test]
fn fp8_under_each_known_name_is_refused_by_convert_dequantised_and_reencoded() {
    let cases: [(&str, Tensor, &[u8]); 6] = [
        ("l.weight", ("l.qscale_weight", F32, &[], HALF), ONE),
        ("l.weight", ("l.scale_weight", F32, &[], HALF), ONE),
        ("l.weight", ("l.scale", F8_E8M0, &[1, 1], &[126]), &[127]),
        ("l.weight", ("l.weight_scale", U8, &[1, 1], &[126]), &[127]),
        ("l.weight._data", ("l.weight._scale", F32, &[], HALF), ONE),
        ("l._weight_qdata", ("l._weight_scale", F32, &[], HALF), ONE),
    ];
    for (name, scale, doubled) in cases {
        let folder = with_input(&[(name, F8_E4M3, &[1, 1], &[0x38]), scale]);
        let refusal = folder.run("convert in out --to e4m3", 1).err;
        assert_mentions(&refusal, &[scale.0, "run `wavetile dequantize`"]);
        folder.run("dequantize in out --to f32", 0);
        assert_holds(&folder.read("out"), &[(name, F32, &[1, 1], HALF)]);

        let per = if scale.2.is_empty() { "tensor" } else { "mx" };
        folder.run(&format!("quantize in fnuz --to e4m3fnuz --scale {per}"), 0);
        let codes: Tensor = (name, F8_E4M3FNUZ, &[1, 1], &[0x38]);
        assert_holds(
            &folder.read("fnuz"),
            &[codes, (scale.0, scale.1, scale.2, doubled)],
        );
    }
}

#[test]
fn other_layouts_are_called_unsupported_and_their_scales_are_never_quantised() {
    let cases: [(Tensor, &str); 6] = [
        (("l.weight", U8, &[1, 1], &[7]), "l.weight.absmax"),
        (("l.weight", U8, &[1, 1], &[7]), "l.weight.quant_map"),
        (("l.weight", I8, &[1, 1], &[7]), "l.SCB"),
        (("l.weight", I32, &[1, 1], &[7; 4]), "l.biases"),
        (("l.qweight", I32, &[1, 1], &[7; 4]), "l.scales"),
        (WEIGHT, "l.novel_scale"),
    ];
    for (weight, name) in cases {
        let tensors = [weight, (name, F32, &[1, 1], HALF)];
        let folder = with_input(&tensors);
        for command in ["convert", "dequantize"] {
            let refusal = folder.run(&format!("{command} in out --to bf16"), 1).err;
            assert_mentions(&refusal, &[name, "unsupported"]);
            assert!(!refusal.contains("`wavetile "), "{refusal}");
        }
        if weight != WEIGHT {
            folder.run(REENCODE, 0);
            assert_holds(&folder.read("fnuz"), &tensors);
        }
    }
}

#[test]
fn fp8_with_no_scales_is_sent_to_convert_which_takes_it() {
    let folder = with_input(&[WEIGHT, ("l.layer_scale", F8_E4M3, &[1], &[0x30])]);
    assert_mentions(
        &folder.run("dequantize in out --to f32", 1).err,
        &["`wavetile convert`"],
    );
    folder.run("convert in out --to f32", 0);
    let expected: [Tensor; 2] = [
        ("l.weight", F32, &[1, 1], ONE),
        ("l.layer_scale", F32, &[1], HALF),
    ];
    assert_holds(&folder.read("out"), &expected);
}

#[test]
fn dequantize_drops_the_mark_of_a_scaled_checkpoint() {
    let mark: Tensor = ("scaled_fp8", F8_E4M3, &[2], &[0; 2]);
    let folder = with_input(&[WEIGHT, ("l.scale_weight", F32, &[], HALF), mark]);
    assert_mentions(
        &folder.run("dequantize in out --to f32", 0).err,
        &["dropped", mark.0],
    );
    assert_holds(&folder.read("out"), &[("l.weight", F32, &[1, 1], HALF)]);
}

#[test]
fn a_shard_that_parts_a_weight_from_its_scales_is_named_when_it_is_absent() {
    let scale: Tensor = ("l.scale", F32, &[], HALF);
    for (here, there, index) in [
        (WEIGHT, scale.0, "model.safetensors.index.json"),
        (WEIGHT, scale.0, "model.safetensors.index.fp8.json"),
        (scale, WEIGHT.0, "model.safetensors.index.json"),
    ] {
        let folder = with_input(&[here]);
        let map = format!(
            r#"{{"{}": "in", "{there}": "second", "x": "third"}}"#,
            here.0
        );
        folder.write(index, format!(r#"{{"weight_map": {map}}}"#));
        for line in [
            "convert in out --to bf16",
            "dequantize in out --to bf16",
            REENCODE,
        ] {
            assert_mentions(&folder.run(line, 1).err, &[there, "\"second\"", "missing"]);
        }
        assert_eq!(folder.names().len(), 2);
        // The third shard stays missing. It holds nothing that this shard needs.
        folder.write(
            "second",
            checkpoint(&[if here == WEIGHT { scale } else { WEIGHT }]),
        );
        folder.run(REENCODE, 0);
    }
}

#[test]
fn an_input_scale_outlives_dequantize_and_is_never_taken_for_data() {
    let value = floats(&[0.001, 0.003]);
    for (weight, scale, input) in [
        ("l.weight", "l.weight_scale", "l.input_scale"),
        ("l.weight", "l.qscale_weight", "l.qscale_act"),
        ("e.w13_weight", "e.w13_weight_scale", "e.w13_input_scale"),
    ] {
        let input: Tensor = (input, F32, &[2, 1], &value);
        let folder = with_input(&[
            (weight, F8_E4M3, &[1, 1], &[0x38]),
            (scale, F32, &[], ONE),
            input,
        ]);
        assert_mentions(
            &folder.run("dequantize in wide --to f32", 0).err,
            &[input.0, "kept"],
        );
        let printed = folder.run("convert wide out --to bf16 --transpose", 0);
        assert_mentions(&printed.err, &[input.0, "copied"]);
        assert_holds(
            &folder.read("out"),
            &[(weight, BF16, &[1, 1], &[0x80, 0x3F]), input],
        );

        let line = "quantize wide q --to e4m3fnuz --scale tensor --bound 4";
        for options in [String::new(), format!("--only {weight}")] {
            let refusal = folder.run(&format!("{line} {options}"), 1).err;
            assert_mentions(&refusal, &[input.0, "--skip", "twice"]);
        }
        assert!(!folder.path("q").exists());
        folder.run(&format!("{line} --skip {}", input.0), 0);
        let name = format!("{weight}_scale");
        let codes: Tensor = (weight, F8_E4M3FNUZ, &[1, 1], &[0x50]);
        assert_holds(
            &folder.read("q"),
            &[codes, (&name, F32, &[1], &floats(&[0.25])), input],
        );
    }
}

#[test]
fn reencoding_doubles_every_input_scale_of_fp8_and_keeps_the_float_layers_as_they_are() {
    let half = |name| -> Tensor { (name, F32, &[], HALF) };
    for input in ["l.activation_scale", "l.scale_input", "l.qscale_act"] {
        let kept = [
            half("l.k_scale"),
            half("attention.kv_scale"),
            half("last.input_scale"),
            ("wide", F64, &[1, 1], &[7; 8]),
        ];
        let head: Tensor = ("last.weight", F32, &[1, 1], ONE);
        let folder = with_input(
            &[
                &kept[..],
                &[WEIGHT, half("l.weight_scale"), half(input), head],
            ]
            .concat(),
        );
        let notes = folder.run(REENCODE, 0).err;
        assert_mentions(
            &notes,
            &[
                "not doubled: \"attention.kv_scale\", \"l.k_scale\", \"last.input_scale\"\n",
                "use --only: \"last.weight\"\n",
                "\"wide\" stays F64",
            ],
        );
        let changed: [Tensor; 3] = [
            ("l.weight", F8_E4M3FNUZ, &[1, 1], &[0x38]),
            ("l.weight_scale", F32, &[], ONE),
            (input, F32, &[], ONE),
        ];
        assert_holds(
            &folder.read("fnuz"),
            &[&kept[..], &changed, &[head]].concat(),
        );
    }
}

#[test]
fn a_shard_of_floats_in_an_fp8_model_is_quantised_only_if_only_names_its_matrices() {
    let matrix: Tensor = ("m.weight", F32, &[1, 1], &floats(&[240.]));
    let folder = with_input(&[matrix]);
    let index = r#"{"weight_map": {"m.weight": "in", "l.weight": "second"}}"#;
    folder.write("model.safetensors.index.json", index);
    folder.write(
        "second",
        checkpoint(&[WEIGHT, ("l.weight_scale", F32, &[], ONE)]),
    );
    folder.run(REENCODE, 0);
    assert_holds(&folder.read("fnuz"), &[matrix]);

    // Without the fp8 shard, the config still shows that the model is quantised.
    std::fs::remove_file(folder.path("second")).unwrap();
    folder.write(
        "config.json",
        r#"{"quantization_config": {"quant_method": "fp8"}}"#,
    );
    folder.run(&format!("{REENCODE} --force"), 0);
    assert_holds(&folder.read("fnuz"), &[matrix]);

    folder.run(&format!("{REENCODE} --force --only * --other-loader"), 0);
    let codes: Tensor = (matrix.0, F8_E4M3FNUZ, &[1, 1], &[0x7F]);
    assert_holds(
        &folder.read("fnuz"),
        &[codes, ("m.weight_scale", F32, &[1], ONE)],
    );
}

#[test]
fn a_note_names_each_kind_of_tensor_once_and_counts_the_rest() {
    let names = [
        "embed.weight",
        "h.0.gate.weight",
        "h.1.gate.weight",
        "lm_head.weight",
    ];
    let wide = names.map(|name| -> Tensor { (name, F32, &[1, 1], ONE) });
    let folder = with_input(&[&wide[..], &[WEIGHT, ("l.weight_scale", F32, &[], ONE)]].concat());
    let named = r#""embed.weight", "h.0.gate.weight", "lm_head.weight", and 1 more"#;
    let notes = folder.run(REENCODE, 0).err;
    assert_mentions(&notes, &[named]);
}
