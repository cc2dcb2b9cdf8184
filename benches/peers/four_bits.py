"""Serves the peers of the four-bit benchmark.

    wavetile-bench four-bits --peers benches/peers/four_bits.py

The first request lists all jobs, and many processes compile their kernels into the caches on disk.
Then, for each job, every way to run it is checked and timed, and the fastest of each peer is kept.
"""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from typing import Any

import torch
import torch._inductor.config
from four_bits_jobs import Entrant, Inputs, Job, entrants
from harness import Sampler, device_works, serve

# Each process holds a context on the device, and the inputs of one job.
MOST_PROCESSES = 15

# Without this, the processes that use torch.compile would get a different Triton cache folder.
os.environ.setdefault("TRITON_CACHE_DIR", os.path.expanduser("~/.triton/cache"))
torch._dynamo.config.recompile_limit = 1000
# The processes of `compile_all` already use all the cores.
torch._inductor.config.compile_threads = 1


def warm(job: Job, number: int) -> None:
    # A failure is reported when the job is loaded.
    with suppress(Exception):
        entrants(job)[number].prepare(Inputs(job | {"sets": 1}))(0)


def compile_all(jobs: list[Job]) -> None:
    # torch.compile takes longest, so it starts first.
    tasks = [
        (job, number)
        for who in ("torch.compile", "Triton")
        for job in jobs
        for number, entrant in enumerate(entrants(job))
        if entrant.who == who
    ]
    count, context = min(MOST_PROCESSES, os.cpu_count() or 1), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(count, context) as pool:
        for future in [pool.submit(warm, *task) for task in tasks]:
            future.result()


def checked(entrant: Entrant, inputs: Inputs) -> Sampler:
    launch = entrant.prepare(inputs)
    launch(0)
    sampler = Sampler(launch, len(inputs.sets))
    # The result's memory may still hold the result of an earlier variant.
    result = sampler.outputs[0]
    for part in result if isinstance(result, tuple) else [result]:
        if part is not None:
            part.view(torch.uint8).fill_(255)
    sampler.graph.replay()
    entrant.check(inputs, result)
    return sampler


def fastest(job: Job) -> dict[str, Sampler]:
    """The fastest variant of each peer, keyed by the names of the peer and the variant."""
    inputs = Inputs(job)
    best: dict[str, tuple[float, str, Sampler]] = {}
    for entrant in entrants(job):
        name = f"{entrant.who} {entrant.way}".strip()
        try:
            sampler = checked(entrant, inputs)
        except Exception as error:
            if not device_works():
                raise
            print(f"FAILED {job['name']}, {name}: {str(error)[-300:]}", file=sys.stderr)
            continue
        microseconds = min(sampler.sample() for _ in range(2))
        if entrant.who not in best or microseconds < best[entrant.who][0]:
            best[entrant.who] = (microseconds, name, sampler)
    return {name: sampler for _, name, sampler in best.values()}


class Server:
    def __init__(self) -> None:
        self.samplers: dict[str, Sampler] = {}

    def answer(self, request: dict[str, Any]) -> Any:
        if "sample" in request:
            return self.samplers[request["sample"]].sample_in_turn()
        if "compile" in request:
            return compile_all(request["compile"])
        self.samplers.clear()
        torch.cuda.empty_cache()
        self.samplers = fastest(request["load"])
        return list(self.samplers)


if __name__ == "__main__":
    serve(Server().answer)
