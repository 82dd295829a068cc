"""`gloc evaluate` and `gloc calibrate`: a finished model on any dataset."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from ..data import PreparedDataset
from ..data.dataset import HeldOutDataset
from ..data.splitting import audit_of_splits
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
from .seen_patients import seen_subjects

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
    model: str | Path | None = None,
    **options: Any,
) -> None:
    """Score every patient who neither trained nor calibrated the model.

    With `held_out`, only those of that split are. `model` is where it was loaded from, since a run's folder knows its
    patients. `options` are those of [`HeldOutEvaluation`].
    """
    tasks, sites, splits = shared_tasks(ask, dataset), fingerprints_of(dataset), dataset.splits()
    config, seen = ask.model.config, seen_subjects(model, ask.model.config, dataset)
    was_calibrated = config.site_fingerprint not in sites and has_shaped(ask, sites)
    if held_out or was_calibrated or config.site_fingerprint is None:
        seen = np.union1d(seen, splits.filter(pc.field("split") != "held_out")["subject_id"])
    if len(seen) == len(splits):
        raise InputError(f"Every patient of {dataset.name} has trained or calibrated the model, so none can be scored.")
    if len(seen):
        say(f"Scoring {len(splits) - len(seen):,} held-out patients of the {len(splits):,} of {dataset.name}.")
    else:
        say(
            f"Scoring all {len(splits):,} patients of {dataset.name}, which is not the source that trained or "
            "calibrated the model. If it shares patients with that source, give --held-out."
        )
    dataset = HeldOutDataset(dataset.path, seen)
    dataset.audit = audit_of_splits(dataset, dataset.splits(), "by whether the model has learned from the patient")
    rows = [metric_row("model", POOLED, "events_understood", coverage.understood)]
    HeldOutEvaluation(ask, dataset, rows=rows, **options).write(folder, tasks)


def calibrate_copy(ask: EhrQuestionAnsweringPipeline, dataset: PreparedDataset, folder: Path) -> None:
    """Save the adapted model with new maps. A task with too few tuning cases keeps its old one, uncalibrated."""
    forget_rare_aliases(ask.processor.vocabulary, dataset)
    fitted = {task: calibrate_task(ask, dataset, task) for task in shared_tasks(ask, dataset)}
    if not (fitted := {name: task for name, task in fitted.items() if task.is_calibrated}):
        raise InputError(f"No task has {MIN_CASES_A_CLASS} tuning cases of each outcome in {dataset.name}.")
    ask.processor.tasks |= fitted
    record_source(ask, dataset)
    ask.save_pretrained(str(folder))
