"""Stages `direct` and `single_task`: score Yes against No, with no rationale."""

from pathlib import Path

import torch
from torch import nn

from ..models.answer_scoring import answer_log_odds
from .label_trainer import train_on_labels
from .loop import training_only
from .warmup import load_classifier
from .workspace import Workspace


def train_direct(workspace: Workspace, folder: Path, only_task: str | None = None) -> None:
    settings, text = workspace.recipe.direct, workspace.processor.format
    model, classifier = workspace.load_model("local_alignment"), load_classifier(workspace)
    prefixes = [text.prompt(task.question) + text.chain() for task in workspace.dataset.tasks.values()]

    def log_odds(trained: nn.Module, tasks: torch.Tensor, ehr_inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        memory = trained.base_model.encode_records(**ehr_inputs)
        return answer_log_odds(trained, text, [prefixes[task] for task in tasks.tolist()], memory)

    @torch.no_grad()
    def soften(labels: torch.Tensor, priors: torch.Tensor, tasks: torch.Tensor, ehr_inputs: dict) -> torch.Tensor:
        own = classifier.to(labels.device)(tasks, **ehr_inputs) + priors
        return labels.lerp(own.sigmoid(), settings.soft_targets)

    is_soft = settings.soft_targets and workspace.recipe.warmup.epochs and workspace.recipe.warmup.max_steps
    with training_only(model, settings) as can_learn:
        if can_learn:
            loop, name = folder / "loop", only_task or "All tasks"
            train_on_labels(workspace, model, log_odds, settings, loop, name, only_task, soften if is_soft else None)
    workspace.save_model(model, folder)


def train_single_tasks(workspace: Workspace, folder: Path) -> None:
    if workspace.recipe.single_task.enabled:
        for task in workspace.dataset.tasks:
            train_direct(workspace, folder / task, task)
