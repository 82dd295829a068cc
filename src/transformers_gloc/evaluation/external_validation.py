"""`gloc evaluate` and `gloc calibrate`: a finished model on any dataset."""

from pathlib import Path
from typing import Any

from ..data import PreparedDataset
from ..errors import InputError
from ..inference.adaptation import (
    Coverage,
    forget_rare_aliases,
    record_source,
)
from ..inference.calibration import MIN_CASES_A_CLASS, calibrate_task
from ..models import EhrQuestionAnsweringPipeline
from .evaluate import HeldOutEvaluation
from .metrics.scores import POOLED, metric_row

RESULTS_MARKER, MODEL_MARKER = ".gloc-evaluation", ".gloc-calibrated"


def shared_tasks(ask: EhrQuestionAnsweringPipeline, dataset: PreparedDataset) -> list[str]:
    if not (tasks := [task for task in dataset.tasks if task in ask.processor.tasks]):
        raise InputError(
            f"{dataset.name} has labels for none of the model's tasks: {', '.join(ask.processor.tasks)}. "
            "Add them with --set labels.NAME=FILE."
        )
    return tasks


def evaluate_model(
    ask: EhrQuestionAnsweringPipeline, dataset: PreparedDataset, coverage: Coverage, folder: Path, **options: Any
) -> None:
    """`options` are those of [`HeldOutEvaluation`]."""
    rows = [metric_row("model", POOLED, "events_understood", coverage.understood)]
    HeldOutEvaluation(ask, dataset, rows=rows, **options).write(folder, shared_tasks(ask, dataset))


def calibrate_copy(ask: EhrQuestionAnsweringPipeline, dataset: PreparedDataset, folder: Path) -> None:
    """Save the adapted model with new maps. A task with too few tuning cases keeps its old one, uncalibrated."""
    forget_rare_aliases(ask.processor.vocabulary, dataset)
    fitted = {task: calibrate_task(ask, dataset, task) for task in shared_tasks(ask, dataset)}
    if not (fitted := {name: task for name, task in fitted.items() if task.is_calibrated}):
        raise InputError(f"No task has {MIN_CASES_A_CLASS} tuning cases of each outcome in {dataset.name}.")
    ask.processor.tasks |= fitted
    record_source(ask, dataset)
    ask.save_pretrained(str(folder))
