"""Every command on a small and a large simulated hospital, and the pipeline on one record and on many.

The model has the networks of recipe `cpu`, trained for a few steps on the small hospital. A command's time is that of
a new process, with its imports.
"""

import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks.prepare import measure
from transformers_gloc import PreparedDataset
from transformers_gloc.inference.loading import load_pipeline

from .inputs import TASK, best_seconds, raw_records

SMALL, LARGE, MANY = 500, 10_000, 128
GLOC = [sys.executable, "-m", "transformers_gloc.cli"]
LOOPS = ("backbone", "encoder", "warmup", "global_alignment", "local_alignment", "direct", "sft")
BRIEF = [
    *(f"{stage}.max_steps=10" for stage in LOOPS),
    "forecasting={moments: 4000, max_steps: 40}",
    "rationales={examples: 64, tuning_examples: 16}",
    "grpo={max_steps: 0, max_completion_tokens: 24}",
    "distillation={encoders: 0, folds: 2, lightgbm_share: 0, max_steps: 10}",
    "baselines.systems=[]",
    "evaluation={chain_cases: 8, evidence_cases: 0, resamples: 20}",
]


def time_command(scratch: Path, what: str, *arguments: object) -> dict:
    run = measure([*GLOC, *what.split(), *arguments], scratch / "command")
    unit = f"s of CPU, {run.seconds:.1f} s in all"
    return {"what": f"gloc {what}", "ours": run.cpu_seconds, "unit": unit}


def time_to_serve(*arguments: object) -> dict:
    with psutil.Popen([*GLOC, "serve", *map(str, arguments), "--port", "0"], stdout=subprocess.PIPE) as server:
        next(line for line in server.stdout if line.startswith(b"Serving"))
        seconds = sum(server.cpu_times()[:2])
        server.terminate()
    return {"what": "gloc serve, until it listens", "ours": seconds, "unit": "s of CPU"}


def time_commands(patients: int, run: Path, out: Path) -> list[dict]:
    command, source, data = partial(time_command, out), out / "source", out / "data"
    rows = [
        command("simulate", "--patients", patients, "--seed", 1, "--gzip", "--out", source),
        command("map", source, "--out", out / "mapping.yaml"),
        command("prepare", source, "--out", data),
        command("run --until vocabulary", data, "--out", out / "run"),
    ]
    labels = PreparedDataset(data).labels(TASK)
    asking, answers = (run, data, "--task", TASK), ("--out", out / "answers.parquet")
    forecast = ("--event", "serum sodium", "--below", 130, "--within", "12h")
    return [
        *rows,
        command("explain", *asking, "--subject", labels["subject_id"][0], "--html", out / "case.html"),
        command("predict", *asking, *answers),
        *([command("predict --explain", *asking, *answers)] if patients == SMALL else []),
        command("predict --every 1d", run, data, *forecast, *answers),
        command("embed", *asking, "--out", out / "vectors.parquet"),
        command("evaluate --direct-only", run, data, "--out", out / "results"),
        *([command("calibrate", run, data, "--out", out / "calibrated")] if patients == LARGE else []),
        time_to_serve(run, data),
    ]


def time_pipeline(run: Path, device: str) -> list[dict]:
    ask, rows = load_pipeline(run), []
    records = raw_records(PreparedDataset(run / "data"), MANY)
    cases = [{"record": record, "prediction_time": time} for record, time in records]
    limits = [{"below": limit, "within": f"{hours}h"} for limit in range(130, 140) for hours in range(3, 33, 3)]
    calls = {
        "a task, 1 record": partial(ask, cases[:1], task=TASK),
        f"a task, {MANY} records": partial(ask, cases, task=TASK),
        "1 forecast": partial(ask, limits[:1], event="serum sodium", **cases[0]),
        "100 forecasts on 1 record": partial(ask, limits, event="serum sodium", **cases[0]),
    }
    for name, call in calls.items():
        jobs = {"direct": partial(call, explain=False), "with evidence": call}
        for mode, seconds in best_seconds(jobs, 3, device).items():
            rows.append({"what": f"pipeline, {name}, {mode}", "ours": 1000 * seconds, "unit": "ms"})
    return rows


def compare(scratch: Path, device: str) -> list[dict]:
    (folder := scratch / "commands").mkdir(parents=True, exist_ok=True)
    command, source, run = partial(time_command, folder), folder / "source", folder / "run"
    if not (run / "report.html").exists():
        command("simulate", "--patients", SMALL, "--out", source)
        command("run", source, "--out", run, "--task", TASK, *(f"--set={setting}" for setting in BRIEF))
    with TemporaryDirectory(dir=folder) as out:
        found = [
            command("--help"),
            command("threshold", run, "--task", TASK, "--to", "0.1"),
            command("summarize", run, shutil.copytree(run, Path(out) / "twin")),
            command("publish --card", Path(out) / "card.md", run),
        ]
    rows = [{"records": "the model's own", **row} for row in found + time_pipeline(run, device)]
    for patients in (SMALL, LARGE):
        with TemporaryDirectory(dir=folder) as out:
            rows += [{"records": f"{patients:,} patients", **row} for row in time_commands(patients, run, Path(out))]
    return [row | {"peer": None, "ratio": None} for row in rows]
