"""`gloc evaluate` and `gloc calibrate`: a finished model on any dataset."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from ..data import PreparedDataset, is_prepared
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
COMPARED_RECORDS, COMPARED_EVENTS = 200, 10


def shared_tasks(ask: EhrQuestionAnsweringPipeline, dataset: PreparedDataset) -> list[str]:
    if not (tasks := [task for task in dataset.tasks if task in ask.processor.tasks]):
        raise InputError(
            f"{dataset.name} has labels for none of the model's tasks: {', '.join(ask.processor.tasks)}. "
            "Add them with --set labels.NAME=FILE."
        )
    return tasks


def shares_patients(model: str | Path, dataset: PreparedDataset) -> bool:
    """Whether `dataset` has patients who trained `model`. Only a run's folder, which holds their records, can tell.

    Any two sources may use the same ids, so most of the records that have a common id must also begin alike.
    """
    folder = Path(model).absolute()
    run = folder.parent if folder.name == "model" else folder
    if not is_prepared(run / "data"):
        return False
    own = PreparedDataset(run / "data")
    seen = own.splits().filter(pc.field("split") != "held_out")["subject_id"]
    common = np.intersect1d(seen, dataset.splits()["subject_id"])[:COMPARED_RECORDS]
    mixed = own.mixed_units.keys() | dataset.mixed_units.keys()  # One of the two may have converted their numbers.

    def beginnings(source: PreparedDataset) -> Iterator[tuple]:
        for subject, record in source.records(common):
            rows = record.slice(0, COMPARED_EVENTS).select(["code", "time", "numeric_value", "text_value"]).to_pylist()
            yield subject, *(tuple(row.values()) for row in rows if row["code"] not in mixed)

    return 2 * len(set(beginnings(own)) & set(beginnings(dataset))) > len(common)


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
    tasks = shared_tasks(ask, dataset)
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
