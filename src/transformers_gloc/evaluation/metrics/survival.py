"""Scores for a time to event. A case that was censored before a horizon is made up for by weighting the others."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.stats import CensoredData, ecdf
from sklearn.metrics import roc_auc_score

from .scores import FORECAST, METRICS, Cases, metric_row, weighted_intervals

#: More distinct times of events than this are rounded up to as many, for the concordance.
MAX_TIMES = 256


def censoring_weights(hours: np.ndarray, observed: np.ndarray, horizon: float) -> np.ndarray:
    """One over each case's Kaplan-Meier chance of being followed until its outcome at `horizon` was known, else 0."""
    # At equal times the event comes first, so it was not at risk of being censored then.
    before = np.nextafter(hours, -np.inf)
    followed = ecdf(CensoredData.right_censored(np.where(observed, before, hours), observed)).sf
    is_known = observed | (hours >= horizon)
    chances = followed.evaluate(np.minimum(before, np.nextafter(horizon, -np.inf)))
    return np.divide(1, chances, out=np.zeros(len(hours)), where=is_known & (chances > 0))


def concordance(risks: np.ndarray, hours: np.ndarray, observed: np.ndarray) -> float | None:
    """Harrell's C: of the pairs whose order is known, the share in which the earlier event had the higher risk."""
    times = np.unique(hours[observed])
    times = times[np.unique(np.linspace(0, len(times) - 1, min(len(times), MAX_TIMES)).round().astype(int))]
    pairs, areas = [], []
    for earlier, time in zip([-np.inf, *times], times, strict=False):
        has_event = observed & (earlier < hours) & (hours <= time)
        counts = has_event | (hours >= time)
        if count := has_event.sum() * (counts & ~has_event).sum():
            pairs.append(count)
            areas.append(roc_auc_score(has_event[counts], risks[counts]))
    return float(np.average(areas, weights=pairs)) if pairs else None


def horizon_rows(
    task: str,
    subjects: np.ndarray,
    hours: np.ndarray,
    observed: np.ndarray,
    horizon: float,
    risks: np.ndarray,
    resamples: int,
) -> Iterator[dict[str, Any]]:
    """The rows of metrics.json for system `forecast` at one horizon."""
    weights, order = censoring_weights(hours, observed, horizon), np.argsort(-risks, kind="stable")
    cases = Cases(subjects, hours, observed & (hours <= horizon), risks).take(order)
    for metric, interval in zip(METRICS, weighted_intervals(cases, weights[order], resamples), strict=True):
        yield metric_row(FORECAST, task, metric, *interval)
    yield metric_row(FORECAST, task, "cases", int(np.count_nonzero(weights)))
