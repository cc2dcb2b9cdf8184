"""Triton kernels for the GEMM's peers: a product fused with bias, GELU and 1x128 e4m3 output, that
epilogue alone, and a copy that transposes and pads an fp8 operand for cuBLAS."""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

BLOCK = 128
Quantized = tuple[torch.Tensor, torch.Tensor]


class Config(NamedTuple):
    height: int
    depth: int
    warps: int
    stages: int
    # Whether the operands are loaded, and the codes stored, through descriptors.
    tma_loads: bool = True
    tma_stores: bool = True
    # The number of persistent workgroups on each SM. 0 means one workgroup for each tile.
    resident: int = 0
    # Whether the kernel has producer warps. Triton 3.6 cannot compile those with `tma_stores`.

    def __str__(self) -> str:
        copies = "L" * self.tma_loads + "S" * self.tma_stores
        return (
            f"{self.height}x{BLOCK}x{self.depth} w{self.warps} s{self.stages}"
            + (f" tma{copies}" if copies else "")
            + (f" p{self.resident}" if self.resident else "")
        )


CONFIGS = [
    Config(64, 64, 4, 2),
    Config(64, 64, 4, 2, tma_loads=False, tma_stores=False),
    Config(64, 64, 4, 2, tma_stores=False),
    Config(64, 64, 4, 2, resident=3),
    Config(64, 64, 4, 3),
    Config(128, 32, 4, 4),
    Config(128, 64, 4, 2),
    Config(128, 64, 4, 2, tma_stores=False),
    Config(128, 64, 4, 2, tma_loads=False, tma_stores=False),
    Config(128, 64, 4, 3, tma_stores=False),
    Config(128, 64, 4, 3, resident=2),
    Config(128, 64, 8, 2),
    Config(128, 64, 8, 3),
    Config(128, 64, 8, 3, tma_loads=False, tma_stores=False),
    Config(128, 64, 8, 3, resident=2),
    Config(256, 64, 8, 4, resident=1),
]


@triton.jit
def epilogue(sums, bias, codes, scales, top, left, m, n, tma: tl.constexpr):  # type: ignore[no-untyped-def]
    """A tile is one scale block wide, and N is a whole number of blocks."""
    rows, columns = top + tl.arange(0, sums.shape[0]), left + tl.arange(0, 128)
    z = sums + tl.load(bias + columns).to(tl.float32)[None, :]
    argument = z * (0.7978845608 + 0.0356774081 * (z * z))
    tanh = tl.inline_asm_elementwise(
        "tanh.approx.f32 $0, $1;", "=f,f", [argument], tl.float32, is_pure=True, pack=1
    )
    # This is twice the GELU. The factor 1/2 goes into the scale, which saves a multiplication for
    # each element.
    doubled = z + z * tanh
    scale = tl.maximum(0.5 * tl.max(tl.abs(doubled), 1), 1e-10) / 448.0
    quantized = (doubled * (0.5 / scale)[:, None]).to(tl.float8e4nv)
    if tma:
        codes.store([top, left], quantized)
    else:
        tl.store(codes + rows[:, None] * n + columns[None, :], quantized, rows[:, None] < m)
    tl.store(scales + rows * (n // 128) + left // 128, scale, rows < m)


@triton.jit
def operand(  # type: ignore[no-untyped-def]
    source,
    first,
    start,
    length,
    k,
    size: tl.constexpr,
    depth: tl.constexpr,
    along_k: tl.constexpr,
    tma: tl.constexpr,
    whole_steps: tl.constexpr,
):
    """Loads `size` rows of A or columns of B, for `depth` elements of K."""
    if tma:
        tile = source.load([first, start]) if along_k else source.load([start, first]).T
    else:
        # Rows beyond the end wrap around, and are never stored.
        outer = ((first + tl.arange(0, size)) % length)[:, None]
        inner = (start + tl.arange(0, depth))[None, :]
        pointers = source + (outer * k + inner if along_k else inner * length + outer)
        tile = tl.load(pointers) if whole_steps else tl.load(pointers, inner < k, 0.0)
    return tile


@triton.jit
def fused_kernel(  # type: ignore[no-untyped-def]
    a,
    b,
    bias,
    codes,
    scales,
    m,
    n,
    k,
    height: tl.constexpr,
    depth: tl.constexpr,
    a_along_k: tl.constexpr,
    b_along_k: tl.constexpr,
    tma_loads: tl.constexpr,
    tma_stores: tl.constexpr,
    whole_steps: tl.constexpr,
    workgroups: tl.constexpr,
):
    """Tiles are ordered in bands of eight tile rows.

    If `workgroups` is 0, each program computes one tile.
    """
    first, across, down = tl.program_id(0), n // 128, tl.cdiv(m, height)
    turns = tl.cdiv(across * down - first, workgroups) if workgroups else 1
    flatten: tl.constexpr = workgroups > 0
    for turn in tl.range(0, turns, flatten=flatten):
        tile = first + turn * workgroups
        band, within = tile // (8 * across), tile % (8 * across)
        tall = tl.minimum(down - band * 8, 8)
        top, left = (band * 8 + within % tall) * height, within // tall * 128
        sums = tl.zeros((height, 128), tl.float32)
        for step in range(tl.cdiv(k, depth)):
            start = step * depth
            x = operand(a, top, start, m, k, height, depth, a_along_k, tma_loads, whole_steps)
            y = operand(b, left, start, n, k, 128, depth, b_along_k, tma_loads, whole_steps)
            sums = tl.dot(x, y.T, sums)
        epilogue(sums, bias, codes, scales, top, left, m, n, tma_stores)


@cache
def multiprocessors() -> int:
    return int(torch.cuda.get_device_properties(0).multi_processor_count)


def outputs(like: torch.Tensor, m: int, n: int) -> Quantized:
    if n % BLOCK:
        raise ValueError(f"N is not a multiple of {BLOCK}")
    return (
        like.new_empty((m, n), dtype=torch.float8_e4m3fn),
        like.new_empty((m, n // BLOCK), dtype=torch.float32),
    )


def fused(
    config: Config, a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor, transposed: list[bool]
) -> Quantized:
    (m, k), n, along_k = a.shape, b.shape[1], (not transposed[0], transposed[1])

    def source(matrix: torch.Tensor, size: int, along_k: bool) -> object:
        if not config.tma_loads:
            return matrix
        if along_k:
            return TensorDescriptor.from_tensor(matrix, [size, config.depth])
        return TensorDescriptor.from_tensor(matrix.T, [config.depth, size])

    codes, scales = outputs(a, m, n)
    tile, workgroups = [config.height, BLOCK], config.resident * multiprocessors()
    tiles = triton.cdiv(m, config.height) * (n // BLOCK)
    fused_kernel[(min(workgroups or tiles, tiles),)](
        *(source(a, config.height, along_k[0]), source(b.T, BLOCK, along_k[1]), bias),
        TensorDescriptor.from_tensor(codes, tile) if config.tma_stores else codes,
        *(scales, m, n, k, config.height, config.depth, *along_k),
        *(config.tma_loads, config.tma_stores, k % config.depth == 0),
        workgroups,
        num_warps=config.warps,
        num_stages=config.stages,
    )
    return codes, scales


@triton.jit
def finish_kernel(product, bias, codes, scales, m, n):  # type: ignore[no-untyped-def]
    top, left = tl.program_id(1) * 32, tl.program_id(0) * 128
    rows, columns = (top + tl.arange(0, 32))[:, None], (left + tl.arange(0, 128))[None, :]
    sums = tl.load(product + rows * n + columns, rows < m, 0.0).to(tl.float32)
    epilogue(sums, bias, codes, scales, top, left, m, n, False)


def finished(product: torch.Tensor, bias: torch.Tensor) -> Quantized:
    m, n = product.shape
    codes, scales = outputs(product, m, n)
    finish_kernel[(n // BLOCK, triton.cdiv(m, 32))](product, bias, codes, scales, m, n)
    return codes, scales


@triton.jit
def copy_kernel(source, target, rows, columns, row_stride, column_stride, height, width):  # type: ignore[no-untyped-def]
    row = (tl.program_id(1) * 64 + tl.arange(0, 64))[:, None]
    column = (tl.program_id(0) * 128 + tl.arange(0, 128))[None, :]
    inside = (row < rows) & (column < columns)
    tile = tl.load(source + row * row_stride + column * column_stride, inside, 0)
    tl.store(target + row * width + column, tile, (row < height) & (column < width))


def copied(matrix: torch.Tensor, height: int, width: int) -> torch.Tensor:
    """A row-major copy, padded with zeros. PyTorch's own transposing copy of bytes is slow."""
    target = matrix.new_empty((height, width), dtype=torch.uint8)
    copy_kernel[(triton.cdiv(width, 128), triton.cdiv(height, 64))](
        matrix.view(torch.uint8), target, *matrix.shape, *matrix.stride(), height, width
    )
    return target.view(matrix.dtype)
