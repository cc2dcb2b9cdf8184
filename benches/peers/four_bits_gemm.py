"""Triton GEMMs on four-bit weights, both dense and grouped.

The weights are the left operand of each MMA. They can then be widened in registers, and a small M
wastes little of the MMA. They are reordered ahead of time, as for `torch._weight_int4pack_mm`.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from four_bits_formats import Quantized, Scheme, nibbles
from torch import Tensor


class Config(NamedTuple):
    # One step covers `width` rows of the weights and `depth` elements of K.
    width: int
    depth: int
    warps: int
    stages: int
    # Split-K uses as many parts as it can without exceeding this number of programs.
    programs: int = 1
    # The maximum number of activation rows in a tile.
    height: int = 16
    # Whether the kernel leaves MXFP4 in its plain order, and widens it with `tl.dot_scaled`.
    dot_scaled: bool = False

    def __str__(self) -> str:
        tile = f"{self.height}x{self.width}x{self.depth} w{self.warps} s{self.stages}"
        return tile + f" p{self.programs}" * (self.programs > 1) + " dot_scaled" * self.dot_scaled


FEW_ROWS = [
    Config(128, 256, 8, 4, 128),
    Config(128, 256, 8, 3, 256),
    Config(64, 256, 4, 5, 128),
    Config(64, 256, 4, 3, 256),
    Config(64, 256, 4, 3, 512),
    Config(64, 128, 4, 6, 256),
    Config(128, 128, 4, 4, 512),
    Config(32, 512, 2, 3, 512, dot_scaled=True),
]
MANY_ROWS = [Config(128, 128, 8, 3, 128, height=256), Config(256, 128, 8, 3, 128, height=128)]
EXPERTS = [
    Config(64, 256, 4, 3),
    Config(128, 256, 4, 3),
    Config(128, 128, 4, 4),
    Config(32, 512, 2, 3, height=8, dot_scaled=True),
]

# A 16-bit word holds four e2m1 codes. Each tuple gives the positions of bits 0 to 3 of one code.
# One shift and one mask then give the code's value / 2^126 as a bf16. The last code is the
# exception: it is stored in the bits that the others leave free.
E2M1_BITS = [(6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 10, 11, 14)]


def reordered(scheme: Scheme, weights: Quantized) -> Quantized:
    """Reorders each run of 32 codes so that 16-bit word i holds codes i, i + 8, i + 16 and i + 24.

    Each int4 scale is packed together with the offset that `widened` subtracts.
    """
    quarters = nibbles(weights.codes).unflatten(1, (-1, 4, 8)).short()
    words = torch.zeros_like(quarters[:, :, 0])
    for number, codes in enumerate(quarters.unbind(2)):
        if scheme.codes == "int4":
            words |= (codes ^ 8) << (4 * number)
            continue
        for bit, place in enumerate(E2M1_BITS[number]):
            words |= ((codes >> bit) & 1) << place
    scales = weights.scales
    if scheme.codes == "int4":
        offsets = torch.full_like(scales, 136, dtype=torch.bfloat16)
        if weights.zero_points is not None:
            offsets += weights.zero_points
        scales = torch.stack([scales.bfloat16(), offsets], 2).view(torch.int32).flatten(1)
    return Quantized(words.flatten(1), scales, None)


def by_columns(weights: Quantized) -> Quantized:
    """Stores the scales of reordered weights as a column-major matrix of 32-bit words."""
    scales = weights.scales
    return weights._replace(scales=scales.view(torch.int32).T.contiguous().view(scales.dtype))


@triton.constexpr_function
def extraction(kind: str, quarter: int) -> str:
    """The PTX that turns one code of each of the two words in $1 into the bits of a bf16."""
    if kind == "int4":
        # ORing a code into the low bits of bf16 128.0 gives 128 + code.
        code = f"shr.u32 t, $1, {4 * quarter}; lop3.b32 $0, t, 0x000F000F, 0x43004300, 0xEA;"
    elif quarter < 3:
        code = f"shl.b32 t, $1, {3 * quarter}; and.b32 $0, t, 0x81C081C0;"
    else:
        code = "shl.b32 t, $1, 1; and.b32 t, t, 0x80008000;"
        code += " shr.u32 u, $1, 3; lop3.b32 t, u, 0x01800180, t, 0xEA;"
        code += " shr.u32 u, $1, 7; lop3.b32 $0, u, 0x00400040, t, 0xEA;"
    return "{ .reg .b32 t, u; " + code + " }"


@triton.jit
def extracted(words, kind: tl.constexpr, quarter: tl.constexpr):  # type: ignore[no-untyped-def]
    bits = tl.inline_asm_elementwise(
        extraction(kind, quarter), "=r,r", [words], tl.bfloat16, is_pure=True, pack=2
    )
    return tl.reshape(bits, (words.shape[0], words.shape[1] // 8, 8))


@triton.jit
def paired(instruction: tl.constexpr, a, b):  # type: ignore[no-untyped-def]
    """An operation on two bf16 at once."""
    return tl.inline_asm_elementwise(
        instruction + ".rn.bf16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.bfloat16, is_pure=True, pack=2
    )


@triton.jit
def repeated(values, length: tl.constexpr):  # type: ignore[no-untyped-def]
    """Repeats the value of each group for its elements."""
    rows: tl.constexpr = values.shape[0]
    groups: tl.constexpr = values.shape[1]
    values = tl.broadcast_to(values[:, :, None], (rows, groups, length // groups))
    return tl.reshape(values, (rows, length))


@triton.jit
def widened(words, scales, kind: tl.constexpr):  # type: ignore[no-untyped-def]
    """Widens the weights to bf16, in their plain order.

    With a warpgroup MMA, this moves no value between threads.
    """
    depth: tl.constexpr = 4 * words.shape[1]
    low = tl.join(extracted(words, kind, 0), extracted(words, kind, 1))
    high = tl.join(extracted(words, kind, 2), extracted(words, kind, 3))
    values = tl.reshape(tl.permute(tl.join(low, high), (0, 1, 4, 3, 2)), (words.shape[0], depth))
    if kind == "int4":
        offsets = (scales >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
        values = paired("sub", values, repeated(offsets, depth))
        scales = scales.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        values = paired("mul", values, tl.full(values.shape, 2.0**126, tl.bfloat16))
        if scales.dtype == tl.uint8:
            scales = (scales.to(tl.uint16) << 7).to(tl.bfloat16, bitcast=True)
    return paired("mul", values, repeated(scales.to(tl.bfloat16), depth))


@triton.jit
def accumulate(  # type: ignore[no-untyped-def]
    x,
    words,
    scales,
    divisor,
    rows,
    has_row,
    columns,
    n,
    k,
    first,
    last,
    kind: tl.constexpr,
    group: tl.constexpr,
    depth: tl.constexpr,
    stages: tl.constexpr,
):
    """Multiplies `rows` of `x` by `columns`, over steps `first` to `last`.

    The result is transposed.
    """
    sums = tl.zeros((columns.shape[0], rows.shape[0]), tl.float32)
    blocks: tl.constexpr = depth // group
    in_word: tl.constexpr = 1 if kind == "int4" else 4
    block = tl.arange(0, blocks)
    by_column = block // in_word * in_word * n + block % in_word
    if kind == "e2m1":
        by_column = tl.max_contiguous(tl.multiple_of(by_column, 4), 4)
    # This leaves `k` unchanged, but tells the compiler the alignment of the rows.
    k = k // depth * depth
    for step in tl.range(first, last, num_stages=stages):
        element = step * depth + tl.arange(0, depth)
        right = tl.load(x + rows[None, :] * k + element[:, None], has_row[None, :], 0.0)
        if kind == "dot_scaled":
            byte = step * (depth // 2) + tl.arange(0, depth // 2)
            codes = tl.load(words + columns[:, None] * (k // 2) + byte)
            scale = tl.load(scales + columns[:, None] * (k // 32) + step * blocks + block)
            sums = tl.dot_scaled(codes, scale, "e2m1", right, None, "bf16", sums, fast_math=True)
        else:
            word = step * (depth // 4) + tl.arange(0, depth // 4)
            codes = tl.load(words + columns[:, None] * (k // 4) + word)
            scale = tl.load(scales + step * blocks * n + columns[:, None] * in_word + by_column)
            sums = tl.dot(widened(codes, scale, kind).to(right.dtype), right, sums)
    if scales.dtype.element_ty == tl.float8e4nv:
        sums *= 1.0 / tl.load(divisor)
    return sums


@triton.jit(do_not_specialize=["m", "parts"])
def dense_kernel(  # type: ignore[no-untyped-def]
    x,
    words,
    scales,
    divisor,
    result,
    workspace,
    arrivals,
    m,
    n,
    k,
    parts,
    kind: tl.constexpr,
    group: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    stages: tl.constexpr,
):
    """With split-K, the last program to finish a tile adds up the partial sums in the workspace."""
    rows = tl.program_id(0) * height + tl.arange(0, height)
    columns, part = tl.program_id(1) * width + tl.arange(0, width), tl.program_id(2)
    first, last = k // depth * part // parts, k // depth * (part + 1) // parts
    # Columns beyond the end wrap around, and are never stored.
    sums = accumulate(
        *(x, words, scales, divisor, rows, rows < m, columns % n, n, k, first, last),
        *(kind, group, depth, stages),
    )
    offsets = rows[None, :] * n + columns[:, None]
    inside = (rows < m)[None, :] & (columns < n)[:, None]
    if workspace is None:
        tl.store(result + offsets, sums.to(result.dtype.element_ty), inside)
    else:
        tl.store(workspace + part * m * n + offsets, sums, inside)
        tl.debug_barrier()
        arrived = arrivals + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        if tl.atomic_add(arrived, 1, sem="acq_rel") == parts - 1:
            total = tl.zeros((width, height), tl.float32)
            for other in tl.range(0, parts, loop_unroll_factor=4):
                total += tl.load(workspace + other * m * n + offsets, inside, cache_modifier=".cg")
            tl.store(result + offsets, total.to(result.dtype.element_ty), inside)
            tl.store(arrived, 0)


@triton.jit
def experts_kernel(  # type: ignore[no-untyped-def]
    x,
    words,
    scales,
    divisor,
    result,
    starts,
    tokens,
    all_n,
    n,
    k,
    kind: tl.constexpr,
    group: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    stages: tl.constexpr,
):
    """A tile has `width / 2` columns of the gate projection, and the same columns of `up`."""
    half: tl.constexpr = width // 2
    expert, left, place = tl.program_id(1), tl.program_id(0) * half, tl.arange(0, width)
    columns = expert * n + place // half * (n // 2) + left + place % half
    columns = tl.max_contiguous(tl.multiple_of(columns, 16), half)
    end = tl.load(starts + expert + 1)
    for top in range(tl.load(starts + expert), end, height):
        rows = top + tl.arange(0, height)
        sums = accumulate(
            *(x, words, scales, divisor, tl.load(tokens + rows, rows < end, 0), rows < end),
            *(columns, all_n, k, 0, k // depth, kind, group, depth, stages),
        )
        gate, up = tl.split(tl.permute(tl.reshape(sums, (2, half, height)), (1, 2, 0)))
        offsets = rows[None, :] * (n // 2) + left + tl.arange(0, half)[:, None]
        gated = (gate * tl.sigmoid(gate) * up).to(result.dtype.element_ty)
        tl.store(result + offsets, gated, (rows < end)[None, :])


@cache
def arrivals(device: torch.device) -> Tensor:
    """A counter for each tile. Each launch leaves them at zero."""
    return torch.zeros(1 << 16, dtype=torch.int32, device=device)


def constants(config: Config, scheme: Scheme, rows: int) -> tuple[object, ...]:
    # Triton uses warpgroup MMAs for tiles of 16 rows or more.
    least = 8 if config.dot_scaled else 16
    height = min(config.height, max(least, triton.next_power_of_2(rows)))
    kind = "dot_scaled" if config.dot_scaled else scheme.codes
    return kind, scheme.group, height, config.width, config.depth, config.stages


def dense(config: Config, scheme: Scheme, x: Tensor, weights: Quantized, divisor: Tensor) -> Tensor:
    (m, k), n = x.shape, len(weights.codes)
    down, across = triton.cdiv(m, config.height), triton.cdiv(n, config.width)
    parts = max(1, min(config.programs // (down * across), k // config.depth))
    result = x.new_empty((m, n))
    workspace = x.new_empty((parts, m, n), dtype=torch.float32) if parts > 1 else None
    dense_kernel[(down, across, parts)](
        *(x, *weights[:2], divisor, result, workspace, arrivals(x.device), m, n, k, parts),
        *constants(config, scheme, m),
        num_warps=config.warps,
    )
    return result


def experts(
    config: Config,
    scheme: Scheme,
    x: Tensor,
    weights: Quantized,
    divisor: Tensor,
    starts: Tensor,
    tokens: Tensor,
) -> Tensor:
    """The weights of all experts are one matrix. Each expert's N is a multiple of the width."""
    count, all_n = len(starts) - 1, len(weights.codes)
    n = all_n // count
    result = x.new_empty((len(tokens), n // 2))
    experts_kernel[(n // config.width, count)](
        *(x, *weights[:2], divisor, result, starts, tokens, all_n, n, x.shape[1]),
        *constants(config, scheme, config.height),
        num_warps=config.warps,
    )
    return result
