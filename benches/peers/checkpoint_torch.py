"""The PyTorch scripts that checkpoint.py times, and the checkpoint that they work on.

python checkpoint_torch.py make LAYERS OUT
python checkpoint_torch.py JOB IN OUT cuda|cpu
"""

import sys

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


def make(layers: int, path: str) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    weights = {
        f"model.layers.{layer}.{name}.weight": (
            torch.randn(shape, device=device).mul_(0.02).bfloat16().cpu()
        )
        for layer in range(layers)
        for name, shape in LAYER.items()
    }
    save_file(weights, path)


def cast(x: torch.Tensor) -> torch.Tensor:
    """Saturates, which PyTorch's own cast does not."""
    return x.clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn)


def scales(blocks: torch.Tensor, axes: list[int]) -> torch.Tensor:
    return blocks.abs().amax(axes, keepdim=True).float().clamp_(min=1e-10) / LARGEST


def results(job: str, name: str, x: torch.Tensor) -> dict[str, torch.Tensor]:
    """What a job makes of one tensor."""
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


def work(job: str, source: str, path: str, device: str) -> None:
    done: dict[str, torch.Tensor] = {}
    with safe_open(source, "pt", device=device) as file:
        for name in file.keys():
            made = results(job, name, file.get_tensor(name))
            done |= {name: tensor.cpu() for name, tensor in made.items()}
    save_file(done, path)


if __name__ == "__main__":
    if sys.argv[1] == "make":
        make(int(sys.argv[2]), sys.argv[3])
    else:
        work(*sys.argv[1:])
