"""Stage `distillation`: one encoder learns to give the mean log-odds of several, and of LightGBM.

The teachers answer for augmented training records and for mixtures of two, so the student sees many more
records than there are labels. Only the student is kept.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn
from transformers import TrainingArguments

from ...distributed import on_main
from ...models.ehr_positions import Positions, pad_positions
from ...progress import progress
from ..examples.augmentation import augment, mix
from ..examples.sampling import Examples, count_steps, draw
from ..examples.store import Case
from ..loop_trainer import LoopTrainer
from ..runner.workspace import Workspace
from ..teachers.trees import TreeTeacher
from ..trainers.loop import fit, make_arguments
from .warmup import CLASSIFIER_FILE, load_classifier, train_classifier

#: The trees learn from this many copies of each case, augmented as the encoders' are.
TREE_COPIES, MAX_TREE_ROWS = 6, 100_000


class DistillationTrainer(LoopTrainer):
    def __init__(self, *args: Any, encoders: Sequence[nn.Module], tree_share: float, **kwargs: Any):
        super().__init__(*args, **kwargs)
        self.model_accepts_loss_kwargs = False
        self.encoders, self.tree_share = [encoder.to(self.args.device).eval() for encoder in encoders], tree_share

    def batch_loss(self, model: nn.Module, inputs: dict, *_: Any, **__: Any) -> torch.Tensor:
        """`is_asked` is `(records, tasks)`: the tasks that have a label at the time of each record."""
        trees, is_asked = inputs.pop("tree_log_odds"), inputs.pop("is_asked")
        with torch.no_grad():
            encoders = torch.stack([encoder(**inputs) for encoder in self.encoders]).float().mean(0)
        errors = model(**inputs).float() - encoders.lerp(trees, self.tree_share)
        return (errors.square() * is_asked).sum(1).mean()


def distil_encoder(workspace: Workspace, folder: Path) -> None:
    settings, cases = workspace.recipe.distillation, workspace.store.labelled("train")
    student = load_classifier(workspace, "warmup", ehr_dropout=0.0, ehr_id_dropout=0.0)
    if steps := count_steps(settings, len(cases)):
        encoders = [load_classifier(workspace, "warmup")]
        encoders += [train_classifier(workspace, folder / f"teacher_{n}", n) for n in range(1, settings.encoders)]
        collate = Collator(workspace, grow_trees(workspace) if settings.lightgbm_share else [])
        examples = Examples(workspace.schedule(cases, settings, steps), [], collate)
        arguments = make_arguments(TrainingArguments, settings, folder / "loop", steps, workspace.recipe.seed, None)
        teachers: dict[str, Any] = {"encoders": encoders, "tree_share": settings.lightgbm_share}
        fit(DistillationTrainer(student, arguments, **teachers, **examples.trainer_arguments()), "Student")
    on_main(save_file)(student.state_dict(), folder / CLASSIFIER_FILE)


@on_main
def grow_trees(workspace: Workspace) -> list[TreeTeacher]:
    trees, seed = [], workspace.recipe.seed
    for task in workspace.dataset.tasks:
        cases = workspace.store.labelled("train", task)
        drawn = draw(cases, min(TREE_COPIES * len(cases), MAX_TREE_ROWS), seed)
        records = [
            workspace.positions(case, workspace.recipe.warmup, own)
            for case, own in progress(drawn, f"Augmenting, {task}")
        ]
        trees.append(TreeTeacher(records, [case for case, _ in drawn], seed))
    return trees


class Collator:
    def __init__(self, workspace: Workspace, trees: list[TreeTeacher]):
        self.workspace, self.trees, self.tasks = workspace, trees, list(workspace.dataset.tasks)
        self.cases = {task: workspace.store.labelled("train", task) for task in self.tasks}
        self.tasks_of = defaultdict(set)
        for case in workspace.store.labelled("train"):
            self.tasks_of[case.record].add(case.task)

    def __call__(self, pairs: list[tuple[Case, int]]) -> dict[str, torch.Tensor]:
        records = [self._augmented(case, np.random.default_rng(seed)) for case, seed in pairs]
        is_asked = np.array([[task in self.tasks_of[case.record] for task in self.tasks] for case, _ in pairs])
        log_odds = np.zeros(is_asked.shape, np.float32)
        for task, tree in enumerate(self.trees):
            if len(rows := np.flatnonzero(is_asked[:, task])):
                log_odds[rows, task] = tree.log_odds([records[row] for row in rows])
        return {**pad_positions(records), "tree_log_odds": torch.tensor(log_odds), "is_asked": torch.tensor(is_asked)}

    def _augmented(self, case: Case, random: np.random.Generator) -> Positions:
        settings, store, others = self.workspace.recipe.distillation, self.workspace.store, self.cases[str(case.task)]
        events = store.events(case.record)
        if random.random() < settings.mixed_share:
            events = mix(events, store.events(others[random.integers(len(others))].record), random)
        return self.workspace.processor.positions(augment(events, settings, random))
