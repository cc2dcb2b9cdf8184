"""Prints the SHA-256 of what NumPy and ml_dtypes make of each quantisation recipe.

    pip install ml_dtypes numpy
    python oracles/quantization_digests.py > crates/suite/src/quantization/digests.txt

crates/suite/src/quantization/oracle.rs builds the same inputs and hashes its results likewise.
"""

import hashlib
from collections.abc import Iterator

import ml_dtypes
import numpy as np
from conversion_digests import TYPES, convert
from numpy.typing import NDArray
from recipes import Floats, scaled, scales_of

ROWS, RAGGED, ALIGNED = 261, 301, 256
FP8 = ["e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz"]
BLOCKS = {"row": (1, RAGGED), "1x128": (1, 128), "128x128": (128, 128), "mx": (1, 32)}
# The greatest exponent field in each square of 128, for fields of 8 and of 5 bits.
EXPONENTS = {
    8: [[127, 120, 90], [5, 110, 60], [254, 200, 140]],
    5: [[15, 10, 5], [2, 12, 7], [30, 25, 20]],
}


def scrambled(number: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """A hash that any language can repeat."""
    bits = number * np.uint32(0x9E3779B1)
    bits = (bits ^ (bits >> 15)) * np.uint32(0x85EBCA77)
    return np.asarray(bits ^ (bits >> 13), np.uint32)


def inputs(source: str, columns: int) -> Floats:
    """Inputs with many magnitudes, subnormals and zero blocks.

    Beyond index 256 there are also huge values, NaN and infinity.
    """
    info = ml_dtypes.finfo(TYPES[source])
    row, column = np.indices((ROWS, RAGGED), np.uint32)
    first = scrambled(row * RAGGED + column)
    second = scrambled(first)
    top = np.array(EXPONENTS[info.nexp])[row // 128, column // 128]
    exponent = np.maximum(top - row % 4 - (first >> 8) % (1 + row % 24), 0)
    fields = exponent << info.nmant | second >> (32 - info.nmant)
    fields[9] = fields[10, :128] = 0
    bits = fields | (first >> 31).astype(np.int64) << (info.bits - 1)
    values: Floats = bits.astype(f"<u{info.bits // 8}").view(TYPES[source]).astype(np.float32)
    values[5, 260], values[133, 290], values[134, 257] = np.nan, np.inf, -np.inf
    return values[:columns, :columns]


def amax(values: Floats, block: str) -> tuple[Floats, tuple[int, int]]:
    """The greatest magnitude of each block, and the block's lengths."""
    height, width = BLOCKS.get(block, (ROWS, RAGGED))
    rows, columns = values.shape
    padded = np.pad(np.abs(values), [(0, -rows % height), (0, -columns % width)])
    blocks = padded.reshape(padded.shape[0] // height, height, -1, width)
    return blocks.max(axis=(1, 3)), (height, width)


def digest(source: str, columns: int, target: str, block: str, recipe: str, option: str) -> str:
    """Hashes the codes, the scales as f32, and the dequantised values in the source's type."""
    values = inputs(source, columns)
    bound = np.float32(224 if option == "224" else ml_dtypes.finfo(TYPES[target]).max)
    largest, (height, width) = amax(values, block)
    scales = scales_of(largest, block, recipe, option, bound)
    spread = scales.repeat(height, 0).repeat(width, 1)[: len(values), :columns]
    codes = convert(scaled(values, spread, recipe, bound), TYPES[target], saturate=True)

    elements = np.frombuffer(codes, TYPES[target]).astype(np.float32).reshape(values.shape)
    limit = np.float32(ml_dtypes.finfo(TYPES[source]).max)
    products = elements * spread
    finite = np.isfinite(elements) & np.isfinite(spread)
    products = np.where(finite, np.clip(products, -limit, limit), products)
    # Convert from f64, since `convert` leaves NaNs unchanged if the array already has the target
    # type.
    floats = [(scales, "f32"), (products, source)]
    tail = [convert(it.astype(np.float64), TYPES[name], saturate=False) for it, name in floats]
    return hashlib.sha256(b"".join([codes, *tail])).hexdigest()


def cases() -> Iterator[tuple[str, int, str, str, str, str]]:
    """Every recipe and option on bf16, and each block and fp8 type on f16 and on f32."""
    for target_number, target in enumerate(FP8):
        for block_number, block in enumerate(["tensor", *BLOCKS]):
            names = ["default", "deepseek", "deepgemm", "aiter"]
            variants = [(name, "plain") for name in names] + [("default", "power-of-two")]
            if block == "mx":
                variants = [("default", "plain"), ("mx-floor", "plain")]
            if target == "e4m3fnuz":
                variants.append(("default", "224"))
            # With a per-tensor scale, one huge value or NaN would hide all the other values.
            columns = ALIGNED if block == "tensor" else RAGGED
            for recipe, option in variants:
                yield "bf16", columns, target, block, recipe, option
            if target == "e4m3":
                yield "bf16", RAGGED + ALIGNED - columns, target, block, "default", "plain"
            source = ["f16", "f32"][(target_number + block_number) % 2]
            yield source, columns, target, block, "default", "plain"


def main() -> None:
    """Prints one line for each case."""
    print(f"# Made by oracles/quantization_digests.py with NumPy {np.__version__}.")
    np.seterr(all="ignore")
    for case in cases():
        print(*case, digest(*case))


if __name__ == "__main__":
    main()
