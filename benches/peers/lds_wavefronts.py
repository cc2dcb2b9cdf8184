"""Compares the bank model with the shared-memory wavefronts that Nsight Compute counts.

    python lds_wavefronts.py WAVETILE_BENCH [OPTION...]

Runs `WAVETILE_BENCH lds OPTION...` under `ncu`, with one launch for each line of its results.
Exits with 1 if a count is more than 2% from the model's.
"""

import argparse
import csv
import json
import subprocess
import tempfile
from pathlib import Path

METRICS = {
    "store": "l1tex__data_pipe_lsu_wavefronts_mem_shared_op_st.sum",
    "load": "l1tex__data_pipe_lsu_wavefronts_mem_shared_op_ld.sum",
}
TOLERANCE = 0.02


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bench")
    parser.add_argument("options", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        counters, results = Path(folder, "counters.csv"), Path(folder, "results.jsonl")
        ncu = ["ncu", "--csv", "--print-units=base", "--clock-control=none"]
        ncu += ["--kernel-name=regex:store_then_load", "--metrics", ",".join(METRICS.values())]
        bench = [arguments.bench, "lds", "--warmup=0", "--iters=1", f"--results={results}"]
        command = [*ncu, "--log-file", str(counters), *bench, *arguments.options]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        records = [json.loads(line) for line in results.read_text().splitlines()]
        table = [line for line in counters.read_text().splitlines() if line.startswith('"')]

    launches: dict[str, dict[str, int]] = {}
    for row in csv.DictReader(table):
        count = int(row["Metric Value"].replace(",", ""))
        launches.setdefault(row["ID"], {})[row["Metric Name"]] = count

    worst = 0.0
    print(f"{'benchmark':<50} {'layout':<8} {'ways':>4} {'model':>12} {'ncu':>12} {'error':>8}")
    for record, counts in zip(records, launches.values(), strict=True):
        model = record["spec"]["lds"]
        counted = counts[METRICS[model["direction"]]]
        error = counted / model["cycles"] - 1
        worst = max(worst, abs(error))
        name = f"{record['job']:<50} {record['who']:<8}"
        print(f"{name} {model['ways']:>4} {model['cycles']:>12} {counted:>12} {error:>+8.2%}")
    print(f"{len(records)} launches; the greatest error is {worst:.2%}")
    raise SystemExit(int(worst > TOLERANCE))


if __name__ == "__main__":
    main()
