"""The results of a cross-validation, from those of its folds."""

import json
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from ..data import PreparedDataset
from .metrics.scores import metric_row
from .predictions import Predictions, read_predictions
from .results import Rows, score_systems, write_results

#: How the folds' figures are combined, where that is not by their mean.
_COMBINED = {"calibrated": min, "cases": sum, "sampled_from": sum, "training_cases": max, "trained_on_sample_from": max}
#: Figures that hold for one fold alone.
_OWN = ("threshold", "resamples")


def write_pooled_results(
    folder: Path, runs: Sequence[Path], dataset: PreparedDataset, others: Predictions, resamples: int
) -> None:
    """Score the held-out predictions of all `runs` together, beside those of `others`.

    A figure that needs more than predictions, such as one of the evidence, is the folds' mean, with no interval.
    """
    parts: dict[str, dict[str, list[pa.Table]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        for system, tables in read_predictions(run / "predictions").items():
            for task, table in tables.items():
                parts[system][task].append(table)
    order = [("subject_id", "ascending"), ("prediction_time", "ascending")]
    predictions = {
        system: {task: pa.concat_tables(tables).sort_by(order) for task, tables in tasks.items()}
        for system, tasks in parts.items()
    } | others
    metrics = score_systems(predictions, dataset, resamples)
    metrics += _combine(runs, metrics)
    write_results(folder, f"GLoC-EHR on {dataset.name}, in {len(runs)} folds", dataset, predictions, metrics)


def _combine(runs: Sequence[Path], pooled: Rows) -> Rows:
    """The figures that every fold has and `pooled` lacks, and the mean of the folds' own AUROCs."""
    values: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    for run in runs:
        for row in json.loads((run / "metrics.json").read_text(encoding="utf-8")):
            values[row["system"], row["task"], row["metric"]].append(row["value"])
    done, rows = {(row["system"], row["task"], row["metric"]) for row in pooled}, []
    for (system, task, metric), found in values.items():
        if len(found) < len(runs) or metric in _OWN:
            continue
        value = None if None in found else _COMBINED.get(metric, statistics.fmean)(found)  # type: ignore[operator]
        if (system, task, metric) not in done:
            rows.append(metric_row(system, task, metric, value))
        elif metric == "auroc":
            rows.append(metric_row(system, task, "mean_auroc_of_folds", value))
    return rows
