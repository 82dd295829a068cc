"""Stage `single_task`: the paper's branches of stage `direct`, one for each task."""

from pathlib import Path

from ..runner.workspace import Workspace
from .direct import train_direct


def train_single_tasks(workspace: Workspace, folder: Path) -> None:
    if workspace.recipe.single_task.enabled:
        for task in workspace.dataset.tasks:
            train_direct(workspace, folder / task, task)
