"""Stage `calibration`: the run's `model/`, with each task's threshold and Platt maps, and the forecaster."""

from pathlib import Path

from ...distributed import on_main
from ...inference.calibration import calibrate_out_of_fold, calibrate_task
from ...inference.loading import load_pipeline
from ...inference.sharing import resumable
from ..runner.workspace import Workspace
from ..trainers.precision import has_bf16
from .forecasting import add_forecaster
from .teaching import read_out_of_fold


def calibrate_model(workspace: Workspace, folder: Path) -> None:
    ask = load_pipeline(workspace.folder("grpo"))
    ask.model.generation_config.max_new_tokens = workspace.recipe.grpo.max_completion_tokens
    with resumable(folder / "answers", workspace.recipe.calibration.bf16 and has_bf16()):
        for task in list(ask.processor.tasks) if workspace.recipe.calibration.enabled else ():
            if (cases := read_out_of_fold(workspace, task)) is None:
                ask.processor.tasks[task] = calibrate_task(ask, workspace.dataset, task)
            else:
                ask.processor.tasks[task] = calibrate_out_of_fold(ask, workspace.dataset, task, cases)
        add_forecaster(workspace, ask.model, ask.processor)
        on_main(ask.save_pretrained)(str(folder / "model"))
