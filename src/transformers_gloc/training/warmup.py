"""Stage `warmup`: the encoder sees the training labels, through a head of its own, before it is frozen."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from ..distributed import on_main
from ..models import GlocEhrConfig
from ..models.modeling_ehr_encoder import EhrEncoder
from ..models.modeling_gloc_ehr import GlocEhrPreTrainedModel
from .encoder import ENCODER_FILE
from .label_trainer import train_on_labels
from .workspace import Workspace

CLASSIFIER_FILE = "classifier.safetensors"


class EncoderClassifier(GlocEhrPreTrainedModel):
    """The encoder with a linear head for each task, on the mean of its states."""

    def __init__(self, config: GlocEhrConfig, num_tasks: int, statistic_dropout: float = 0):
        super().__init__(config)
        self.statistic_dropout = statistic_dropout
        self.ehr_encoder = EhrEncoder(config)
        self.head = nn.Linear(config.ehr_hidden_size, num_tasks)
        self.post_init()

    def forward(self, task_ids: torch.Tensor, **ehr_inputs: torch.Tensor) -> torch.Tensor:
        if "ehr_values" in ehr_inputs:
            is_kept = nn.functional.dropout(
                torch.ones_like(ehr_inputs["ehr_values"]), self.statistic_dropout, self.training
            )
            ehr_inputs["ehr_values"] = ehr_inputs["ehr_values"] * (is_kept > 0)
        mask = ehr_inputs["ehr_attention_mask"][..., None]
        pooled = (self.ehr_encoder(**ehr_inputs) * mask).sum(1) / mask.sum(1)
        return self.head(pooled).gather(1, task_ids[:, None])[:, 0]


def warm_up_encoder(workspace: Workspace, folder: Path) -> None:
    settings = workspace.recipe.warmup
    model = EncoderClassifier(workspace.config(), len(workspace.dataset.tasks), settings.statistic_dropout)
    model.ehr_encoder.load_state_dict(load_file(workspace.folder("encoder") / ENCODER_FILE))
    train_on_labels(workspace, model, lambda net, tasks, ehr: net(tasks, **ehr), settings, folder / "loop", "Labels")
    on_main(save_file)(model.state_dict(), folder / CLASSIFIER_FILE)


def load_classifier(workspace: Workspace) -> EncoderClassifier:
    model = EncoderClassifier(workspace.config(), len(workspace.dataset.tasks))
    model.load_state_dict(load_file(workspace.folder("warmup") / CLASSIFIER_FILE))
    return model.eval()
