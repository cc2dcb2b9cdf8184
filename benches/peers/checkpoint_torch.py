"""The PyTorch scripts that checkpoint.py and checkpoint_folder.py time, and their inputs.

python checkpoint_torch.py make LAYERS OUT
python checkpoint_torch.py JOB IN OUT cuda|cpu
python checkpoint_torch.py "make folder" LAYERS OUT
python checkpoint_torch.py torch|llm-compressor FOLDER OUT cuda|cpu WORKERS
"""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

LARGEST = 448.0
LAYER = {
    "input_layernorm": [4096],
    "self_attn.q_proj": [4096, 4096],
    "self_attn.k_proj": [1024, 4096],
    "self_attn.v_proj": [1024, 4096],
    "self_attn.o_proj": [4096, 4096],
    "post_attention_layernorm": [4096],
    "mlp.gate_proj": [14336, 4096],
    "mlp.up_proj": [14336, 4096],
    "mlp.down_proj": [4096, 14336],
}


def make(layers: range, path: str | Path) -> list[str]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(layers.start)
    weights = {
        f"model.layers.{layer}.{name}.weight": (
            torch.randn(shape, device=device).mul_(0.02).bfloat16().cpu()
        )
        for layer in layers
        for name, shape in LAYER.items()
    }
    save_file(weights, path, {"format": "pt"})
    return list(weights)


def make_folder(layers: int, folder: Path) -> None:
    """Writes one shard for each layer. It leaves out embeddings, which every tool only copies."""
    folder.mkdir(parents=True)
    weight_map: dict[str, str] = {}
    for layer in range(layers):
        shard = f"model-{layer + 1:05}-of-{layers:05}.safetensors"
        weight_map |= dict.fromkeys(make(range(layer, layer + 1), folder / shard), shard)
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config = {"model_type": "llama", "num_hidden_layers": layers, "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config))


def cast(x: torch.Tensor) -> torch.Tensor:
    """Casts to fp8 with saturation. PyTorch's own cast does not saturate."""
    return x.clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn)


def scales(blocks: torch.Tensor, axes: list[int]) -> torch.Tensor:
    amax = blocks.abs().amax(axes, keepdim=True).float().clamp_(min=1e-10)
    # On a GPU, PyTorch divides by a Python number by multiplying by its reciprocal.
    return amax / amax.new_tensor(LARGEST)


def results(job: str, name: str, x: torch.Tensor) -> dict[str, torch.Tensor]:
    """The tensors that a job writes for one input tensor."""
    if job == "convert, transposed" and x.dim() == 2:
        return {name: cast(x).T.contiguous()}
    if job.startswith("convert"):
        return {name: cast(x)}
    if x.dim() < 2:
        return {name: x}
    if job == "quantize per row":
        scale = scales(x, [1])
        return {name: cast(x / scale), f"{name}_scale": scale}
    blocks = x.view(x.shape[0] // 128, 128, -1, 128)
    scale = scales(blocks, [1, 3])
    return {name: cast(blocks / scale).view(x.shape), f"{name}_scale_inv": scale[:, 0, :, 0]}


def work(job: str, source: str | Path, path: str | Path, device: str) -> None:
    done: dict[str, torch.Tensor] = {}
    with safe_open(source, "pt", device=device) as file:
        for name in file.keys():
            made = results(job, name, file.get_tensor(name))
            done |= {name: tensor.cpu() for name, tensor in made.items()}
    save_file(done, path)


def work_on_folder(peer: str, source: Path, output: Path, device: str, workers: int) -> None:
    """Runs a peer on a folder.

    The PyTorch script saves time by writing no index and no `quantization_config`.
    """
    if peer == "llm-compressor":
        from llmcompressor import model_free_ptq

        model_free_ptq(source, output, "FP8_DYNAMIC", max_workers=workers, device=device)
        return
    output.mkdir()
    shutil.copy(source / "config.json", output)

    def quantize(shard: Path) -> None:
        work("quantize per row", shard, output / shard.name, device)

    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(quantize, sorted(source.glob("*.safetensors"))))


if __name__ == "__main__":
    job, first, second, *rest = sys.argv[1:]
    if job == "make":
        make(range(int(first)), second)
    elif job == "make folder":
        make_folder(int(first), Path(second))
    elif job in ("torch", "llm-compressor"):
        work_on_folder(job, Path(first), Path(second), rest[0], int(rest[1]))
    else:
        work(job, first, second, rest[0])
