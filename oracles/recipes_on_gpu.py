"""Compares each recipe's oracle with the arithmetic of its source, as a GPU really runs it.

    python oracles/recipes_on_gpu.py

It needs an NVIDIA GPU with fp8, NumPy, PyTorch and Triton. It prints how many scales and e4m3 codes
differ, and fails if any does where docs/quantisation.md says that they are equal.

The sources themselves are not run. Each function below takes the same steps with the same compiler.
A quotient of two PyTorch tensors is CUDA C++'s `/`, so it stands for that of a CUDA or HIP kernel.
"""

import sys
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import triton
import triton.language as tl
from recipes import scaled, scales_of

FP8, LARGEST, BLOCKS = torch.float8_e4m3fn, 448.0, 1 << 16

# The codes and a column of scales, for an input with one block in each row.
Quantized = tuple[torch.Tensor, torch.Tensor]
Source = Callable[[torch.Tensor], Quantized]


def amax(x: torch.Tensor, floor: float) -> torch.Tensor:
    return x.float().abs().amax(1, keepdim=True).clamp(min=floor)


def rounded_up(scales: torch.Tensor) -> torch.Tensor:
    """Rounds up to a power of two, with integer operations on the bits."""
    return ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)


def vllm_cuda(x: torch.Tensor) -> Quantized:
    largest = amax(x, 1e-10)
    scales = largest / torch.full_like(largest, LARGEST)
    return (x.float() / scales).clamp(-LARGEST, LARGEST).to(FP8), scales


def deepgemm(x: torch.Tensor, power_of_two: bool = False) -> Quantized:
    """DeepGEMM's casts are PyTorch code, and their divisor is a Python number."""
    scales = amax(x, 1e-4) / LARGEST
    scales = rounded_up(scales) if power_of_two else scales
    return (x * (1.0 / scales)).to(FP8), scales


def aiter(x: torch.Tensor) -> Quantized:
    scales = amax(x, 1e-10) * (1 / LARGEST)
    inverse = torch.ones_like(scales) / scales
    return (x.float() * inverse).clamp(-LARGEST, LARGEST).to(FP8), scales


def transformer_engine(x: torch.Tensor) -> Quantized:
    scales = rounded_up(amax(x, 0) * (1 / LARGEST))
    return (x.float() * scales.reciprocal()).clamp(-LARGEST, LARGEST).to(FP8), scales


@triton.jit
def triton_kernel(  # type: ignore[no-untyped-def]
    source, codes, scales, floor: tl.constexpr, by_reciprocal: tl.constexpr
):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    block = tl.load(source + at).to(tl.float32)
    largest = tl.maximum(tl.max(tl.abs(block)), floor)
    if by_reciprocal:
        scale = largest * (1.0 / 448.0)
    else:
        scale = largest / 448.0
    tl.store(scales + tl.program_id(0), scale)
    tl.store(codes + at, (block / scale).to(tl.float8e4nv))


def in_triton(x: torch.Tensor, floor: float, by_reciprocal: bool) -> Quantized:
    codes, scales = torch.empty_like(x, dtype=FP8), x.new_empty((len(x), 1), dtype=torch.float32)
    triton_kernel[(len(x),)](x, codes, scales, floor, by_reciprocal)
    return codes, scales


vllm_triton = partial(in_triton, floor=1e-10, by_reciprocal=True)
deepseek = partial(in_triton, floor=1e-4, by_reciprocal=False)

# The source, its arithmetic, our block, recipe and option, and whether the manual claims equality.
CASES: list[tuple[str, Source, str, bool]] = [
    ("vLLM, CUDA", vllm_cuda, "1x128 default plain", True),
    ("vLLM, Triton", vllm_triton, "1x128 default plain", False),
    ("DeepSeek-V3, Triton", deepseek, "1x128 deepseek plain", False),
    ("DeepGEMM", deepgemm, "1x128 deepgemm plain", True),
    ("DeepGEMM, UE8M0", partial(deepgemm, power_of_two=True), "1x128 deepgemm power-of-two", True),
    ("aiter, per group", aiter, "1x128 aiter plain", True),
    ("Transformer Engine", transformer_engine, "mx default plain", True),
]


def differences(source: Source, case: str, dtype: torch.dtype, device: str) -> tuple[float, float]:
    """The fractions of the scales and of the codes that differ from the oracle's."""
    block, recipe, option = case.split()
    torch.manual_seed(0)
    # The blocks' magnitudes lie both above and below each recipe's lower limit.
    sizes = torch.exp2(torch.empty(BLOCKS, 1).uniform_(-40, 20))
    x = (torch.randn(BLOCKS, 32 if block == "mx" else 128) * sizes).to(dtype)
    codes, scales = (it.cpu() for it in source(x.to(device)))

    values, bound = x.float().numpy(), np.float32(LARGEST)
    our_scales = scales_of(np.abs(values).max(1, keepdims=True), block, recipe, option, bound)
    our_codes = torch.from_numpy(scaled(values, our_scales, recipe, bound)).to(FP8)
    unequal = codes.view(torch.uint8).numpy() != our_codes.view(torch.uint8).numpy()
    return float(np.mean(scales.numpy() != our_scales)), float(np.mean(unequal))


def main() -> None:
    """Prints one line for each source and input type."""
    print(torch.cuda.get_device_name(), "PyTorch", torch.__version__, "Triton", triton.__version__)
    print(f"{'source':20} {'recipe':28} {'input':14} scales differ  codes differ  claim")
    failed = False
    for name, source, case, claims_equality in CASES:
        for dtype in (torch.bfloat16, torch.float32):
            scales, codes = differences(source, case, dtype, "cuda")
            wrong = claims_equality and scales + codes > 0
            failed |= wrong
            claim = "WRONG" if wrong else "equal" if claims_equality else "none"
            print(f"{name:20} {case:28} {dtype!s:14} {scales:13.4%} {codes:13.5%}  {claim}")
    sys.exit(failed)


if __name__ == "__main__":
    main()
