"""The records that the speed benchmarks share, and how they are timed.

`physionet2012` is read from the folder that `GLOC_OPEN_DATA` names. Each record of `simulated_2048` is one stay of two
weeks, filled with the simulator's measurements and drugs, and has exactly 2,048 events and a label drawn at random.
"""

import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from datetime import datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

from transformers_gloc.data import PreparedDataset, prepare
from transformers_gloc.data.simulator import simulate
from transformers_gloc.errors import InputError
from transformers_gloc.training.recipe import load_recipe
from transformers_gloc.training.runner.run import run_recipe
from transformers_gloc.training.runner.workspace import Workspace

NAMES = ("physionet2012", "simulated_2048")
TASK = "mortality"
EVENTS, PATIENTS = 2048, 256
BORN, ADMITTED, STAY = datetime(1955, 1, 1), datetime(2020, 1, 1, 8), timedelta(days=14)


def workspaces(
    scratch: Path, recipe: str = "cpu", overrides: Sequence[str] = (), until: str = "vocabulary", name: str = "shared"
) -> dict[str, Workspace]:
    """A run on each kind of records, up to stage `until`, kept in `scratch`. Other settings want another `name`."""
    runs = {}
    for records in NAMES:
        source, data = source_of(records, scratch)
        settings = load_recipe(recipe, overrides, {"data": data})
        with redirect_stdout(sys.stderr):
            runs[records] = run_recipe(source, scratch / "runs" / name / records, settings, until)
    return runs


def source_of(records: str, scratch: Path) -> tuple[Path, dict]:
    """The source of one kind of records, and the `data` settings that it needs."""
    if records == "physionet2012":
        if "GLOC_OPEN_DATA" not in os.environ:
            raise InputError("Set GLOC_OPEN_DATA to the folder that holds physionet2012.")
        return Path(os.environ["GLOC_OPEN_DATA"]) / records, {}
    events, labels = scratch / records / "events.parquet", scratch / records / "labels.parquet"
    if not labels.exists():
        _write_long_stays(events, labels)
    questions = {TASK: "Will this patient die in hospital?"}
    return events, {"labels": {TASK: labels}, "questions": questions, "terms": "simulated"}


def raw_records(dataset: PreparedDataset, count: int) -> list[tuple[pa.Table, datetime]]:
    """The first `count` training cases of the task, each as its MEDS rows up to its prediction time, and that time."""
    labels = dataset.labels(TASK, "train").slice(0, count).to_pylist()
    times = {row["subject_id"]: row["prediction_time"] for row in labels}
    return [
        (record.filter(pc.field("time").is_null() | (pc.field("time") <= times[subject])), times[subject])
        for subject, record in dataset.records(times)
    ]


def best_seconds(jobs: Mapping[str, Callable[[], object]], rounds: int = 3, device: str = "cpu") -> dict[str, float]:
    """Each job's shortest time. They take turns, so that what else the machine does slows them alike."""
    best = dict.fromkeys(jobs, float("inf"))
    for _ in range(rounds):
        for name, job in jobs.items():
            start = clock(device)
            job()
            best[name] = min(best[name], clock(device) - start)
    return best


def clock(device: str) -> float:
    """Seconds: the process's own on one CPU thread, where other programs do not count, and else those of the wall."""
    if torch.device(device).type == "cuda":
        torch.cuda.synchronize(device)
    elif torch.get_num_threads() == 1:
        return time.process_time()
    return time.perf_counter()


def _write_long_stays(events_file: Path, labels_file: Path) -> None:
    events_file.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=events_file.parent) as folder:
        simulate(Path(folder) / "hospital", 500)
        dataset = prepare(Path(folder) / "hospital", Path(folder) / "data")
        codes, pool = dataset.codes(), pq.read_table(dataset.event_files)
    codes = codes.filter(pc.field("type").isin(["measurement", "drug"]))
    pool = pool.filter(pc.field("code").isin(codes["code"]))
    pool = pool.select(["code", "numeric_value", "unit", "range_low", "range_high"])
    pool = pool.append_column("description", codes["description"].take(pc.index_in(pool["code"], codes["code"])))

    random, size, stays = np.random.default_rng(0), EVENTS - 2, []
    for subject in range(PATIENTS):
        minutes = np.sort(random.integers(1, STAY // timedelta(minutes=1), size)).tolist()
        times = [BORN, ADMITTED, *(ADMITTED + timedelta(minutes=minute) for minute in minutes)]
        start = pa.table({"code": ["MEDS_BIRTH", "HOSPITAL_ADMISSION"]})
        rows = pa.concat_tables([start, pool.slice(random.integers(len(pool) - size), size)], promote_options="default")
        stays.append(rows.append_column("subject_id", [[subject] * EVENTS]).append_column("time", [times]))
    pq.write_table(pa.concat_tables(stays), events_file)
    labels = {"prediction_time": [ADMITTED + STAY] * PATIENTS, "boolean_value": random.random(PATIENTS) < 0.5}
    pq.write_table(pa.table({"subject_id": range(PATIENTS), **labels}), labels_file)
