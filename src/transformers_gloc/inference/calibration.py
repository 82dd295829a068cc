"""Platt maps from the model's log-odds to probabilities, fitted on a tuning split, and the cases that they hold for."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from ..data import PreparedDataset
from ..data.aggregates import MIN_PATIENTS, patient_numbers, shared_quantiles
from ..models import EhrQuestionAnsweringPipeline, GlocEhrProcessor
from ..models.ehr_events import Snapshot
from ..models.ehr_tasks import TaskSpec
from .adaptation import site_of
from .batching import Point, answer_labels
from .stay_calibration import calibrate_through_stay

MODES = ("direct", "reasoning")
MIN_CASES_A_CLASS = 30
MIN_SLOPE = 0.01
THRESHOLD_LEEWAY = 0.5
#: Chains are slow, and two numbers need no more cases than this.
MAX_CHAINS = 5000
#: The time and the reading of this many tuning cases tell which cases a map holds for.
MAX_SURVEYED = 20_000
#: A task counts as asked at the point that it was calibrated for within this share of its hours since admission.
HOURS_TOLERANCE = 0.25
#: A record may always have this share of unknown codes, and may miss a test that this share of tuning cases missed.
FEW_UNKNOWN, OFTEN_MISSED = 0.1, 0.05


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
    """The task with a map for each mode, a threshold, and the point in the stay of the cases that fitted them.

    The threshold is where the model's own answer turns, so that its evidence argues for the answer given, but no
    further than `THRESHOLD_LEEWAY` log-odds from the prevalence.

    With too few tuning cases, the map only undoes the balance of classes in training, and the task stays uncalibrated.
    """
    points, log_odds = answer_labels(ask, dataset, task, "tuning", ("direct",))
    spec = _scope(ask.processor, dataset, task, points)
    labels = [bool(point.label) for point in points]
    if min(labels.count(True), labels.count(False)) < MIN_CASES_A_CLASS:
        prevalence = float(np.mean(dataset.labels(task, "train")["boolean_value"].to_numpy()))
        platt = {mode: [1.0, float(logit(prevalence))] for mode in modes}
        return replace(spec, platt=platt, threshold=prevalence, prevalence=prevalence, is_calibrated=False)

    platt, prevalence = {"direct": fit_platt(log_odds["direct"], labels)}, float(np.mean(labels))
    if "reasoning" in modes:
        points, log_odds = answer_labels(ask, dataset, task, "tuning", ("reasoning",), at_most=MAX_CHAINS)
        platt["reasoning"] = fit_platt(log_odds["reasoning"], [bool(point.label) for point in points])
    _, turn = platt[modes[-1] if ask.model.config.answer_after_chain else "direct"]
    threshold = expit(np.clip(turn, logit(prevalence) - THRESHOLD_LEEWAY, logit(prevalence) + THRESHOLD_LEEWAY))
    spec = replace(spec, platt=platt, threshold=float(threshold), prevalence=prevalence)
    through_stay = calibrate_through_stay(ask, dataset, task, spec)
    return replace(spec, is_calibrated=True, site=site_of(dataset), through_stay=through_stay)


def _scope(processor: GlocEhrProcessor, dataset: PreparedDataset, task: str, points: list[Point]) -> TaskSpec:
    """The task as it is asked in `points`: when in the stay, and with how much of the record unread."""
    spec, source_task = replace(processor.tasks[task], through_stay=None), dataset.tasks[task]
    points = points[:: len(points) // MAX_SURVEYED + 1]
    cases = [
        (subject, snapshot.hours_since_admission, snapshot.at_discharge, snapshot.unknown_share, snapshot.missed_tests)
        for subject, snapshot in _snapshots(processor, dataset, points)
    ]
    patients = patient_numbers(dataset, [subject for subject, *_ in cases]).tolist()
    if len(set(patients)) < MIN_PATIENTS:
        return replace(spec, hours_range=None)
    _, hours, at_discharge, unknown_shares, missed = zip(*cases, strict=True)
    earliest, latest = shared_quantiles(hours, patients, [0.01, 0.99]).tolist()

    # A label file has no anchor of its own, but its times may all lie at one.
    anchor, anchor_hours = source_task.anchor, source_task.hours
    if anchor is None and spec.anchor == "discharge" and all(at_discharge):
        anchor, anchor_hours = "discharge", spec.hours
    elif anchor is None and spec.anchor == "admission" and earliest == latest:
        anchor, anchor_hours = "admission", earliest

    missed_cases = Counter(code for codes in missed for code in codes)
    missed_patients = Counter(
        code for code, _ in {(c, p) for p, codes in zip(patients, missed, strict=True) for c in codes}
    )
    often = [code for code, count in missed_cases.items() if count >= OFTEN_MISSED * len(cases)]
    return replace(
        spec,
        anchor=anchor,
        hours=anchor_hours,
        hours_range=[earliest * (1 - HOURS_TOLERANCE), latest * (1 + HOURS_TOLERANCE)],
        # Rounded up to a whole percent, as the shares of many cases tie with this quantile.
        max_unknown_share=max(FEW_UNKNOWN, int(100 * shared_quantiles(unknown_shares, patients, [0.99])[0] + 1) / 100),
        usually_missed=sorted(code for code in often if missed_patients[code] >= MIN_PATIENTS),
    )


def _snapshots(
    processor: GlocEhrProcessor, dataset: PreparedDataset, points: list[Point]
) -> Iterator[tuple[int, Snapshot]]:
    times = defaultdict(list)
    for point in points:
        times[point.subject_id].append(point.prediction_time)
    for subject, record in dataset.records(times):
        timeline = processor.timeline(record)
        yield from ((subject, timeline.at(time)) for time in times[subject])
