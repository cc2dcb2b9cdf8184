"""Checks the output of `wavetile convert` against ml_dtypes, byte for byte and NaN by class.

pip install ml_dtypes numpy
python oracles/check_checkpoint.py IN OUT --to e4m3 [--transpose] [--no-saturate]
"""

import argparse
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from conversion_digests import TYPES, convert
from numpy.typing import NDArray

FLOATS = {
    "F32": "f32",
    "F16": "f16",
    "BF16": "bf16",
    "F8_E4M3": "e4m3",
    "F8_E5M2": "e5m2",
    "F8_E4M3FNUZ": "e4m3fnuz",
    "F8_E5M2FNUZ": "e5m2fnuz",
}


@dataclass
class Tensor:
    """One tensor of a file, with its bytes mapped."""

    dtype: str
    shape: list[int]
    data: NDArray[np.uint8]

    def values(self) -> NDArray[Any]:
        """The elements of a float tensor."""
        return self.data.view(TYPES[FLOATS[self.dtype]]).reshape(self.shape)


def load(path: Path) -> tuple[dict[str, Tensor], object]:
    """The tensors and the metadata. The safetensors package has no fp8 for NumPy."""
    file = np.asarray(np.memmap(path, dtype=np.uint8, mode="r"))
    start = 8 + int.from_bytes(file[:8].tobytes(), "little")
    header = json.loads(file[8:start].tobytes())
    metadata = header.pop("__metadata__", None)
    data = file[start:]
    tensors = {
        name: Tensor(info["dtype"], info["shape"], data[slice(*info["data_offsets"])])
        for name, info in header.items()
    }
    return tensors, metadata


def difference(source: Tensor, result: Tensor, job: argparse.Namespace) -> str | None:
    """Describes how `result` differs from the expected conversion of `source`, if it does."""
    if source.dtype not in FLOATS:
        same = (source.dtype, source.shape) == (result.dtype, result.shape)
        return None if same and np.array_equal(source.data, result.data) else "changed"
    values = source.values()
    if job.transpose and values.ndim >= 2:
        values = values.swapaxes(-1, -2)
    if (FLOATS.get(result.dtype), tuple(result.shape)) != (job.to, values.shape):
        return f"is {result.dtype} {result.shape}"
    dtype = TYPES[job.to]
    saturate = job.allow_overflow and not job.no_saturate
    expected = np.frombuffer(convert(values.ravel(), dtype, saturate), dtype)
    found = result.values().ravel()
    bits = f"<u{dtype.itemsize}"
    differ = np.flatnonzero(expected.view(bits) != found.view(bits))
    wrong = differ[~(np.isnan(expected[differ]) & np.isnan(found[differ]))]
    return f"{wrong.size} elements differ, from {wrong[0]}" if wrong.size else None


def main() -> None:
    """Exits with the list of differences, or prints how much was compared."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--to", required=True, choices=list(TYPES))
    parser.add_argument("--transpose", action="store_true")
    parser.add_argument("--allow-overflow", action="store_true")
    parser.add_argument("--no-saturate", action="store_true")
    job = parser.parse_args()

    np.seterr(over="ignore", invalid="ignore")
    (sources, metadata), (results, kept) = load(job.input), load(job.output)
    if sources.keys() != results.keys() or metadata != kept:
        sys.exit("the tensors' names or the metadata differ")
    faults = [
        f"{name}: {fault}"
        for name, source in sources.items()
        if (fault := difference(source, results[name], job))
    ]
    if faults:
        sys.exit("\n".join(faults))
    size = sum(tensor.data.size for tensor in results.values())
    print(f"{len(results)} tensors, {size} bytes: the same as ml_dtypes")


if __name__ == "__main__":
    main()
