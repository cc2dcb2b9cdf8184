"""The four-bit benchmark's formats in plain PyTorch.

This code is both the reference and the input to torch.compile.
"""

from typing import NamedTuple

import torch
from harness import TYPES
from torch import Tensor


class Scheme(NamedTuple):
    # e2m1, e4m3, int4 or int8.
    codes: str
    # The number of consecutive elements in a row that share a scale.
    group: int
    # e8m0 for the MX formats, e4m3 for NVFP4, and f32, f16 or bf16 for integers.
    scales: str
    zero_points: bool

    @property
    def bits(self) -> int:
        return 4 if self.codes in ("e2m1", "int4") else 8

    @property
    def scale_type(self) -> torch.dtype:
        return torch.uint8 if self.scales == "e8m0" else TYPES[self.scales]


class Quantized(NamedTuple):
    # Packed two to a byte, with the low nibble first.
    codes: Tensor
    scales: Tensor
    # One zero point in each byte.
    zero_points: Tensor | None


def power_of_two(exponents: Tensor) -> Tensor:
    return (exponents.int() << 23).view(torch.float32)


def divided(values: Tensor, divisor: float) -> Tensor:
    """Divides exactly. PyTorch would multiply by the inexact reciprocal of a Python number."""
    return values / values.new_full((), divisor)


def to_e2m1(values: Tensor) -> Tensor:
    """Rounds to e2m1, with ties to even."""
    size = values.abs()
    code = (size > 0.25).int() + (size >= 0.75) + (size > 1.25) + (size >= 1.75)
    return code + (size > 2.5) + (size >= 3.5) + (size > 5.0) + 8 * values.signbit()


def from_e2m1(codes: Tensor) -> Tensor:
    size = (codes & 7).float()
    size = torch.where(size < 4, size * 0.5, torch.where(size < 7, size - 2, 6.0))
    return torch.where(codes > 7, -size, size)


def quantize(scheme: Scheme, x: Tensor, divisor: Tensor) -> Quantized:
    """Quantises with the default recipes. `divisor` is NVFP4's tensor scale."""
    blocks, zero_points = x.float().unflatten(1, (-1, scheme.group)), None
    amax = blocks.abs().amax(2, keepdim=True)
    if scheme.scales == "e8m0":
        if scheme.codes == "e2m1":
            scales = (((amax.view(torch.int32) + (1 << 21)) >> 23) - 2).clamp(min=0)
        else:
            scales = (divided(amax, 448).view(torch.int32) + 0x7FFFFF) >> 23
        scaled = blocks * power_of_two(254 - scales)
    elif scheme.scales == "e4m3":
        scales = (divisor * divided(amax, 6)).clamp(max=448).to(scheme.scale_type).float()
        scales = torch.where(scales == 0, 0.125, scales)
        scaled = blocks / (scales / divisor)
    else:
        half = 1 << (scheme.bits - 1)
        least = blocks.amin(2, keepdim=True).clamp(max=0)
        greatest = blocks.amax(2, keepdim=True).clamp(min=0)
        span = greatest - least if scheme.zero_points else 2 * amax
        scales = divided(span, 2 * half - 1).to(scheme.scale_type).float()
        scales = torch.where(scales == 0, torch.finfo(scheme.scale_type).eps, scales)
        scaled = blocks / scales
        if scheme.zero_points:
            shift = (-half - least / scales).clamp(-half, half - 1).round()
            scaled, zero_points = scaled + shift, shift[..., 0].to(torch.int8)
        scaled = scaled.clamp(-half, half - 1).round()

    scaled = scaled.flatten(1)
    if scheme.codes == "e4m3":
        codes = scaled.to(TYPES["e4m3"]).view(torch.uint8)
    else:
        codes = to_e2m1(scaled) if scheme.codes == "e2m1" else scaled.int()
    if scheme.bits == 4:
        codes = (codes[:, ::2] & 15) | (codes[:, 1::2] << 4)
    return Quantized(codes.to(torch.uint8), scales[..., 0].to(scheme.scale_type), zero_points)


def nibbles(codes: Tensor) -> Tensor:
    return torch.stack([codes & 15, codes >> 4], 2).flatten(1).int()


def dequantize(scheme: Scheme, tensor: Quantized, divisor: Tensor, dtype: torch.dtype) -> Tensor:
    if scheme.codes == "e2m1":
        values = from_e2m1(nibbles(tensor.codes))
    elif scheme.codes == "int4":
        values = ((nibbles(tensor.codes) ^ 8) - 8).float()
    else:
        values = tensor.codes.view(TYPES.get(scheme.codes, torch.int8)).float()
    values = values.unflatten(1, (-1, scheme.group))
    if tensor.zero_points is not None:
        values = values - tensor.zero_points[..., None]
    scales = power_of_two(tensor.scales) if scheme.scales == "e8m0" else tensor.scales.float()
    if scheme.scales == "e4m3":
        scales = scales / divisor
    return (values * scales[..., None]).flatten(1).to(dtype)
