"""LightGBM on the encoder's own inputs, as a teacher. It is never part of a checkpoint."""

from typing import Any

import lightgbm
import numpy as np
import torch

from ...progress import progress, say
from ..baselines.boosting import MAX_ROUNDS, PARAMETERS, sized_parameters
from ..examples.bank import Batch
from .cohort import LONGEST_FOLLOW_UP, Cohort, TaskCases
from .columns import Columns

TEACHING: dict[str, Any] = PARAMETERS | {"learning_rate": 0.05, "max_bin": 127}
PATIENCE = 40


class TreeTeacher:
    """For each task, the trees of each fold."""

    def __init__(self, name: str, share: float, columns: Columns):
        self.name, self.share, self.columns = name, share, columns
        self.boosters: list[list[lightgbm.Booster]] = []

    def scores(self, task: int, fold: int, batch: Batch) -> np.ndarray:
        threads = torch.get_num_threads()  # A forked worker has one. With more, OpenMP would hang there.
        return np.asarray(self.boosters[task][fold].predict(self.columns(batch), raw_score=True, num_threads=threads))


def grow_trees(cohort: Cohort, columns: Columns, share: float, seed: int) -> list[TreeTeacher]:
    """Ordinary trees, and trees that split at random thresholds, which add up to a smoother function.

    They learn a time to event as a constant hazard, the latter from longer follow-up. Its labels would mislead them:
    among recent patients only those who had the event have one, and the record may show who is recent.
    """
    plain, extra = (TreeTeacher(name, share / 2, columns) for name in ("LightGBM", "LightGBM with random splits"))
    for task in cohort.tasks:
        rows = columns.of_records(cohort.with_copies(task.records))
        parameters = sized_parameters(TEACHING, rows.shape[0], task.patients) | {"seed": seed}
        data = lightgbm.Dataset(rows, np.tile(np.nan_to_num(task.labels), cohort.copies), params=parameters).construct()
        del rows
        is_used = ~np.isnan(task.labels) | bool(task.horizon_hours)
        for teacher, longest in ((plain, 1), (extra, LONGEST_FOLLOW_UP)):
            own = parameters | {"extra_trees": teacher is extra}
            if task.horizon_hours:
                events, exposure = task.exposed(longest)
                data.set_label(np.tile(events / exposure, cohort.copies))
                data.set_weight(np.tile(exposure, cohort.copies))
                own |= {"objective": "poisson", "learning_rate": 0.1}
            teacher.boosters.append(_grow(teacher.name, own, data, cohort, task, is_used))
    return [plain, extra]


def _grow(
    name: str, parameters: dict[str, Any], data: lightgbm.Dataset, cohort: Cohort, task: TaskCases, is_used: np.ndarray
) -> list[lightgbm.Booster]:
    """All folds stop together, at the lowest loss on their own cases as they are. One with no case stops on all."""
    folds = []
    for fold in range(cohort.folds):
        inside, outside = (is_used & ((task.folds == fold) == side) for side in (True, False))
        learned = np.tile(outside if outside.any() else is_used, cohort.copies)
        folds.append((np.flatnonzero(learned), np.flatnonzero(inside if inside.any() else is_used)))
    with progress(None, f"{name}, {task.name}") as bar:
        callbacks: list = [lambda _: bar.update(), lightgbm.early_stopping(PATIENCE, verbose=False)]
        grown: Any = lightgbm.cv(parameters, data, MAX_ROUNDS, folds, callbacks=callbacks, return_cvbooster=True)
    if (rounds := grown["cvbooster"].best_iteration) > MAX_ROUNDS - PATIENCE:
        say(f"{name} was still improving on {task.name} when it reached {MAX_ROUNDS:,} trees.")
    return [lightgbm.Booster(model_str=each.model_to_string(rounds)) for each in grown["cvbooster"].boosters]
