"""Compiles Triton's plain GEMM for AMD's chips, and writes one code object for each row of
`wavetile-bench main-loops`, which counts them. It needs only `pip install triton`, and no GPU.

The product is that of a linear layer: A is stored M x K, B is stored N x K, and the result is bf16.
Triton gets every advantage that its JIT gives aligned tensors under 2 GiB, and K has no mask.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

# Triton's names of the operands' types.
TYPES = {"bf16": "bf16", "e4m3fnuz": "fp8e4b8", "e4m3": "fp8e4nv"}


class Row(NamedTuple):
    target: str
    operands: str
    # The side of a workgroup's square tile, and the elements of K in one step.
    side: int
    step: int
    waves: int


ROWS = [
    Row("gfx942", "bf16", 256, 64, 8),
    Row("gfx942", "e4m3fnuz", 256, 128, 8),
    Row("gfx950", "bf16", 256, 64, 8),
    Row("gfx950", "e4m3", 256, 128, 8),
    Row("gfx1201", "bf16", 128, 32, 4),
    Row("gfx1151", "bf16", 128, 32, 8),
]


@triton.jit
def linear(
    inputs: tl.tensor,
    weights: tl.tensor,
    result: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    input_pitch: tl.tensor,
    weight_pitch: tl.tensor,
    result_pitch: tl.tensor,
    SIDE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    # Buffer instructions need offsets that are known not to be negative.
    tl.assume(input_pitch > 0)
    tl.assume(weight_pitch > 0)
    tl.assume(result_pitch > 0)
    down = (tl.program_id(0) * SIDE + tl.arange(0, SIDE))[:, None]
    across = (tl.program_id(1) * SIDE + tl.arange(0, SIDE))[None, :]
    # Rows past the edge wrap around, so that the loop's loads need no mask.
    left = inputs + down % m * input_pitch + tl.arange(0, STEP)[None, :]
    right = weights + across % n * weight_pitch + tl.arange(0, STEP)[:, None]
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for _ in range(tl.cdiv(k, STEP)):
        total = tl.dot(tl.load(left), tl.load(right), total)
        left += STEP
        right += STEP
    places = result + down * result_pitch + across
    tl.store(places, total.to(tl.bfloat16), mask=(down < m) & (across < n))


def code_object(row: Row) -> bytes:
    pointers = ["*" + TYPES[row.operands]] * 2 + ["*bf16"]
    types = pointers + ["i32"] * 6 + ["constexpr"] * 2
    aligned, under_2_gib = ["tt.divisibility", 16], ["tt.pointer_range", 32]
    hints = {
        (place,): [aligned, under_2_gib] if kind in pointers else [aligned]
        for place, kind in enumerate(types)
        if kind != "constexpr"
    }
    signature = dict(zip(linear.arg_names, types, strict=True))
    source = ASTSource(linear, signature, {"SIDE": row.side, "STEP": row.step}, hints)
    is_cdna = row.target.startswith("gfx9")
    options = {"num_warps": row.waves, "num_stages": 2}
    if is_cdna:
        # Use 16 x 16 MFMAs, as wavetile does.
        options["matrix_instr_nonkdim"] = 16
    target = GPUTarget("hip", row.target, 64 if is_cdna else 32)
    return bytes(triton.compile(source, target, options).asm["hsaco"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the code objects")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for row in ROWS:
        (folder / f"{row.target}-{row.operands}.hsaco").write_bytes(code_object(row))
    print(f"Triton {triton.__version__} wrote {len(ROWS)} code objects to {folder}")


if __name__ == "__main__":
    main()
