"""Prints the SHA-256 of what each four-bit or integer recipe gives in the library that defines it.

    pip install torch torchao compressed-tensors nvidia-modelopt ml_dtypes
    python oracles/four_bit_recipes.py > crates/suite/src/four_bits/recipes.txt

crates/suite/src/four_bits/oracle.rs builds the same inputs and hashes its results likewise. The
libraries run on a CPU, and get the values as f32.

With `--differences`, it prints small inputs on which the libraries disagree instead.
"""

import argparse
import hashlib
from collections.abc import Iterator
from importlib.metadata import version
from typing import NamedTuple

import ml_dtypes
import numpy as np
import torch
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from conversion_digests import TYPES
from quantization_digests import scrambled
from torch import Tensor
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import get_fp_scale, to_dtype, to_mx

ROWS, ALIGNED, RAGGED = 14, 256, 251
NOTHING = torch.empty(0)


class Case(NamedTuple):
    """One line of the output. `tops` has the greatest exponent field of each matrix."""

    library: str
    source: str
    columns: int
    tops: str
    target: str
    block: str
    recipe: str
    option: str = "plain"

    def width(self) -> int:
        """The number of columns in a block."""
        named = {"mx": 32, "nv": 16, "row": self.columns}
        return named.get(self.block) or int(self.block.removeprefix("1x"))


class Results(NamedTuple):
    """The results for one matrix. The codes and the zero points have one element in each byte."""

    codes: Tensor
    scales: Tensor
    values: Tensor
    zero_points: Tensor = NOTHING
    tensor_scale: Tensor = NOTHING


def matrix(source: str, columns: int, top: int) -> Tensor:
    """Values whose exponent field is at most `top`, and decreases from row to row.

    A `top` of 0 gives zeros. Rows 1 to 3 have two fraction bits. Their values lie on rounding ties
    and on the MX rules' thresholds, or one step above or below. Row 4 is positive, row 5 is
    negative, and row 6 starts with zeros.
    """
    info = ml_dtypes.finfo(TYPES[source])
    row, column = np.indices((ROWS, columns), np.int64)
    first = scrambled(((top * ROWS + row) * ALIGNED + column).astype(np.uint32))
    fall = row * row // 7 + (first >> 8) % (1 + (row + column // 32) % 6)
    fields = np.maximum(top - fall, 0) << info.nmant | scrambled(first) >> (32 - info.nmant)
    coarse = fields >> (info.nmant - 2) << (info.nmant - 2)
    fields[1:4] = np.maximum(coarse[1:4] + [[0], [1], [-1]], 0)
    fields[6, :128] = 0
    fields *= top > 0
    signs = (first >> 31).astype(np.int64)
    signs[4], signs[5] = 0, 1
    # There is no -0, since only torchao keeps its sign.
    bits = fields | (signs * (fields > 0)) << (info.bits - 1)
    values = bits.astype(f"<u{info.bits // 8}").view(TYPES[source]).astype(np.float32)
    return torch.from_numpy(values)


def unpacked(packed: Tensor) -> Tensor:
    """Unpacks two codes from each byte, low nibble first."""
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def by_torchao(values: Tensor, case: Case) -> Results:
    """The three MX rules on e2m1."""
    rule = {"mx-floor": "FLOOR", "mx-even": "EVEN", "mx-up": "RCEIL"}[case.recipe]
    scales, packed = to_mx(values, torch.float4_e2m1fn_x2, 32, ScaleCalculationMode[rule])
    restored = to_dtype(packed, scales, torch.float4_e2m1fn_x2, 32, torch.float32)
    return Results(unpacked(packed), get_fp_scale(scales), restored)


def by_modelopt(values: Tensor, _: Case) -> Results:
    """NVFP4 with a multiplier. Both zeros dequantise to +0."""
    # Importing ModelOpt needs `torch.jit.script`, which PyTorch 2.16 lacks. NVFP4 does not use it.
    vars(torch.jit).setdefault("script", lambda function: function)
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    tensor, scales, multiplier = NVFP4QTensor.quantize(values, 16)
    restored = tensor.dequantize(scale=scales, double_scale=multiplier, block_sizes={-1: 16})
    codes = unpacked(tensor._quantized_data)
    return Results(codes, scales.float(), restored, tensor_scale=multiplier)


def arguments(case: Case) -> QuantizationArgs:
    """How compressed-tensors names the scheme."""
    if case.target.startswith("e"):
        preset = {"e2m1 mx": "MXFP4A16", "e2m1 nv": "NVFP4A16", "e4m3 mx": "MXFP8A16"}
        return preset_name_to_scheme(preset[f"{case.target} {case.block}"], ["Linear"]).weights
    narrow = {"bf16": torch.bfloat16, "f16": torch.float16}
    return QuantizationArgs(
        num_bits=int(case.target[1:]),
        type="int",
        symmetric=case.target.startswith("i") and "zero-points" not in case.option,
        strategy="channel" if case.block == "row" else "group",
        group_size=None if case.block == "row" else case.width(),
        scale_dtype=narrow.get(case.option.split("+")[-1]),
    )


def by_compressed_tensors(values: Tensor, case: Case) -> Results:
    """MX with the even rule, NVFP4 with a divisor, and the integers."""
    args = arguments(case)
    divisor = generate_gparam(values.min(), values.max()) if case.block == "nv" else None
    blocks = values.unflatten(-1, (-1, case.width()))
    scales, zeros = calculate_qparams(blocks.amin(-1), blocks.amax(-1), args, divisor)
    zeros = None if args.symmetric else zeros
    rounded = quantize(values, scales, zeros, args, global_scale=divisor)
    if args.type == "int":
        rounded = rounded.to(torch.int8)
    restored = dequantize(rounded, scales, zeros, args, global_scale=divisor)
    if case.target == "e2m1":
        codes = unpacked(pack_fp4_to_uint8(rounded))
        return Results(codes, scales, restored, NOTHING, NOTHING if divisor is None else divisor)
    if case.target == "e4m3":
        return Results(rounded.to(torch.float8_e4m3fn).view(torch.uint8), scales, restored)

    # The library computes signed codes, and adds half of the range as it packs them.
    count = 1 << args.num_bits
    offset = count // 2 if case.target.startswith("u") else 0
    codes, points = (
        ((it.int() + offset) % count).to(torch.uint8)
        for it in (rounded, NOTHING if zeros is None else zeros)
    )
    return Results(codes, scales, restored, points)


LIBRARIES = {
    "torchao": by_torchao,
    "compressed-tensors": by_compressed_tensors,
    "modelopt": by_modelopt,
}


def digest(case: Case) -> str:
    """Hashes each part of the results, one after another, over all matrices."""
    every = []
    for top in case.tops.split(","):
        values = matrix(case.source, case.columns, int(top))
        # The libraries want whole blocks. Zeros change no block's scale or zero point.
        padded = torch.nn.functional.pad(values, (0, -case.columns % case.width()))
        whole = LIBRARIES[case.library](padded, case)
        codes, restored = (it[:, : case.columns] for it in (whole.codes, whole.values))
        every.append(whole._replace(codes=codes, values=restored))
    parts = (it.numpy().tobytes() for part in zip(*every, strict=True) for it in part)
    return hashlib.sha256(b"".join(parts)).hexdigest()


def cases() -> Iterator[Case]:
    """Each recipe, on the matrices for which its library gives a sound result."""
    usual = "127,121,135,100,190,253"
    # If a scale is 2^-127, torchao divides by a different scale from the one that it stores. Its
    # cases therefore have no tiny blocks.
    for source, columns, recipe in [
        ("bf16", ALIGNED, "mx-even"),
        ("f32", RAGGED, "mx-even"),
        ("f32", RAGGED, "mx-floor"),
        ("bf16", ALIGNED, "mx-up"),
    ]:
        yield Case("torchao", source, columns, f"{usual},0", "e2m1", "mx", recipe)

    # ModelOpt gives NaN scales to a matrix of zeros.
    for source, columns in [("bf16", ALIGNED), ("f32", RAGGED)]:
        yield Case("modelopt", source, columns, f"{usual},20,12,3", "e2m1", "nv", "modelopt")

    tops = {"f16": "15,30,9,1,0", "bf16": f"{usual},20,12,3,0", "f32": f"{usual},20,12,3,0"}
    for source, columns, scheme in [
        ("bf16", ALIGNED, "e2m1 mx default"),
        ("f32", RAGGED, "e2m1 mx default"),
        ("bf16", ALIGNED, "e4m3 mx mx-even"),
        ("bf16", ALIGNED, "e2m1 nv default"),
        ("f32", RAGGED, "e2m1 nv default"),
        ("bf16", ALIGNED, "i4 1x128 default"),
        ("f32", RAGGED, "i4 1x32 default zero-points"),
        ("bf16", ALIGNED, "u4 1x128 default"),
        ("f16", ALIGNED, "i4 1x64 default f16"),
        ("bf16", ALIGNED, "i4 1x128 default zero-points+bf16"),
        ("f32", RAGGED, "i4 1x128 default f16"),
        ("bf16", ALIGNED, "i8 row default"),
        ("f32", RAGGED, "i8 row default zero-points"),
        ("f16", ALIGNED, "u8 row default"),
    ]:
        yield Case("compressed-tensors", source, columns, tops[source], *scheme.split())


def print_differences() -> None:
    """Quantises one block that starts with a few values, and prints what comes back."""
    for values, block, recipes in [
        ([6.0, -0.0, -0.1], "mx", ["torchao mx-even", "compressed-tensors default"]),
        ([6.0, -0.0, -0.1], "nv", ["modelopt modelopt", "compressed-tensors default"]),
        ([2.0**-126], "mx", ["torchao mx-even", "torchao mx-up", "compressed-tensors default"]),
        ([1.75 * 2.0**127], "mx", ["torchao mx-even", "compressed-tensors default"]),
        ([96.0 + 2.0**-17], "mx", ["torchao mx-up"]),
        ([0.0], "nv", ["modelopt modelopt", "compressed-tensors default"]),
    ]:
        print(f"{values} in {block} blocks:")
        row = torch.nn.functional.pad(torch.tensor([values]), (0, 32 - len(values)))
        for library, recipe in map(str.split, recipes):
            found = LIBRARIES[library](row, Case(library, "f32", 32, "", "e2m1", block, recipe))
            codes, restored = (it[0, : len(values)].tolist() for it in (found.codes, found.values))
            scale = found.scales[0, 0].item()
            print(f"  {library} {recipe}: codes {codes}, scale {scale}, values {restored}")


def main() -> None:
    """Prints one line for each case."""
    parser = argparse.ArgumentParser(description="Digests of the four-bit and integer recipes.")
    parser.add_argument("--differences", action="store_true", help="show where libraries disagree")
    if parser.parse_args().differences:
        print_differences()
        return
    names = ["torch", "torchao", "compressed-tensors", "nvidia-modelopt"]
    versions = ", ".join(f"{name} {version(name)}" for name in names)
    print(f"# Made by oracles/four_bit_recipes.py with {versions}.")
    for case in cases():
        print(*case, digest(case))


if __name__ == "__main__":
    main()
