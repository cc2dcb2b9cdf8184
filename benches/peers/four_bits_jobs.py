"""The inputs of each job of the four-bit benchmark, its peers, and the results that they must give.

benches/src/four_bits/jobs.rs describes the fields of a job.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import four_bits_convert as convert
import four_bits_formats as formats
import four_bits_gemm as gemm
import grouped
import torch
from four_bits_formats import Quantized, Scheme
from harness import TYPES, Launch
from torch import Tensor

Job = dict[str, Any]
DEVICE = "cuda"
# A large matrix repeats its rows with this period, so the matrix and its reference are quick to
# compute. The period is prime, so a kernel that reads the wrong row gets different values.
PERIOD = 509
# `torch._weight_int4pack_mm` takes many milliseconds for more rows than this.
MOST_INT4PACK_ROWS = 256


def scheme_of(job: Job) -> Scheme:
    return Scheme(**job["scheme"])


def has_whole_groups(job: Job) -> bool:
    """Whether K is whole groups of a multiple of 8 elements, as the four-bit peers require."""
    group: int = job["scheme"]["group"]
    return bool(job["weights"][1] % group == 0 and group % 8 == 0)


class Inputs:
    """Each list has one entry for each input set, and is built when a peer first needs it."""

    def __init__(self, job: Job) -> None:
        self.job, self.scheme, self.dtype = job, scheme_of(job), TYPES[job["wide"]]
        self.sets, (self.n, self.k) = range(job["sets"]), job["weights"]
        self.routing = job["experts"]
        count = len(self.routing["sizes"]) if self.routing else 1
        self.index = torch.arange(count * self.n, device=DEVICE) % PERIOD
        self.period = (0.02 * torch.randn(PERIOD, self.k, device=DEVICE)).to(self.dtype)
        self.divisor = 2688 / self.period.float().abs().amax().reshape(1)

    def repeated(self, tensor: Quantized) -> Quantized:
        codes, scales, zero_points = tensor
        # PyTorch cannot index fp8.
        scales = scales.view(torch.uint8)[self.index].view(scales.dtype)
        zero_points = None if zero_points is None else zero_points[self.index]
        return Quantized(codes[self.index], scales, zero_points)

    def values_of(self, tensor: Quantized, dtype: torch.dtype) -> Tensor:
        return formats.dequantize(self.scheme, tensor, self.divisor, dtype)

    @cached_property
    def quantized_period(self) -> Quantized:
        return formats.quantize(self.scheme, self.period, self.divisor)

    @cached_property
    def values(self) -> Tensor:
        """The dequantised values of one period of the weights, in f32."""
        if not has_whole_groups(self.job):
            return self.period.float()
        return self.values_of(self.quantized_period, torch.float32)

    @cached_property
    def sources(self) -> list[Tensor]:
        return [self.period[self.index] for _ in self.sets]

    @cached_property
    def plain(self) -> list[Quantized]:
        return [self.repeated(self.quantized_period) for _ in self.sets]

    @cached_property
    def reordered(self) -> list[Quantized]:
        period = gemm.reordered(self.scheme, self.quantized_period)
        return [gemm.by_columns(self.repeated(period)) for _ in self.sets]

    @cached_property
    def widened(self) -> list[Tensor]:
        return [self.values.to(self.dtype)[self.index] for _ in self.sets]

    @cached_property
    def activations(self) -> list[Tensor]:
        rows = self.routing["tokens"] if self.routing else self.job["rows"]
        return [torch.randn(rows, self.k, device=DEVICE, dtype=self.dtype) for _ in self.sets]

    @cached_property
    def routes(self) -> tuple[Tensor, Tensor]:
        """The row offsets of the experts, and the token index of each row."""
        sizes, count = self.routing["sizes"], self.routing["tokens"]
        tokens = torch.cat([torch.randperm(count)[:size].sort().values for size in sizes])
        return torch.tensor([0, *sizes]).cumsum(0).int().to(DEVICE), tokens.to(DEVICE)

    @cached_property
    def product(self) -> Tensor:
        """The product for the first input set, in f32 and with no gate."""
        sums = self.activations[0].float() @ self.values.T
        if not self.routing:
            return sums[:, self.index]
        starts, tokens = self.routes
        expert = torch.repeat_interleave(starts.diff().long())
        return sums[tokens].gather(1, self.index.view(-1, self.n)[expert])


# Fails if the result for the first input set is wrong.
Check = Callable[[Inputs, Any], None]


@dataclass(frozen=True)
class Entrant:
    """One variant of a peer's kernel for a job. Only each peer's fastest variant is reported."""

    who: str
    way: str
    prepare: Callable[[Inputs], Launch]
    check: Check


def check_conversion(tolerance: float, inputs: Inputs, found: Tensor | Quantized) -> None:
    """Compares the values of the first, the last and some other rows."""
    rows = torch.linspace(0, inputs.n - 1, 200, device=DEVICE).long()
    if isinstance(found, tuple):
        codes, scales, zero_points = found
        scales = scales.view(torch.uint8)[rows].view(scales.dtype)
        sample = Quantized(codes[rows], scales, None if zero_points is None else zero_points[rows])
        values = inputs.values_of(sample, torch.float32)
    else:
        values = found[rows]
    expected = inputs.values[rows % PERIOD].to(values.dtype).float()
    if not (values.float() - expected).norm() <= tolerance * expected.norm():
        raise ValueError("WRONG RESULT: it is not PyTorch's")


def check_product(is_gated: bool, inputs: Inputs, found: Tensor) -> None:
    expected = inputs.product
    if is_gated:
        gate, up = expected.chunk(2, dim=1)
        expected = torch.nn.functional.silu(gate) * up
    most = 0.03 * (expected.abs() + 2 * expected.square().mean().sqrt())
    if not ((found - expected).abs() <= most).all():
        raise ValueError("WRONG RESULT: it is not the product in f32")


def copy(kernel: Callable[[Tensor, Tensor], Tensor], inputs: Inputs) -> Launch:
    """A copy that moves as many bytes as the job. `harness.copies` explains its length."""
    words = inputs.job["bytes"] // 8
    words -= words % 8192 if words > 1 << 20 else 0
    sources = [torch.randn(words, device=DEVICE) for _ in inputs.sets]
    targets = [torch.empty_like(source) for source in sources]
    return lambda at: kernel(targets[at], sources[at])


def copies() -> Iterator[Entrant]:
    for kernel in (torch.Tensor.copy_, lambda to, source: torch.neg(source, out=to)):
        yield Entrant("copy", "", partial(copy, kernel), lambda _inputs, _found: None)


def quantizing(kernel: Callable[..., Quantized], x: Inputs) -> Launch:
    sources = x.sources
    return lambda at: kernel(x.scheme, sources[at], x.divisor)


def dequantizing(kernel: Callable[..., Tensor], x: Inputs) -> Launch:
    plain = x.plain
    return lambda at: kernel(x.scheme, plain[at], x.divisor, x.dtype)


def compiled(prepare: Callable[..., Launch], function: Callable[..., Any], x: Inputs) -> Launch:
    options = {"emulate_precision_casts": True}
    return prepare(torch.compile(function, dynamic=False, options=options), x)


def conversions(job: Job) -> Iterator[Entrant]:
    """Triton must be exact. torch.compile may divide approximately, which changes a few codes."""
    ways: dict[str, tuple[Any, ...]] = {
        "quantize": (quantizing, formats.quantize, convert.quantize),
        "dequantize": (dequantizing, formats.dequantize, convert.dequantize),
    }
    prepare, plain, kernel = ways[job["kind"]]
    close, exact = partial(check_conversion, 0.05), partial(check_conversion, 0.0)
    yield Entrant("torch.compile", "", partial(compiled, prepare, plain), close)
    is_quantize = job["kind"] == "quantize"
    for config in convert.quantizing(scheme_of(job)) if is_quantize else convert.DEQUANTIZING:
        yield Entrant("Triton", str(config), partial(prepare, partial(kernel, config)), exact)


def cublas(x: Inputs) -> Launch:
    a, weights = x.activations, [it.T for it in x.widened]
    if x.job["k_by_n"]:
        weights = [it.contiguous() for it in weights]
    return lambda at: a[at] @ weights[at]


def int4pack(x: Inputs) -> Launch:
    """PyTorch's kernel takes unsigned codes, high nibble first.

    It dequantises them as (code - 8) * scale + offset.
    """
    a, packed = x.activations, []
    for codes, scales, zero_points in x.plain:
        offsets = scales * 0 if zero_points is None else -scales * zero_points
        pairs = torch.stack([scales.T, offsets.T], 2).bfloat16().contiguous()
        swapped = ((codes << 4) | (codes >> 4)) ^ 0x88
        packed.append((torch._convert_weight_to_int4pack(swapped, 8), x.scheme.group, pairs))
    return lambda at: torch._weight_int4pack_mm(a[at], *packed[at])


def through_workspace(config: convert.Config, x: Inputs) -> Launch:
    a, widen = x.activations, dequantizing(partial(convert.dequantize, config), x)
    return lambda at: torch.nn.functional.linear(a[at], widen(at))


def fused(config: gemm.Config, x: Inputs) -> Launch:
    a, weights = x.activations, x.plain if config.dot_scaled else x.reordered
    kernel: Callable[..., Tensor] = gemm.experts if x.routing else gemm.dense
    routes = x.routes if x.routing else ()
    return lambda at: kernel(config, x.scheme, a[at], weights[at], x.divisor, *routes)


def fused_entrants(job: Job, configs: list[gemm.Config]) -> Iterator[Entrant]:
    scheme, (n, k), is_gated = scheme_of(job), job["weights"], job["kind"] == "experts"
    if scheme.bits != 4 or not has_whole_groups(job):
        return
    for config in configs:
        suits = k % config.depth == 0 and config.depth % scheme.group == 0
        suits &= not is_gated or n % config.width == 0
        if suits and (not config.dot_scaled or (scheme.scales, job["wide"]) == ("e8m0", "bf16")):
            check = partial(check_product, is_gated)
            yield Entrant("Triton", str(config), partial(fused, config), check)


def products(job: Job) -> Iterator[Entrant]:
    rows, (n, k), check = job["rows"], job["weights"], partial(check_product, False)
    yield Entrant("cuBLAS", "", cublas, check)
    if not has_whole_groups(job):
        return
    is_int4 = (scheme_of(job).codes, job["wide"]) == ("int4", "bf16")
    if is_int4 and rows <= MOST_INT4PACK_ROWS and n % 8 == 0 and k % 128 == 0:
        yield Entrant("int4pack", "", int4pack, check)
    ways = list(fused_entrants(job, gemm.FEW_ROWS * (rows <= 64) + gemm.MANY_ROWS * (rows > 16)))
    yield from ways
    if rows > 16 or not ways:
        config = convert.DEQUANTIZING[1]
        yield Entrant("Triton", f"{config}, then cuBLAS", partial(through_workspace, config), check)


def wide_experts(is_layer: bool, x: Inputs) -> Launch:
    """The peers of grouped.py. The GEMM-only peer gets rows that are already gathered."""
    a, (starts, tokens) = x.activations, x.routes
    weights, ends = [it.view(-1, x.n, x.k) for it in x.widened], starts[1:].clone()
    if is_layer:
        return lambda at: grouped.COMPILED[True](a[at], weights[at], ends, tokens)
    routed = [it[tokens] for it in a]
    return lambda at: grouped.product(routed[at], weights[at], ends)


def entrants(job: Job) -> list[Entrant]:
    """Lists the variants for a job, without using the device."""
    if job["kind"] == "gemm":
        return list(products(job))
    if job["kind"] != "experts":
        return [*copies(), *(conversions(job) if has_whole_groups(job) else [])]
    wide = [
        Entrant(who, "", partial(wide_experts, is_layer), partial(check_product, is_layer))
        for who, is_layer in [("torch.compile", True), ("_grouped_mm", False)]
    ]
    return [*(wide if job["wide"] == "bf16" else []), *fused_entrants(job, gemm.EXPERTS)]
