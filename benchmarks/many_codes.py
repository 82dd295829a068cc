"""The time of a training step with few codes and with 30,000, on made-up records of equal length.

python -m benchmarks.many_codes SCRATCH [encoder | forecasting]
"""

import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd

import transformers_gloc as gloc
from transformers_gloc.process_state import tune_memory
from transformers_gloc.training.loop_trainer import LoopTrainer
from transformers_gloc.training.recipe import load_recipe
from transformers_gloc.training.runner.run import run_recipe

PATIENTS, EVENTS, TESTS, STEPS = 9000, 64, 40, 60
STAGES = ("encoder", "forecasting")
START = pd.Timestamp("2024-01-01 08:00")


def write_source(folder: Path, codes: int) -> None:
    """A quarter of the events are values of common tests, and the rest are drugs, all equally common."""
    random, size = np.random.default_rng(0), PATIENTS * EVENTS
    is_test, subjects = random.random(size) < 0.25, np.arange(PATIENTS)
    numbers = pd.Series(random.integers(np.where(is_test, TESTS, codes - TESTS))).astype(str)
    events = {"subject_id": subjects.repeat(EVENTS), "code": np.where(is_test, "LAB//", "MEDICATION//") + numbers}
    events |= {"time": START + pd.to_timedelta(random.integers(1, 72 * 60, size), "min")}
    events |= {"numeric_value": np.where(is_test, random.normal(size=size).round(1), np.nan)}
    admissions = pd.DataFrame({"subject_id": subjects, "code": "HOSPITAL_ADMISSION", "time": START})
    pd.concat([admissions, pd.DataFrame(events)]).to_parquet(folder / "events.parquet", index=False)
    labels = {"subject_id": subjects, "prediction_time": START + pd.Timedelta("24h"), "label": subjects % 2 == 0}
    pd.DataFrame(labels).to_csv(folder / "labels.csv", index=False)


def main(scratch: Path, stages: Sequence[str]) -> None:
    tune_memory()
    settings = [f"{stage}.max_steps={STEPS}" for stage in (*STAGES, "backbone")]
    recipe = load_recipe("cpu", [*settings, "forecasting.moments=18000", "forecasting.min_patients=5"])
    for codes in (170, 30_000):
        (folder := scratch / str(codes)).mkdir(parents=True, exist_ok=True)
        shutil.rmtree(folder / "run", ignore_errors=True)
        write_source(folder, codes)
        gloc.prepare(folder / "events.parquet", folder / "data", labels={"coin": folder / "labels.csv"})
        for stage in stages:
            with step_starts() as starts:
                run = run_recipe(folder / "data", folder / "run", recipe, stage)
            step = 1000 * np.median(np.diff(starts[-STEPS:]))
            print(f"{len(run.vocabulary.concepts):,} concepts, {stage}: the median step takes {step:.0f} ms of CPU")


@contextmanager
def step_starts() -> Iterator[list[float]]:
    """The process's CPU time at the start of each training step."""
    starts, training_step = [], LoopTrainer.training_step

    def timed(*args, **kwargs):
        starts.append(time.process_time())
        return training_step(*args, **kwargs)

    with patch.object(LoopTrainer, "training_step", timed):
        yield starts


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or STAGES)
