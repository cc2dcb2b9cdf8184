//! By default, no command lets a NaN or an infinity change a value into a wrong one.

use safetensors::Dtype::{F8_E4M3, F8_E5M2, F16, F32};

use crate::{
    convert::{Tensor, assert_holds, floats, with_input},
    program::assert_mentions,
};

#[test]
fn quantize_refuses_a_tensor_that_is_not_finite_until_it_is_skipped() {
    for (value, options) in [
        (f32::INFINITY, "e4m3 --scale tensor"),
        (f32::NAN, "e4m3fnuz --scale row --power-of-two"),
        (f32::NEG_INFINITY, "e5m2 --scale mx --recipe mx-floor"),
        (f32::NAN, "e2m1 --scale mx"),
        (f32::INFINITY, "e2m1 --scale nv"),
    ] {
        let mask: Tensor = ("mask", F32, &[1, 4], &floats(&[1., 2., 3., value]));
        let folder = with_input(&[mask]);
        let line = format!("quantize in q --to {options}");
        let refusal = folder.run(&line, 1).err;
        assert_mentions(&refusal, &["\"mask\" has 1 NaN or infinity", "--skip"]);
        assert_eq!(folder.names(), ["in"]);
        folder.run(&format!("{line} --skip mask"), 0);
        assert_holds(&folder.read("q"), &[mask]);
    }
}

#[test]
fn convert_makes_infinity_finite_only_when_overflow_is_allowed() {
    let folder = with_input(&[("mask", F32, &[2], &floats(&[f32::NEG_INFINITY, 1.]))]);
    for to in ["e4m3", "e4m3fnuz --transpose", "e5m2fnuz", "e2m1"] {
        let refusal = folder.run(&format!("convert in out --to {to}"), 1).err;
        assert_mentions(&refusal, &["\"mask\" has 1 infinity", "--allow-overflow"]);
        assert_eq!(folder.names(), ["in"]);
    }
    let notes = folder
        .run("convert in out --to e4m3 --allow-overflow", 0)
        .err;
    assert_mentions(&notes, &["warning: infinity"]);
    assert_holds(
        &folder.read("out"),
        &[("mask", F8_E4M3, &[2], &[0xFE, 0x38])],
    );
}

#[test]
fn convert_keeps_infinity_and_nan_in_a_type_that_has_them() {
    // A conversion writes NaN with every bit set.
    let cases: [(f32, &str, Tensor); 3] = [
        (f32::NEG_INFINITY, "e5m2", ("x", F8_E5M2, &[1], &[0xFC])),
        (f32::NEG_INFINITY, "f16", ("x", F16, &[1], &[0x00, 0xFC])),
        (f32::NAN, "e4m3", ("x", F8_E4M3, &[1], &[0xFF])),
    ];
    for (value, to, expected) in cases {
        let folder = with_input(&[("x", F32, &[1], &floats(&[value]))]);
        let notes = folder.run(&format!("convert in out --to {to}"), 0).err;
        assert!(!notes.contains("warning"), "{notes}");
        assert_holds(&folder.read("out"), &[expected]);
    }
}

#[test]
fn reencoding_refuses_the_infinity_of_e5m2() {
    let scale: Tensor = ("w_scale", F32, &[1], &floats(&[1.]));
    let folder = with_input(&[("w", F8_E5M2, &[1, 2], &[0x3C, 0x7C]), scale]);
    let refusal = folder
        .run("quantize in q --to e5m2fnuz --scale tensor", 1)
        .err;
    assert_mentions(&refusal, &["\"w\"", "would become NaN", "--skip"]);
    assert_eq!(folder.names(), ["in"]);
}
