"""Stage `evaluation`: the finished model, through its pipeline, on the held-out split beside the baselines."""

import json
from pathlib import Path

from ...distributed import on_main
from ...evaluation.evaluate import model_rows, predict_held_out, write_results
from ...evaluation.evidence.analysis import EvidenceAnalysis
from ...evaluation.predictions import Predictions, read_predictions
from ...inference.calibration import calibrate_task
from ...inference.loading import load_pipeline
from ..runner.workspace import Workspace
from ..trainers.loop import HISTORY_FILE


@on_main
def evaluate_run(workspace: Workspace, folder: Path) -> None:
    settings, dataset, stages = workspace.recipe.evaluation, workspace.dataset, workspace.out / "stages"
    ask = load_pipeline(workspace.out / "model")
    analysis = EvidenceAnalysis(ask, sft=load_pipeline(workspace.folder("sft")))
    predictions: Predictions = {}
    for task in dataset.tasks:
        predict_held_out(ask, dataset, task, {"direct": "direct", "reasoning": "reasoning"}, predictions)
        if settings.evidence_cases:
            analysis.add_task(dataset, task, settings.evidence_cases, settings.interventions, settings.chains)
        if workspace.recipe.single_task.enabled:
            branches = {
                "direct_single_task": workspace.folder("single_task") / task,
                "direct_multi_task": stages / "direct",
            }
            for system, checkpoint in branches.items():
                branch = load_pipeline(checkpoint)
                branch.processor.tasks[task] = calibrate_task(branch, dataset, task, ("direct",))
                predict_held_out(branch, dataset, task, {"direct": system}, predictions)
    histories = sorted(stages.rglob(HISTORY_FILE), key=lambda file: file.stat().st_mtime)
    curves = {
        " ".join(file.parent.relative_to(stages).parts).removesuffix(" loop"): json.loads(file.read_text())
        for file in histories
        if ".partial" not in file.relative_to(stages).parts[0]
    }
    predictions |= read_predictions(workspace.folder("baselines"))
    write_results(
        folder,
        dataset,
        predictions,
        model_rows(ask, dataset.tasks) + analysis.rows(settings.resamples),
        curves,
        settings.resamples,
    )
