"""The networks that learn from labels alone: GRU, RETAIN, and the pre-trained encoder fine-tuned (EHR-BERT)."""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file
from scipy.special import expit, logit
from torch import nn
from transformers import set_seed

from ...errors import InputError
from ...models.ehr_positions import pad_positions
from ..examples.store import prevalence, sampling_shift
from ..runner.workspace import Workspace
from ..settings import Warmup
from ..stage_loops import train_on_labels
from ..stages.encoder import ENCODER_FILE
from ..stages.warmup import EncoderClassifier
from .cases import Results, held_out_cases
from .recurrent import EventSequenceModel


def run_recurrent(workspace: Workspace, tasks: list[str], folder: Path, network: type[EventSequenceModel]) -> Results:
    recipe, settings = workspace.recipe, workspace.recipe.baselines.recurrent
    unpooled = recipe.vocabulary.model_copy(update={"pool_events": False, "max_positions": settings.max_events})
    by_event = Workspace(recipe.model_copy(update={"vocabulary": unpooled}), workspace.out)
    for task in tasks:
        set_seed(recipe.seed)
        model = network(len(workspace.vocabulary), settings.hidden_size, settings.dropout)
        yield from _fit_and_predict(by_event, model, lambda net, _, ehr: net(**ehr), settings, folder, task, [task])


def run_ehr_bert(workspace: Workspace, tasks: list[str], folder: Path, multi_task: bool) -> Results:
    recipe = workspace.recipe
    has_warmup = recipe.warmup.runs
    settings = recipe.baselines.ehr_bert or (recipe.warmup if has_warmup else Warmup(epochs=3))
    for only_task in [None] if multi_task else tasks:
        set_seed(recipe.seed)
        model = EncoderClassifier(
            workspace.config(summary=False), len(workspace.dataset.tasks), settings.statistic_dropout
        )
        model.ehr_encoder.load_state_dict(load_file(workspace.folder("encoder") / ENCODER_FILE))
        asked = [only_task] if only_task else tasks
        yield from _fit_and_predict(
            workspace, model, lambda net, task_ids, ehr: net(task_ids, **ehr), settings, folder, only_task, asked
        )


def _fit_and_predict(
    workspace: Workspace,
    model: nn.Module,
    log_odds: Callable[..., torch.Tensor],
    settings: Warmup,
    folder: Path,
    only_task: str | None,
    asked: list[str],
) -> Results:
    """Train on `only_task` or else on all, and answer the tasks `asked`."""
    if not settings.runs:
        raise InputError(f"The settings of {folder.name} give it no training step. Take it out of baselines.systems.")
    loop, description = folder / (only_task or "") / "loop", f"{folder.name}, {only_task or 'all tasks'}"
    train_on_labels(workspace, model, log_odds, settings, loop, description, only_task)
    device, size = next(model.eval().parameters()).device, settings.batch_size
    for task in asked:
        cases, task_id = held_out_cases(workspace, task), list(workspace.dataset.tasks).index(task)
        scores: list[float] = []
        for start in range(0, len(cases), size):
            batch = workspace.many_positions(cases[start : start + size])
            with torch.no_grad():
                task_ids = torch.full((len(batch),), task_id, device=device)
                scores += log_odds(model, task_ids, pad_positions(batch, device)).tolist()
        # The network's own log-odds are those of balanced classes.
        trained = workspace.store.labelled("train", task)
        yield task, cases, expit(scores + logit(prevalence(trained)) + sampling_shift(trained))
