"""Times the peers by the method of the Rust benchmarks, into the same results file.

    python harness.py RESULTS MODULE... [--filter TEXT]

Each module has `jobs(specs)`, which yields `Job`s. `specs` holds the lines of RESULTS that describe
their job. Several jobs may share a name and a peer, one for each tile size; the report keeps the
fastest. Workers compile in parallel, and then time one after another on an idle device.
"""

import argparse
import importlib
import json
import math
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from multiprocessing.synchronize import Barrier, Lock
from pathlib import Path
from typing import Any

import torch

SETS = 4
SAMPLES = 7
SAMPLE_SECONDS = 0.005
# Jobs above this size also warm up one at a time, because together they would not fit in memory.
LARGE_BYTES = 1 << 30

TYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e4m3fnuz": torch.float8_e4m3fnuz,
    "e5m2fnuz": torch.float8_e5m2fnuz,
}

Launch = Callable[[int], object]


@dataclass(frozen=True)
class Job:
    """`prepare` allocates the inputs, and returns a function of the input set's number."""

    name: str
    who: str
    size: int
    prepare: Callable[[], Launch]
    # Records the host's time for one call instead of the device's.
    host: bool = False


def random(dtype: torch.dtype, *lengths: int) -> list[torch.Tensor]:
    """One standard normal tensor for each input set."""
    return [torch.randn(*lengths, device="cuda").to(dtype) for _ in range(SETS)]


def copies(name: str, size: int) -> Iterator[Job]:
    """The speed limit for a job: the faster of two device copies that move `size` bytes in all."""

    def prepare(kernel: Callable[[torch.Tensor, torch.Tensor], object]) -> Launch:
        # The driver copies a third more slowly unless the length is a multiple of about 32 KiB.
        words = size // 8
        sources = random(torch.float32, words - words % 8192 if words > 1 << 20 else words)
        targets = [torch.empty_like(source) for source in sources]
        return lambda number: kernel(targets[number], sources[number])

    yield Job(name, "copy", size, partial(prepare, torch.Tensor.copy_))
    yield Job(name, "copy", size, partial(prepare, lambda to, source: torch.neg(source, out=to)))


def seconds(repeats: int, call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


class Sampler:
    """A graph that launches each input set twice, and is ready to be timed."""

    def __init__(self, launch: Launch, sets: int = SETS) -> None:
        # This reference keeps the inputs alive.
        self.launch = launch
        self.graph = torch.cuda.CUDAGraph()
        # Each output stays alive until its input set is used again. The peers' outputs then rotate
        # through memory as wavetile's do.
        self.outputs: list[Any] = [None] * sets
        self.launches = 2 * sets
        with torch.cuda.graph(self.graph):
            for number in range(self.launches):
                self.outputs[number % sets] = None
                self.outputs[number % sets] = launch(number % sets)
        seconds(1, self.graph.replay)
        self.replays = math.ceil(SAMPLE_SECONDS / seconds(1, self.graph.replay))

    def sample(self) -> float:
        """The microseconds of one launch."""
        return seconds(self.replays, self.graph.replay) * 1e6 / self.launches

    def sample_in_turn(self) -> float:
        """Takes a sample after another process used the device. The context switch is not timed."""
        self.graph.replay()
        return self.sample()


def device_works() -> bool:
    try:
        torch.cuda.synchronize()
    except Exception:
        return False
    return True


def serve(answer: Callable[[dict[str, Any]], Any]) -> None:
    """Answers each JSON line on standard input, so that a benchmark can interleave samples."""
    # Redirect what libraries print to standard error, so that it does not mix with the replies.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        try:
            reply = {"done": answer(json.loads(line))}
        except Exception as error:
            reply = {"failed" if device_works() else "broken": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), file=replies, flush=True)


class Peers:
    """Loads the peers of one job after another, and times them on request."""

    def __init__(self, launches: Callable[[dict[str, Any]], dict[str, Launch]]) -> None:
        self.launches = launches
        self.samplers: dict[str, Sampler] = {}

    def answer(self, request: dict[str, Any]) -> Any:
        if "sample" in request:
            return self.samplers[request["sample"]].sample_in_turn()
        self.samplers.clear()
        torch.cuda.empty_cache()
        for who, launch in self.launches(request["load"]).items():
            launch(0)
            self.samplers[who] = Sampler(launch)
        return list(self.samplers)


def measure(job: Job) -> float:
    """The microseconds of one launch."""
    launch = job.prepare()
    for number in range(SETS):
        launch(number)
    if job.host:
        return statistics.median(seconds(500, lambda: launch(0)) for _ in range(SAMPLES)) * 1e6
    sampler = Sampler(launch)
    return statistics.median(sampler.sample() for _ in range(SAMPLES))


def warm(job: Job) -> bool:
    """Compiles a job. A peer may refuse it: torch.compile refuses FNUZ on NVIDIA, for example."""
    try:
        job.prepare()(0)
        torch.cuda.synchronize()
    except Exception as error:
        reason = str(error).strip().splitlines()[0][:80]
        print(f"{job.who} refused {job.name[:60]}: {reason}", flush=True)
        return False
    finally:
        torch.cuda.empty_cache()
    return True


def all_jobs(arguments: argparse.Namespace, specs: list[dict[str, Any]]) -> Iterator[Job]:
    for module in arguments.modules:
        for job in importlib.import_module(module).jobs(specs):
            if not arguments.filter or any(part in job.name for part in arguments.filter):
                yield job


def work(
    number: int,
    arguments: argparse.Namespace,
    specs: list[dict[str, Any]],
    compiled: Barrier,
    device: Lock,
) -> None:
    torch._dynamo.config.recompile_limit = 1000
    ready = []
    try:
        for job in list(all_jobs(arguments, specs))[number :: arguments.workers]:
            if job.size > LARGE_BYTES or warm(job):
                ready.append(job)
    finally:
        compiled.wait()
    with device, arguments.results.open("a") as results:
        for job in ready:
            if job.size <= LARGE_BYTES or warm(job):
                line = {"job": job.name, "who": job.who, "bytes": job.size}
                print(json.dumps(line | {"microseconds": measure(job)}), file=results, flush=True)
                torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("modules", nargs="+")
    parser.add_argument("--filter", action="append")
    parser.add_argument("--workers", type=int, default=13)
    arguments = parser.parse_args()
    arguments.results.touch()
    lines = [json.loads(line) for line in arguments.results.read_text().splitlines()]
    specs = list({line["job"]: line for line in lines if "spec" in line}.values())
    # The device is not yet open, so the workers can be forked with torch already imported.
    context = multiprocessing.get_context("fork")
    shared = (arguments, specs, context.Barrier(arguments.workers), context.Lock())
    workers = [context.Process(target=work, args=(n, *shared)) for n in range(arguments.workers)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    if any(worker.exitcode for worker in workers):
        raise SystemExit("a peer failed")


if __name__ == "__main__":
    main()
