"""The teachers' weighted sum, fitted on what each says of the patients whom it has not seen."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from ...inference.calibration import fit_platt
from ..examples.bank import ROWS_AT_ONCE, Batch
from .cohort import Cohort, Teacher

#: How far a teacher's weight is expected to stray from its share. With few cases it stays there.
PRIOR_SPREAD = 0.1


@dataclass
class Blend:
    """One task's log-odds, as those of balanced classes: `slopes` times the teachers' scores, plus `intercept`.

    Attributes:
        weights: Each teacher's part, once its scores are log-odds.
        out_of_fold: `(teachers, cases)`, the scores of the task's cases.
    """

    teachers: Sequence[Teacher]
    task: int
    weights: np.ndarray
    slopes: np.ndarray
    intercept: float
    out_of_fold: np.ndarray

    def of(self, scores: np.ndarray) -> np.ndarray:
        return self.slopes @ scores + self.intercept

    def log_odds(self, fold: int, batch: Batch) -> np.ndarray:
        return self.of(np.stack([teacher.scores(self.task, fold, batch) for teacher in self.teachers]))


def fit_blend(teachers: Sequence[Teacher], cohort: Cohort, task: int) -> Blend:
    own = cohort.tasks[task]
    scores = np.zeros((len(teachers), len(own.cases)))
    for fold in range(cohort.folds):
        rows = np.flatnonzero(own.folds == fold)
        for start in range(0, len(rows), ROWS_AT_ONCE):
            part = rows[start : start + ROWS_AT_ONCE]
            batch = cohort.bank.take(own.records[part])
            scores[:, part] = [each.scores(task, fold, batch) for each in teachers]

    is_used = np.array([case.is_standard for case in own.cases]) & ~np.isnan(own.labels)
    labels, counts = own.labels[is_used], np.array([case.weight for case in own.cases])[is_used]
    counts *= min(1, own.patients / counts.sum())  # One patient's cases tell little more than one of them.
    lines = np.array([fit_platt(each[is_used], labels, counts) for each in scores])
    usual = logit(np.average(labels, weights=counts))
    log_odds = lines[:, :1] * scores[:, is_used] + lines[:, 1:] - usual
    shares = np.array([teacher.share for teacher in teachers]) / sum(teacher.share for teacher in teachers)

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        mapped, changes = parameters[1:] @ log_odds + parameters[0] + usual, (parameters[1:] - shares) / PRIOR_SPREAD
        errors = counts * (expit(mapped) - labels)
        value = counts @ (np.logaddexp(0, mapped) - labels * mapped) + changes @ changes / 2
        return value, np.append(errors.sum(), log_odds @ errors + changes / PRIOR_SPREAD)

    shift, *found = minimize(loss, np.append(0, shares), jac=True, bounds=[(None, None)] + [(0, None)] * len(shares)).x
    weights = np.array(found)
    return Blend(teachers, task, weights, weights * lines[:, 0], weights @ (lines[:, 1] - usual) + shift, scores)
