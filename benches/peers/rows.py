"""Peers for the softmax and RMSNorm jobs in the results file: PyTorch, torch.compile and Triton."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from harness import Job, Launch, copies, random
from quantize import ensure_close
from quantize_triton import FP8, LARGEST

EPSILON = 1e-5
Kernel = Callable[..., object]
Normalised = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def softmax(x: torch.Tensor) -> torch.Tensor:
    return torch.softmax(x, dim=1)


def rms_norm(x: torch.Tensor, residual: torch.Tensor, weights: torch.Tensor) -> Normalised:
    total = x + residual
    wide = total.float()
    y = wide * torch.rsqrt(wide.square().mean(1, keepdim=True) + EPSILON) * weights.float()
    scales = y.abs().amax(1, keepdim=True).clamp(min=1e-10) / LARGEST
    return total, (y / scales).clamp(-LARGEST, LARGEST).to(FP8), scales


@triton.jit
def whole_rows(rows, columns, height: tl.constexpr, width: tl.constexpr):  # type: ignore[no-untyped-def]
    """The rows of this program, the columns, and the mask of both."""
    row = (tl.program_id(0) * height + tl.arange(0, height))[:, None]
    column = tl.arange(0, width)[None, :]
    return row, column, (row < rows) & (column < columns)


@triton.jit
def softmax_kernel(source, target, rows, columns, height: tl.constexpr, width: tl.constexpr):  # type: ignore[no-untyped-def]
    row, column, inside = whole_rows(rows, columns, height, width)
    at = row * columns + column
    x = tl.load(source + at, mask=inside, other=float("-inf")).to(tl.float32)
    weights = tl.exp2((x - tl.max(x, axis=1, keep_dims=True)) * 1.4426950408889634)
    result = weights * (1.0 / tl.sum(weights, axis=1, keep_dims=True))
    tl.store(target + at, result.to(tl.bfloat16), mask=inside)


@triton.jit
def rms_norm_kernel(  # type: ignore[no-untyped-def]
    source,
    residual,
    weights,
    totals,
    codes,
    scales,
    epsilon,
    rows,
    columns,
    height: tl.constexpr,
    width: tl.constexpr,
):
    row, column, inside = whole_rows(rows, columns, height, width)
    at = row * columns + column
    x = tl.load(source + at, mask=inside, other=0.0).to(tl.float32)
    total = (x + tl.load(residual + at, mask=inside, other=0.0).to(tl.float32)).to(tl.bfloat16)
    weight = tl.load(weights + column, mask=column < columns, other=0.0).to(tl.float32)
    tl.store(totals + at, total, mask=inside)
    wide = total.to(tl.float32)
    y = wide * tl.rsqrt(tl.sum(wide * wide, axis=1, keep_dims=True) / columns + epsilon) * weight
    scale = tl.maximum(tl.max(tl.abs(y), axis=1, keep_dims=True), 1e-10) / 448.0
    tl.store(codes + at, (y * (1.0 / scale)).to(tl.float8e4nv), mask=inside)
    tl.store(scales + row, scale, mask=row < rows)


def start(kernel: Any, height: int, warps: int, x: torch.Tensor, *arguments: object) -> None:
    rows, columns = x.shape
    width = triton.next_power_of_2(columns)
    kernel[(triton.cdiv(rows, height),)](
        x, *arguments, rows, columns, height, width, num_warps=warps
    )


def triton_softmax(height: int, warps: int, x: torch.Tensor) -> torch.Tensor:
    result = torch.empty_like(x)
    start(softmax_kernel, height, warps, x, result)
    return result


def triton_rms_norm(
    height: int, warps: int, x: torch.Tensor, residual: torch.Tensor, weights: torch.Tensor
) -> Normalised:
    scales = torch.empty(len(x), 1, device=x.device)
    results = torch.empty_like(x), torch.empty_like(x, dtype=FP8), scales
    start(rms_norm_kernel, height, warps, x, residual, weights, *results, EPSILON)
    return results


PEERS: dict[str, tuple[Kernel, Kernel]] = {
    "Softmax": (softmax, triton_softmax),
    "RmsNorm": (rms_norm, triton_rms_norm),
}


def tiles(columns: int) -> list[tuple[int, int]]:
    """The (rows, warps) of a program for which a thread holds 8 to 64 elements."""
    width = triton.next_power_of_2(columns)
    pairs = [(height, warps) for height in (1, 2, 4) for warps in (1, 2, 4, 8, 16, 32)]
    return [(height, warps) for height, warps in pairs if 8 <= height * width / warps / 32 <= 64]


def prepare(kernel: Kernel, spec: dict[str, Any]) -> Launch:
    shape = spec["shape"]
    tensors = [random(torch.bfloat16, *shape)]
    if spec["kind"] == "RmsNorm":
        tensors += [random(torch.bfloat16, *shape), random(torch.bfloat16, shape[1])]
    arguments = list(zip(*tensors, strict=True))
    # torch.compile does not round the sum before the norm, which changes a few codes.
    ensure_close(kernel(*arguments[0]), PEERS[spec["kind"]][0](*arguments[0]), 0.03)
    return lambda number: kernel(*arguments[number])


def jobs(specs: list[dict[str, Any]]) -> Iterator[Job]:
    for line in specs:
        if "rows" not in line["spec"]:
            continue
        name, size, spec = line["job"], line["bytes"], line["spec"]["rows"]
        eager, by_hand = PEERS[spec["kind"]]
        peers = [("eager", eager), ("torch.compile", torch.compile(eager, dynamic=False))]
        peers += [("triton", partial(by_hand, *tile)) for tile in tiles(spec["shape"][1])]
        yield from copies(name, size)
        for who, kernel in peers:
            yield Job(name, who, size, partial(prepare, kernel, spec))
