//! `quantize` refuses to work on one weights file of a model folder, unless it is for another loader.

use safetensors::Dtype::{F8_E4M3, F32};

use crate::{
    convert::{Tensor, assert_holds, checkpoint, with_input},
    program::{Folder, assert_mentions},
};

const ROW: &str = "--to e4m3 --scale row";
const WEIGHT: Tensor = ("w", F32, &[1, 1], &448_f32.to_le_bytes());
const QUANTISED: [Tensor; 2] = [
    ("w", F8_E4M3, &[1, 1], &[0x7E]),
    ("w_scale", F32, &[1, 1], &1_f32.to_le_bytes()),
];

/// Creates the folder `m` with a config, and with an index that lists the shard `listed`.
fn model(config: &str, file: &str, tensors: &[Tensor]) -> Folder {
    let folder = Folder::new();
    folder.write(
        &format!("m/{config}"),
        r#"{"transformers_weights": "named"}"#,
    );
    folder.write(
        "m/model.safetensors.index.json",
        r#"{"weight_map": {"w": "listed"}}"#,
    );
    folder.write(&format!("m/{file}"), checkpoint(tensors));
    folder
}

#[test]
fn a_file_that_a_loader_would_read_is_quantised_only_for_another_loader() {
    for (config, file) in [
        ("config.json", "model.safetensors"),
        ("config.json", "model-00001-of-00002.safetensors"),
        ("config.json", "listed"),
        ("config.json", "named"),
        ("config.json", "diffusion_pytorch_model.fp16.safetensors"),
        ("adapter_config.json", "adapter_model.safetensors"),
        ("params.json", "consolidated.safetensors"),
    ] {
        let (folder, line) = (
            model(config, file, &[WEIGHT]),
            format!("quantize m/{file} q {ROW}"),
        );
        let refusal = folder.run(&line, 1).err;
        assert_mentions(&refusal, &[config, "the whole folder", "--other-loader"]);
        assert_eq!(folder.names(), ["m"]);
        folder.run(&format!("{line} --other-loader"), 0);
        assert_holds(&folder.read("q"), &QUANTISED);
    }
}

#[test]
fn a_models_file_is_reencoded_only_for_another_loader() {
    let folder = model("config.json", "model.safetensors", &QUANTISED);
    let line = "quantize m/model.safetensors q --to e4m3fnuz --scale row";
    assert_mentions(
        &folder.run(line, 1).err,
        &["the OCP model", "--other-loader"],
    );
    folder.run(&format!("{line} --other-loader"), 0);
}

#[test]
fn a_file_with_no_config_or_with_an_unrelated_name_needs_no_option() {
    for (config, file) in [
        ("notes.json", "model.safetensors"),
        ("config.json", "model-mine.safetensors"),
    ] {
        let folder = model(config, file, &[WEIGHT]);
        folder.run(&format!("quantize m/{file} m/q {ROW}"), 0);
        assert_holds(&folder.read("m/q"), &QUANTISED);
    }
}

#[test]
fn the_output_becomes_a_models_weights_only_for_another_loader() {
    let folder = with_input(&[WEIGHT]);
    folder.write("m/config.json", "{}");
    let line = format!("quantize in m/model.safetensors {ROW} --force");
    assert_mentions(
        &folder.run(&line, 1).err,
        &["config.json", "--other-loader"],
    );
    assert!(!folder.path("m/model.safetensors").exists());
    folder.run(&format!("{line} --other-loader"), 0);
}
