"""Stage `warmup`: the encoder sees the training labels, through a head of its own, before it is frozen."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import set_seed

from ...distributed import on_main
from ...models import GlocEhrConfig
from ...models.modeling_ehr_encoder import EhrEncoder, mean_state
from ...models.modeling_gloc_ehr import GlocEhrPreTrainedModel
from ..runner.workspace import Workspace
from ..stage_loops import train_on_labels
from .encoder import ENCODER_FILE

CLASSIFIER_FILE = "classifier.safetensors"
#: Members' seeds lie this far apart, so that runs with neighbouring seeds share none.
MEMBER_SEEDS = 1000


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
        pooled = mean_state(self.ehr_encoder(**ehr_inputs), ehr_inputs["ehr_attention_mask"])
        return self.head(pooled) if task_ids is None else self.head(pooled).gather(1, task_ids[:, None])[:, 0]


def warm_up_encoder(workspace: Workspace, folder: Path) -> None:
    on_main(save_file)(train_classifier(workspace, folder / "loop").state_dict(), folder / CLASSIFIER_FILE)


def train_classifier(workspace: Workspace, folder: Path, member: int = 0) -> EncoderClassifier:
    """Each `member` of an ensemble starts from the pre-trained encoder, with a head and examples of its own."""
    set_seed(seed := workspace.recipe.seed + MEMBER_SEEDS * member)
    settings = workspace.recipe.warmup
    model = EncoderClassifier(workspace.config(), len(workspace.dataset.tasks), settings.statistic_dropout)
    model.ehr_encoder.load_state_dict(load_file(workspace.folder("encoder") / ENCODER_FILE))
    description = f"Labels, encoder {member + 1}" if member else "Labels"
    train_on_labels(
        workspace, model, lambda net, tasks, ehr: net(tasks, **ehr), settings, folder, description, seed=seed
    )
    return model


def load_classifier(workspace: Workspace, stage: str = "distillation", **changes: Any) -> EncoderClassifier:
    model = EncoderClassifier(workspace.config(**changes), len(workspace.dataset.tasks))
    model.load_state_dict(load_file(workspace.folder(stage) / CLASSIFIER_FILE))
    return model.eval()
