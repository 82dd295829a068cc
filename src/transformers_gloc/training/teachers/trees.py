"""LightGBM on the encoder's own inputs, as a teacher. It is never part of a checkpoint."""

from typing import Any

import lightgbm
import numpy as np
from scipy import sparse

from ...progress import progress, say
from ..baselines.boosting import MAX_ROUNDS, PARAMETERS, sized_parameters
from ..examples.bank import Batch, PositionBank
from .cohort import Cohort, TaskCases

TEACHING: dict[str, Any] = PARAMETERS | {"learning_rate": 0.05, "max_bin": 127}
PATIENCE = 40
#: Follow-up counts up to this many horizons.
LONGEST_FOLLOW_UP = 3
#: The records from which the columns are chosen, and that are turned into rows at a time.
SURVEYED, ROWS_AT_ONCE = 20_000, 8192


class TreeFeatures:
    """Each concept's latest position in the latest stay, and before it: its token and ranks, none of them 0.

    A statistic that repeats another of its concept, or never changes, has no column. So a test that is measured once
    counts as much as a column of a table does.
    """

    def __init__(self, bank: PositionBank, records: np.ndarray):
        self.bank = bank
        _, blocks, values = self._blocks(bank.take(records[:: len(records) // SURVEYED + 1]))
        self.columns = np.full((2 * bank.inputs["ehr_concept_ids"].max() + 2, values.shape[1]), -1, np.int32)
        self.width, order = 0, blocks.argsort(kind="stable")
        found, starts = np.unique(blocks[order], return_index=True)
        for block, own in zip(found, np.split(values[order], starts[1:]), strict=True):
            distinct = np.sort(list({column.tobytes(): n for n, column in list(enumerate(own.T))[::-1]}.values()))
            kept = distinct[(np.ptp(own[:, distinct], axis=0) > 0) | (distinct == 0)]
            self.columns[block, kept] = self.width + np.arange(len(kept))
            self.width += len(kept)

    def __call__(self, batch: Batch) -> sparse.csr_matrix:
        rows, blocks, values = self._blocks(batch)
        columns = self.columns[blocks]
        is_kept = columns >= 0
        offsets = np.append(0, np.bincount(rows, is_kept.sum(1), batch.count).cumsum()).astype(np.int32)
        return sparse.csr_matrix((values[is_kept], columns[is_kept], offsets), (batch.count, self.width))

    def _blocks(self, batch: Batch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        inputs = self.bank.inputs
        blocks = 2 * inputs["ehr_concept_ids"][batch.positions] + (self.bank.stays[batch.positions] > 0)
        first = np.unique(batch.rows << 32 | blocks, return_index=True)[1]
        positions = batch.positions[first]
        ranks = [inputs["ehr_values"][positions].astype(np.float32) + 2] if "ehr_values" in inputs else []
        tokens = inputs["ehr_input_ids"][positions].astype(np.float32)
        return batch.rows[first], blocks[first], np.column_stack([tokens, *ranks])


class TreeTeacher:
    """For each task, the trees of each fold."""

    def __init__(self, name: str, share: float, features: TreeFeatures):
        self.name, self.share, self.features = name, share, features
        self.boosters: list[list[lightgbm.Booster]] = []

    def scores(self, task: int, fold: int, batch: Batch) -> np.ndarray:
        return np.asarray(self.boosters[task][fold].predict(self.features(batch), raw_score=True))


def grow_trees(cohort: Cohort, share: float, seed: int) -> list[TreeTeacher]:
    """Ordinary trees, and trees that split at random thresholds, which add up to a smoother function.

    They learn a time to event as a constant hazard, the latter from longer follow-up. Its labels would mislead them:
    among recent patients only those who had the event have one, and the record may show who is recent.
    """
    features = TreeFeatures(cohort.bank, np.arange(cohort.size))
    plain, extra = (TreeTeacher(name, share / 2, features) for name in ("LightGBM", "LightGBM with random splits"))
    for task in cohort.tasks:
        records = (cohort.size * np.arange(cohort.copies)[:, None] + task.records).ravel()
        parts = np.split(records, range(ROWS_AT_ONCE, len(records), ROWS_AT_ONCE))
        rows = sparse.vstack([features(cohort.bank.take(part)) for part in parts], format="csr")
        parameters = sized_parameters(TEACHING, len(records), task.patients) | {"seed": seed}
        data = lightgbm.Dataset(rows, np.tile(np.nan_to_num(task.labels), cohort.copies), params=parameters).construct()
        del rows
        is_used = ~np.isnan(task.labels) | bool(task.horizon_hours)
        for teacher, longest in ((plain, 1), (extra, LONGEST_FOLLOW_UP)):
            own = parameters | {"extra_trees": teacher is extra}
            if task.horizon_hours:
                times, is_observed = task.follow_up
                exposure = times.clip(0.02, longest)
                data.set_label(np.tile((is_observed & (times <= longest)) / exposure, cohort.copies))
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
