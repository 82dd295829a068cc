"""Platt maps from the model's log-odds to probabilities, fitted on a tuning split."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from ..data import PreparedDataset
from ..models import EhrQuestionAnsweringPipeline
from ..models.ehr_tasks import TaskSpec
from .adaptation import site_of
from .batching import answer_labels

MODES = ("direct", "reasoning")
MIN_CASES_A_CLASS = 30
MIN_SLOPE = 0.01
THRESHOLD_LEEWAY = 0.5


def fit_platt(log_odds: Sequence[float], labels: Sequence[bool]) -> list[float]:
    """Slope and intercept, with Platt's smoothed targets. The slope is positive, so the order of cases is kept."""
    scores, is_yes = np.array(log_odds), np.array(labels)
    targets = np.where(is_yes, 1 - 1 / (is_yes.sum() + 2), 1 / ((~is_yes).sum() + 2))

    def loss(parameters: np.ndarray) -> tuple[float, list[float]]:
        mapped = parameters[0] * scores + parameters[1]
        errors = expit(mapped) - targets
        return np.mean(np.logaddexp(0, mapped) - targets * mapped), [np.mean(errors * scores), errors.mean()]

    return minimize(loss, [1, 0], jac=True, bounds=[(MIN_SLOPE, None), (None, None)]).x.tolist()


def calibrate_task(
    ask: EhrQuestionAnsweringPipeline, dataset: PreparedDataset, task: str, modes: tuple[str, ...] = MODES
) -> TaskSpec:
    """The task with a map for each mode, and a threshold.

    The threshold is where the model's own answer turns, so that its evidence argues for the answer given, but no
    further than `THRESHOLD_LEEWAY` log-odds from the prevalence.

    With too few tuning cases, the map only undoes the balance of classes in training, and the task stays uncalibrated.
    """
    spec = ask.processor.tasks[task]
    points, log_odds = answer_labels(ask, dataset, task, "tuning", modes)
    labels = [bool(point.label) for point in points]
    if min(labels.count(True), labels.count(False)) >= MIN_CASES_A_CLASS:
        platt = {mode: fit_platt(log_odds[mode], labels) for mode in modes}
        centre = logit(np.mean(labels))
        threshold = expit(np.clip(platt[modes[-1]][1], centre - THRESHOLD_LEEWAY, centre + THRESHOLD_LEEWAY))
        return replace(spec, platt=platt, threshold=float(threshold), is_calibrated=True, site=site_of(dataset))
    prevalence = float(np.mean(dataset.labels(task, "train")["boolean_value"].to_numpy()))
    platt = {mode: [1.0, float(logit(prevalence))] for mode in modes}
    return replace(spec, platt=platt, threshold=prevalence, is_calibrated=False)
