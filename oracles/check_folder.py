"""Quantises a model folder in each format, and reads the result by the loaders' rules, in NumPy.

pip install ml_dtypes numpy safetensors
python oracles/check_folder.py [--wavetile COMMAND] [FOLDER]...

With no folder it makes two tiny sharded models, a dense one and a mixture of experts. It needs no
PyTorch; load_folder.py runs the real loader.
"""

import argparse
import json
import re
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from check_checkpoint import Tensor, load
from numpy.typing import NDArray
from safetensors.numpy import save_file

SCALES = ["row", "tensor", "128x128", "mx"]
INDEX = "model.safetensors.index.json"
LARGEST = np.float32(448)


def make_tiny(folder: Path, experts: int) -> Path:
    """A Mixtral, or with no experts a Llama, that has random weights in three shards."""
    hidden, inner, words = 256, 384, 512
    shapes = {f"{name}.weight": [words, hidden] for name in ("model.embed_tokens", "lm_head")}
    shapes["model.norm.weight"] = [hidden]
    block = {f"self_attn.{it}_proj": [hidden, hidden] for it in "qkvo"}
    block |= {"input_layernorm": [hidden], "post_attention_layernorm": [hidden]}
    widening, narrowing = [inner, hidden], [hidden, inner]
    if experts:
        block["block_sparse_moe.gate"] = [experts, hidden]
    else:
        block |= {"mlp.gate_proj": widening, "mlp.up_proj": widening, "mlp.down_proj": narrowing}
    for expert in range(experts):
        layers = {"w1": widening, "w3": widening, "w2": narrowing}
        block |= {f"block_sparse_moe.experts.{expert}.{it}": layers[it] for it in layers}
    shapes |= {f"model.layers.{n}.{it}.weight": block[it] for n in range(2) for it in block}

    random = np.random.default_rng(0)
    weights = {}
    for name, shape in shapes.items():
        # Each tensor has its own magnitude, so a scale applied to the wrong tensor is detected.
        spread = {"model.embed_tokens.weight": 1.0, "lm_head.weight": 0.2}.get(name)
        values = random.normal(0, spread or random.uniform(0.02, 0.06), shape)
        weights[name] = (values + (len(shape) == 1)).astype(ml_dtypes.bfloat16)
    folder.mkdir()
    weight_map = {
        name: f"model-0000{n % 3 + 1}-of-00003.safetensors" for n, name in enumerate(shapes)
    }
    for shard in set(weight_map.values()):
        own = {name: weights[name] for name in weights if weight_map[name] == shard}
        save_file(own, folder / shard, {"format": "pt"})
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    config = {
        "model_type": "mixtral" if experts else "llama",
        "dtype": "bfloat16",
        "hidden_size": hidden,
        "intermediate_size": inner,
        "vocab_size": words,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "num_local_experts": experts,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def require(holds: object, what: str) -> None:
    if not holds:
        raise SystemExit(f"wrong: {what}")


def read_folder(folder: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the config. It checks the index against the shards."""
    shards = {path.name: load(path)[0] for path in folder.glob("*.safetensors")}
    tensors = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
    if list(shards) != ["model.safetensors"]:
        index = json.loads((folder / INDEX).read_text())
        homes = {name: shard for shard in shards for name in shards[shard]}
        total = sum(tensor.data.size for tensor in tensors.values())
        require(index["weight_map"] == homes, "the index's map")
        require(index["metadata"].get("total_size", total) == total, "the index's size")
    return tensors, json.loads((folder / "config.json").read_text())


def expectation(config: dict[str, Any], layer: str, shape: list[int]) -> tuple[str, list[int]]:
    """The name of the scales that a loader wants for a linear layer, and their block. The name is
    empty if it wants none."""
    if config["quant_method"] == "fp8":
        left = config["modules_to_not_convert"]
        # transformers 5.0 matches the start of a name, and later versions match whole parts.
        is_left = any(re.match(it, layer) or layer.endswith(it) for it in left)
        require(is_left == (layer in left), f"vLLM and transformers differ on {layer}")
        return "" if is_left else f"{layer}.weight_scale_inv", config["weight_block_size"]
    patterns = [it[3:] if it.startswith("re:") else f"{re.escape(it)}$" for it in config["ignore"]]
    (weights,) = (group["weights"] for group in config["config_groups"].values())
    blocks = {"tensor": shape, "channel": [1, shape[1]], "group": [1, weights.get("group_size")]}
    is_left = any(re.match(it, layer) for it in patterns)
    return "" if is_left else f"{layer}.weight_scale", blocks[weights["strategy"]]


def restored(source: Tensor, codes: Tensor, scales: Tensor, block: list[int]) -> NDArray[Any]:
    """The values that a loader gets. It checks the scales and the codes bit for bit."""
    (rows, columns), (height, width) = source.shape, block
    counts = [rows // height, columns // width]
    require(scales.shape == counts or (scales.shape, counts) == ([1], [1, 1]), "a scale's shape")
    values = source.values().astype(np.float32).reshape(counts[0], height, counts[1], width)
    amax = np.abs(values).max((1, 3), keepdims=True)
    if scales.dtype == "U8":
        found = np.exp2(scales.data.astype(np.float32) - 127)
        least = np.maximum(amax * (1 / LARGEST), 2.0**-127).astype(np.float64)
        expected = np.exp2(np.ceil(np.log2(least))).astype(np.float32)
    else:
        found, expected = scales.values(), np.maximum(amax, np.float32(1e-10)) / LARGEST
    require(np.array_equal(found.ravel(), expected.ravel()), "a scale")
    fp8 = np.clip(values / expected, -LARGEST, LARGEST).astype(ml_dtypes.float8_e4m3fn)
    require(codes.dtype == "F8_E4M3" and fp8.tobytes() == codes.data.tobytes(), "a code")
    products: NDArray[Any] = (fp8.astype(np.float32) * expected).astype(ml_dtypes.bfloat16)
    return products


def check(source: Path, quantized: Path, back: Path) -> int:
    """Returns how many layers are quantised."""
    (before, config), (after, new_config), (last, last_config) = map(
        read_folder, (source, quantized, back)
    )
    quantization = new_config.pop("quantization_config")
    require(config == new_config == last_config, "the rest of the config")
    require(before.keys() == last.keys(), "the names after dequantising")
    wanted = set()
    for name, tensor in before.items():
        scales, block = "", [1, 1]
        if len(tensor.shape) == 2:
            scales, block = expectation(quantization, name.removesuffix(".weight"), tensor.shape)
        expected = tensor.data.tobytes()
        if scales:
            require(scales in after, f"{scales} is missing")
            expected = restored(tensor, after[name], after[scales], block).tobytes()
            wanted.add(scales)
        else:
            require(after[name].data.tobytes() == expected, f"{name} has changed")
        require(last[name].data.tobytes() == expected, f"{name} after dequantising")
    require(wanted and after.keys() - before.keys() == wanted, "scales that no loader reads")
    return len(wanted)


def refusal(wavetile: str, *arguments: str | Path) -> str:
    """Runs a command. Returns its error if it refuses the input, and otherwise nothing."""
    done = subprocess.run([*shlex.split(wavetile), *arguments], capture_output=True, text=True)
    require(done.returncode in (0, 1), done.stderr)
    return done.stderr.strip() if done.returncode else ""


def quantize(wavetile: str, source: Path, output: Path, scale: str) -> bool:
    """Quantises a folder, and returns whether the format suits the model.

    If it does not, the error must name a format that does.
    """
    options = ["--to", "e4m3", "--scale", scale, "--force"]
    if error := refusal(wavetile, "quantize", source, output, *options):
        require(scale != "row" and "--scale row" in error, error)
        print(f"  {scale:8} refused: {error.split(': ', 2)[-1]}")
    return not error


def dequantize(wavetile: str, source: Path, output: Path) -> None:
    error = refusal(wavetile, "dequantize", source, output, "--to", "bf16", "--force")
    require(not error, error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--wavetile", default="wavetile", help="the command to run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        dense, mixture, quantized, back = (Path(scratch, it) for it in ("dense", "moe", "q", "b"))
        for source in arguments.folders or [make_tiny(dense, 0), make_tiny(mixture, 4)]:
            print(source.name)
            for scale in SCALES:
                if quantize(arguments.wavetile, source, quantized, scale):
                    dequantize(arguments.wavetile, quantized, back)
                    print(f"  {scale:8} {check(source, quantized, back)} layers are right")
                else:
                    require(source != dense, f"{scale} fits the dense model")


if __name__ == "__main__":
    main()
