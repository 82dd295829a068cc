"""The rows of `gloc phenotype`'s metrics.json: AUROC and average precision of held-out visits, by class and on average.

A mean is over the classes that have both labels. Its interval comes from resampling those classes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .scores import METRICS, Cases, metric_row, ratio_interval

#: The tasks that stand for a mean, and what each is over.
MEANS = {"macro": "All classes", "macro_rare": "Rare classes", "macro_uncoded": "Visits with no code of the class"}
SCORED = ("auroc", "auprc")


def score_classes(scores: np.ndarray, labels: np.ndarray, coded: np.ndarray) -> np.ndarray:
    """`(classes, 2, metrics)` from arrays of `(visits, classes)`: on all visits, then on those that are not `coded`."""
    table = np.full((scores.shape[1], 2, len(SCORED)), np.nan)
    for column in range(scores.shape[1]):
        order = np.argsort(-scores[:, column], kind="stable")
        # Both metrics depend only on ranks, and ranks cannot saturate as probabilities do.
        ranks = np.unique(scores[order, column], return_inverse=True)[1] / max(1, len(order))
        cases = Cases(order, order, labels[order, column], ranks)
        for index, subset in enumerate((cases, cases.take(~coded[order, column]))):
            table[column, index] = subset.scores(np.ones((1, len(subset))))[0, [METRICS.index(m) for m in SCORED]]
    return table


def metric_rows(tables: dict[str, np.ndarray], names: Sequence[str], is_rare: np.ndarray) -> list[dict[str, Any]]:
    """From each system's `score_classes`. A system named "a - b" is the paired difference of the first from another."""
    first, *others = tables
    rows = []
    for system, table in (tables | {f"{first} - {other}": tables[first] - tables[other] for other in others}).items():
        for task, values in zip(MEANS, (table[:, 0], table[is_rare, 0], table[:, 1]), strict=True):
            values = values[np.isfinite(values[:, 0])]
            for metric, column in zip(SCORED, values.T, strict=True):
                rows.append((system, task, metric, *ratio_interval(column, np.ones(len(column)), range(len(column)))))
            rows.append((system, task, "classes", len(values), None, None))
        if system in tables:
            metrics = [*SCORED, *(f"{metric}_uncoded" for metric in SCORED)]
            for name, values in zip(names, table.reshape(len(names), -1).tolist(), strict=True):
                for metric, value in zip(metrics, values, strict=True):
                    rows.append((system, name, metric, None if np.isnan(value) else value, None, None))
    return [metric_row(*row) for row in rows]
