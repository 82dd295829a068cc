"""Training on Yes or No labels, with task-balanced sampling and early stopping on the tuning AUROC."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.special import logit
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits
from transformers import EvalPrediction, TrainingArguments

from ...models.ehr_positions import pad_positions
from ..examples.questions import QUESTIONS_TASK
from ..examples.sampling import Examples, count_steps
from ..examples.store import Case, prevalence
from ..loop_trainer import LoopTrainer
from ..runner.workspace import Workspace
from ..settings import LabelLoop
from .loop import fit, make_arguments

#: The `(cases,)` log-odds that a model gives, from task ids and the `ehr_*` tensors. It must use the model
#: that it is given, which under FSDP2 is a copy. It may add a teacher's log-odds, which are NaN where there are none.
LogOdds = Callable[[nn.Module, torch.Tensor, dict[str, torch.Tensor]], torch.Tensor | tuple[torch.Tensor, torch.Tensor]]
#: Of the squared distance to a teacher's log-odds. Cross-entropy would neglect the order among cases of low risk.
SOFT_WEIGHT = 0.5
MAX_TUNING_CASES = 20_000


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
        inputs = self._prepare_inputs(inputs)
        labels = torch.stack([inputs["labels"], inputs["task_ids"]], dim=1)
        return *self.compute_loss(model, inputs, return_outputs=True), labels


def macro_auroc(prediction: EvalPrediction) -> dict[str, float]:
    labels, tasks = prediction.label_ids.T
    scores = [roc_auc_score(labels[tasks == task], prediction.predictions[tasks == task]) for task in np.unique(tasks)]
    return {"auroc": float(np.mean(scores))}


def train_on_labels(
    workspace: Workspace,
    model: nn.Module,
    log_odds: LogOdds,
    settings: LabelLoop,
    folder: Path,
    description: str,
    only_task: str | None = None,
    soft_targets: float = 0,
    reads_questions: bool = False,
    seed: int | None = None,
) -> None:
    """A model that `reads_questions` also gets each case's prompt, and the self-labelling questions as a last task."""
    store, seed = workspace.store, workspace.recipe.seed if seed is None else seed
    by_task = {task: store.labelled("train", task) for task in workspace.dataset.tasks}
    if reads_questions and (questions := store.questions("train")):
        by_task[QUESTIONS_TASK] = questions
    tasks, cases = list(by_task), [case for task in by_task if only_task in (None, task) for case in by_task[task]]
    if not (steps := count_steps(settings, len(cases))):
        return
    tuning = []
    for task in [only_task] if only_task else tasks:
        sample = store.labelled("tuning", task)[:MAX_TUNING_CASES]
        if settings.early_stopping and len({case.label for case in sample}) == 2:
            tuning += sample

    def collate(pairs: list[tuple[Case, int]]) -> dict[str, Any]:
        return {
            **({"prompts": [workspace.prompt(case) for case, _ in pairs]} if reads_questions else {}),
            **pad_positions([workspace.positions(case, settings, view) for case, view in pairs]),
            "labels": torch.tensor([case.label for case, _ in pairs], dtype=torch.float32),
            "task_ids": torch.tensor([tasks.index(str(case.task)) for case, _ in pairs]),
        }

    schedule = workspace.schedule(cases, settings, steps, offset=seed - workspace.recipe.seed)
    examples = Examples(schedule, sorted(tuning, key=workspace.length), collate)
    arguments = make_arguments(TrainingArguments, settings, folder, steps, seed, "auroc" if tuning else None)
    priors = torch.tensor([logit(prevalence(by_task[task])) for task in tasks], dtype=torch.float32)
    trainer = LabelTrainer(
        model, arguments, log_odds=log_odds, priors=priors, soft_targets=soft_targets, **examples.trainer_arguments()
    )
    fit(trainer, description)
