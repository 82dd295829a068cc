"""From the predictions of several systems to a run's results: predictions/, metrics.json and report.html."""

import json
from pathlib import Path
from typing import Any

from ..data import PreparedDataset
from ..progress import say
from .metrics.decisions import calibration_rows
from .metrics.scores import POOLED, Cases, affordable_resamples, is_comparator, is_ranks, metric_row, score_predictions
from .metrics.subgroups import read_demographics
from .predictions import Predictions, write_predictions
from .reports.formatting import limit_notes
from .reports.report import write_report

Rows = list[dict[str, Any]]


def score_systems(predictions: Predictions, dataset: PreparedDataset, wanted_resamples: int) -> Rows:
    """Every system's scores, their paired differences, and the calibration of those that give probabilities."""
    resamples, patients = affordable_resamples(predictions, wanted_resamples), dataset.patients()
    rows = score_predictions(predictions, resamples, patients=patients)
    if resamples < wanted_resamples:
        rows.append(metric_row("model", POOLED, "resamples", resamples))
    for system, tables in predictions.items():
        for task, table in tables.items():
            if not is_ranks(table):
                rows += calibration_rows(system, task, Cases.from_table(table).by_patient(patients))
            if is_comparator(table) and len(table) < (cases := len(dataset.labels(task, "held_out"))):
                rows.append(metric_row(system, task, "available_from", cases))
    return rows


def write_results(
    folder: Path,
    title: str,
    dataset: PreparedDataset,
    predictions: Predictions,
    metrics: Rows,
    curves: dict[str, Rows] | None = None,
    drivers: dict[str, Rows] | None = None,
) -> None:
    for note in limit_notes(metrics):
        say(note)
    write_predictions(folder / "predictions", predictions)
    (folder / "metrics.json").write_text(json.dumps(metrics, indent=1, allow_nan=False))
    write_report(
        folder / "report.html",
        title=title,
        metrics=metrics,
        predictions=predictions,
        audit=dataset.audit,
        curves=curves or {},
        demographics=read_demographics(dataset),
        drivers=drivers,
    )
