"""Stage `evaluation`: the finished model, through its pipeline, on the held-out split beside the baselines."""

import json
from pathlib import Path
from typing import Any

from ...evaluation.evaluate import HeldOutEvaluation, predict_held_out
from ...evaluation.predictions import Predictions, read_predictions
from ...inference.calibration import calibrate_task
from ...inference.loading import load_pipeline
from ...inference.sharing import resumable
from ..baselines import training_sample_rows
from ..runner.workspace import Workspace
from ..trainers.loop import HISTORY_FILE
from ..trainers.precision import has_bf16
from .comparators import comparator_predictions
from .forecasting import read_forecast_rows
from .teaching import read_teacher_rows


def evaluate_run(workspace: Workspace, folder: Path) -> None:
    with resumable(folder / "answers", workspace.recipe.evaluation.bf16 and has_bf16()):
        _evaluate(workspace, folder)


def _evaluate(workspace: Workspace, folder: Path) -> None:
    settings, branches = workspace.recipe.evaluation, _branch_predictions(workspace)
    (sft := load_pipeline(workspace.folder("sft"))).model.cpu()
    evaluation = HeldOutEvaluation(
        load_pipeline(workspace.model_folder),
        workspace.dataset,
        chain_cases=settings.chain_cases,
        evidence_cases=settings.evidence_cases,
        interventions=settings.interventions,
        chains=settings.chains,
        resamples=settings.resamples,
        sft=sft,
        predictions=branches
        | read_predictions(workspace.folder("baselines"))
        | comparator_predictions(workspace, workspace.dataset),
        rows=training_sample_rows(workspace) + read_forecast_rows(workspace) + read_teacher_rows(workspace),
    )
    evaluation.write(folder, list(workspace.dataset.tasks), _training_curves(workspace.out / "stages"))


def _branch_predictions(workspace: Workspace) -> Predictions:
    """The paper's comparison of one direct model for each task with one for all."""
    predictions: Predictions = {}
    for task in workspace.dataset.tasks if workspace.recipe.single_task.enabled else ():
        single, multi = workspace.folder("single_task") / task, workspace.folder("direct")
        for system, checkpoint in {"direct_single_task": single, "direct_multi_task": multi}.items():
            branch = load_pipeline(checkpoint)
            branch.processor.tasks[task] = calibrate_task(branch, workspace.dataset, task, ("direct",))
            predict_held_out(branch, workspace.dataset, task, {"direct": system}, predictions)
            branch.model.cpu()
    return predictions


def _training_curves(stages: Path) -> dict[str, list[dict[str, Any]]]:
    """The log history of each finished loop, in the order in which they ran."""
    return {
        " ".join(file.parent.relative_to(stages).parts).removesuffix(" loop"): json.loads(file.read_text())
        for file in sorted(stages.rglob(HISTORY_FILE), key=lambda file: file.stat().st_mtime)
        if not file.relative_to(stages).parts[0].endswith((".partial", ".preparing"))
    }
