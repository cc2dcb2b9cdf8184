"""Peers for each quantisation in the results file: PyTorch, torch.compile and Triton.

They follow the default recipes, but may divide approximately, as both compilers do by default.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import quantize_triton as kernels
import torch
from harness import Job, Launch, copies, random
from quantize_triton import FP8, LARGEST, block_lengths

Scaled = tuple[torch.Tensor, torch.Tensor]
Kernel = Callable[..., object]


def in_blocks(block: str, x: torch.Tensor) -> torch.Tensor:
    """Reshapes `x` in f32, so that axes 1 and 3 are the rows and the columns of a block."""
    (rows, columns), (height, width) = x.shape, block_lengths(block, x)
    x = x.float()
    if rows % height or columns % width:
        x = torch.nn.functional.pad(x, (0, -columns % width, 0, -rows % height))
    return x.unflatten(1, (-1, width)).unflatten(0, (-1, height))


def from_blocks(blocks: torch.Tensor, like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    matrix = blocks.flatten(2).flatten(0, 1)
    return matrix[: like.shape[0], : like.shape[1]].to(dtype).contiguous()


def quantize(block: str, x: torch.Tensor) -> Scaled:
    blocks = in_blocks(block, x)
    amax = blocks.abs().amax((1, 3), keepdim=True)
    if block == "mx":
        exponents = ((amax * (1 / LARGEST)).view(torch.int32) + 0x7FFFFF) >> 23
        scaled = blocks * ((254 - exponents) << 23).view(torch.float32)
        scales = exponents.to(torch.uint8)
    else:
        scales = amax.clamp(min=1e-10) / LARGEST
        scaled = blocks / scales
    return from_blocks(scaled.clamp(-LARGEST, LARGEST), x, FP8), scales[:, 0, :, 0].contiguous()


def dequantize(block: str, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    if block == "mx":
        scales = (scales.int() << 23).view(torch.float32)
    return from_blocks(in_blocks(block, codes) * scales[:, None, :, None], codes, torch.bfloat16)


def both(block: str, x: torch.Tensor) -> tuple[Scaled, Scaled]:
    return quantize(block, x), quantize(block, x.t())


def cast(block: str, x: torch.Tensor, scale: torch.Tensor) -> tuple[torch.Tensor, ...]:
    codes = (x.float() / scale).clamp(-LARGEST, LARGEST).to(FP8)
    return codes, codes.t().contiguous(), x.abs().amax().float()


PYTORCH: dict[str, Kernel] = {
    "Quantize": quantize,
    "Dequantize": dequantize,
    "Both": both,
    "Cast": cast,
}


def ensure_close(found: Any, expected: Any, tolerance: float = 0.01) -> None:
    """Fails if a peer's result is wrong. An approximate division may change a few codes."""
    if isinstance(expected, tuple):
        for pair in zip(found, expected, strict=True):
            ensure_close(pair[0], pair[1], tolerance)
        return
    found, expected = found.float().flatten(), expected.float().flatten()
    if not (found - expected).norm() <= tolerance * expected.norm():
        raise ValueError("its result is not PyTorch's")


def prepare(kernel: Kernel, spec: dict[str, Any]) -> Launch:
    kind, block, (rows, columns) = spec["kind"], spec["block"], spec["shape"]
    sources = [x[:, :columns] for x in random(torch.bfloat16, rows, columns + spec["padding"])]
    arguments: list[tuple[torch.Tensor, ...]] = [(x,) for x in sources]
    if kind == "Dequantize":
        arguments = [quantize(block, x) for x in sources]
    elif kind == "Cast":
        arguments = [(x, torch.full((1,), 0.0125, device="cuda")) for x in sources]
    ensure_close(kernel(block, *arguments[0]), PYTORCH[kind](block, *arguments[0]))
    return lambda number: kernel(block, *arguments[number])


def jobs(specs: list[dict[str, Any]]) -> Iterator[Job]:
    for line in specs:
        if "quantize" not in line["spec"]:
            continue
        name, size, spec = line["job"], line["bytes"], line["spec"]["quantize"]
        eager = PYTORCH[spec["kind"]]
        peers = [("eager", eager), ("torch.compile", torch.compile(eager, dynamic=False))]
        peers += [("triton", kernel) for kernel in kernels.candidates(spec)]
        yield from copies(name, size)
        for who, kernel in peers:
            yield Job(name, who, size, partial(prepare, kernel, spec))
        if name == "quantise 1x128 16x7168":
            for who, kernel in peers[:3]:
                yield Job(f"host time: {name}", who, 0, partial(prepare, kernel, spec), host=True)
