"""The commands and the pipeline, on one record and on many, with the briefly fine-tuned model of recipe `cpu`.

A command's time is that of a new process, with its imports.
"""

import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers_gloc.inference.loading import load_pipeline
from transformers_gloc.training.runner.workspace import Workspace

from .grpo_step import BRIEF, fine_tune
from .inputs import TASK, best_seconds, raw_records, source_of, workspaces

MANY, CHAIN_TOKENS = 128, 96


def time_command(what: str, *arguments: object, rounds: int = 1) -> dict:
    best, command = float("inf"), [sys.executable, "-m", "transformers_gloc.cli", *map(str, arguments)]
    for _ in range(rounds):
        start = time.perf_counter()
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        best = min(best, time.perf_counter() - start)
    return {"what": f"gloc {what}", "ours": best, "unit": "s"}


def time_commands(workspace: Workspace, source: Path, out: Path) -> list[dict]:
    labels, model = workspace.dataset.labels(TASK), workspace.folder("sft")
    asking, cases = (model, workspace.dataset.path, "--task", TASK), f"{len(labels):,} cases"
    return [
        time_command("prepare", "prepare", source, "--out", out / "prepared"),
        time_command("explain, 1 case", "explain", *asking, "--subject", labels["subject_id"][0]),
        time_command(f"predict, {cases}", "predict", *asking, "--out", out / "direct.parquet"),
        time_command(f"predict --explain, {cases}", "predict", *asking, "--out", out / "cited.parquet", "--explain"),
    ]


def time_pipeline(workspace: Workspace, device: str) -> list[dict]:
    ask, rows = load_pipeline(workspace.folder("sft")), []
    cases = [{"record": record, "prediction_time": time} for record, time in raw_records(workspace, MANY)]
    for count in (1, MANY):
        for mode in ("direct", "with evidence"):
            job = partial(ask, cases[:count], task=TASK, explain=mode != "direct", max_chain_tokens=CHAIN_TOKENS)
            seconds = best_seconds({mode: job}, 3, device)[mode] / count
            rows.append({"what": f"pipeline, {mode}, {count} at once", "ours": 1000 * seconds, "unit": "ms a record"})
    return rows


def compare(scratch: Path, device: str) -> list[dict]:
    rows = [{"records": "none", **time_command("--help", "--help", rounds=5)}]
    for records, workspace in workspaces(scratch, "cpu", BRIEF, "direct", "grpo_cpu").items():
        fine_tune(workspace)
        with TemporaryDirectory(dir=scratch) as out:
            found = time_commands(workspace, source_of(records, scratch)[0], Path(out))
        rows += [{"records": records, **row} for row in found + time_pipeline(workspace, device)]
    return [row | {"peer": None, "ratio": None} for row in rows]
