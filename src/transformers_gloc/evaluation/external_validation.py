"""`gloc evaluate` and `gloc calibrate`: a finished model on any dataset."""

from pathlib import Path
from typing import Any

from ..data import PreparedDataset
from ..data.dataset import HeldOutDataset
from ..errors import InputError
from ..inference.adaptation import (
    Coverage,
    fingerprints_of,
    forget_rare_aliases,
    has_shaped,
    record_source,
)
from ..inference.calibration import MIN_CASES_A_CLASS, calibrate_task
from ..models import EhrQuestionAnsweringPipeline
from ..progress import say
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
    ask: EhrQuestionAnsweringPipeline,
    dataset: PreparedDataset,
    coverage: Coverage,
    folder: Path,
    held_out: bool = False,
    **options: Any,
) -> None:
    """Score every patient of a source that neither trained nor calibrated the model, and else the held-out split.

    With `held_out`, only that split is scored in any source. `options` are those of [`HeldOutEvaluation`].
    """
    if held_out or ask.model.config.site_fingerprint is None or has_shaped(ask, fingerprints_of(dataset)):
        say(f"Scoring the held-out split of {dataset.name}.")
    else:
        dataset = HeldOutDataset(dataset.path)
        remark = "patients who count as held out, whatever their split, as the source is new to the model"
        dataset.audit["remarks"][remark] = dataset.audit["subjects"]
        say(
            f"Scoring all {dataset.audit['subjects']:,} patients of {dataset.name}, which is not the source that "
            "trained or calibrated the model. If it shares patients with that source, give --held-out."
        )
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
