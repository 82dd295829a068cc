"""Stage `direct`: score Yes against No, with no rationale."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...distributed import processes
from ...models.answer_scoring import direct_log_odds
from ...models.modeling_ehr_encoder import mean_state
from ..runner.workspace import Workspace
from ..stage_loops import train_on_labels
from ..trainers.loop import training_only
from .warmup import load_classifier

#: How far a unit of log-odds moves each number of a query, whose own are below 1.
READOUT_SCALE = 0.1


def train_direct(workspace: Workspace, folder: Path, only_task: str | None = None) -> None:
    recipe, settings, text = workspace.recipe, workspace.recipe.direct, workspace.processor.format
    model, classifier = workspace.load_model("local_alignment"), load_classifier(workspace).to(processes().device)
    soft_targets = settings.soft_targets if recipe.warmup.runs or recipe.distillation.runs else 0

    def log_odds(trained: Any, tasks: torch.Tensor, inputs: dict) -> tuple[torch.Tensor, torch.Tensor]:
        prompts, asked = inputs.pop("prompts"), inputs.pop("ehr_asked", None)
        states = trained.base_model.ehr_encoder(**inputs)
        memory = trained.base_model.encode_records(ehr_asked=asked, ehr_states=states, **inputs)
        with torch.no_grad(), torch.autocast(states.device.type, enabled=False):
            taught = classifier.ehr_encoder(**inputs) if "encoder" in settings.train else states.float()
            own = classifier.head(mean_state(taught, inputs["ehr_attention_mask"]))
        # The last task, the questions that label themselves, has no head.
        targets = nn.functional.pad(own, (0, 1), value=torch.nan).gather(1, tasks[:, None])[:, 0]
        return direct_log_odds(trained, text, prompts, memory), targets

    with training_only(model, settings) as can_learn:
        if can_learn:
            if soft_targets and "resampler" in settings.train and (projection := model.model.resampler.mean_state):
                _show_log_odds(projection, classifier.head)
            loop, name = folder / "loop", only_task or "All tasks"
            train_on_labels(workspace, model, log_odds, settings, loop, name, only_task, soft_targets, True)
    workspace.save_model(model, folder)


@torch.no_grad()
def _show_log_odds(projection: nn.Linear, head: nn.Linear) -> None:
    """Write each task's log-odds into the global memory along a random direction, where the backbone finds them."""
    directions = READOUT_SCALE * torch.randn(projection.out_features, head.out_features)
    projection.weight.add_(directions @ head.weight.cpu())
    projection.bias.add_(directions @ head.bias.cpu())
