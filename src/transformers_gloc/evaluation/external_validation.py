"""`gloc evaluate` and `gloc calibrate`: a finished model on any dataset."""

from pathlib import Path

from ..data import PreparedDataset
from ..errors import InputError
from ..inference.adaptation import (
    BACKBONE_FOLDER,
    Coverage,
    forget_rare_aliases,
    load_description_backbone,
    record_source,
)
from ..inference.calibration import MIN_CASES_A_CLASS, MODES, calibrate_task
from ..models import EhrQuestionAnsweringPipeline
from .evaluate import model_rows, predict_held_out, write_results
from .evidence.analysis import EvidenceAnalysis
from .predictions import Predictions

RESULTS_MARKER, MODEL_MARKER = ".gloc-evaluation", ".gloc-calibrated"
RESAMPLES = 1000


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
    direct_only: bool,
    evidence_cases: int,
    chains: int,
) -> None:
    predictions: Predictions = {}
    analysis, tasks = EvidenceAnalysis(ask), shared_tasks(ask, dataset)
    for task in tasks:
        predict_held_out(ask, dataset, task, {mode: mode for mode in MODES[: 1 if direct_only else 2]}, predictions)
        if evidence_cases and not direct_only:
            analysis.add_task(dataset, task, evidence_cases, interventions=True, chains=chains)
    rows = model_rows(ask, tasks, coverage.understood)
    write_results(folder, dataset, predictions, rows + analysis.rows(RESAMPLES), {}, RESAMPLES)


def calibrate_copy(ask: EhrQuestionAnsweringPipeline, dataset: PreparedDataset, folder: Path) -> None:
    """Save the adapted model with new maps. A task with too few tuning cases keeps its old one, uncalibrated."""
    forget_rare_aliases(ask.processor.vocabulary, dataset)
    fitted = {task: calibrate_task(ask, dataset, task) for task in shared_tasks(ask, dataset)}
    if not (fitted := {name: task for name, task in fitted.items() if task.is_calibrated}):
        raise InputError(f"No task has {MIN_CASES_A_CLASS} tuning cases of each outcome in {dataset.name}.")
    ask.processor.tasks |= fitted
    record_source(ask, dataset)
    ask.save_pretrained(str(folder))
    if ask.model.config.description_backbone is None:
        load_description_backbone(ask.model).save_pretrained(folder / BACKBONE_FOLDER)
