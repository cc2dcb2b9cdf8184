"""Compares four-bit model folders with compressed-tensors, ModelOpt and transformers, on a CPU.

pip install torch transformers accelerate compressed-tensors nvidia-modelopt ml_dtypes
python oracles/four_bit_folders.py [--wavetile COMMAND] [--text FILE] [perplexity] [layouts]

`perplexity` quantises SmolLM2-135M-Instruct to NVFP4 and to MXFP4, with wavetile and with
compressed-tensors. transformers loads both, and their perplexities must be within 2% of each other.

`layouts` has each library quantise a tiny model. What `dequantize` makes of that folder must load
in transformers as a plain model, with the weights that the library's own decoding gives.
"""

import argparse
import importlib
import json
import math
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from check_folder import dequantize, make_tiny, read_folder, refusal, require
from compressed_tensors import quantization
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from huggingface_hub import snapshot_download
from load_folder import load
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GptOssConfig, logging
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

TOLERANCE = 0.02
WINDOW = 512
PRESETS = {"nv": "NVFP4A16", "mx": "MXFP4A16"}
# llm-compressor gives all the layers in one of these sets the same tensor scale.
FUSED = [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")]


def calibrate(model: Any) -> None:
    """Sets each scale from the least and greatest weights, with compressed-tensors' functions."""
    for name, layer in model.named_modules():
        if not hasattr(layer, "quantization_scheme"):
            continue
        tensor_scale = None
        if hasattr(layer, "weight_global_scale"):
            parent, last = name.rsplit(".", 1)
            members = next((it for it in FUSED if last in it), (last,))
            joined = torch.cat([model.get_submodule(f"{parent}.{it}").weight for it in members])
            tensor_scale = generate_gparam(joined.min(), joined.max())
            layer.weight_global_scale.copy_(tensor_scale)
        groups = layer.weight.reshape(*layer.weight_scale.shape, -1)
        arguments = layer.quantization_scheme.weights
        scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments, tensor_scale)
        layer.weight_scale.copy_(scales)
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.copy_(zeros)


def compress(source: Path, output: Path, preset: str) -> dict[str, torch.Tensor]:
    """Has compressed-tensors write a folder. Returns the weights that it decodes from its codes."""
    model = load(source)
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    calibrate(model)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    shutil.rmtree(output, ignore_errors=True)
    model.save_pretrained(output)
    compressor.update_config(output)
    compressor.decompress_model(model)
    return dict(model.state_dict())


def perplexity(folder: Path, windows: torch.Tensor) -> float:
    model = load(folder)
    losses = [float(model(it[None], labels=it[None]).loss) for it in windows]
    return math.exp(sum(losses) / len(losses))


def same_bytes(ours: Path, theirs: Path) -> str:
    """Reports how closely the codes and scales of two folders with the same tensors agree."""
    found, expected = read_folder(ours)[0], read_folder(theirs)[0]
    forms = [{name: (it[name].dtype, it[name].shape) for name in it} for it in (found, expected)]
    require(forms[0] == forms[1], "the names, types or shapes of the tensors")
    shares = []
    for part in ("packed", "scale", "global_scale"):
        if names := [name for name in found if name.endswith(f".weight_{part}")]:
            same = sum(int((found[it].data == expected[it].data).sum()) for it in names)
            shares.append(f"{part} {same / sum(found[it].data.size for it in names):.2%}")
    return ", ".join(shares)


def check_perplexity(scratch: Path, arguments: argparse.Namespace) -> None:
    wanted = ["*.json", "*.txt", "model*.safetensors"]
    source = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=wanted))
    text = " ".join(arguments.text.read_text().split())
    tokens = AutoTokenizer.from_pretrained(source)(text, return_tensors="pt").input_ids[0]
    windows = tokens[: len(tokens) // WINDOW * WINDOW].reshape(-1, WINDOW)[: arguments.windows]
    print(f"original, on {windows.numel()} tokens: {perplexity(source, windows):.3f}", flush=True)
    ours, theirs = scratch / "ours", scratch / "theirs"
    for scale, preset in PRESETS.items():
        options = ["--to", "e2m1", "--scale", scale, "--force"]
        error = refusal(arguments.wavetile, "quantize", source, ours, *options)
        require(not error, error)
        compress(source, theirs, preset)
        found, expected = perplexity(ours, windows), perplexity(theirs, windows)
        print(f"{preset}: {found:.3f}, compressed-tensors {expected:.3f}", end=" ")
        print(f"({found / expected - 1:+.2%}); equal bytes: {same_bytes(ours, theirs)}", flush=True)
        require(abs(found / expected - 1) <= TOLERANCE, f"the perplexity of {preset}")


def save(output: Path, source: Path, tensors: dict[str, torch.Tensor], method: str) -> None:
    """Writes a folder with the config of `source`, and a `quantization_config` for `method`."""
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir()
    save_file(tensors, output / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = {"quant_method": method}
    (output / "config.json").write_text(json.dumps(config))


def modelopt_tensors() -> Any:
    """ModelOpt's quantised tensors. Version 0.49 needs a decorator that PyTorch 2.16 lacks."""
    vars(torch.jit).setdefault("script", lambda function: function)
    return importlib.import_module("modelopt.torch.quantization.qtensor")


def modelopt(source: Path, output: Path) -> dict[str, torch.Tensor]:
    """Writes ModelOpt's NVFP4 under the names that it exports, and returns its decoding."""
    decoded = dict(load(source).state_dict())
    stored = dict(decoded)
    for name in [it for it in stored if it.endswith("_proj.weight")]:
        codes, scales, multiplier = modelopt_tensors().NVFP4QTensor.quantize(stored[name], 16)
        decoded[name] = codes.dequantize(
            scale=scales, double_scale=multiplier, block_sizes={-1: 16}
        )
        stored |= {name: codes._quantized_data, f"{name}_scale": scales}
        stored[f"{name}_scale_2"] = multiplier
        stored[name.replace(".weight", ".input_scale")] = torch.tensor(0.5)
    save(output, source, stored, "modelopt")
    return decoded


def gpt_oss(source: Path, output: Path) -> dict[str, torch.Tensor]:
    """Writes a gpt-oss whose experts are in MXFP4, and returns the decoding of transformers."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "vocab_size": 128}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = GptOssConfig(**sizes, **counts, num_local_experts=4)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(source)
    decoded = load_file(source / "model.safetensors")
    stored = dict(decoded)
    for name in [it for it in stored if it.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        weight = stored.pop(name).transpose(1, 2).contiguous()
        codes, scales = modelopt_tensors().MXFP4QTensor.quantize(weight, 32)
        blocks = codes._quantized_data.reshape(*weight.shape[:2], -1, 16)
        scales = scales.reshape(blocks.shape[:3])
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        decoded[name] = convert_moe_packed_tensors(blocks, scales)
    save(output, source, stored, "mxfp4")
    return decoded


def check_layouts(scratch: Path, arguments: argparse.Namespace) -> None:
    source, theirs, back = make_tiny(scratch / "tiny", 0), scratch / "theirs", scratch / "back"

    def compare(what: str, decoded: dict[str, torch.Tensor]) -> None:
        dequantize(arguments.wavetile, theirs, back)
        model = load(back)
        require(not hasattr(model.config, "quantization_config"), f"the config of {what}")
        for name, weight in model.state_dict().items():
            require(torch.equal(weight, decoded[name]), f"{name} of {what}")
        print(f"{what}: all {model.num_parameters()} weights are equal", flush=True)

    for preset in [*PRESETS.values(), "W4A16", "W4A16_ASYM", "W8A16", "W8A8"]:
        compare(f"compressed-tensors' {preset}", compress(source, theirs, preset))
    compare("ModelOpt's NVFP4", modelopt(source, theirs))
    compare("gpt-oss", gpt_oss(scratch / "gpt-oss", theirs))


def main() -> None:
    checks = {"layouts": check_layouts, "perplexity": check_perplexity}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", help="layouts or perplexity; both by default")
    parser.add_argument("--wavetile", default="wavetile", help="the command to run")
    parser.add_argument("--text", type=Path, default=Path("/usr/share/common-licenses/GPL-3"))
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens each")
    arguments = parser.parse_args()
    if unknown := set(arguments.checks) - checks.keys():
        parser.error(f"there is no check {unknown.pop()}")
    logging.disable_progress_bar()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        for name in arguments.checks or checks:
            checks[name](Path(scratch), arguments)


if __name__ == "__main__":
    main()
