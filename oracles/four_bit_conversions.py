"""Prints the SHA-256 of what ml_dtypes makes of each conversion from or to a four-bit format.

    pip install ml_dtypes numpy
    python oracles/four_bit_conversions.py > crates/suite/src/four_bits/conversions.txt

crates/suite/src/four_bits/formats.rs builds the same inputs and hashes its results likewise, with
one byte for each four-bit code. NaN is left out, because libraries do not agree on its code.
"""

import hashlib
from typing import Any

import conversion_digests
import ml_dtypes
import numpy as np
from numpy.typing import NDArray

PACKED: dict[str, np.dtype[Any]] = {
    "e2m1": np.dtype(ml_dtypes.float4_e2m1fn),
    "i4": np.dtype(ml_dtypes.int4),
    "u4": np.dtype(ml_dtypes.uint4),
}
INTEGERS: dict[str, np.dtype[Any]] = {
    "i8": np.dtype(np.int8),
    "u8": np.dtype(np.uint8),
    "i32": np.dtype(np.int32),
    "u32": np.dtype(np.uint32),
    "i64": np.dtype(np.int64),
}
TYPES = conversion_digests.TYPES | INTEGERS | PACKED


def inputs(source: str) -> NDArray[Any]:
    """Every code of a narrow type, and every tie with its neighbours in f32.

    An integer type has the numbers from -20 to 20 around 0 and around each power of two, wrapped.
    """
    dtype = TYPES[source]
    if source in PACKED:
        return np.arange(16, dtype=np.uint8).view(dtype)
    if source in INTEGERS:
        centres = np.array([0] + [1 << bit for bit in range(8 * dtype.itemsize)], np.uint64)
        return (centres.view(np.int64)[:, None] + np.arange(-20, 21)).ravel().astype(dtype)
    values = conversion_digests.inputs(source, "e4m3")
    return np.asarray(values[~np.isnan(values.astype(np.float32))])


def convert(values: NDArray[Any], target: str) -> bytes:
    """The converted bytes. A cast to an integer truncates and wraps, so this rounds and clips."""
    wide = values.astype(np.float64)
    if target[0] in "iu":
        limits = ml_dtypes.iinfo(TYPES[target])
        wide = np.clip(np.rint(wide), limits.min, limits.max).astype(np.int64)
    result = wide.astype(TYPES[target])
    return (result.view(np.uint8) & 15 if target in PACKED else result).tobytes()


def main() -> None:
    """Prints one line for each source and target."""
    print(f"# Made by oracles/four_bit_conversions.py with ml_dtypes {ml_dtypes.__version__}.")
    np.seterr(over="ignore", invalid="ignore")
    for source in TYPES:
        for target in TYPES:
            if source in PACKED or target in PACKED:
                print(source, target, hashlib.sha256(convert(inputs(source), target)).hexdigest())


if __name__ == "__main__":
    main()
