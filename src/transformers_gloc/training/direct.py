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

    def log_odds(trained: nn.Module, _: torch.Tensor, inputs: dict) -> torch.Tensor:
        prefixes = [prompt + text.chain() for prompt in inputs.pop("prompts")]
        return answer_log_odds(trained, text, prefixes, trained.base_model.encode_records(**inputs))

    @torch.no_grad()
    def soften(labels: torch.Tensor, priors: torch.Tensor, tasks: torch.Tensor, ehr_inputs: dict) -> torch.Tensor:
        """The encoder has a head for each task, and none for the questions that label themselves."""
        ehr_inputs.pop("ehr_asked_positions", None)
        has_head = tasks < len(workspace.dataset.tasks)
        own = classifier.to(labels.device)(tasks * has_head, **ehr_inputs) + priors
        return labels.lerp(own.sigmoid(), settings.soft_targets * has_head)

    is_soft = settings.soft_targets and workspace.recipe.warmup.epochs and workspace.recipe.warmup.max_steps
    with training_only(model, settings) as can_learn:
        if can_learn:
            loop, name = folder / "loop", only_task or "All tasks"
            softening = soften if is_soft else None
            train_on_labels(
                workspace, model, log_odds, settings, loop, name, only_task, softening, reads_questions=True
            )
    workspace.save_model(model, folder)


def train_single_tasks(workspace: Workspace, folder: Path) -> None:
    if workspace.recipe.single_task.enabled:
        for task in workspace.dataset.tasks:
            train_direct(workspace, folder / task, task)
