"""Peers for each GEMM in the results file: cuBLAS, cuBLAS with torch.compile, and fused Triton."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from harness import Job, Launch, random
from triton.tools.tensor_descriptor import TensorDescriptor

Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], Any]
# Rows, K of a step, warps, stages, and whether the tensor copy engine loads the operands.
Config = tuple[int, int, int, int, bool]

BLOCK = 128
CONFIGS: list[Config] = [
    (rows, depth, warps, stages, engine)
    for rows, depth, warps, stages in [
        (64, 64, 4, 2),
        (64, 64, 4, 3),
        (128, 32, 4, 4),
        (128, 64, 4, 2),
        (128, 64, 4, 3),
        (128, 64, 8, 2),
        (128, 64, 8, 3),
        (256, 64, 8, 3),
    ]
    for engine in (False, True)
]


def cublas(a: torch.Tensor, b: torch.Tensor, _bias: torch.Tensor) -> torch.Tensor:
    return a @ b.T


def quantised(d: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """1x128 blocks of e4m3 under the default recipe."""
    blocks = d.float().unflatten(1, (-1, BLOCK))
    scales = blocks.abs().amax(2, keepdim=True).clamp(min=1e-10) / 448.0
    codes = (blocks / scales).clamp(-448.0, 448.0).to(torch.float8_e4m3fn)
    return codes.flatten(1), scales.squeeze(2)


def bias_after(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor) -> Any:
    return quantised(torch.nn.functional.gelu((a @ b.T).float() + bias, approximate="tanh"))


def gelu_in_cublas(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """cuBLASLt's own bias and tanh GELU."""
    return torch._addmm_activation(bias, a, b.T, use_gelu=True)


def then(first: Kernel, second: Callable[[torch.Tensor], Any]) -> Kernel:
    return lambda a, b, bias: second(first(a, b, bias))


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
    engine: tl.constexpr,
):
    """N is whole blocks. Tiles are taken in bands of eight rows of them."""
    across = n // 128
    band, within = tl.program_id(0) // (8 * across), tl.program_id(0) % (8 * across)
    down = tl.minimum(tl.cdiv(m, height) - band * 8, 8)
    top, block = (band * 8 + within % down) * height, within // down
    rows, columns = top + tl.arange(0, height), block * 128 + tl.arange(0, 128)
    sums = tl.zeros((height, 128), tl.float32)
    for start in range(0, k, depth):
        if engine:
            left, right = a.load([top, start]), b.load([block * 128, start])
        else:
            inner = start + tl.arange(0, depth)[None, :]
            left = tl.load(a + rows[:, None] * k + inner)
            right = tl.load(b + columns[:, None] * k + inner)
        sums = tl.dot(left, right.T, sums)
    z = sums + tl.load(bias + columns).to(tl.float32)[None, :]
    argument = z * (0.7978845608 + 0.0356774081 * (z * z))
    tanh = tl.inline_asm_elementwise(
        "tanh.approx.f32 $0, $1;", "=f,f", [argument], tl.float32, is_pure=True, pack=1
    )
    half = 0.5 * z
    d = half + half * tanh
    scale = tl.maximum(tl.max(tl.abs(d), 1), 1e-10) / 448.0
    q = (d / scale[:, None]).to(tl.float8e4nv)
    tl.store(codes + rows[:, None] * n + columns[None, :], q, rows[:, None] < m)
    tl.store(scales + rows * across + block, scale, rows < m)


def fused(config: Config, a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor) -> Any:
    (m, k), n, (height, depth, warps, stages, engine) = a.shape, b.shape[0], config
    codes = torch.empty(m, n, dtype=torch.float8_e4m3fn, device="cuda")
    scales = torch.empty(m, n // BLOCK, device="cuda")
    left = TensorDescriptor.from_tensor(a, [height, depth]) if engine else a
    right = TensorDescriptor.from_tensor(b, [BLOCK, depth]) if engine else b
    fused_kernel[(triton.cdiv(m, height) * (n // BLOCK),)](
        *(left, right, bias, codes, scales, m, n, k, height, depth, engine),
        num_warps=warps,
        num_stages=stages,
    )
    return codes, scales


def check(kernel: Kernel, a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor) -> None:
    """A peer that computes something else is no peer."""
    codes, scales = (part[:BLOCK] for part in kernel(a, b, bias))
    z = a[:BLOCK].float() @ b.float().T + bias
    expected = torch.nn.functional.gelu(z, approximate="tanh")
    error = (codes.float() * scales.repeat_interleave(BLOCK, 1) - expected).norm() / expected.norm()
    if not error < 0.04:
        raise ValueError(f"its relative error is {error}")


def operands(rows: int, k: int, along_k: bool) -> list[torch.Tensor]:
    if along_k:
        return random(torch.bfloat16, rows, k)
    return [matrix.T for matrix in random(torch.bfloat16, k, rows)]


def prepare(kernel: Kernel, spec: dict[str, Any]) -> Launch:
    """B is indexed as N x K, however it is stored."""
    (m, n, k), transposed = spec["gemm"], spec["transposed"]
    a, b = operands(m, k, not transposed[0]), operands(n, k, transposed[1])
    bias = random(torch.bfloat16, n)
    if spec["ending"] == "fp8":
        check(kernel, a[0], b[0], bias[0])
    return lambda number: kernel(a[number], b[number], bias[number])


def configs(m: int, k: int) -> list[Config]:
    """Only the copy engine masks what is beyond the operands."""
    return [it for it in CONFIGS if it[4] or (m % it[0], k % it[1]) == (0, 0)]


def jobs(specs: list[dict[str, Any]]) -> Iterator[Job]:
    for line in specs:
        if "gemm" not in line["spec"]:
            continue
        (m, _, k), epilogue = line["spec"]["gemm"], line["spec"]["ending"]
        kernels: list[tuple[str, Kernel]]
        if epilogue == "plain":
            kernels = [("cuBLAS", cublas)]
        elif epilogue == "gelu":
            kernels = [("cuBLAS", gelu_in_cublas)]
        else:
            kernels = [
                ("cuBLAS+compile", torch.compile(bias_after, dynamic=False)),
                ("cuBLAS+compile", then(gelu_in_cublas, torch.compile(quantised, dynamic=False))),
            ]
            kernels += [("triton", partial(fused, config)) for config in configs(m, k)]
        for who, kernel in kernels:
            yield Job(line["job"], who, 0, partial(prepare, kernel, line["spec"]))
