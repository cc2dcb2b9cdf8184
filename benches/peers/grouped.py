"""Peers of the grouped GEMM: `torch._grouped_mm` alone, and compiled layers.

    wavetile-bench grouped --peers benches/peers/grouped.py

Both are in bf16, with the job's own group sizes. A job in fp8 is compared with the compiled layer.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from harness import SETS, Launch, Peers, serve
from torch import Tensor

Kernel = Callable[..., Tensor]


def product(a: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    result: Tensor = torch._grouped_mm(a, weights.transpose(1, 2), offs=ends)
    return result


def gate(x: Tensor, weights: Tensor, ends: Tensor, tokens: Tensor) -> Tensor:
    gates, ups = product(x[tokens], weights, ends).chunk(2, dim=1)
    result: Tensor = torch.nn.functional.silu(gates) * ups
    return result


def down(
    hidden: Tensor, weights: Tensor, ends: Tensor, tokens: Tensor, routing: Tensor, count: int
) -> Tensor:
    rows = product(hidden, weights, ends).float() * routing[:, None]
    return rows.new_zeros(count, rows.shape[1]).index_add_(0, tokens, rows)


def launches(job: dict[str, Any]) -> dict[str, Launch]:
    sizes, count, (n, k) = job["sizes"], job["tokens"], job["weights"]
    normal = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    ends = torch.tensor(sizes, device="cuda").cumsum(0).int()
    tokens = torch.cat([torch.randperm(count)[:size].sort().values for size in sizes]).cuda()
    weights = [normal(len(sizes), n, k) for _ in range(SETS)]
    routed = [normal(len(tokens), k) for _ in range(SETS)]
    inputs = [normal(count, k) for _ in range(SETS)] if job["is_gate"] else routed
    others = () if job["is_gate"] else (torch.rand(len(tokens), device="cuda"), count)
    layer = COMPILED[job["is_gate"]]
    peers: dict[str, Launch] = {
        "torch.compile": lambda at: layer(inputs[at], weights[at], ends, tokens, *others)
    }
    if job["is_bf16"]:
        # The GEMM alone, on rows that are already gathered.
        peers["_grouped_mm"] = lambda at: product(routed[at], weights[at], ends)
    return peers


COMPILED: list[Kernel] = [torch.compile(down, dynamic=False), torch.compile(gate, dynamic=False)]

if __name__ == "__main__":
    torch._dynamo.config.recompile_limit = 1000
    serve(Peers(launches).answer)
