"""Stage `calibration`: the run's `model/`, with each task's threshold and Platt maps, and the forecaster."""

from pathlib import Path

from ...distributed import on_main
from ...inference.calibration import calibrate_task
from ...inference.loading import load_pipeline
from ..runner.workspace import Workspace
from .forecasting import add_forecaster


@on_main
def calibrate_model(workspace: Workspace, folder: Path) -> None:
    ask = load_pipeline(workspace.folder("grpo"))
    ask.model.generation_config.max_new_tokens = workspace.recipe.grpo.max_completion_tokens
    if workspace.recipe.calibration.enabled:
        ask.processor.tasks |= {name: calibrate_task(ask, workspace.dataset, name) for name in ask.processor.tasks}
    add_forecaster(workspace, ask.model, ask.processor)
    ask.save_pretrained(str(folder / "model"))
