"""Hand-written Triton kernels for the quantisation jobs, and the tiles to try for each."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl

FP8 = torch.float8_e4m3fn
LARGEST = 448.0
BLOCKS = {"1x128": (1, 128), "128x128": (128, 128), "mx": (1, 32)}

# Rows, columns and warps.
Tile = tuple[int, int, int]
FLAT = [(16, 128, 4), (32, 128, 4), (8, 512, 4), (4, 1024, 4), (1, 1024, 4), (64, 128, 8)]
SQUARE = [(128, 128, 4), (128, 128, 8), (128, 128, 16)]
TURNING = [(64, 64, 4), (64, 128, 4), (128, 64, 4), (64, 128, 8)]


def block_lengths(block: str, x: torch.Tensor) -> tuple[int, int]:
    return BLOCKS.get(block, (1 if block == "row" else x.shape[0], x.shape[1]))


@triton.jit
def place(columns, height: tl.constexpr, width: tl.constexpr):  # type: ignore[no-untyped-def]
    across = tl.cdiv(columns, width)
    return tl.program_id(0) // across * height, tl.program_id(0) % across * width


@triton.jit
def cells(top, left, rows, columns, pitch, height: tl.constexpr, width: tl.constexpr):  # type: ignore[no-untyped-def]
    """The offsets of a tile, and its mask."""
    row, column = (top + tl.arange(0, height))[:, None], (left + tl.arange(0, width))[None, :]
    return row * pitch + column, (row < rows) & (column < columns)


@triton.jit
def store_quantized(  # type: ignore[no-untyped-def]
    tile, codes, scales, top, left, rows, columns, tall: tl.constexpr, wide: tl.constexpr
):
    """Quantises in blocks of `tall` x `wide`. A block of several rows must be the whole tile."""
    height: tl.constexpr = tile.shape[0]
    width: tl.constexpr = tile.shape[1]
    blocks = tl.reshape(tile.to(tl.float32), (height, width // wide, wide))
    amax = tl.max(tl.abs(blocks), axis=2)
    if tall > 1:
        amax = tl.max(amax, axis=0, keep_dims=True)
    if scales.dtype.element_ty == tl.uint8:
        scale = ((amax * (1 / 448.0)).to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23
        inverse = ((254 - scale) << 23).to(tl.float32, bitcast=True)
    else:
        scale = tl.maximum(amax, 1e-10) / 448.0
        inverse = 1.0 / scale
    scaled = tl.reshape(blocks * inverse[:, :, None], (height, width))
    offsets, inside = cells(top, left, rows, columns, columns, height, width)
    tl.store(codes + offsets, scaled.to(tl.float8e4nv), mask=inside)
    down, across = tl.cdiv(rows, tall), tl.cdiv(columns, wide)
    at, there = cells(
        top // tall, left // wide, down, across, across, height // tall, width // wide
    )
    tl.store(scales + at, scale.to(scales.dtype.element_ty), mask=there)


@triton.jit
def quantize_kernel(  # type: ignore[no-untyped-def]
    source,
    codes,
    scales,
    turned_codes,
    turned_scales,
    pitch,
    tall: tl.constexpr,
    wide: tl.constexpr,
    rows,
    columns,
    height: tl.constexpr,
    width: tl.constexpr,
):
    top, left = place(columns, height, width)
    offsets, inside = cells(top, left, rows, columns, pitch, height, width)
    tile = tl.load(source + offsets, mask=inside, other=0.0)
    store_quantized(tile, codes, scales, top, left, rows, columns, tall, wide)
    if turned_codes is not None:
        turned = tl.trans(tile)
        store_quantized(turned, turned_codes, turned_scales, left, top, columns, rows, tall, wide)


@triton.jit
def dequantize_kernel(  # type: ignore[no-untyped-def]
    codes,
    scales,
    target,
    tall: tl.constexpr,
    wide: tl.constexpr,
    rows,
    columns,
    height: tl.constexpr,
    width: tl.constexpr,
):
    top, left = place(columns, height, width)
    offsets, inside = cells(top, left, rows, columns, columns, height, width)
    tile = tl.load(codes + offsets, mask=inside).to(tl.float32)
    count: tl.constexpr = (width + wide - 1) // wide
    row = (top + tl.arange(0, height))[:, None]
    column, across = (left // wide + tl.arange(0, count))[None, :], tl.cdiv(columns, wide)
    scale = tl.load(scales + row // tall * across + column, mask=(row < rows) & (column < across))
    if scales.dtype.element_ty == tl.uint8:
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    values = tl.reshape(tile, (height, count, width // count)) * scale[:, :, None]
    tl.store(target + offsets, tl.reshape(values, (height, width)).to(tl.bfloat16), mask=inside)


@triton.jit
def cast_kernel(  # type: ignore[no-untyped-def]
    source,
    scale,
    codes,
    turned,
    amax,
    pitch,
    rows,
    columns,
    height: tl.constexpr,
    width: tl.constexpr,
):
    top, left = place(columns, height, width)
    offsets, inside = cells(top, left, rows, columns, pitch, height, width)
    tile = tl.load(source + offsets, mask=inside, other=0.0).to(tl.float32)
    scaled = (tile * (1.0 / tl.load(scale))).to(tl.float8e4nv)
    tl.store(codes + cells(top, left, rows, columns, columns, height, width)[0], scaled, inside)
    at, there = cells(left, top, columns, rows, rows, width, height)
    tl.store(turned + at, tl.trans(scaled), mask=there)
    tl.atomic_max(amax, tl.max(tl.abs(tile)), sem="relaxed")


def launch(kernel: Any, tile: Tile, x: torch.Tensor, *arguments: object) -> None:
    (rows, columns), (height, width, warps) = x.shape, tile
    grid = (triton.cdiv(rows, height) * triton.cdiv(columns, width),)
    kernel[grid](x, *arguments, rows, columns, height, width, num_warps=warps)


def room(block: str, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Allocates the codes and the scales for `x`."""
    shape = [triton.cdiv(n, by) for n, by in zip(x.shape, block_lengths(block, x), strict=True)]
    scales = x.new_empty(shape, dtype=torch.uint8 if block == "mx" else torch.float32)
    return x.new_empty(x.shape, dtype=FP8), scales


def quantize(tile: Tile, block: str, x: torch.Tensor) -> object:
    output, lengths = room(block, x), BLOCKS.get(block, (1, tile[1]))
    launch(quantize_kernel, tile, x, *output, None, None, x.stride(0), *lengths)
    return output


def both(tile: Tile, block: str, x: torch.Tensor) -> object:
    first, second = room(block, x), room(block, x.t())
    launch(quantize_kernel, tile, x, *first, *second, x.stride(0), *BLOCKS[block])
    return first, second


def dequantize(tile: Tile, block: str, codes: torch.Tensor, scales: torch.Tensor) -> object:
    target = torch.empty_like(codes, dtype=torch.bfloat16)
    lengths = BLOCKS.get(block, (1 if block == "row" else 1 << 30, 1 << 30))
    launch(dequantize_kernel, tile, codes, scales, target, *lengths)
    return target


def cast(tile: Tile, block: str, x: torch.Tensor, scale: torch.Tensor) -> object:
    codes, turned = x.new_empty(x.shape, dtype=FP8), x.new_empty(x.shape[::-1], dtype=FP8)
    amax = torch.zeros_like(scale)
    launch(cast_kernel, tile, x, scale, codes, turned, amax, x.stride(0))
    return codes, turned, amax


def candidates(spec: dict[str, Any]) -> list[Callable[..., object]]:
    """The job's kernel at each tile size. There is no kernel that computes a per-tensor scale."""
    kind, block = spec["kind"], spec["block"]
    if kind == "Dequantize":
        return [partial(dequantize, tile) for tile in FLAT]
    if kind == "Cast":
        return [partial(cast, tile) for tile in SQUARE[:2] + TURNING]
    if kind == "Both":
        return [partial(both, tile) for tile in SQUARE + (TURNING if block == "mx" else [])]
    row = [(1, triton.next_power_of_2(spec["shape"][1]), warps) for warps in (2, 4, 8, 16)]
    tiles = {"tensor": [], "row": row, "128x128": SQUARE}.get(block, FLAT)
    return [partial(quantize, tile) for tile in tiles]
