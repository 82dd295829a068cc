"""The time of a training step with few codes and with 30,000, on made-up records of equal length.

python -m benchmarks.many_codes SCRATCH
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

import transformers_gloc as gloc
from transformers_gloc.process_state import keep_freed_memory
from transformers_gloc.training.recipe import load_recipe
from transformers_gloc.training.runner.run import run_recipe

PATIENTS, EVENTS, TESTS, STEPS = 9000, 64, 40, 60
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


def main(scratch: Path) -> None:
    keep_freed_memory()
    loops = ("encoder", "forecasting")
    settings = [f"{stage}.max_steps={STEPS}" for stage in (*loops, "backbone")]
    recipe = load_recipe("cpu", [*settings, "forecasting.moments=18000", "forecasting.min_patients=5"])
    for codes in (170, 30_000):
        (folder := scratch / str(codes)).mkdir(parents=True, exist_ok=True)
        write_source(folder, codes)
        gloc.prepare(folder / "events.parquet", folder / "data", labels={"coin": folder / "labels.csv"})
        for stage in loops:
            start = time.monotonic()
            run = run_recipe(folder / "data", folder / "run", recipe, stage)
            seconds = json.loads((run.folder(stage) / "loop" / "history.json").read_text())[-1]["train_runtime"]
            step = f"{1000 * seconds / STEPS:.0f} ms a step, {time.monotonic() - start:.0f} s to its end"
            print(f"{len(run.vocabulary.concepts):,} concepts, {stage}: {step}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
