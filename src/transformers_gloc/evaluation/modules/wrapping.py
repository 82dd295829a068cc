"""From the lists that `evaluate` passes to the rows of metrics.json, and from those to its flat result.

A script imports this module and not its class, since `evaluate.load` takes the first metric class that it finds. It
imports by absolute name, since `evaluate.load` runs a copy of it.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import datasets
import evaluate
import numpy as np
import pyarrow as pa

from ...errors import InputError
from ..metrics.scores import score_predictions

MACRO, ONLY_TASK = "macro", ""
OPTIONS = """
    tasks: Each case's task. The result then has `name/task` for each, and `name` is their mean.
    subject_ids: Each case's patient, for the intervals. By default every case is another patient.
    resamples: With more than 0, the result has 95% intervals as `name_low` and `name_high`.
"""


def group_cases(
    count: int, tasks: Sequence[str] | None, subject_ids: Sequence[Hashable] | None
) -> tuple[dict[str, list[int]], np.ndarray]:
    """The indices of each task's cases, and a number for each case's patient."""
    for name, given in (("tasks", tasks), ("subject_ids", subject_ids)):
        if given is not None and len(given) != count:
            raise InputError(f"`{name}` needs one value for each of the {count} cases, and has {len(given)}.")
    indices = defaultdict(list)
    for index, task in enumerate([ONLY_TASK] * count if tasks is None else tasks):
        indices[str(task)].append(index)
    if MACRO in indices:
        raise InputError(f"No task can be called {MACRO!r}, which names the mean over tasks.")
    patients = np.arange(count) if subject_ids is None else np.unique(np.asarray(subject_ids), return_inverse=True)[1]
    return indices, patients


def flatten(rows: list[dict[str, Any]]) -> dict[str, float | None]:
    result = {}
    for row in rows:
        scope = "" if row["task"] in (MACRO, ONLY_TASK) else f"/{row['task']}"
        result[row["metric"] + scope] = row["value"]
        result |= {f"{row['metric']}_{end}{scope}": row[end] for end in ("low", "high") if row[end] is not None}
    return result


class ProbabilityMetric(evaluate.Metric):
    """The one of `score_predictions`' metrics that a subclass is named after. An undefined value is None."""

    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description=self.__doc__,
            citation="",
            inputs_description=f"Args:\n    predictions: Probabilities of Yes.\n    references: 0 or 1.{OPTIONS}",
            features=datasets.Features(predictions=datasets.Value("float64"), references=datasets.Value("float64")),
        )

    def _compute(
        self,
        predictions: list[float],
        references: list[float],
        tasks: Sequence[str] | None = None,
        subject_ids: Sequence[Hashable] | None = None,
        resamples: int = 0,
    ) -> dict[str, float | None]:
        if not set(references) <= {0, 1}:
            raise InputError("Each of the references must be 0 or 1.")
        indices, patients = group_cases(len(references), tasks, subject_ids)
        cases = pa.table(
            {
                "subject_id": patients,
                "prediction_time": np.zeros(len(patients), "datetime64[us]"),
                "boolean_value": references,
                "predicted_boolean_probability": predictions,
            }
        )
        rows = score_predictions({"the model": {task: cases.take(at) for task, at in indices.items()}}, resamples)
        return flatten([row for row in rows if row["metric"] == self.name])
