"""Logistic regression: on counts of tokens, and as the head on frozen text embeddings."""

from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from ...errors import InputError
from ..examples.store import Case
from ..runner.workspace import Workspace
from .cases import Results, held_out_cases, known_cases, labels_of, patient_folds
from .features import counts

#: scikit-learn's `C`, from the strongest L2 penalty to the weakest.
INVERSE_PENALTIES = np.logspace(-4, 1, 11)
MAX_ITERATIONS = 1000


def run_logistic_counts(workspace: Workspace, tasks: list[str]) -> Results:
    for task in tasks:
        known, held_out = known_cases(workspace, task), held_out_cases(workspace, task)
        rows = counts([workspace.store.events(case.record) for case in known + held_out], workspace.vocabulary)
        yield task, held_out, regress(rows.log1p(), known, workspace.recipe.baselines.folds, workspace.recipe.seed)


def regress(features: Any, known: list[Case], folds: int, seed: int) -> np.ndarray:
    """Probabilities of the rows after the `known` ones, with the penalty of the least log loss over folds of patients.

    A fold that holds every case of one outcome cannot be fitted without, and has no say in the choice.
    """
    labels = labels_of(known)
    if np.ptp(labels) == 0:
        raise InputError(f"The {len(known)} training cases of {known[0].task} have one outcome. Take a larger sample.")
    splits = [(train, test) for train, test in patient_folds(known, folds, seed) if len(set(labels[train])) == 2]

    def fit(inverse_penalty: float, rows: np.ndarray) -> LogisticRegression:
        return LogisticRegression(C=inverse_penalty, max_iter=MAX_ITERATIONS).fit(features[rows], labels[rows])

    def loss(inverse_penalty: float) -> float:
        predictions = ((test, fit(inverse_penalty, train).predict_proba(features[test])) for train, test in splits)
        return sum(log_loss(labels[test], values, labels=[0, 1], normalize=False) for test, values in predictions)

    best = fit(min(INVERSE_PENALTIES, key=loss), np.arange(len(known)))
    return best.predict_proba(features[len(known) :])[:, 1]
