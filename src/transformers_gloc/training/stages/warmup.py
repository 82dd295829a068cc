"""Stage `warmup`: the encoder sees the training labels, through a head of its own, before it is frozen."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from ...distributed import on_main
from ...models import GlocEhrConfig
from ...models.modeling_ehr_encoder import EhrEncoder
from ...models.modeling_gloc_ehr import GlocEhrPreTrainedModel
from ..runner.workspace import Workspace
from ..stage_loops import train_on_labels
from .encoder import ENCODER_FILE

CLASSIFIER_FILE = "classifier.safetensors"


class EncoderClassifier(GlocEhrPreTrainedModel):
    """The encoder with a linear head for each task, on the mean of its states."""

    def __init__(self, config: GlocEhrConfig, num_tasks: int, statistic_dropout: float = 0):
        super().__init__(config)
        self.statistic_dropout = statistic_dropout
        self.ehr_encoder = EhrEncoder(config)
        self.head = nn.Linear(config.ehr_hidden_size, num_tasks)
        self.post_init()

    def forward(self, task_ids: torch.Tensor | None = None, **ehr_inputs: torch.Tensor) -> torch.Tensor:
        """The log-odds of each record's task, or `(records, tasks)` of all."""
        if self.training and self.statistic_dropout and (ranks := ehr_inputs.get("ehr_values")) is not None:
            ehr_inputs["ehr_values"] = ranks * (torch.rand_like(ranks) >= self.statistic_dropout)
        pooled = self.ehr_encoder.mean_state(**ehr_inputs)
        return self.head(pooled) if task_ids is None else self.head(pooled).gather(1, task_ids[:, None])[:, 0]


def warm_up_encoder(workspace: Workspace, folder: Path) -> None:
    settings = workspace.recipe.warmup
    model = EncoderClassifier(workspace.config(summary=False), len(workspace.dataset.tasks), settings.statistic_dropout)
    model.ehr_encoder.load_state_dict(load_file(workspace.folder("encoder") / ENCODER_FILE))
    train_on_labels(workspace, model, lambda net, tasks, ehr: net(tasks, **ehr), settings, folder / "loop", "Labels")
    on_main(save_file)(model.state_dict(), folder / CLASSIFIER_FILE)


def new_classifier(
    workspace: Workspace,
    weights: dict[str, torch.Tensor],
    outputs: int,
    summary: bool,
    dropout: bool = True,
    inherits: bool = True,
) -> EncoderClassifier:
    """A classifier that starts from `weights`. With a `summary`, only that and a new head learn.

    If it `inherits`, the summary starts from that of the run's parent, where there is one.
    """
    changes: dict[str, Any] = {} if dropout else {"ehr_dropout": 0.0, "ehr_id_dropout": 0.0}
    model = EncoderClassifier(workspace.config(summary, **changes), outputs)
    model.load_state_dict({n: w for n, w in weights.items() if not (summary and n.startswith("head."))}, strict=False)
    if network := model.ehr_encoder.summary:
        if inherits and workspace.parent:
            workspace.parent.copy_into(network, workspace.vocabulary, "model.ehr_encoder.summary.")
        network.concepts.copy_(torch.from_numpy(workspace.common_concepts))
        model.ehr_encoder.requires_grad_(False)
        network.requires_grad_()
    return model


def load_classifier(workspace: Workspace, stage: str = "distillation") -> EncoderClassifier:
    model = EncoderClassifier(workspace.config(summary=stage == "distillation"), len(workspace.dataset.tasks))
    model.load_state_dict(load_file(workspace.folder(stage) / CLASSIFIER_FILE))
    return model.eval()
