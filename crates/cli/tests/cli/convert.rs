//! `convert` writes the right bytes, or fails and writes nothing.

use std::collections::HashMap;

use safetensors::{Dtype, SafeTensors, tensor::TensorView};

use crate::program::{Folder, assert_mentions};

pub type Tensor<'a> = (&'a str, Dtype, &'a [usize], &'a [u8]);

pub fn checkpoint(tensors: &[Tensor]) -> Vec<u8> {
    let views = tensors.iter().map(|&(name, dtype, shape, bytes)| {
        (name, TensorView::new(dtype, shape.to_vec(), bytes).unwrap())
    });
    let metadata = HashMap::from([("format".to_owned(), "pt".to_owned())]);
    safetensors::serialize(views, Some(metadata)).unwrap()
}

#[track_caller]
pub fn assert_holds(file: &[u8], expected: &[Tensor]) {
    let tensors = SafeTensors::deserialize(file).unwrap();
    assert_eq!(tensors.len(), expected.len());
    for &(name, dtype, shape, bytes) in expected {
        let found = tensors.tensor(name).unwrap();
        assert_eq!((found.dtype(), found.shape()), (dtype, shape), "{name}");
        assert!(
            found.data() == bytes,
            "{name}: {:02X?}",
            &found.data()[..bytes.len().min(32)]
        );
    }
    let (_, header) = SafeTensors::read_metadata(file).unwrap();
    assert_eq!(header.metadata().as_ref().unwrap()["format"], "pt");
}

pub fn floats(values: &[f32]) -> Vec<u8> {
    values
        .iter()
        .flat_map(|value| value.to_le_bytes())
        .collect()
}

pub fn with_input(tensors: &[Tensor]) -> Folder {
    let folder = Folder::new();
    folder.write("in", checkpoint(tensors));
    folder
}

#[test]
fn floats_of_every_rank_are_converted_and_the_rest_passes_unchanged_on_both_wave_sizes() {
    let folder = with_input(&[
        (
            "matrix",
            Dtype::F32,
            &[2, 3],
            &floats(&[1., 2., 3., 4., 5., 6.]),
        ),
        (
            "deep",
            Dtype::F32,
            &[1, 1, 1, 1, 1, 2, 1, 2],
            &floats(&[1., 2., 3., 4.]),
        ),
        (
            "row",
            Dtype::F16,
            &[3],
            &[0x00, 0x3C, 0x00, 0xC0, 0x00, 0x7C],
        ),
        ("logit_scale", Dtype::F32, &[], &floats(&[465.])),
        ("empty", Dtype::BF16, &[0, 5], &[]),
        ("ids", Dtype::I16, &[2, 1], &[1, 2, 3, 4]),
        ("positions", Dtype::I64, &[1, 1], &[1, 2, 3, 4, 5, 6, 7, 8]),
    ]);
    for device in ["emu:gfx942", "emu:gfx1201"] {
        folder.run(
            &format!(
                "convert in out --to E4M3 --allow-overflow --transpose --force --device {device}"
            ),
            0,
        );
        let e4m3 = Dtype::F8_E4M3;
        let expected: [Tensor; 7] = [
            (
                "matrix",
                e4m3,
                &[3, 2],
                &[0x38, 0x48, 0x40, 0x4A, 0x44, 0x4C],
            ),
            (
                "deep",
                e4m3,
                &[1, 1, 1, 1, 1, 2, 2, 1],
                &[0x38, 0x40, 0x44, 0x48],
            ),
            ("row", e4m3, &[3], &[0x38, 0xC0, 0x7E]),
            ("logit_scale", e4m3, &[], &[0x7E]),
            ("empty", e4m3, &[5, 0], &[]),
            ("ids", Dtype::I16, &[2, 1], &[1, 2, 3, 4]),
            ("positions", Dtype::I64, &[1, 1], &[1, 2, 3, 4, 5, 6, 7, 8]),
        ];
        assert_holds(&folder.read("out"), &expected);
    }
}

#[test]
fn without_saturation_overflow_gives_nan_and_the_default_device_is_named() {
    let folder = with_input(&[("x", Dtype::F32, &[2], &floats(&[247.9, 248.]))]);
    let printed = folder.run("convert in out --to e4m3fnuz --no-saturate", 0);
    assert_mentions(&printed.err, &["using "]);
    assert_holds(
        &folder.read("out"),
        &[("x", Dtype::F8_E4M3FNUZ, &[2], &[0x7F, 0x80])],
    );
}

#[test]
fn a_matrix_that_is_cut_along_both_axes_is_transposed_whole() {
    let (rows, columns) = (16411, 263);
    let at = |row: usize, column: usize| ((row * 7919 + column * 104729) % 251) as u8;
    let source: Vec<_> = (0..rows * columns)
        .map(|i| at(i / columns, i % columns))
        .collect();
    let expected: Vec<_> = (0..rows * columns)
        .map(|i| at(i % rows, i / rows))
        .collect();
    let folder = with_input(&[("x", Dtype::F8_E5M2, &[rows, columns], &source)]);
    folder.run(
        "convert in out --to e5m2 --transpose --device emu:gfx942",
        0,
    );
    assert_holds(
        &folder.read("out"),
        &[("x", Dtype::F8_E5M2, &[columns, rows], &expected)],
    );
}

#[test]
fn a_damaged_or_foreign_file_is_named_and_nothing_is_written() {
    let sound = checkpoint(&[("x", Dtype::F32, &[2], &[0; 8])]);
    let mut misshapen = sound.clone();
    misshapen[sound.windows(3).position(|text| text == b"[2]").unwrap() + 1] = b'3';
    for (file, cause) in [
        (&sound[..sound.len() - 1], "truncated"),
        (&sound[..20], "truncated"),
        (&[&sound[..], &[0]].concat(), "1 bytes follow"),
        (&misshapen, "damaged header"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (b"", "not a safetensors file"),
        (b"PK\x03\x04 a PyTorch archive", "not a safetensors file"),
    ] {
        let folder = Folder::new();
        folder.write("in", file);
        assert_mentions(
            &folder.run("convert in out --to f16", 1).err,
            &["in: ", cause],
        );
        assert_eq!(folder.names(), ["in"]);
    }
}

#[test]
fn an_existing_file_needs_force_and_the_input_is_never_replaced() {
    let folder = with_input(&[("x", Dtype::F32, &[1], &floats(&[1.]))]);
    let input = folder.read("in");
    folder.write("out", "precious");
    assert_mentions(&folder.run("convert in out --to f16", 1).err, &["--force"]);
    assert_mentions(
        &folder.run("convert in ./in --to f16 --force", 1).err,
        &["the input too"],
    );
    assert_mentions(
        &folder.run("convert in . --to f16 --force", 1).err,
        &["folder"],
    );
    for new in ["new/", "new/."] {
        assert_mentions(
            &folder.run(&format!("convert in {new} --to f16"), 1).err,
            &["name a file"],
        );
    }
    assert_mentions(
        &folder.run("convert in no/out --to f16", 1).err,
        &["no/out"],
    );
    assert_eq!(
        (folder.read("in"), folder.read("out")),
        (input, b"precious".to_vec())
    );
}

#[test]
fn an_absent_device_is_not_swapped_for_another() {
    let folder = with_input(&[("x", Dtype::F32, &[1], &floats(&[1.]))]);
    assert_mentions(
        &folder.run("convert in out --to f16 --device hip:99", 1).err,
        &["hip"],
    );
    folder.run("convert in out --to f16 --device emu:gfx1", 2);
    folder.run("convert in out --to fp8", 2);
    folder.run("convert in out --to i32", 2);
    assert_eq!(folder.names(), ["in"]);
}

#[test]
fn the_scales_of_a_quantised_tensor_are_refused_and_their_namesakes_are_not() {
    for scale in [
        "l.weight_scale",
        "l.weight_scale_inv",
        "l.input_scale",
        "l.scale",
    ] {
        let scale: Tensor = (scale, Dtype::F32, &[1], &[0; 4]);
        let folder = with_input(&[("l.weight", Dtype::F8_E4M3, &[1, 2], &[0; 2]), scale]);
        let refusal = folder.run("convert in out --to bf16", 1).err;
        assert_mentions(&refusal, &[scale.0, "\"l.weight\"", "dequantize"]);
        assert_eq!(folder.names(), ["in"]);

        let folder = with_input(&[("l.weight", Dtype::BF16, &[1, 2], &[0; 4]), scale]);
        folder.run("convert in out --to bf16 --device emu:gfx942", 0);
    }
}

#[test]
fn a_scale_in_another_shard_is_found_through_the_index() {
    let folder = Folder::new();
    folder.write("a", checkpoint(&[("w", Dtype::F8_E4M3, &[1, 2], &[0; 2])]));
    folder.write("b", checkpoint(&[("w_scale", Dtype::F32, &[1], &[0; 4])]));
    let index = r#"{"weight_map": {"w": "a", "w_scale": "b"}}"#;
    folder.write("model.safetensors.index.json", index);
    for shard in ["a", "b"] {
        let refusal = folder.run(&format!("convert {shard} out --to bf16"), 1).err;
        assert_mentions(&refusal, &["\"w_scale\""]);
    }
}

#[test]
fn a_float_type_that_wavetile_lacks_is_never_passed_over_in_silence() {
    let tensors: [Tensor; 1] = [("wide", Dtype::F64, &[1, 2], &[7; 16])];
    let folder = with_input(&tensors);
    assert_mentions(
        &folder.run("convert in out --to f16 --transpose", 1).err,
        &["wide", "F64"],
    );
    assert_mentions(
        &folder.run("convert in out --to f16", 0).err,
        &["wide", "stays F64"],
    );
    assert_holds(&folder.read("out"), &tensors);
}

#[test]
fn a_finite_value_that_overflows_is_refused_with_its_tensor_and_the_count() {
    // 464 is a tie that rounds down to 448, and 65519 still rounds to f16's largest value.
    let values = floats(&[464., 2889., -65519., 1e5, f32::INFINITY, 1.]);
    let folder = with_input(&[("running_var", Dtype::F32, &[2, 3], &values)]);
    for (options, count) in [
        ("e4m3", "3 finite values"),
        ("f16 --transpose", "1 finite value"),
    ] {
        let line = format!("convert in out --to {options}");
        let refusal = folder.run(&line, 1).err;
        assert_mentions(&refusal, &["\"running_var\"", count, "--allow-overflow"]);
        assert_eq!(folder.names(), ["in"]);
    }
    for option in ["--allow-overflow", "--no-saturate"] {
        folder.run(&format!("convert in out --to f16 --force {option}"), 0);
    }
}

#[test]
fn the_error_and_the_values_that_became_zero_are_printed() {
    // 17 becomes 16, and 1e-4 becomes 0. The norm of 17 and 144 is 145.
    let values = floats(&[17., 144., 1e-4, 0., -1e-4, f32::NAN]);
    let folder = with_input(&[("x", Dtype::F32, &[2, 3], &values)]);
    for option in ["", "--transpose"] {
        let out = folder
            .run(&format!("convert in out --to e4m3 --force {option}"), 0)
            .out;
        let words: Vec<_> = out.lines().nth(1).unwrap().split_whitespace().collect();
        assert_eq!(words[..5], ["converted", "0.69%", "0", "1", "2"], "{out}");
    }
}
