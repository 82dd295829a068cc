"""Stage `distillation`: the encoder learns to give the blended log-odds of LightGBM and of several networks.

The teachers learn from every patient outside the held-out split, in folds. They then answer for made-up records, so
the student sees many more records than there are labels. Only the student is kept, with the teachers' answers for the
patients whom they had not seen, on which stage `calibration` rests.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import TrainingArguments

from ...distributed import on_main, processes
from ...folders import writing
from ...inference.workers import count_workers, map_in_workers
from ...progress import progress
from ..examples.bank import ROWS_AT_ONCE, Mixtures
from ..examples.sampling import count_steps, examples_a_step
from ..loop_trainer import LoopTrainer
from ..runner.workspace import Workspace
from ..teachers.cohort import Cohort, Teacher
from ..teachers.networks import run_network
from ..teachers.parent import PROBED_RECORDS, fit_head
from ..trainers.loop import fit, make_arguments
from .teaching import OUT_OF_FOLD_FILE, blend_teachers, gather_cohort, train_networks, write_out_of_fold
from .warmup import CLASSIFIER_FILE, EncoderClassifier, new_classifier

TARGETS_FILE = "targets.npy"


class StudentForTraining(nn.Module):
    """The squared distance to the teachers' log-odds. Cross-entropy would neglect the order among cases of low risk."""

    accepts_loss_kwargs = False

    def __init__(self, student: nn.Module):
        super().__init__()
        self.student = student

    def forward(self, labels: torch.Tensor, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": nn.functional.mse_loss(self.student(**inputs).float(), labels)}


def distil_encoder(workspace: Workspace, folder: Path) -> None:
    settings, seed = workspace.recipe.distillation, workspace.recipe.seed
    warmed = load_file(workspace.folder("warmup") / CLASSIFIER_FILE)
    if not settings.runs:
        return on_main(save_file)(warmed, folder / CLASSIFIER_FILE)

    cohort = gather_cohort(workspace)
    steps = count_steps(settings, sum(len(task.cases) for task in cohort.tasks))
    count, random = steps * examples_a_step(settings), np.random.default_rng(seed)
    tasks = random.integers(len(cohort.tasks), size=count)
    drawn = [task.records.repeat(task.repeats) for task in cohort.tasks]
    mixtures = cohort.draw(drawn, tasks, settings.mixed_share, random)
    mixtures.dropout = settings.position_dropout
    targets = _teach(workspace, cohort, train_networks(workspace, cohort, folder), mixtures, tasks, folder)

    def collate(rows: list[int]) -> dict[str, torch.Tensor]:
        inputs = cohort.bank.tensors(cohort.bank.mix(mixtures[rows]))
        return inputs | {"task_ids": torch.tensor(tasks[rows]), "labels": torch.tensor(targets[rows])}

    student = new_classifier(workspace, warmed, len(cohort.tasks), workspace.has_summary, dropout=False)
    if workspace.parent:
        _start_head(student, cohort, mixtures, tasks, targets)
    arguments = make_arguments(TrainingArguments, settings, folder / "loop", steps, seed, None)
    fit(LoopTrainer(StudentForTraining(student), arguments, collate, range(count)), "Student")
    return _save(student, cohort, folder)


@torch.no_grad()
def _start_head(
    student: EncoderClassifier, cohort: Cohort, mixtures: Mixtures, tasks: np.ndarray, targets: np.ndarray
) -> None:
    """Fit the head to the inherited states, which the first errors of a random head would damage."""
    for task in np.unique(tasks):
        rows = np.flatnonzero(tasks == task)[:PROBED_RECORDS]
        states = cohort.bank.read(student.eval().ehr_encoder.mean_state, cohort.bank.mix(mixtures[rows]))
        head = fit_head(states.double().numpy(), targets[rows])
        student.head.weight[task], student.head.bias[task] = torch.tensor(head.coef_), float(head.intercept_)


@on_main
def _teach(
    workspace: Workspace, cohort: Cohort, teachers: list[Teacher], mixtures: Mixtures, tasks: np.ndarray, folder: Path
) -> np.ndarray:
    """The blend's log-odds for each mixture. One fold's teachers answer for it, and the student learns their mean."""
    if not (folder / TARGETS_FILE).exists():
        blends = blend_teachers(workspace, cohort, teachers)
        write_out_of_fold(cohort, blends, folder)
        targets, folds = np.zeros(len(tasks), np.float32), np.arange(len(tasks)) % cohort.folds
        parts = [
            part
            for rows in pd.Series(tasks).groupby([tasks, folds]).indices.values()
            for part in np.split(rows, range(ROWS_AT_ONCE, len(rows), ROWS_AT_ONCE))
        ]

        def answer(part: np.ndarray) -> np.ndarray:
            return blends[tasks[part[0]]].log_odds(folds[part[0]], cohort.bank.mix(mixtures[part]))

        answers = map_in_workers(answer, parts.__iter__, count_workers(processes().device, len(tasks)))
        with progress(None, "Teachers' answers", len(tasks)) as bar:
            for part, log_odds in zip(parts, answers, strict=True):
                targets[part] = log_odds
                bar.update(len(part))
        with writing(folder / TARGETS_FILE) as draft, draft.open("wb") as file:
            np.save(file, targets)
    return np.load(folder / TARGETS_FILE)


@on_main
def _save(student: nn.Module, cohort: Cohort, folder: Path) -> None:
    cases = pd.read_parquet(folder / OUT_OF_FOLD_FILE)
    own = run_network(student, cohort.bank, cohort.bank.take(np.arange(cohort.size)))
    cases["student"] = np.concatenate([own[task.records, n] for n, task in enumerate(cohort.tasks)])
    with writing(folder / OUT_OF_FOLD_FILE) as draft:
        cases.to_parquet(draft)
    save_file(student.state_dict(), folder / CLASSIFIER_FILE)
