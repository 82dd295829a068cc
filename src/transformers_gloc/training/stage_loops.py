"""The two loops that several stages share: a run's cases and settings, handed to a trainer."""

from pathlib import Path
from typing import Any

import torch
from scipy.special import logit
from torch import nn
from transformers import TrainingArguments

from ..models import GlocEhrForCausalLM
from ..models.ehr_positions import pad_positions
from .examples.questions import QUESTIONS_TASK
from .examples.sampling import Examples, count_steps
from .examples.store import Case, prevalence
from .runner.workspace import Workspace
from .settings import LabelLoop, ModelLoop
from .trainers.labels import LabelTrainer, LogOdds
from .trainers.loop import fit, make_arguments, training_only
from .trainers.sft import GlocEhrSFTConfig, GlocEhrSFTTrainer

MAX_TUNING_CASES = 20_000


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
        batch, records = [case for case, _ in pairs], [workspace.events(case, settings, drawn) for case, drawn in pairs]
        return {
            **({"prompts": list(map(workspace.prompt, batch))} if reads_questions else {}),
            **pad_positions(workspace.many_positions(batch, records)),
            "labels": torch.tensor([case.label for case in batch], dtype=torch.float32),
            "task_ids": torch.tensor([tasks.index(str(case.task)) for case in batch]),
        }

    schedule = workspace.schedule(cases, settings, steps, offset=seed - workspace.recipe.seed)
    examples = Examples(schedule, sorted(tuning, key=workspace.length), collate)
    arguments = make_arguments(TrainingArguments, settings, folder, steps, seed, "auroc" if tuning else None)
    priors = torch.tensor([logit(prevalence(by_task[task])) for task in tasks], dtype=torch.float32)
    trainer = LabelTrainer(
        model, arguments, log_odds=log_odds, priors=priors, soft_targets=soft_targets, **examples.trainer_arguments()
    )
    fit(trainer, description, getattr(settings, "patience", 0))


def train_on_text(
    workspace: Workspace,
    model: GlocEhrForCausalLM,
    settings: ModelLoop,
    examples: Examples,
    folder: Path,
    steps: int,
    description: str,
    **objective: Any,
) -> None:
    """Train in place and, if `examples` has tuning ones, keep the checkpoint with their lowest loss.

    `objective` holds fields of `GlocEhrSFTConfig`.
    """
    data, seed = examples.trainer_arguments(), workspace.recipe.seed
    stop_on = "loss" if data["eval_dataset"] else None
    arguments = make_arguments(
        GlocEhrSFTConfig, settings, folder, steps, seed, stop_on, trained_parts=None, **objective
    )
    # Top-k passes no gradient to the scores, so under plain hard selection the selector is frozen.
    has_gradient = arguments.soft_selection or arguments.force_marked
    with training_only(model, settings, [] if has_gradient else ["selector"]) as can_learn:
        if can_learn:
            trainer = GlocEhrSFTTrainer(model, arguments, processing_class=workspace.processor, **data)
            fit(trainer, description, settings.patience)
