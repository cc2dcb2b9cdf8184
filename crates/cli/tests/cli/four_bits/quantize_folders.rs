//! `quantize` writes four-bit model folders in the layouts of compressed-tensors.

use safetensors::Dtype::{F8_E4M3, F32, U8};
use serde_json::{Value, json};

use super::{CODES, model, values_times};
use crate::{
    convert::{Tensor, assert_holds, checkpoint, floats},
    program::{Folder, assert_mentions},
};

#[test]
fn fused_layers_share_a_tensor_scale_across_shards_and_a_nan_is_traced_to_its_own_layer() {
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

    // With the shared tensor scale of 0.25, the block scale of the small values is 7 (0x4E).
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
    let refusal = folder.run("quantize m nan --to e2m1 --scale nv", 1).err;
    assert_mentions(&refusal, &[second[0].0, "16 NaNs or infinities"]);
    assert!(!refusal.contains(first[0].0), "{refusal}");
    assert!(!folder.path("nan").exists());
}

#[test]
fn a_folder_in_mxfp4_has_bytes_for_codes_and_scales_and_experts_take_nvfp4_only_for_another_loader()
{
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
    for options in ["", "--only *.w1"] {
        let refusal = folder.run(&format!("{nv} {options}"), 1).err;
        assert_mentions(&refusal, &["belongs to an expert", "--other-loader"]);
    }
    let warning = folder.run(&format!("{nv} --other-loader"), 0).err;
    assert_mentions(
        &warning,
        &["warning: transformers ignores the tensor scales"],
    );
}
