"""Peers for each conversion in the results file: PyTorch, torch.compile and Triton."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from harness import TYPES, Job, Launch, copies, random

Side = dict[str, Any]
Kernel = Callable[[torch.Tensor, torch.Tensor], object]

# Each tile is (rows, columns, warps). The sweep has many jobs, so it tries only the first few.
TILES = [
    (64, 64, 4),
    (128, 128, 8),
    (32, 128, 4),
    (64, 64, 8),
    (128, 64, 4),
    (64, 128, 4),
    (128, 64, 8),
    (64, 128, 8),
    (128, 128, 4),
    (128, 256, 8),
    (32, 32, 4),
]


def views(side: Side) -> list[torch.Tensor]:
    lengths, strides, start = side["lengths"], side["strides"], side["start"]
    span = start + 1 + sum((n - 1) * s for n, s in zip(lengths, strides, strict=True))
    return [x.as_strided(lengths, strides, start) for x in random(TYPES[side["format"]], span)]


def saturated(source: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype.itemsize > 1 or dtype == source.dtype:
        return source
    wide = source if source.dtype.itemsize > 1 else source.to(torch.bfloat16)
    return wide.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)


def assign(source: torch.Tensor, target: torch.Tensor) -> object:
    return target.copy_(saturated(source, target.dtype))


def fresh(source: torch.Tensor, target: torch.Tensor) -> object:
    """Converts into a new dense tensor, which is the fastest form under torch.compile."""
    return saturated(source, target.dtype).to(target.dtype).contiguous()


@triton.jit
def transpose_kernel(  # type: ignore[no-untyped-def]
    source,
    target,
    rows,
    columns,
    source_pitch,
    target_pitch,
    height: tl.constexpr,
    width: tl.constexpr,
):
    across = tl.cdiv(columns, width)
    row = (tl.program_id(0) // across * height + tl.arange(0, height))[:, None]
    column = (tl.program_id(0) % across * width + tl.arange(0, width))[None, :]
    inside = (row < rows) & (column < columns)
    tile = tl.load(source + row * source_pitch + column, mask=inside)
    if source.dtype != target.dtype:
        tile = tile.to(tl.float32).to(target.dtype.element_ty)
    tl.store(target + column * target_pitch + row, tile, mask=inside)


def transpose(tile: tuple[int, int, int], source: torch.Tensor, target: torch.Tensor) -> object:
    if source.dtype == target.dtype and source.dtype.itemsize == 1:
        source, target = source.view(torch.uint8), target.view(torch.uint8)
    (columns, rows), (height, width, warps) = source.shape, tile
    grid = (triton.cdiv(rows, height) * triton.cdiv(columns, width),)
    pitches = (source.stride(1), target.stride(0))
    return transpose_kernel[grid](
        source, target, rows, columns, *pitches, height, width, num_warps=warps
    )


def prepare(kernel: Kernel, source: Side, target: Side) -> Launch:
    sources, targets = views(source), views(target)
    return lambda number: kernel(sources[number], targets[number])


def jobs(specs: list[dict[str, Any]]) -> Iterator[Job]:
    for line in specs:
        if "convert" not in line["spec"]:
            continue
        name, size, (source, target) = line["job"], line["bytes"], line["spec"]["convert"]
        layout = torch.empty_strided(target["lengths"], target["strides"], device="meta")
        dense = layout.is_contiguous() and target["start"] == 0
        # If the format and the strides both stay the same, `fresh` would just return its input.
        changes = (source["format"], source["strides"]) != (target["format"], target["strides"])
        kernels: list[tuple[str, Kernel]] = [
            ("eager", assign),
            ("torch.compile", torch.compile(fresh if dense and changes else assign, dynamic=False)),
        ]
        # The Triton kernel indexes in 32 bits.
        if len(source["lengths"]) == 2 and source["strides"][0] == 1 and size < 1 << 31:
            tiles = TILES[:3] if name.startswith("sweep") else TILES
            kernels += [("triton", partial(transpose, tile)) for tile in tiles]
        yield from copies(name, size)
        for who, kernel in kernels:
            yield Job(name, who, size, partial(prepare, kernel, source, target))
