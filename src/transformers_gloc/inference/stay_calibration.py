"""Calibration throughout a stay: a correction of a task's standard map that changes smoothly with the hour."""

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import expit

from ..data import PreparedDataset
from ..data.aggregates import patient_numbers, shared_quantiles
from ..data.stay_cases import cases_through_stays
from ..models import EhrQuestionAnsweringPipeline
from ..models.ehr_tasks import TaskSpec, stay_scale
from .batching import Asked, map_batches, preprocess

CASES_A_STAY, MAX_CASES = 6, 12_000
#: How far the slope and the intercept are expected to stray from 1 and 0. Few tuning patients then move them little.
PRIOR_SPREADS = np.array([[0.3], [0.7]])
MIN_SLOPE = 0.05
COLUMNS = ["subject_id", "hours_since_admission", "log_odds", "label", "weight"]


def answer_through_stays(
    ask: EhrQuestionAnsweringPipeline, dataset: PreparedDataset, task: str, platt: list[float]
) -> pd.DataFrame:
    """Tuning cases at random times, with their log-odds under the standard map. Only built-in tasks have any."""
    labelled = len(dataset.labels(task, "tuning"))
    cases = cases_through_stays(dataset, task, "tuning", min(CASES_A_STAY, MAX_CASES / max(labelled, 1)))

    def answer(batch: list[Asked]) -> list[tuple]:
        known = [(asked.point, asked.query) for asked in preprocess(ask, batch, task=task) if asked.query]
        log_odds = ask.log_odds([query for _, query in known], "direct") if known else []
        return [
            (point.subject_id, query.snapshot.hours_since_admission, platt[0] * value + platt[1], point.label, 1.0)
            for (point, query), value in zip(known, log_odds, strict=True)
        ]

    batches = map_batches(ask, dataset, cases, f"{task}, through the stay", answer) if len(cases) else ()
    return pd.DataFrame([row for rows in batches for row in rows], columns=COLUMNS)


def fit_through_stay(cases: pd.DataFrame, dataset: PreparedDataset, spec: TaskSpec) -> list[list[float]] | None:
    """`TaskSpec.through_stay` from `cases` with the `COLUMNS`, or None if they lack an outcome."""
    if cases.label.nunique() < 2:
        return None
    subjects, hours, log_odds, labels, weights = (cases[name].to_numpy() for name in COLUMNS)
    (latest,) = shared_quantiles(hours, patient_numbers(dataset, subjects), [0.995]).tolist()
    is_anchored = spec.anchor == "admission"
    middle = spec.hours if is_anchored else latest / 4
    knots = [0, middle, float(np.ceil(max(1.25 * latest, 1.25 * middle)))]
    lines = fit_correction(log_odds, labels, hours, knots, is_anchored, weights * len(set(subjects)) / weights.sum())
    return np.column_stack([knots, lines.T]).tolist()


def fit_correction(
    log_odds: np.ndarray,
    labels: np.ndarray,
    hours: np.ndarray,
    knots: list[float],
    is_anchored: bool,
    weight: float | np.ndarray,
) -> np.ndarray:
    """`(2, knots)`, a slope and an intercept at each. If `is_anchored`, the middle one stays the standard map.

    A case counts `weight`, since one patient's cases share their outcome.
    """
    shares = np.stack([np.interp(stay_scale(hours), stay_scale(knots), row) for row in np.eye(len(knots))])
    features = np.stack([shares * log_odds, shares])
    features[:, 1] *= not is_anchored

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        changes = flat.reshape(2, -1)
        mapped = log_odds + np.tensordot(changes, features)
        value = (
            np.sum(weight * (np.logaddexp(0, mapped) - labels * mapped)) + np.sum((changes / PRIOR_SPREADS) ** 2) / 2
        )
        return value, (features @ (weight * (expit(mapped) - labels)) + changes / PRIOR_SPREADS**2).ravel()

    bounds = [(MIN_SLOPE - 1, None)] * len(knots) + [(None, None)] * len(knots)
    return minimize(loss, np.zeros(2 * len(knots)), jac=True, bounds=bounds).x.reshape(2, -1) + [[1], [0]]
