"""Time and peak memory of `prepare` on simulated gzipped OMOP, at two sizes and beside meds_etl.

    python benchmarks/prepare.py WORK [--patients 240000] [--small] [--meds-etl ENV/bin/meds_etl_omop]
    python benchmarks/prepare.py WORK --open-data FOLDER

The second form times PhysioNet 2019, and NHANES's wide table at its own size and at ten times that, instead.

Each run is a process of its own, so its time includes starting Python. Inputs are kept in WORK for the next call.
meds_etl needs an environment of its own: `pip install "meds_etl[cpp]==0.3.11" polars==1.35.2`.
"""

import argparse
import gzip
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

PREPARE = "import sys; from transformers_gloc.data import prepare; prepare(*sys.argv[1:])"
SIMULATE = (
    "import sys; from transformers_gloc.data.simulator import simulate; "
    "simulate(sys.argv[1], int(sys.argv[2]), compress=True)"
)


@dataclass(frozen=True)
class Run:
    seconds: float
    cpu_seconds: float
    peak_gb: float  # Of the largest single process.

    def __str__(self) -> str:
        return f"{self.seconds:6.1f} s, {self.cpu_seconds:6.1f} s of CPU, {self.peak_gb:.2f} GB"


def measure(command: list[object], out: Path, repeats: int = 1) -> Run:
    """The median time and the highest peak of `repeats` runs, each into a fresh `out`."""
    runs = []
    for _ in range(repeats):
        shutil.rmtree(out, ignore_errors=True)
        with out.with_suffix(".log").open("w") as log:
            start = time.perf_counter()
            process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{command[0]} failed: see {log.name}")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
        runs.append(Run(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak))
    return Run(median(r.seconds for r in runs), median(r.cpu_seconds for r in runs), max(r.peak_gb for r in runs))


def best_of_meds_etl(program: Path, source: Path, out: Path, shards: list[int], repeats: int) -> Run:
    """Try each backend with each number of shards, and time the fastest again."""
    tried = {}
    for backend in ("cpp", "polars"):
        for count in shards:
            options = ("--backend", backend, "--num_shards", str(count), "--num_proc", str(min(count, os.cpu_count())))
            tried[options] = measure([program, source, out, *options], out)
            print(f"  meds_etl {' '.join(options)}: {tried[options]}", flush=True)
    best = min(tried, key=lambda options: tried[options].seconds)
    return measure([program, source, out, *best], out, repeats) if repeats > 1 else tried[best]


def tenfold(table: Path, copy: Path) -> Path:
    """Ten copies of a CSV file's rows, under new ids. The id is the first column."""
    if not copy.exists():
        header, *rows = gzip.decompress(table.read_bytes()).splitlines(keepends=True)
        with gzip.open(copy, "wb", compresslevel=1) as file:
            file.write(header)
            for number in range(10):
                file.write(b"".join(b"%d-%s" % (number, row) for row in rows))
    return copy


def time_open_data(folder: Path, work: Path) -> None:
    table, out = folder / "nhanes" / "participants.csv.gz", work / "benchmark-output"
    flags = "--id-column participant_id --target died --duration followup_months:months"
    flags += " --ignore survey --ignore cause_of_death"
    sources = {folder / "physionet2019": "", table: flags, tenfold(table, work / "tenfold.csv.gz"): flags}
    for source, options in sources.items():
        command = [sys.executable, "-m", "transformers_gloc.cli", "prepare", source, "--out", out, *options.split()]
        run = measure(command, out)
        print(f"{source.name}, {json.loads((out / 'audit.json').read_text())['events']:,} events: {run}", flush=True)
    shutil.rmtree(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--patients", type=int, default=240_000, help="of the larger input; about 215 events each")
    parser.add_argument("--meds-etl", type=Path, help="the meds_etl_omop program to compare with")
    parser.add_argument("--small", action="store_true", help="stop after the smaller input")
    parser.add_argument("--open-data", type=Path, help="the folder that holds physionet2019/ and nhanes/")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    if arguments.open_data:
        return time_open_data(arguments.open_data, arguments.work)
    out, seconds = arguments.work / "benchmark-output", []
    sizes = [(arguments.patients // 10, [1, 2, 4], 3), (arguments.patients, [16], 1)]
    for patients, shards, repeats in sizes[: 1 if arguments.small else 2]:
        source = arguments.work / f"patients-{patients}"
        if not source.exists():
            subprocess.run([sys.executable, "-c", SIMULATE, source, str(patients)], check=True)
        ours = measure([sys.executable, "-c", PREPARE, source, out], out, repeats)
        seconds.append(ours.seconds)
        print(f"{json.loads((out / 'audit.json').read_text())['events']:,} events: {ours}", flush=True)
        if arguments.meds_etl:
            theirs = best_of_meds_etl(arguments.meds_etl, source, out, shards, repeats)
            print(f"  meds_etl at its best: {theirs}, {theirs.seconds / ours.seconds:.1f} times as long", flush=True)
    shutil.rmtree(out)
    if not arguments.small:
        print(f"Ten times the data took {seconds[1] / seconds[0]:.1f} times as long.")


if __name__ == "__main__":
    main()
