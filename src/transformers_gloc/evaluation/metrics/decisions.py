"""What a clinical reviewer asks of a probability: is it too extreme, and what happens when one acts on a threshold?"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression

from .scores import Cases, metric_row
from .subgroups import SMALLEST_CELL

CALIBRATION_METRICS = ("calibration_slope", "calibration_intercept")
ROUND_THRESHOLDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)


@dataclass
class OperatingPoint:
    """The result of raising an alert for every case whose probability is at least `threshold`."""

    threshold: float
    alerts_for_100_patients: float
    sensitivity: float
    specificity: float
    positive_predictive_value: float
    negative_predictive_value: float


def alerts(cases: Cases, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of true and of false alerts at each threshold."""
    raised = np.searchsorted(-cases.probabilities, -thresholds, side="right")
    true = np.append(0, np.cumsum(cases.labels))[raised]
    return true, raised - true


def operating_points(cases: Cases, own_threshold: float | None = None) -> list[OperatingPoint]:
    """Round thresholds and the model's own, where enough cases lie on either side that none can be singled out."""
    thresholds = np.unique([*ROUND_THRESHOLDS, *([] if own_threshold is None else [own_threshold])])
    positives, patients = int(cases.labels.sum()), len(np.unique(cases.subjects))
    negatives, points = len(cases) - positives, []
    for threshold, true, false in zip(thresholds.tolist(), *alerts(cases, thresholds), strict=True):
        raised, silent = true + false, len(cases) - true - false
        if positives and negatives and min(raised, silent) >= SMALLEST_CELL:
            rates = true / positives, 1 - false / negatives, true / raised, (negatives - false) / silent
            points.append(OperatingPoint(threshold, 100 * raised / patients, *rates))
    return points


def net_benefit(cases: Cases, thresholds: np.ndarray) -> np.ndarray:
    """True alerts a case, less false ones weighted by the odds of the threshold (Vickers and Elkin, 2006)."""
    true, false = alerts(cases, thresholds)
    return (true - false * thresholds / (1 - thresholds)) / len(cases)


def calibration_rows(system: str, task: str, cases: Cases) -> list[dict]:
    """The calibration slope and intercept as rows of metrics.json, or none where they are undefined.

    The slope is that of a logistic regression of the outcome on the predicted log-odds, and the intercept that of one
    whose slope is held at 1. The 95% intervals are Wald's, with errors clustered by patient.
    """
    log_odds, labels = logit(cases.probabilities.clip(1e-7, 1 - 1e-7)), cases.labels
    yes, no = log_odds[labels], log_odds[~labels]
    if not (len(yes) and len(no) and yes.min() < no.max() and no.min() < yes.max()):
        return []  # With one class, or classes that do not overlap, the regression has no finite solution.
    regression = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-8).fit(log_odds[:, None], labels)
    intercept = brentq(lambda shift: expit(log_odds + shift).mean() - labels.mean(), -40, 40)
    ones, patient = np.ones(len(cases)), np.unique(cases.subjects, return_inverse=True)[1]
    fits = (
        (regression.coef_.item(), np.column_stack([log_odds, ones]), regression.decision_function(log_odds[:, None])),
        (intercept, ones[:, None], log_odds + intercept),
    )
    rows = []
    for metric, (value, design, fitted) in zip(CALIBRATION_METRICS, fits, strict=True):
        probabilities = expit(fitted)
        inverse = np.linalg.pinv(design.T @ (design * (probabilities * (1 - probabilities))[:, None]))
        margin = 1.96 * np.linalg.norm(np.bincount(patient, design @ inverse[0] * (labels - probabilities))).item()
        rows.append(metric_row(system, task, metric, value, value - margin, value + margin))
    return rows
