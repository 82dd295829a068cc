"""What the baselines share: their cases, samples and folds of them, and the form of their results."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from sklearn.model_selection import GroupKFold

from ..examples.store import Case
from ..runner.workspace import Workspace

#: For each task as soon as it is done: its name, its held-out cases and their probabilities.
Results = Iterator[tuple[str, list[Case], np.ndarray]]
#: A fitted model: from rows of features to their probabilities.
Predict = Callable[[Any], np.ndarray]
#: Not the recipe's seed, so that runs with several seeds are scored on the same cases.
SAMPLE_SEED = 0


def known_cases(workspace: Workspace, task: str, at_most: int | None = None) -> list[Case]:
    """The training and tuning cases, for a system that makes its choices by cross-validation.

    They are a seeded sample if there are more than `at_most` or, by default, than `baselines.training_cases`.
    """
    store, at_most = workspace.store, at_most or workspace.recipe.baselines.training_cases
    cases = store.labelled("train", task) + store.labelled("tuning", task)
    return _sample(sorted((case for case in cases if case.is_standard), key=lambda case: case.record), at_most)


def held_out_cases(workspace: Workspace, task: str, at_most: int | None = None) -> list[Case]:
    return _sample(workspace.store.labelled("held_out", task), at_most)


def _sample(cases: list[Case], size: int | None) -> list[Case]:
    """The first cases in one seeded order of records, so tasks share records and a larger sample holds a smaller."""
    if size is None or size >= len(cases):
        return cases
    ranks = np.random.default_rng(SAMPLE_SEED).random(max(case.record for case in cases) + 1)
    return sorted(sorted(cases, key=lambda case: ranks[case.record])[:size], key=lambda case: case.record)


def labels_of(cases: Sequence[Case]) -> np.ndarray:
    return np.array([case.label for case in cases], dtype=np.float32)


def patient_folds(cases: Sequence[Case], folds: int, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each fold, the indices of the cases outside it and in it. A patient's cases stay together."""
    patients = [case.patient for case in cases]
    splitter = GroupKFold(min(folds, len(set(patients))), shuffle=True, random_state=seed)
    return list(splitter.split(patients, groups=patients))
