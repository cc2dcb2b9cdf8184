"""Prints the SHA-256 of what ml_dtypes makes of every conversion's test inputs.

    pip install ml_dtypes numpy
    python oracles/conversion_digests.py > crates/suite/src/conversion/digests.txt

crates/suite/src/conversion/oracle.rs builds the same inputs and hashes its results likewise.
"""

import hashlib
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

TYPES: dict[str, np.dtype[Any]] = {
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "e4m3fnuz": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "e5m2fnuz": np.dtype(ml_dtypes.float8_e5m2fnuz),
}
COARSE_STEP = 1 << 19


def inputs(source: str, target: str) -> NDArray[Any]:
    """Every code of a narrow type. For f32, each value and tie of `target`, with its neighbours."""
    dtype = TYPES[source]
    if source != "f32":
        return np.arange(256**dtype.itemsize).astype(f"<u{dtype.itemsize}").view(dtype)
    step = {"f16": 1 << 12, "bf16": 1 << 15}.get(target, COARSE_STEP)
    grid = np.arange(0, 1 << 32, step, dtype=np.int64)
    if target == "f16":
        exponent = (grid >> 23) & 0xFF
        grid = grid[(grid % COARSE_STEP == 0) | ((exponent >= 101) & (exponent <= 143))]
    return (grid[:, None] + [-1, 0, 1]).ravel().astype("<u4").view(dtype)


def convert(values: NDArray[Any], target: np.dtype[Any], saturate: bool) -> bytes:
    """The converted bytes. Each new NaN becomes 0x80 in FNUZ, and all ones otherwise."""
    if values.dtype == target:
        return values.tobytes()
    wide = values.astype(np.float32)
    if saturate and target.itemsize == 1:
        every = np.arange(256, dtype=np.uint8).view(target).astype(np.float32)
        largest = every[np.isfinite(every)].max()
        wide = np.clip(wide, -largest, largest)
    result = wide.astype(target)
    bits = result.view(f"<u{target.itemsize}")
    if not target.name.endswith("fnuz"):
        bits[np.isnan(result.astype(np.float32))] = 256**target.itemsize - 1
    return bits.tobytes()


def main() -> None:
    """Prints one line for each source, target and overflow mode."""
    print(f"# Made by oracles/conversion_digests.py with ml_dtypes {ml_dtypes.__version__}.")
    np.seterr(over="ignore", invalid="ignore")
    for source in TYPES:
        for target, dtype in TYPES.items():
            for mode in ("Saturate", "NonFinite"):
                result = convert(inputs(source, target), dtype, mode == "Saturate")
                print(source, target, mode, hashlib.sha256(result).hexdigest())


if __name__ == "__main__":
    main()
