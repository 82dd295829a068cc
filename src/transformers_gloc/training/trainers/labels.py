"""Training on Yes or No labels, and the tuning AUROC by which a loop stops early."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits
from transformers import EvalPrediction

from ..loop_trainer import LoopTrainer

#: The `(cases,)` log-odds that a model gives, from task ids and the `ehr_*` tensors. It must use the model
#: that it is given, which under FSDP2 is a copy. It may add a teacher's log-odds, which are NaN where there are none.
LogOdds = Callable[[nn.Module, torch.Tensor, dict[str, torch.Tensor]], torch.Tensor | tuple[torch.Tensor, torch.Tensor]]
#: Of the squared distance to a teacher's log-odds. Cross-entropy would neglect the order among cases of low risk.
SOFT_WEIGHT = 0.5


class LabelTrainer(LoopTrainer):
    """The loss adds each task's prior log-odds, so the model's own are those of balanced classes, and 0 decides.

    That has the effect of sampling labels evenly, without repeating the rare class.
    """

    def __init__(self, *args: Any, log_odds: LogOdds, priors: torch.Tensor, soft_targets: float, **kwargs: Any):
        super().__init__(*args, compute_metrics=macro_auroc, **kwargs)
        self.model_accepts_loss_kwargs = False
        self.log_odds, self.priors, self.soft_targets = log_odds, priors.to(self.args.device), soft_targets

    def batch_loss(self, model: nn.Module, inputs: dict, return_outputs: bool = False, **_: Any) -> Any:
        labels, tasks = inputs.pop("labels"), inputs.pop("task_ids")
        scored = self.log_odds(model, tasks, inputs)
        log_odds, targets = scored if isinstance(scored, tuple) else (scored, None)
        losses = binary_cross_entropy_with_logits(log_odds.float() + self.priors[tasks], labels, reduction="none")
        if targets is not None and model.training:
            shares = self.soft_targets * targets.isfinite().float()
            losses = losses.lerp(SOFT_WEIGHT * (log_odds.float() - targets.nan_to_num()).square(), shares)
        return (losses.mean(), log_odds) if return_outputs else losses.mean()

    @torch.no_grad()
    def prediction_step(self, model: nn.Module, inputs: dict, *_: Any, **__: Any) -> tuple[torch.Tensor, ...]:
        inputs = send_to_device(inputs, self.args.device)
        labels = torch.stack([inputs["labels"], inputs["task_ids"]], dim=1)
        return *self.compute_loss(model, inputs, return_outputs=True), labels


def macro_auroc(prediction: EvalPrediction) -> dict[str, float]:
    labels, tasks = prediction.label_ids.T
    scores = [roc_auc_score(labels[tasks == task], prediction.predictions[tasks == task]) for task in np.unique(tasks)]
    return {"auroc": float(np.mean(scores))}
