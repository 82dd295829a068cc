"""Platt maps from the model's log-odds to probabilities, and the cases that they hold for."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import ArrayLike
from scipy.optimize import minimize
from scipy.special import expit, logit

from ..data import PreparedDataset
from ..data.aggregates import MIN_PATIENTS, patient_numbers, shared_quantiles
from ..models import EhrQuestionAnsweringPipeline, GlocEhrProcessor
from ..models.ehr_events import Snapshot
from ..models.ehr_tasks import TaskSpec
from .adaptation import site_of
from .batching import Point, answer_cases, answer_labels
from .stay_calibration import answer_through_stays, fit_through_stay
from .timelines import read_timelines

MODES = ("direct", "reasoning")
KEYS = ["subject_id", "prediction_time"]
MIN_CASES_A_CLASS = 30
MIN_SLOPE = 0.01
THRESHOLD_LEEWAY = 0.5
#: Chains are slow, and two numbers need no more cases than this.
MAX_CHAINS = 5000
#: The model's log-odds are related to its encoder's on this many cases. That needs no labels, and so few cases.
RELATED_CASES = {"direct": 3000, "reasoning": 300}
#: The time and the reading of this many tuning cases tell which cases a map holds for.
MAX_SURVEYED = 20_000
#: A task counts as asked at the point that it was calibrated for within this share of its hours since admission.
HOURS_TOLERANCE = 0.25
#: A record may always have this share of unknown codes, and may miss a test that this share of tuning cases missed.
FEW_UNKNOWN, OFTEN_MISSED = 0.1, 0.05


def fit_platt(log_odds: ArrayLike, labels: ArrayLike, weights: ArrayLike | None = None) -> list[float]:
    """Slope and intercept, with Platt's smoothed targets. The slope is positive, so the order of cases is kept."""
    is_yes = np.asarray(labels, bool)
    counts = np.ones(len(is_yes)) if weights is None else np.asarray(weights, float)
    yes, no = counts[is_yes].sum(), counts[~is_yes].sum()
    return _fit_line(np.asarray(log_odds, float), np.where(is_yes, 1 - 1 / (yes + 2), 1 / (no + 2)), counts)


def _fit_line(scores: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> list[float]:
    shares = weights / weights.sum()

    def loss(parameters: np.ndarray) -> tuple[float, list[float]]:
        mapped = parameters[0] * scores + parameters[1]
        errors = shares * (expit(mapped) - targets)
        return shares @ (np.logaddexp(0, mapped) - targets * mapped), [errors @ scores, errors.sum()]

    return minimize(loss, [1, 0], jac=True, bounds=[(MIN_SLOPE, None), (None, None)], tol=1e-10).x.tolist()


def calibrate_task(
    ask: EhrQuestionAnsweringPipeline, dataset: PreparedDataset, task: str, modes: tuple[str, ...] = MODES
) -> TaskSpec:
    """The task with a map for each mode, a threshold, and the point in the stay of the tuning cases that fitted them.

    With too few tuning cases, the map only undoes the balance of classes in training, and the task stays uncalibrated.
    """
    points, log_odds = answer_labels(ask, dataset, task, "tuning", ("direct",))
    spec = _scope(ask.processor, dataset, task, points)
    labels = [bool(point.label) for point in points]
    if min(labels.count(True), labels.count(False)) < MIN_CASES_A_CLASS:
        return _uncalibrated(spec, dataset, task, modes)

    platt, prevalence = {"direct": fit_platt(log_odds["direct"], labels)}, float(np.mean(labels))
    if "reasoning" in modes:
        points, log_odds = answer_labels(ask, dataset, task, "tuning", ("reasoning",), at_most=MAX_CHAINS)
        platt["reasoning"] = fit_platt(log_odds["reasoning"], [bool(point.label) for point in points])
    through_stay = answer_through_stays(ask, dataset, task, platt["direct"])
    return _calibrated(ask, dataset, replace(spec, platt=platt, prevalence=prevalence), through_stay)


def calibrate_out_of_fold(
    ask: EhrQuestionAnsweringPipeline, dataset: PreparedDataset, task: str, cases: pd.DataFrame
) -> TaskSpec:
    """As `calibrate_task`, for a distilled model whose tuning patients have trained it too.

    `cases` holds each case's log-odds from the `teachers` that had not seen its patient, and from the `student`, which
    gives the teachers' mean. The labels calibrate the former. The model's own log-odds are then mapped to the
    student's probability, which no label enters, so it does not matter that the model has seen these patients.
    """
    standard = cases[cases.is_standard]
    shuffled = standard.sample(frac=1, random_state=0).drop_duplicates(KEYS).set_index(KEYS)

    def answer(mode: str) -> tuple[list[Point], np.ndarray]:
        asked = pa.Table.from_pandas(shuffled[: RELATED_CASES[mode]].index.to_frame(index=False))
        answers = list(answer_cases(ask, dataset, task, asked, (mode,), f"{task}, {mode}"))
        return [point for point, *_ in answers], np.array([log_odds[mode] for *_, log_odds in answers])

    direct = answer("direct")
    spec = _scope(ask.processor, dataset, task, direct[0])
    if standard.groupby("label").subject_id.nunique().min() < MIN_CASES_A_CLASS:
        return _uncalibrated(spec, dataset, task, MODES)
    (slope, intercept), platt = fit_platt(standard.teachers, standard.label, standard.weight), {}
    for mode, (points, log_odds) in {"direct": direct, "reasoning": answer("reasoning")}.items():
        own = shuffled.loc[[(point.subject_id, point.prediction_time) for point in points]]
        platt[mode] = _fit_line(log_odds, expit(slope * own.student.to_numpy() + intercept), own.weight.to_numpy())
    prevalence = float(np.average(standard.label, weights=standard.weight))
    through_stay = cases[~cases.is_standard].assign(log_odds=lambda own: slope * own.teachers + intercept)
    return _calibrated(ask, dataset, replace(spec, platt=platt, prevalence=prevalence), through_stay)


def _uncalibrated(spec: TaskSpec, dataset: PreparedDataset, task: str, modes: tuple[str, ...]) -> TaskSpec:
    prevalence = float(np.mean(dataset.labels(task, "train")["boolean_value"].to_numpy()))
    platt = {mode: [1.0, float(logit(prevalence))] for mode in modes}
    return replace(spec, platt=platt, threshold=prevalence, prevalence=prevalence, is_calibrated=False)


def _calibrated(
    ask: EhrQuestionAnsweringPipeline, dataset: PreparedDataset, spec: TaskSpec, through_stay: pd.DataFrame
) -> TaskSpec:
    """`spec`, which has its maps and prevalence, with its threshold and its correction through the stay.

    The threshold is where the model's own answer turns, so that its evidence argues for the answer given, but no
    further than `THRESHOLD_LEEWAY` log-odds from the prevalence.
    """
    _, turn = spec.platt[list(spec.platt)[-1] if ask.model.config.answer_after_chain else "direct"]
    threshold = expit(np.clip(turn, *logit(spec.prevalence) + np.array([-THRESHOLD_LEEWAY, THRESHOLD_LEEWAY])))
    correction = fit_through_stay(through_stay, dataset, spec)
    return replace(spec, threshold=float(threshold), is_calibrated=True, site=site_of(dataset), through_stay=correction)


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
    for subject, timeline in read_timelines(dataset.records(times), processor.vocabulary, processor.current_stay_only):
        yield from ((subject, timeline.at(time)) for time in times[subject])
