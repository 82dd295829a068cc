"""Stage `calibration`: the run's `model/`, with each task's threshold and Platt maps."""

from pathlib import Path

import numpy as np

from ...distributed import on_main
from ...inference.adaptation import copy_description_backbone
from ...inference.calibration import calibrate_task
from ...inference.loading import load_pipeline
from ..runner.workspace import Workspace

#: A task counts as asked at the point that it was trained for within this share of its hours since admission.
TOLERANCE = 0.25


@on_main
def calibrate_model(workspace: Workspace, folder: Path) -> None:
    ask = load_pipeline(workspace.folder("grpo"))
    ask.model.generation_config.max_new_tokens = workspace.recipe.grpo.max_completion_tokens
    for name, task in ask.processor.tasks.items():
        hours = [case.hours_since_admission for case in workspace.store.labelled("train", name)]
        task.hours_range = (np.quantile(hours, [0.01, 0.99]) * [1 - TOLERANCE, 1 + TOLERANCE]).tolist()
        if workspace.recipe.calibration.enabled:
            ask.processor.tasks[name] = calibrate_task(ask, workspace.dataset, name)
    ask.save_pretrained(str(folder / "model"))
    if workspace.recipe.backbone.name is None:
        copy_description_backbone(workspace.backbone, folder / "model")
