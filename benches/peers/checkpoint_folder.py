"""Times `wavetile quantize` of a model folder to per-row fp8, beside its peers, in turns.

    python checkpoint_folder.py FOLDER [--wavetile "wavetile-bench cli"] [--device emu:gfx950|cuda]

It makes a bf16 model with the layers of Llama 3 8B in FOLDER, 436 MB in each shard. On the emulator
the peer is llm-compressor's `model_free_ptq` on the CPU, and on a GPU it is a PyTorch script. Each
run is a new process that reads the page cache and writes a new folder, and none waits for the disk.
A peer runs with one thread of shards and with several, and its fastest way counts.
"""

import argparse
import json
import os
import shlex
import statistics
from pathlib import Path

from checkpoint import SCRIPT, Usage, differing, run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--wavetile", default="wavetile", help="the command to run")
    parser.add_argument("--device", default="emu:gfx950")
    parser.add_argument("--peer", choices=["llm-compressor", "torch"], help="not the usual one")
    parser.add_argument("--layers", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--results", type=Path)
    arguments = parser.parse_args()

    source = arguments.folder / f"{arguments.layers}-layers"
    ours, theirs = arguments.folder / "ours", arguments.folder / "theirs"
    if not (source / "config.json").exists():
        run([*SCRIPT, "make folder", str(arguments.layers), source], source)
    shards = sorted(source.glob("*.safetensors"))
    cores = len(os.sched_getaffinity(0))
    print(f"{source}: {sum(it.stat().st_size for it in shards) / 1e9:.2f} GB, {cores} cores")

    place = "cpu" if arguments.device.startswith("emu") else "cuda"
    peer = arguments.peer or {"cpu": "llm-compressor", "cuda": "torch"}[place]
    options = ["--to", "e4m3", "--scale", "row", "--device", arguments.device]
    wavetile = [*shlex.split(arguments.wavetile), "quantize", source, ours, *options]
    contenders = {"wavetile": (wavetile, ours)}
    for workers in sorted({1, min(cores, len(shards))}):
        command = [*SCRIPT, peer, source, theirs, place, str(workers)]
        contenders[f"{peer}, {workers} at once"] = (command, theirs)

    samples: dict[str, list[Usage]] = {who: [] for who in contenders}
    for _ in range(arguments.repeats):
        for who, (command, output) in contenders.items():
            samples[who].append(run(command, output))
    times = {}
    for who, runs in samples.items():
        times[who] = statistics.median(it.seconds for it in runs)
        cpu, peak = statistics.median(it.cpu_seconds for it in runs), max(it.peak for it in runs)
        each = " ".join(f"{it.seconds:.2f}" for it in runs)
        print(f"{who:28} {times[who]:6.2f} s ({each}) {cpu:6.1f} CPU s {peak / 1e6:6.0f} MB")
        if arguments.results:
            record = {"job": "checkpoint: folder per row", "who": who, "peak_memory": peak}
            size = sum(it.stat().st_size for it in [*shards, *ours.glob("*.safetensors")])
            with arguments.results.open("a") as results:
                timing = {"microseconds": times[who] * 1e6, "bytes": size}
                print(json.dumps(record | timing), file=results)
    best = min(seconds for who, seconds in times.items() if who != "wavetile")
    print(f"wavetile is {best / times['wavetile']:.2f}x the fastest {peer}")

    # llm-compressor computes its scales in bf16, so only the script's bytes can be compared.
    if peer == "torch":
        names = [name for it in shards for name in differing(ours / it.name, theirs / it.name)]
        if names:
            raise SystemExit(f"{len(names)} tensors differ, such as {names[0]}")
        print("both wrote the same bytes")


if __name__ == "__main__":
    main()
