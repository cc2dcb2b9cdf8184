"""The GEMM's peers: cuBLAS, helped by Triton where it needs it, and a fused Triton kernel.

    wavetile-bench gemm --peers benches/peers/gemm.py

That command starts this file as a worker. benches/src/gemm/worker.rs describes its requests, and
benches/src/gemm/jobs.rs the fields of a job.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from gemm_triton import BLOCK, CONFIGS, Config, copied, finished, fused
from harness import SETS, TYPES, Sampler, serve

Job = dict[str, Any]
# One launch. It returns the result, or its codes and their scales.
Launch = Callable[[], Any]
DEVICE = "cuda"


@dataclass(frozen=True)
class Inputs:
    """A is M x K and B is K x N, however they are stored."""

    a: torch.Tensor
    b: torch.Tensor
    a_scales: torch.Tensor
    b_scales: torch.Tensor
    bias: torch.Tensor


# A peer does its one-time setup, as a user would, and returns the launch to time.
Peer = Callable[[Job, Inputs], Launch]


def int32(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31


def noise(elements: int, seed: int) -> torch.Tensor:
    """The values of benches/src/noise.rs. The masks make the shifts logical."""
    bits = torch.arange(elements, dtype=torch.int32, device=DEVICE)
    bits ^= int32(seed)
    bits *= int32(0x9E3779B1)
    bits ^= (bits >> 15) & 0x1FFFF
    bits *= int32(0x85EBCA77)
    bits ^= (bits >> 13) & 0x7FFFF
    level = (bits & 1023) + ((bits >> 10) & 1023) + ((bits >> 22) & 1023)
    return (level.float() - 1534.5) / 512.0


def has_blocks(job: Job) -> bool:
    return bool(job["scales"].endswith("blocks"))


def inputs(job: Job, number: int) -> Inputs:
    """The input set of `inputs` in benches/src/gemm/reference.rs."""
    (m, n, k), (a, b), scales = job["shape"], job["operands"], job["scales"]
    a_scales, b_scales = (1, 1), (1, n if scales == "columns" else 1)
    if has_blocks(job):
        k_blocks, n_blocks = math.ceil(k / BLOCK), math.ceil(n / BLOCK)
        a_scales, b_scales = (m, k_blocks), (k_blocks, n_blocks)
    tensors = []
    for index, (name, (rows, columns), column_major, positive) in enumerate(
        [
            (a, (m, k), job["transposed"][0], job["positive"]),
            (b, (k, n), job["transposed"][1], job["positive"]),
            ("f32", a_scales, scales == "blocks", True),
            ("f32", b_scales, has_blocks(job), True),
            ("bf16", (1, n), False, False),
        ]
    ):
        values = noise(rows * columns, (5 * number + index + 1) * 0x9E3779B9)
        values = (values.abs() if positive else values).to(TYPES[name])
        tensors.append(values.view(columns, rows).T if column_major else values.view(rows, columns))
    return Inputs(*tensors)


def cublas(job: Job, x: Inputs) -> Launch:
    """Quantised weights are dequantised before timing, and keep their memory order."""
    b = (x.b.float() * x.b_scales).to(x.a.dtype) if job["scales"] == "columns" else x.b
    return lambda: x.a @ b


def cublas_with_gelu(_job: Job, x: Inputs) -> Launch:
    """cuBLASLt's own bias and tanh GELU."""
    bias = x.bias.flatten().to(x.a.dtype)
    return lambda: torch._addmm_activation(bias, x.a, x.b, use_gelu=True)


def cublas_then_triton(_job: Job, x: Inputs) -> Launch:
    return lambda: finished(x.a @ x.b, x.bias)


def fused_triton(config: Config, job: Job, x: Inputs) -> Launch:
    return lambda: fused(config, x.a, x.b, x.bias, job["transposed"])


def padded_shape(job: Job) -> list[int]:
    """M, N and K, padded to the sizes that cuBLAS accepts in fp8."""
    multiples = (4, BLOCK, 4 * BLOCK) if has_blocks(job) else (1, 16, 16)
    return [math.ceil(a / b) * b for a, b in zip(job["shape"], multiples, strict=True)]


def needs_copy(job: Job) -> tuple[bool, bool]:
    """Whether A and B must be padded, or transposed so that K is their contiguous axis."""
    (m, n, k), padded, transposed = job["shape"], padded_shape(job), job["transposed"]
    return (
        transposed[0] or (m, k) != (padded[0], padded[2]),
        not transposed[1] or (n, k) != (padded[1], padded[2]),
    )


def column_major(scales: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    padded = torch.ones(columns, rows, device=DEVICE).T
    padded[: scales.shape[0], : scales.shape[1]] = scales
    return padded


def scaled_mm(job: Job, x: Inputs) -> Launch:
    """Copying the operands is timed. The scales are rearranged before timing."""
    (m, n, k), (copy_a, copy_b) = padded_shape(job), needs_copy(job)
    a_scales, b_scales = x.a_scales, x.b_scales
    if has_blocks(job):
        a_scales = column_major(x.a_scales, m, k // BLOCK)
        b_scales = column_major(x.b_scales, k // BLOCK, n // BLOCK)
    result = TYPES[job["result"]]

    def launch() -> Any:
        a = copied(x.a, m, k) if copy_a else x.a
        b = copied(x.b.T, n, k).T if copy_b else x.b
        return torch._scaled_mm(a, b, a_scales, b_scales, out_dtype=result, use_fast_accum=False)

    return launch


def peers(job: Job) -> dict[str, Peer]:
    if job["group"] == "manual":
        # For this job, the peer is wavetile's `Gemm`.
        return {}
    if job["result"] == "e4m3":
        tiles = {f"Triton {config}": partial(fused_triton, config) for config in CONFIGS}
        return {"cuBLAS, then Triton": cublas_then_triton, **tiles}
    if job["gelu"]:
        return {"cuBLAS": cublas_with_gelu}
    if job["scales"] == "none":
        return {"cuBLAS": cublas}
    if job["scales"] == "columns":
        return {f"cuBLAS, {job['operands'][0]} weights": cublas}
    copies = "".join(name for name, needed in zip("AB", needs_copy(job), strict=True) if needed)
    return {f"copy {copies}, cuBLAS" if copies else "cuBLAS": scaled_mm}


def read(output: Any, places: dict[str, list[int]]) -> list[float | None]:
    def picked(matrix: torch.Tensor, step: int) -> torch.Tensor:
        rows = torch.stack([matrix[row].float() for row in places["rows"]]).cpu()
        return rows[:, [column // step for column in places["columns"]]]

    if isinstance(output, tuple):
        values = picked(output[0], 1) * picked(output[1], BLOCK)
    else:
        values = picked(output, 1)
    return [value if math.isfinite(value) else None for value in values.flatten().tolist()]


class Server:
    def __init__(self) -> None:
        self.samplers: dict[str, Sampler] = {}
        # The input sets that the loaded tasks share.
        self.sets: list[Inputs] = []

    def answer(self, request: dict[str, Any]) -> Any:
        if request["do"] == "list":
            return list(peers(request["job"]))
        if request["do"] == "sample":
            return self.samplers[request["who"]].sample_in_turn()
        if request["do"] == "clear":
            self.samplers.clear()
            self.sets.clear()
            torch.cuda.empty_cache()
            return None
        job, who = request["job"], request["who"]
        peer = peers(job)[who]
        if request["do"] == "run":
            return read(peer(job, inputs(job, 0))(), request["places"])
        self.sets = self.sets or [inputs(job, number) for number in range(SETS)]
        launches = [peer(job, x) for x in self.sets]
        launches[0]()
        self.samplers[who] = Sampler(lambda number: launches[number]())
        return read(self.samplers[who].outputs[0], request["places"])


if __name__ == "__main__":
    serve(Server().answer)
