"""Times the first call of Triton's kernels, for the jobs of `wavetile-bench first-calls`.

    python first_calls.py

The cache of kernels starts empty. Each job compiles one configuration, with no autotuning. Another
kernel is compiled first, so Triton's own start-up is not timed.
"""

import os
import tempfile
from collections.abc import Callable

import convert
import gemm_triton
import quantize_triton
import torch
from harness import seconds
from quantize_triton import FP8


def matrix(rows: int, columns: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(rows, columns, device="cuda").to(dtype)


def quantisation(kind: str, block: str, *inputs: torch.Tensor) -> Callable[[], object]:
    kernel = quantize_triton.candidates({"kind": kind, "block": block, "shape": inputs[0].shape})[0]
    return lambda: kernel(block, *inputs)


def transposition(source: torch.Tensor) -> Callable[[], object]:
    target = source.new_empty(source.T.shape)
    return lambda: convert.transpose(convert.TILES[0], source.T, target)


def main() -> None:
    aligned, odd, square = matrix(16384, 7168), matrix(8191, 4099), matrix(8192, 8192)
    codes, scales = aligned.to(FP8), matrix(16384, 56, torch.float32)
    calls = {
        "transpose e4m3": transposition(codes),
        "transpose bf16": transposition(odd),
        "quantise to e4m3 per row": quantisation("Quantize", "row", odd),
        "quantise to e4m3 1x128": quantisation("Quantize", "1x128", aligned),
        "dequantise e4m3 1x128": quantisation("Dequantize", "1x128", codes, scales),
        "gemm bf16, with a fused epilogue": lambda: gemm_triton.fused(
            gemm_triton.CONFIGS[0], square, square.T, square[0], [False, True]
        ),
    }
    gemm_triton.copied(codes, 128, 128)
    for name, call in calls.items():
        print(f"first call: {name:<44} triton {seconds(1, call) * 1e6:16.2f} us")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRITON_CACHE_DIR"] = folder
        main()
