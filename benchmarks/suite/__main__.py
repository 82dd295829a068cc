"""The default recipe beside LightGBM, on the open datasets in the folder that GLOC_OPEN_DATA names.

    python -m benchmarks.suite SCRATCH [BENCHMARK ...] [--quick | --encoder] [--seed N] [--set KEY=VALUE]

--quick stops after the encoder and scores its teachers on the folds of the training patients. It never looks at a test
split, so it is the way to compare designs. --encoder stops there too, and scores the encoder on the test split.
Each benchmark's figures, with their intervals, go to SCRATCH/results. A run that was stopped goes on.
"""

import argparse
import json
import os
import resource
import time
from pathlib import Path

import pandas as pd

from benchmarks.suite import sources
from benchmarks.suite.scoring import (
    OURS,
    TREES,
    encoder_predictions,
    open_run,
    pooled_encoder_predictions,
    result_rows,
    teacher_rows,
)
from benchmarks.suite.sources import FIRST_OF_B
from transformers_gloc.evaluation.predictions import read_predictions
from transformers_gloc.process_state import tune_memory
from transformers_gloc.training.recipe import fold_folders, load_recipe
from transformers_gloc.training.runner.run import run_recipe

#: Which stays of PhysioNet 2019 train, given their id and whether they are among the 1,000 of hospital B.
SEPSIS = {
    "sepsis": lambda stay, is_few: True,
    "sepsis_from_a": lambda stay, is_few: stay < FIRST_OF_B,
    "sepsis_few": lambda stay, is_few: is_few,
    "sepsis_a_and_few": lambda stay, is_few: is_few or stay < FIRST_OF_B,
}
BENCHMARKS = ("physionet2012", "nhanes", "eicu", "sepsis", "sepsis_from_a", "sepsis_few", "sepsis_fine_tuned")
SHOWN = [f"{system} {metric}" for metric in ("auroc", "auprc", "utility") for system in (OURS, TREES, "apache_iv")]


class Suite:
    def __init__(self, arguments: argparse.Namespace):
        self.arguments, self.data, self.scratch = arguments, Path(os.environ["GLOC_OPEN_DATA"]), arguments.scratch
        (self.scratch / "results").mkdir(parents=True, exist_ok=True)

    def source(self, name: str) -> tuple[Path, dict]:
        """The benchmark's source, and its changes to the recipe, none of which is about the model."""
        if name == "physionet2012":
            return self.data / name, {}
        if name == "eicu":
            apache = {"apache_iv": {"column": "predictedhospitalmortality"}}
            return self.data / "eicu-demo", {"folds": 5, "comparators": apache, "data": {"tasks": ["mortality"]}}
        if name == "sepsis_fine_tuned":
            source, flags = self.source("sepsis_few")
            if self.arguments.quick or self.arguments.encoder:  # The parent's later stages leave its encoder as it is.
                return source, flags | {"parent": str(self.run("sepsis_from_a", "direct") / "stages" / "direct")}
            return source, flags | {"parent": str(self.run("sepsis_from_a", "calibration"))}
        if name == "nhanes":
            source, data = sources.nhanes(self.data, self.scratch)
        else:
            source, data = sources.sepsis(self.data, self.scratch, name, SEPSIS[name], tests_a="few" not in name)
        return source, {"data": data}

    def run(self, name: str, *stages: str) -> Path:
        (source, flags), seed = self.source(name), self.arguments.seed
        recipe = load_recipe("cpu", [f"baselines.systems=[{TREES}]", *self.arguments.set], flags | {"seed": seed})
        for stage in stages:
            run_recipe(source, out := self.scratch / f"{name}-{seed}", recipe, stage)
        return out

    def measure(self, name: str) -> list[dict]:
        if self.arguments.quick:
            out = self.run(name, "distillation")
            return [
                row
                for run in (fold_folders(out, 5) if name == "eicu" else [out])
                for row in teacher_rows(open_run(run))
            ]
        if self.arguments.encoder:
            run = open_run(self.run(name, "distillation", "baselines"))
            predictions = pooled_encoder_predictions(run) if run.given.folds else encoder_predictions(run)
        else:
            run = open_run(self.run(name, "evaluation"))
            predictions = read_predictions(run.out / "predictions")
        if name == "sepsis_fine_tuned":  # LightGBM is given the stays of hospital A as well.
            predictions |= read_predictions(self.run("sepsis_a_and_few", "baselines") / "stages" / "baselines")
        predictions.pop("reasoning", None)
        return list(result_rows(run, predictions, sources.followed_in_full(self.data) if name == "nhanes" else {}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("benchmarks", nargs="*", help=f"By default all: {', '.join(BENCHMARKS)}.")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--quick", action="store_true")
    modes.add_argument("--encoder", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    if unknown := set(arguments.benchmarks) - set(BENCHMARKS):
        parser.error(f"There is no benchmark {min(unknown)}.")
    tune_memory()
    suite, mode, shown = (
        Suite(arguments),
        "quick" if arguments.quick else "encoder" if arguments.encoder else "whole",
        [],
    )
    for name in arguments.benchmarks or BENCHMARKS:
        start, busy = time.monotonic(), sum(os.times()[:4])
        rows = suite.measure(name)
        used = {"minutes": (time.monotonic() - start) / 60, "cpu_minutes": (sum(os.times()[:4]) - busy) / 60}
        used["peak_gb_so_far"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        file = arguments.scratch / "results" / f"{name}-{arguments.seed}-{mode}.json"
        file.write_text(json.dumps(used | {"rows": rows}, indent=1))
        for row in rows:
            figures = {k: v[0] if isinstance(v, list) else v for k, v in row.items() if k in SHOWN or "teacher" in k}
            shown.append({"benchmark": name, "task": row["task"]} | figures | used)
    print(pd.DataFrame(shown).round(4).to_string(index=False))


if __name__ == "__main__":
    main()
