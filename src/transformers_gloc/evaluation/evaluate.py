"""A model's results on a held-out split: predictions, metrics.json, report.html and a table for the terminal."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ..data import PreparedDataset
from ..inference.batching import answer_labels
from ..models import EhrQuestionAnsweringPipeline
from .metrics.scores import POOLED, metric_row, score_predictions
from .metrics.subgroups import read_demographics
from .predictions import Predictions, prediction_table, write_predictions
from .reports.report import write_report

Rows = list[dict[str, Any]]


def predict_held_out(
    ask: EhrQuestionAnsweringPipeline, dataset: PreparedDataset, task: str, systems: dict[str, str], into: Predictions
) -> None:
    """Add the task's predictions for each of `systems`, which maps an answer mode to the name that it gets."""
    points, log_odds = answer_labels(ask, dataset, task, "held_out", tuple(systems))
    for mode, system in systems.items():
        probabilities = [ask.processor.tasks[task].probability(value, mode) for value in log_odds[mode]]
        into.setdefault(system, {})[task] = prediction_table(points, probabilities)


def model_rows(ask: EhrQuestionAnsweringPipeline, tasks: Iterable[str], understood: float | None = None) -> Rows:
    """Whether each task is calibrated for this source, and the share of its events that the model understood."""
    facts = [(task, "calibrated", float(ask.processor.tasks[task].is_calibrated)) for task in tasks]
    facts += [] if understood is None else [(POOLED, "events_understood", understood)]
    return [metric_row("model", *fact) for fact in facts]


def write_results(
    folder: Path,
    dataset: PreparedDataset,
    predictions: Predictions,
    more: Rows,
    curves: dict[str, Rows],
    resamples: int,
) -> None:
    metrics = score_predictions(predictions, resamples) + more
    write_predictions(folder / "predictions", predictions)
    (folder / "metrics.json").write_text(json.dumps(metrics, indent=1, allow_nan=False))
    write_report(
        folder / "report.html",
        title=f"GLoC-EHR on {dataset.name}",
        metrics=metrics,
        predictions=predictions,
        audit=dataset.audit,
        curves=curves,
        demographics=read_demographics(dataset),
    )


def print_results(console: Console, folder: Path) -> None:
    """AUROC by system and task, and the share of unsupported bullets."""
    metrics = json.loads((folder / "metrics.json").read_text())
    scores = [row for row in metrics if row["metric"] == "auroc" and " - " not in row["system"]]
    tasks = list(dict.fromkeys(row["task"] for row in scores))
    table = Table(
        Column("system", no_wrap=True), *tasks, title="Held-out AUROC (95% interval)", box=None, title_justify="left"
    )
    for system in dict.fromkeys(row["system"] for row in scores):
        cells = {row["task"]: _figure(row) for row in scores if row["system"] == system}
        table.add_row(Text(system), *(cells.get(task, "") for task in tasks))
    console.print(table)
    shares = {row["system"]: row for row in metrics if (row["metric"], row["task"]) == ("unsupported_share", POOLED)}
    names = {"sft_free": "free, after SFT", "reasoning_free": "free, after GRPO", "reasoning": "grounded"}
    for system, name in names.items():
        if system in shares:
            console.print(f"Unsupported bullets, {name}: {_figure(shares[system])}", highlight=False)
    console.print(Text(f"Report: {folder / 'report.html'}"))


def _figure(row: dict[str, Any]) -> str:
    if row["value"] is None:
        return "undefined"
    return f"{row['value']:.3f}" + ("" if row["low"] is None else f" ({row['low']:.3f}–{row['high']:.3f})")
