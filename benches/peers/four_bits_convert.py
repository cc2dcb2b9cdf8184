"""Triton kernels that quantise and dequantise with the exact arithmetic of four_bits_formats.py."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from four_bits_formats import Quantized, Scheme
from torch import Tensor


class Config(NamedTuple):
    # The number of elements that one program handles.
    elements: int
    warps: int
    # Whether a block is loaded in pieces of 16 bytes, so that one thread holds all of it.
    pieces: bool = False

    def __str__(self) -> str:
        return f"{self.elements} w{self.warps}" + " pieces" * self.pieces


BLOCKS = [Config(e, w) for e, w in [(1024, 1), (2048, 4), (4096, 4), (8192, 4)]]
SHORT_BLOCKS = [Config(e, w, True) for e, w in [(2048, 2), (4096, 4), (8192, 4)]]
ROWS = [Config(1, warps) for warps in (4, 8, 16)]
DEQUANTIZING = [Config(e, w) for e, w in [(1024, 4), (2048, 4), (4096, 4), (8192, 4)]]


def quantizing(scheme: Scheme) -> list[Config]:
    return ROWS if scheme.group > 128 else BLOCKS + SHORT_BLOCKS * (scheme.group <= 32)


@triton.jit
def greater(a, b):  # type: ignore[no-untyped-def]
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def block_maximum(values):  # type: ignore[no-untyped-def]
    return tl.reduce(tl.reduce(values, 2, greater), 1, greater)


@triton.jit
def quotients(values, divisors):  # type: ignore[no-untyped-def]
    """Divides with one correctly rounded reciprocal for each block, and an FMA correction.

    The result is rounded as a true division is.
    """
    inverse = tl.div_rn(1.0, divisors)[:, None, None]
    estimate = values * inverse
    return tl.fma(tl.fma(-estimate, divisors[:, None, None], values), inverse, estimate)


@triton.jit
def to_e2m1(scaled, signs):  # type: ignore[no-untyped-def]
    """Rounds to e2m1 by adding 2^22 times the value's power of two.

    The low bits of the sum then hold the rounded value.
    """
    size = tl.minimum(tl.abs(scaled), 6.0)
    power = (tl.maximum(size, 1.0).to(tl.uint32, bitcast=True) & 0x7F800000) + 0x0B000000
    bits = (size + power.to(tl.float32, bitcast=True)).to(tl.uint32, bitcast=True)
    return ((bits + (bits >> 22) - 298) & 7) | ((signs.to(tl.uint32, bitcast=True) >> 28) & 8)


@triton.jit
def quantize_kernel(  # type: ignore[no-untyped-def]
    source,
    words,
    scales,
    zero_points,
    divisor,
    blocks,
    kind: tl.constexpr,
    bits: tl.constexpr,
    group: tl.constexpr,
    epsilon: tl.constexpr,
    count: tl.constexpr,
    pieces: tl.constexpr,
    piece: tl.constexpr,
):
    """A program handles `count` blocks.

    Each block is loaded in `pieces` parts of `piece` elements.
    """
    block = tl.program_id(0) * count + tl.arange(0, count)
    first = (tl.arange(0, pieces) * piece)[None, :, None]
    within, there = first + tl.arange(0, piece)[None, None, :], (block < blocks)[:, None, None]
    offsets = block[:, None, None] * group + within
    x = tl.load(source + offsets, there & (within < group), 0.0).to(tl.float32)
    amax = block_maximum(tl.abs(x))
    stored: tl.constexpr = scales.dtype.element_ty
    if stored == tl.uint8:
        if kind == "e2m1":
            scale = tl.maximum(((amax.to(tl.int32, bitcast=True) + (1 << 21)) >> 23) - 2, 0)
        else:
            scale = (tl.div_rn(amax, 448.0).to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23
        scaled = x * ((254 - scale) << 23).to(tl.float32, bitcast=True)[:, None, None]
        scale = tl.where(amax < float("inf"), scale, 255)
    elif kind == "e2m1":
        tensor_scale = tl.load(divisor)
        scale = (tensor_scale * tl.div_rn(amax, 6.0)).to(stored).to(tl.float32)
        scale = tl.where(scale == 0, 0.125, scale)
        scaled = quotients(x, tl.div_rn(scale, tensor_scale))
    else:
        half: tl.constexpr = 1 << (bits - 1)
        span = 2 * amax
        if zero_points is not None:
            below = greater(block_maximum(-x), 0.0)
            span = greater(block_maximum(x), 0.0) + below
        scale = tl.div_rn(span, 2.0 * half - 1).to(stored).to(tl.float32)
        scale = tl.where(scale == 0, epsilon, scale)
        scaled = quotients(x, scale)
        # Adding this number rounds to an integer, which is then in the low bits.
        rounder: tl.constexpr = 12582912.0
        if zero_points is not None:
            shift = (tl.minimum(tl.div_rn(below, scale) - half, half - 1.0) + rounder) - rounder
            tl.store(zero_points + block, shift.to(tl.int8), block < blocks)
            scaled += shift[:, None, None]
        scaled = tl.minimum(tl.maximum(scaled, -1.0 * half), half - 1.0) + rounder
    tl.store(scales + block, scale.to(stored), block < blocks)

    if kind == "e2m1":
        codes = to_e2m1(scaled, x)
    elif kind == "e4m3":
        codes = scaled.to(tl.float8e4nv).to(tl.uint8, bitcast=True).to(tl.uint32)
    else:
        codes = scaled.to(tl.uint32, bitcast=True) & ((1 << bits) - 1)
    each: tl.constexpr = 32 // bits
    codes = tl.reshape(codes, (count, pieces, piece // each, each))
    packed = tl.sum(codes << (tl.arange(0, each) * bits).to(tl.uint32), 3)
    word = first // each + tl.arange(0, piece // each)[None, None, :]
    at = words + block[:, None, None] * (group // each) + word
    tl.store(at, packed.to(tl.int32, bitcast=True), there & (word < group // each))


@triton.jit
def dequantize_kernel(  # type: ignore[no-untyped-def]
    codes,
    scales,
    zero_points,
    divisor,
    target,
    runs,
    kind: tl.constexpr,
    group: tl.constexpr,
    count: tl.constexpr,
):
    """A program handles `count` groups of eight consecutive elements."""
    run, place = (tl.program_id(0) * count + tl.arange(0, count))[:, None], tl.arange(0, 8)[None, :]
    # Without this, a thread loads several neighbouring words, and its values go through LDS.
    run = tl.max_contiguous(run, (1, 1))
    there, block = run < runs, run // (group // 8)
    if kind == "e2m1" or kind == "int4":
        # Each code is moved to the top four bits.
        top = tl.load(codes.to(tl.pointer_type(tl.int32)) + run, there) << (28 - 4 * place)
        if kind == "e2m1":
            values = ((top >> 6) & -0x7E400000).to(tl.float32, bitcast=True) * 2.0**126
        else:
            values = (top >> 28).to(tl.float32)
    else:
        element: tl.constexpr = tl.int8 if kind == "int8" else tl.float8e4nv
        values = tl.load(codes + run * 8 + place, there).to(element, bitcast=True).to(tl.float32)
    if zero_points is not None:
        values -= tl.load(zero_points + block, there).to(tl.float32)
    scale = tl.load(scales + block, there)
    if scale.dtype == tl.uint8:
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif kind == "e2m1":
        scale = tl.div_rn(scale.to(tl.float32), tl.load(divisor))
    values *= scale.to(tl.float32)
    tl.store(target + run * 8 + place, values.to(target.dtype.element_ty), there)


def quantize(config: Config, scheme: Scheme, x: Tensor, divisor: Tensor) -> Quantized:
    (rows, columns), width = x.shape, triton.next_power_of_2(scheme.group)
    codes = x.new_empty((rows, columns * scheme.bits // 8), dtype=torch.uint8)
    scales = x.new_empty((rows, columns // scheme.group), dtype=scheme.scale_type)
    zero_points = torch.empty_like(scales, dtype=torch.int8) if scheme.zero_points else None
    epsilon = 0.0 if scheme.scales == "e8m0" else torch.finfo(scheme.scale_type).eps
    count, piece = max(config.elements // width, 1), 8 if config.pieces else width
    quantize_kernel[(triton.cdiv(scales.numel(), count),)](
        *(x, codes.view(torch.int32), scales, zero_points, divisor, scales.numel()),
        *(scheme.codes, scheme.bits, scheme.group, epsilon, count, width // piece, piece),
        num_warps=config.warps,
    )
    return Quantized(codes, scales, zero_points)


def dequantize(
    config: Config, scheme: Scheme, tensor: Quantized, divisor: Tensor, dtype: torch.dtype
) -> Tensor:
    rows, blocks = tensor.scales.shape
    target = tensor.codes.new_empty((rows, blocks * scheme.group), dtype=dtype)
    dequantize_kernel[(triton.cdiv(target.numel(), config.elements),)](
        *(*tensor, divisor, target, target.numel() // 8),
        *(scheme.codes, scheme.group, config.elements // 8),
        num_warps=config.warps,
    )
    return target
