"""Times `wavetile convert` and `quantize` beside PyTorch scripts, from start to finish.

    python checkpoint.py FOLDER [--wavetile "wavetile-bench cli"] [--layers 10] [--results FILE]

It makes a bf16 checkpoint with the shapes of Llama 3 8B in FOLDER, 436 MB a layer. Each run is a
new process that reads it from the page cache and writes a new file. PyTorch works on the GPU and
on the CPU, and the faster counts. Its output on the CPU and ours must hold the same bytes.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

JOBS = {
    "convert": ["convert", "--to", "e4m3"],
    "convert, transposed": ["convert", "--to", "e4m3", "--transpose"],
    "quantize per row": ["quantize", "--to", "e4m3", "--scale", "row"],
    "quantize 128x128": ["quantize", "--to", "e4m3", "--scale", "128x128"],
}
# A child process inherits its parent's peak memory, so this process never imports PyTorch.
SCRIPT = [sys.executable, str(Path(__file__).with_name("checkpoint_torch.py"))]


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    # The peak resident memory, in bytes.
    peak: int


def run(command: Sequence[str | Path], output: Path) -> Usage:
    """Times a command that writes the file or folder `output`."""
    if output.is_dir():
        shutil.rmtree(output)
    output.unlink(missing_ok=True)
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        raise SystemExit(f"failed: {shlex.join(map(str, command))}")
    return Usage(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)


def tensors(path: Path) -> dict[str, tuple[str, list[int], int, int]]:
    """The type, the shape, the first byte and the size of each tensor."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        return {
            name: (info["dtype"], info["shape"], file.tell() + start, end - start)
            for name, info in header.items()
            for start, end in [info["data_offsets"]]
        }


def differing(first: Path, second: Path) -> list[str]:
    """The names of the tensors that are not the same in two files."""
    listed = [tensors(first), tensors(second)]
    with first.open("rb") as one, second.open("rb") as other:

        def contents(side: int, name: str) -> object:
            dtype, shape, start, size = listed[side][name]
            return dtype, shape, os.pread((one, other)[side].fileno(), size, start)

        shared = listed[0].keys() & listed[1].keys()
        unequal = [name for name in shared if contents(0, name) != contents(1, name)]
    return sorted([*(listed[0].keys() ^ listed[1].keys()), *unequal])


def measure(job: str, source: Path, arguments: argparse.Namespace) -> None:
    """Prints and records each contender's fastest run."""
    verb, *options = JOBS[job]
    ours, theirs = (source.with_name(f"{name}.safetensors") for name in ("ours", "theirs"))
    wavetile = [*shlex.split(arguments.wavetile), verb, source, ours, *options]
    contenders = {
        "wavetile emu": ([*wavetile, "--device", "emu:gfx950"], ours),
        "wavetile": ([*wavetile, "--device", arguments.device], ours),
        "torch GPU": ([*SCRIPT, job, source, theirs, "cuda"], theirs),
        "torch CPU": ([*SCRIPT, job, source, theirs, "cpu"], theirs),
    }
    if not arguments.emulator:
        del contenders["wavetile emu"]
    if arguments.device.startswith("emu"):
        del contenders["torch GPU"]
    times = {}
    for who, (command, output) in contenders.items():
        times[who], _, peak = min(run(command, output) for _ in range(arguments.repeats))
        print(f"{job:20} {who:12} {times[who]:6.2f} s {peak / 1e6:7.0f} MB at most", flush=True)
        if arguments.results:
            record = {"job": f"checkpoint: {job}", "who": who, "peak_memory": peak}
            size = source.stat().st_size + output.stat().st_size
            record |= {"microseconds": times[who] * 1e6, "bytes": size}
            with arguments.results.open("a") as results:
                print(json.dumps(record), file=results)
    if names := differing(ours, theirs):
        raise SystemExit(f"{job}: {len(names)} tensors differ, such as {names[0]}")
    best = min(seconds for who, seconds in times.items() if who.startswith("torch"))
    print(f"{job:20} the same bytes, {best / times['wavetile']:.2f}x the faster script")
    ours.unlink()
    theirs.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--wavetile", default="wavetile", help="the command to run")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--emulator", action="store_true", help="time the default build's too")
    parser.add_argument("--layers", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--job", action="append", choices=list(JOBS))
    parser.add_argument("--results", type=Path)
    arguments = parser.parse_args()

    source = arguments.folder / f"{arguments.layers}-layers.safetensors"
    if not source.exists():
        arguments.folder.mkdir(parents=True, exist_ok=True)
        run([*SCRIPT, "make", str(arguments.layers), source], source)
    print(f"{source}: {source.stat().st_size / 1e9:.2f} GB", flush=True)
    for job in arguments.job or JOBS:
        measure(job, source, arguments)


if __name__ == "__main__":
    main()
