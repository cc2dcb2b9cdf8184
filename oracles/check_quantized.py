"""Checks a checkpoint in 128x128 blocks of e4m3 against PyTorch, bit for bit.

wavetile quantize SOURCE QUANTIZED --to e4m3 --scale 128x128 --only '*' --other-loader
wavetile dequantize QUANTIZED RESTORED --to bf16
pip install safetensors torch
python oracles/check_quantized.py SOURCE QUANTIZED RESTORED
"""

import argparse
import sys
from collections.abc import Iterator

import torch
from safetensors.torch import load_file

SIDE = 128
FP8 = torch.float8_e4m3fn
LARGEST = torch.finfo(FP8).max

Tensors = dict[str, torch.Tensor]


def scales_of(weight: torch.Tensor) -> torch.Tensor:
    """Computes the scales with the default recipe."""
    magnitudes = weight.float().abs().reshape(-1, *weight.shape[-2:])
    amax = torch.nn.functional.max_pool2d(magnitudes, SIDE, ceil_mode=True)
    return (amax.clamp(min=1e-10) / LARGEST).reshape(*weight.shape[:-2], *amax.shape[-2:])


def spread(scales: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Expands the scales to one for each element."""
    repeated = scales.repeat_interleave(SIDE, -2).repeat_interleave(SIDE, -1)
    return repeated[..., : like.shape[-2], : like.shape[-1]]


def same_bits(found: torch.Tensor, expected: torch.Tensor) -> bool:
    alike = (found.dtype, found.shape) == (expected.dtype, expected.shape)
    return alike and torch.equal(*(it.flatten().view(torch.uint8) for it in (found, expected)))


def checks(name: str, source: Tensors, quantized: Tensors, restored: Tensors) -> Iterator[bool]:
    """Checks a tensor's scales, codes and restored values, or that it was left unchanged."""
    weight, codes = source[name], quantized[name]
    if weight.ndim < 2 or not weight.is_floating_point():
        yield same_bits(codes, weight) and same_bits(restored[name], weight)
        return
    scales = quantized[f"{name}_scale_inv"]
    each = spread(scales, weight)
    yield same_bits(scales, scales_of(weight))
    yield same_bits(codes, (weight.float() / each).clamp(-LARGEST, LARGEST).to(FP8))
    yield same_bits(restored[name], (codes.float() * each).to(restored[name].dtype))


def main() -> None:
    """Exits with the tensors that differ, or prints how much was compared."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs=3, metavar="FILE")
    source, quantized, restored = map(load_file, parser.parse_args().files)
    if source.keys() != restored.keys():
        sys.exit("the tensors' names differ")
    if wrong := [name for name in source if not all(checks(name, source, quantized, restored))]:
        sys.exit(f"these differ from PyTorch's: {', '.join(wrong)}")
    codes = [tensor.numel() for tensor in quantized.values() if tensor.dtype == FP8]
    print(f"{len(codes)} tensors, {sum(codes)} codes: the same as PyTorch {torch.__version__}")


if __name__ == "__main__":
    main()
