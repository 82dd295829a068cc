"""A run's held-out predictions beside LightGBM's, as rows of a table."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import expit

from benchmarks.suite.sources import FIRST_OF_B
from benchmarks.suite.utility import KEYS, alarm_gains, best_threshold, utility
from transformers_gloc.data.dataset import HeldOutDataset
from transformers_gloc.evaluation.metrics.scores import score_predictions
from transformers_gloc.evaluation.predictions import Predictions, prediction_table, read_predictions
from transformers_gloc.inference.calibration import fit_platt
from transformers_gloc.models.ehr_positions import make_many_positions, pad_positions
from transformers_gloc.training.recipe import LATEST_SETTINGS, fold_folders, load_recipe
from transformers_gloc.training.runner.workspace import Workspace
from transformers_gloc.training.stages.comparators import comparator_predictions
from transformers_gloc.training.stages.teaching import read_out_of_fold, read_teacher_rows
from transformers_gloc.training.stages.warmup import load_classifier

OURS, TREES, RESAMPLES = "direct", "lightgbm_summaries", 300
HOSPITALS = {", hospital A": pc.field("subject_id") < FIRST_OF_B, ", hospital B": pc.field("subject_id") >= FIRST_OF_B}


def open_run(folder: Path) -> Workspace:
    return Workspace(load_recipe(folder / LATEST_SETTINGS), folder)


def teacher_rows(run: Workspace) -> list[dict]:
    """The AUROC of each teacher on the folds of the training patients."""
    rows = pd.DataFrame(read_teacher_rows(run)).query("metric == 'out_of_fold_auroc'")
    return rows.pivot(index="task", columns="system", values="value").reset_index().to_dict("records")


def encoder_predictions(run: Workspace) -> Predictions:
    """The distilled encoder's own probabilities, which the language model learns to give, and the baselines'."""
    student, sizes, tables = load_classifier(run).requires_grad_(False), run.recipe.vocabulary, {}
    for number, task in enumerate(run.dataset.tasks):
        cases, (_, slope, intercept), parts = run.store.labelled("held_out", task), _calibrated(run, task), []
        for events in run.store.scan(case.record for case in cases):
            positions = make_many_positions(events, run.vocabulary, sizes.pool_events, sizes.max_positions)
            parts.append(student(**pad_positions(positions))[:, number].numpy())
        tables[task] = prediction_table(cases, expit(slope * np.concatenate(parts) + intercept))
    return {OURS: tables} | read_predictions(run.folder("baselines"))


def pooled_encoder_predictions(run: Workspace) -> Predictions:
    """`encoder_predictions` of all the folds of a cross-validation, and its comparators."""
    folds = [encoder_predictions(open_run(fold)) for fold in fold_folders(run.out, run.given.folds)]
    pooled = {
        system: {task: pa.concat_tables(fold[system][task] for fold in folds) for task in tasks}
        for system, tasks in folds[0].items()
    }
    return pooled | comparator_predictions(run, HeldOutDataset(run.dataset.path))


def _calibrated(run: Workspace, task: str) -> tuple[pd.DataFrame, float, float]:
    cases = read_out_of_fold(run, task).query("is_standard")
    return cases, *fit_platt(cases.teachers, cases.label, cases.weight)


def result_rows(run: Workspace, predictions: Predictions, cohorts: dict[str, list[int]]) -> Iterator[dict]:
    """Each task's scores and their paired differences. Sepsis is scored in each hospital, with its utility.

    A task among `cohorts` is scored on those patients alone.
    """
    for task in predictions[OURS]:
        cohort = pc.field("subject_id").isin(cohorts[task]) if task in cohorts else pc.scalar(True)
        for suffix, members in (HOSPITALS if task == "sepsis" else {"": cohort}).items():
            tables = {system: own[task].filter(members) for system, own in predictions.items() if task in own}
            if not len(tables[OURS]):
                continue
            found = score_predictions(
                {s: {task: t} for s, t in tables.items()}, RESAMPLES, patients=run.dataset.patients()
            )
            row = {"task": task + suffix, "cases": len(tables[OURS])}
            for each in found:
                if each["task"] == task and each["metric"] in ("auroc", "auprc", "calibration_error"):
                    row[f"{each['system']} {each['metric']}"] = [each[key] for key in ("value", "low", "high")]
            yield row | (_utilities(run, tables) if task == "sepsis" else {})


def _utilities(run: Workspace, tables: dict) -> dict[str, float]:
    """Every system raises its alarm at one probability: the best for the teachers, out of fold."""
    gains, (cases, slope, intercept) = alarm_gains(run.dataset.labels("sepsis").to_pandas()), _calibrated(run, "sepsis")
    own = gains.reindex(pd.MultiIndex.from_frame(cases[KEYS])).to_numpy() * cases.weight.to_numpy()
    threshold, found = best_threshold(own, expit(slope * cases.teachers.to_numpy() + intercept)), {}
    for system, table in tables.items():
        answers = table.to_pandas().set_index(KEYS).predicted_boolean_probability
        found[f"{system} utility"] = utility(gains.reindex(answers.index).to_numpy(), answers.to_numpy() >= threshold)
    return found
