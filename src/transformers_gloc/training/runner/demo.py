"""The demo: a simulated hospital, recipe `demo`, and one held-out patient to show."""

from pathlib import Path

import pyarrow.parquet as pq

from ...data.simulator import simulate
from ..recipe import RUN_MARKER, load_recipe
from .run import run_recipe
from .scheduler import claimed
from .workspace import Workspace

PATIENTS = 2500
TASK = "mortality"
#: The case shown has this rank among the predicted risks: high, and not the most extreme.
RISK_QUANTILE = 0.98


def run_demo(out: Path) -> Workspace:
    source = out / "hospital"
    with claimed(out, RUN_MARKER):
        if not source.exists():
            simulate(source, PATIENTS)
    return run_recipe(source, out, load_recipe("demo"))


def pick_case(out: Path) -> dict:
    cases = pq.read_table(out / "predictions" / "direct" / f"{TASK}.parquet").sort_by("predicted_boolean_probability")
    return cases.slice(int(RISK_QUANTILE * len(cases)), 1).to_pylist()[0]
