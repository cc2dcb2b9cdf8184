//! `quantize` turns a model folder into one that transformers and vLLM load, or writes nothing.

use std::fs;

use safetensors::Dtype::{F8_E4M3, F32, U8};
use serde_json::{Value, json};

use crate::{
    convert::{Tensor, assert_holds, checkpoint, floats},
    program::{Folder, assert_mentions},
};

const ROW: &str = "--to e4m3 --scale row";
const ONE: &[u8] = &1_f32.to_le_bytes();
const INDEX: &str = "model.safetensors.index.json";
/// A config as Python writes it, with `Infinity`, which is not valid JSON.
const CONFIG: &str = "{\n  \"model_type\": \"llama\",\n  \"limit\": Infinity\n}\n";

/// Creates the model folder `m`, with a 1 x 1 weight for each of `layers`.
fn model(model_type: &str, layers: &[&str]) -> Folder {
    let names: Vec<_> = layers.iter().map(|it| format!("{it}.weight")).collect();
    let tensors: Vec<Tensor> = names
        .iter()
        .map(|it| (&**it, F32, &[1, 1][..], ONE))
        .collect();
    let folder = Folder::new();
    folder.write("m/model.safetensors", checkpoint(&tensors));
    folder.write(
        "m/config.json",
        json!({"model_type": model_type}).to_string(),
    );
    folder
}

fn llama() -> Folder {
    let layers = [
        "embed_tokens",
        "lm_head",
        "h.0.q_proj",
        "h.0.k_proj",
        "h.0.mlp.gate",
    ];
    model("llama", &layers)
}

fn read_json(folder: &Folder, name: &str) -> Value {
    let text = String::from_utf8(folder.read(name)).unwrap();
    serde_json::from_str(&text.replace("Infinity", "0")).unwrap()
}

/// Runs `quantize` with `options`, and returns the layers that its table lists.
fn quantised(folder: &Folder, options: &str) -> Vec<String> {
    let out = folder
        .run(&format!("quantize m q --force {ROW} {options}"), 0)
        .out;
    let name = |line: &str| line.rsplit(' ').next().unwrap().replace(".weight", "");
    out.lines().skip(1).map(name).collect()
}

#[test]
fn a_sharded_model_gets_scales_an_index_a_config_and_its_other_files_and_comes_back() {
    let values = floats(&[448., -224., 896., 448.]);
    let first: [Tensor; 2] = [
        ("model.embed_tokens.weight", F32, &[2, 2], &values),
        ("model.layers.0.mlp.up_proj.weight", F32, &[2, 2], &values),
    ];
    let second: [Tensor; 1] = [("model.norm.weight", F32, &[4], &values)];
    let folder = Folder::new();
    folder.write("m/a.safetensors", checkpoint(&first));
    folder.write("m/b.safetensors", checkpoint(&second));
    let mut map = json!({first[0].0: "a.safetensors", first[1].0: "a.safetensors", second[0].0: "b.safetensors"});
    folder.write(
        &format!("m/{INDEX}"),
        json!({"weight_map": map}).to_string(),
    );
    folder.write("m/config.json", CONFIG);
    for name in [
        "tokenizer.json",
        "templates/a.jinja",
        "pytorch_model.bin",
        "onnx/a.onnx",
        ".git/HEAD",
    ] {
        folder.write(&format!("m/{name}"), name);
    }

    let notes = folder.run(&format!("quantize m q/ {ROW}"), 0).err;
    assert_mentions(
        &notes,
        &[
            "embeddings: \"model.embed",
            "\"onnx\", \"pytorch_model.bin\"",
        ],
    );
    let scale = "model.layers.0.mlp.up_proj.weight_scale";
    let codes: Tensor = (first[1].0, F8_E4M3, &[2, 2], &[0x7E, 0xF6, 0x7E, 0x76]);
    let scales: Tensor = (scale, F32, &[2, 1], &floats(&[1., 2.]));
    assert_holds(&folder.read("q/a.safetensors"), &[first[0], codes, scales]);
    map[scale] = "a.safetensors".into();
    assert_eq!(
        read_json(&folder, &format!("q/{INDEX}")),
        json!({"metadata": {"total_size": 44}, "weight_map": map})
    );
    let config = &read_json(&folder, "q/config.json")["quantization_config"];
    assert_eq!(
        config["config_groups"]["group_0"]["weights"]["strategy"],
        "channel"
    );
    assert_mentions(
        &config["ignore"].to_string(),
        &["\"lm_head\"", "\"model.embed_tokens\""],
    );
    assert_eq!(folder.read("q/templates/a.jinja"), b"templates/a.jinja");
    assert_eq!(fs::read_dir(folder.path("q")).unwrap().count(), 7);

    folder.write("q/recipe.yaml", "");
    folder.run("dequantize q back --to f32", 0);
    assert_holds(&folder.read("back/a.safetensors"), &first);
    assert_holds(&folder.read("back/b.safetensors"), &second);
    assert_eq!(folder.read("back/config.json"), CONFIG.as_bytes());
    assert!(!folder.path("back/recipe.yaml").exists());
    assert_mentions(
        &folder.run(&format!("quantize q again {ROW}"), 1).err,
        &["quantised already"],
    );
    assert_mentions(
        &folder.run("dequantize m again --to f32", 1).err,
        &["nothing to dequantise"],
    );
}

#[test]
fn the_loader_fixes_the_name_and_the_type_of_the_scales() {
    let (folder, name) = (model("llama", &[]), "h.0.q_proj.weight");
    let weight = floats(&[896.; 128 * 128]);
    folder.write(
        "m/model.safetensors",
        checkpoint(&[(name, F32, &[128, 128], &weight)]),
    );
    let two = floats(&[2.]);
    let cases: [(&str, Tensor, &str); 3] = [
        (
            "tensor",
            ("h.0.q_proj.weight_scale", F32, &[1], &two),
            "float-quantized",
        ),
        (
            "128x128",
            ("h.0.q_proj.weight_scale_inv", F32, &[1, 1], &two),
            "weight_block_size",
        ),
        (
            "mx",
            ("h.0.q_proj.weight_scale", U8, &[128, 4], &[128; 512]),
            "mxfp8-quantized",
        ),
    ];
    for (scale, scales, format) in cases {
        folder.run(
            &format!("quantize m q --force --to e4m3 --scale {scale}"),
            0,
        );
        let codes: Tensor = (name, F8_E4M3, &[128, 128], &[0x7E; 128 * 128]);
        assert_holds(&folder.read("q/model.safetensors"), &[codes, scales]);
        assert_mentions(&read_json(&folder, "q/config.json").to_string(), &[format]);
    }
}

#[test]
fn each_pattern_of_the_fp8_config_ends_where_a_part_of_a_name_does() {
    let (folder, weight) = (model("llama", &[]), floats(&[1.; 128 * 128]));
    let names = ["h.0.moe.gate.weight", "h.1.mlp.gate_proj.weight"];
    let tensors = names.map(|name| -> Tensor { (name, F32, &[128, 128], &weight) });
    folder.write("m/model.safetensors", checkpoint(&tensors));
    folder.run("quantize m q --to e4m3 --scale 128x128", 0);
    let config = read_json(&folder, "q/config.json");
    let entries = config["quantization_config"]["modules_to_not_convert"]
        .as_array()
        .unwrap();
    let patterns = entries
        .iter()
        .filter_map(|it| it.as_str()?.strip_prefix(r"(.*\.)?"));
    let patterns: Vec<_> = patterns.collect();
    assert!(patterns.contains(&r"moe\b"), "{patterns:?}");
    assert!(
        patterns.iter().all(|it| it.ends_with(r"\b")),
        "{patterns:?}"
    );
}

#[test]
fn weights_that_the_model_also_needs_are_copied_and_copies_of_its_own_are_not() {
    let (folder, weight) = (model("llama", &[]), floats(&[1.; 400]));
    folder.write(
        "m/model.safetensors",
        checkpoint(&[("h.0.q_proj.weight", F32, &[20, 20], &weight)]),
    );
    let files = [
        ("spk_dict.pt", 10, true),
        ("adapter_model.safetensors", 100, true),
        ("README.pt.md", 100, true),
        ("optimizer.pt", 100, false),
        ("model.pt", 10, false),
        ("model.onnx.data", 10, false),
    ];
    for (name, bytes, _) in files {
        folder.write(&format!("m/{name}"), vec![0; bytes]);
    }
    folder.run(&format!("quantize m q {ROW}"), 0);
    for (name, _, is_copied) in files {
        assert_eq!(folder.path("q").join(name).exists(), is_copied, "{name}");
    }
}

#[test]
fn a_combination_that_the_loaders_lack_is_refused_with_one_that_they_have() {
    let folder = llama();
    for options in [
        "e4m3 --scale 128x128",
        "e4m3 --scale mx",
        "e4m3 --scale 1x128",
        "e5m2 --scale row",
        "e4m3fnuz --scale row",
    ] {
        assert_mentions(
            &folder.run(&format!("quantize m q --to {options}"), 1).err,
            &[ROW],
        );
    }
    assert_eq!(folder.names(), ["m"]);
}

#[test]
fn only_known_linear_layers_are_taken_unless_the_patterns_say_otherwise() {
    let layers = [
        "h.0.q_proj",
        "h.1.q_proj",
        "h.0.novel",
        "h.0.mlp.gate",
        "vision_tower.0.q_proj",
        "pooler.dense",
        "lm_head",
        "wte",
    ];
    let folder = model("llama", &layers);
    assert_eq!(quantised(&folder, ""), ["h.0.q_proj", "h.1.q_proj"]);
    assert_eq!(quantised(&folder, "--only *.novel.weight"), ["h.0.novel"]);
    assert_eq!(quantised(&folder, "--skip h.0.q_proj"), ["h.1.q_proj"]);
    let ignored = read_json(&folder, "q/config.json")["quantization_config"]["ignore"].to_string();
    assert!(
        ignored.contains("\"h.0.q_proj\"") && !ignored.contains("h.1"),
        "{ignored}"
    );
    for (options, cause) in [
        ("--skip typo", "\"typo\" matches no tensor"),
        ("--only typo", "\"typo\" matches no tensor"),
        ("--skip *", "leave no linear layer"),
        ("--only wte*", "an embedding"),
        ("--only lm_head", "tied"),
        ("--only *gate*", "a router"),
    ] {
        assert_mentions(
            &folder.run(&format!("quantize m r {ROW} {options}"), 1).err,
            &[cause],
        );
    }
}

#[test]
fn layers_whose_scales_a_loader_would_drop_are_refused() {
    let experts = ["h.0.experts.0.w1", "h.0.experts.1.w1"];
    for (model_type, layers, options, cause) in [
        ("gpt2", &["h.0.attn.c_attn"][..], "", "Conv1D"),
        ("gpt2", &["h.0.attn.c_attn"], "--only *", "Conv1D"),
        ("nomic_bert", &["h.0.Wqkv"], "", "loses the scales"),
        ("nomic_bert", &["h.0.Wqkv"], "--only *", "--other-loader"),
        ("novel", &["h.0.novel"], "", "--only"),
        ("mixtral", &experts, "--skip *.1.*", "all of them or none"),
    ] {
        let folder = model(model_type, layers);
        assert_mentions(
            &folder.run(&format!("quantize m q {ROW} {options}"), 1).err,
            &[cause],
        );
    }
    let unrestored = model("nomic_bert", &["h.0.Wqkv"]);
    assert_eq!(
        quantised(&unrestored, "--only * --other-loader"),
        ["h.0.Wqkv"]
    );
    let notes = llama()
        .run(&format!("quantize m q {ROW} --skip *k_proj"), 0)
        .err;
    assert_mentions(&notes, &["warning: vLLM"]);
}

#[test]
fn an_incomplete_or_damaged_folder_is_refused() {
    let index = |shard: &str, name: &str| json!({"weight_map": {name: shard}}).to_string();
    for (name, text, cause) in [
        ("config.json", "{".to_owned(), "config.json: not JSON"),
        (
            "config.json",
            json!({"transformers_weights": "a.safetensors"}).to_string(),
            "`transformers_weights`",
        ),
        (
            INDEX,
            index("b.safetensors", "lm_head.weight"),
            "\"b.safetensors\" is missing",
        ),
        (INDEX, index("a.safetensors", "x"), "lacks it"),
        (
            INDEX,
            index("../m/a.safetensors", "lm_head.weight"),
            "in this folder",
        ),
        (
            "pytorch_model.bin",
            String::new(),
            "neither model.safetensors",
        ),
    ] {
        let folder = llama();
        fs::rename(
            folder.path("m/model.safetensors"),
            folder.path("m/a.safetensors"),
        )
        .unwrap();
        folder.write(&format!("m/{name}"), text);
        assert_mentions(&folder.run(&format!("quantize m q {ROW}"), 1).err, &[cause]);
        assert_eq!(folder.names(), ["m"]);
    }
}

#[test]
fn force_replaces_only_an_empty_folder_or_our_own_and_never_the_input() {
    let folder = llama();
    let run = |paths: &str, status| folder.run(&format!("quantize {paths} {ROW}"), status).err;
    fs::create_dir(folder.path("q")).unwrap();
    assert_mentions(&run("m q", 1), &["--force"]);
    run("m q --force", 0);
    run("m q --force", 0);
    folder.write("q/thesis.txt", "precious");
    assert_mentions(&run("m q --force", 1), &["\"thesis.txt\"", "did not write"]);
    assert_mentions(&run("m q/thesis.txt --force", 1), &["it is a file"]);
    assert_eq!(folder.read("q/thesis.txt"), b"precious");
    for output in ["m", "m/", ".", "q/../m"] {
        assert_mentions(&run(&format!("m {output} --force"), 1), &["the input too"]);
    }
    assert_eq!(folder.names().len(), 2);
}

#[cfg(unix)]
#[test]
fn links_are_read_through_and_never_written_through() {
    use std::os::unix::fs::{PermissionsExt, symlink};

    let folder = llama();
    folder.write("m/tokenizer.json", "{}");
    fs::create_dir(folder.path("cache")).unwrap();
    for name in ["config.json", "model.safetensors", "tokenizer.json"] {
        symlink(
            format!("../m/{name}"),
            folder.path(&format!("cache/{name}")),
        )
        .unwrap();
    }
    folder.run(&format!("quantize cache q {ROW}"), 0);
    assert!(!folder.path("q/tokenizer.json").is_symlink());
    assert_mentions(
        &folder
            .run(&format!("quantize cache m {ROW} --force"), 1)
            .err,
        &["holds it"],
    );

    let shard = folder.path("q/model.safetensors");
    fs::set_permissions(&shard, PermissionsExt::from_mode(0o600)).unwrap();
    folder.run(&format!("quantize m q {ROW} --force"), 0);
    assert_eq!(
        shard.metadata().unwrap().permissions().mode() & 0o777,
        0o600
    );

    symlink("q", folder.path("latest")).unwrap();
    let before = folder.read("q/config.json");
    let notes = folder
        .run("quantize m latest/ --to e4m3 --scale tensor --force", 0)
        .err;
    assert_mentions(&notes, &["symbolic link"]);
    assert_eq!(folder.read("q/config.json"), before);

    folder.write("blob", "precious");
    fs::set_permissions(folder.path("blob"), PermissionsExt::from_mode(0o640)).unwrap();
    symlink("blob", folder.path("link")).unwrap();
    let convert = |out| {
        folder.run(
            &format!("convert m/model.safetensors {out} --to f16 --force"),
            0,
        )
    };
    assert_mentions(
        &convert("link").err,
        &["symbolic link", "\"blob\" is unchanged"],
    );
    assert_eq!(folder.read("blob"), b"precious");
    convert("blob");
    assert_eq!(
        folder.path("blob").metadata().unwrap().permissions().mode() & 0o777,
        0o640
    );
}
