"""The rows of metrics.json, with 95% percentile intervals from a bootstrap over patients.

A resample is a weight for each patient: the number of times they were drawn. Scores are sorted once, so a resample
costs a few cumulative sums.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from ...errors import InputError
from ...progress import progress

METRICS = ("auroc", "auprc", "brier", "calibration_error")
#: Those of them that need no probability.
RANK_METRICS = METRICS[:2]
CALIBRATION_BINS = 10
#: The task of a figure that is taken over the cases of all tasks together.
POOLED = "all"
#: The system of the rows that score a time to event. Its tasks are named as in "died within 5 years".
FORECAST = "forecast"
#: The key in a table's metadata that marks an existing score, and says whether the table holds its ranks.
COMPARATOR = b"comparator"
_WEIGHTS_AT_ONCE = 200_000
#: A bootstrap weighs at most this many cases over all its resamples and systems, but has at least that many resamples.
MAX_WEIGHTS, MIN_RESAMPLES = 300_000_000, 200


@dataclass(frozen=True)
class Cases:
    """One system's predictions for one task, from the highest probability to the lowest."""

    subjects: np.ndarray
    times: np.ndarray
    labels: np.ndarray
    probabilities: np.ndarray

    @classmethod
    def from_table(cls, table: pa.Table, name: str = "The predictions") -> "Cases":
        """Read a table in meds-evaluation's schema."""
        columns = ("subject_id", "prediction_time", "boolean_value", "predicted_boolean_probability")
        for column in columns:
            if column not in table.column_names or table[column].null_count:
                raise InputError(f"{name} need a value of {column} for every case.")
        types = (np.int64, "datetime64[us]", bool, np.float64)
        cases = cls(*(table[column].to_numpy().astype(dtype) for column, dtype in zip(columns, types, strict=True)))
        if not np.all((cases.probabilities >= 0) & (cases.probabilities <= 1)):
            raise InputError(f"{name} hold a probability that is not a number from 0 to 1.")
        return cases.take(np.argsort(-cases.probabilities, kind="stable"))

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray) -> "Cases":
        return Cases(self.subjects[rows], self.times[rows], self.labels[rows], self.probabilities[rows])

    def by_patient(self, patients: pa.Table | None) -> "Cases":
        """The same cases, with each subject replaced by its `patient_id` in `patients`."""
        if patients is None:
            return self
        rows = pc.index_in(pa.array(self.subjects), patients["subject_id"])
        return replace(self, subjects=patients["patient_id"].take(rows).to_numpy())

    def shared_with(self, other: "Cases") -> "Cases":
        theirs = set(other._keys())
        shared = np.array([key in theirs for key in self._keys()], dtype=bool)
        return self if shared.all() else self.take(shared)

    def _keys(self) -> Iterator[tuple[int, int]]:
        return zip(self.subjects.tolist(), self.times.astype(np.int64).tolist(), strict=True)

    def scores(self, weights: np.ndarray) -> np.ndarray:
        """[resample, metric] for `weights` of shape [resample, case]. NaN where a metric is undefined."""
        if not len(self):
            return np.full((len(weights), len(METRICS)), np.nan)
        steps = np.flatnonzero(np.diff(self.probabilities, prepend=2, append=-1))
        positives, at_steps = weights[:, self.labels], np.append(0, np.cumsum(self.labels))[steps]
        seen, true = _running_sum(weights)[:, steps], _running_sum(positives)

        # Each positive case ranks below those before its step of equal scores, and ties with those in it.
        step = np.searchsorted(steps, np.flatnonzero(self.labels), side="right")
        true_before, true_after = true[:, at_steps[step - 1]], true[:, at_steps[step]]
        false_above = (seen[:, step - 1] - true_before + seen[:, step] - true_after) / 2
        total, total_true = seen[:, -1], true[:, -1]
        precision = true_after / np.maximum(seen[:, step], 1)

        # A bin's edge divides a step of equal scores in proportion, so the order of tied cases does not matter.
        errors = self.labels - self.probabilities
        running_error = _running_sum(weights * errors)[:, steps]
        edges = np.linspace(0, 1, CALIBRATION_BINS + 1)
        at_edges = [np.interp(edges * row[-1], row, error) for row, error in zip(seen, running_error, strict=True)]
        with np.errstate(invalid="ignore"):
            auroc = 1 - (positives * false_above).sum(axis=1) / (total_true * (total - total_true))
            auprc = np.where(np.isnan(auroc), np.nan, (positives * precision).sum(axis=1) / total_true)
            brier = (weights * errors**2).sum(axis=1) / total
            return np.stack([auroc, auprc, brier, np.abs(np.diff(at_edges)).sum(axis=1) / total], axis=1)


def is_comparator(table: pa.Table) -> bool:
    return COMPARATOR in (table.schema.metadata or {})


def is_ranks(table: pa.Table) -> bool:
    """Whether the table's numbers only order the cases, so that they have no calibration."""
    return (table.schema.metadata or {}).get(COMPARATOR) == b"ranks"


def _running_sum(values: np.ndarray) -> np.ndarray:
    sums = np.zeros((len(values), values.shape[1] + 1))
    np.cumsum(values, axis=1, out=sums[:, 1:])
    return sums


def affordable_resamples(predictions: dict[str, dict[str, pa.Table]], wanted: int) -> int:
    """`wanted`, or fewer where there are so many cases that the bootstrap would take many minutes."""
    cases = sum(len(table) for tables in predictions.values() for table in tables.values())
    return min(wanted, max(MIN_RESAMPLES, MAX_WEIGHTS // max(cases, 1)))


def _patient_weights(patients: int, resamples: int, seed: int, cases: int = 0) -> Iterator[np.ndarray]:
    """Batches of [resample, patient]. The first row is the sample itself. One patient cannot be resampled."""
    if resamples < 0:
        raise InputError(f"The number of resamples must be 0 or more, not {resamples}.")
    yield np.ones((1, patients))
    if patients > 1:
        rng, batch = np.random.default_rng(seed), max(1, _WEIGHTS_AT_ONCE // max(patients, cases))
        for start in range(0, resamples, batch):
            draws = rng.integers(patients, size=(min(batch, resamples - start), patients))
            yield np.array([np.bincount(draw, minlength=patients) for draw in draws], dtype=np.float64)


def _interval(values: np.ndarray) -> tuple[float | None, float | None, float | None]:
    """The sample's value, which comes first, and the percentiles of the resamples in which it is defined."""
    resampled = values[1:][np.isfinite(values[1:])]
    if not np.isfinite(values[0]):
        return None, None, None
    low, high = np.percentile(resampled, [2.5, 97.5]).tolist() if len(resampled) else (None, None)
    return float(values[0]), low, high


def _recentred(scores: np.ndarray) -> np.ndarray:
    """Resampling adds noise to each bin and so inflates the calibration error. Move its median back to the sample's."""
    error = scores[:, METRICS.index("calibration_error")]
    if np.isfinite(error[1:]).any():
        error[1:] = np.maximum(error[1:] - np.nanmedian(error[1:]) + error[0], 0)
    return scores


def _pairs(systems: list[str], comparators: list[str]) -> list[tuple[str, str]]:
    baselines = [system for system in systems if system.startswith("lightgbm_") or system in comparators]
    pairs = [(ours, baseline) for ours in ("direct", "reasoning") for baseline in baselines]
    pairs += [("reasoning", "direct"), ("reasoning", "reasoning_free")]
    return [pair for pair in pairs if set(pair) <= set(systems)]


def score_predictions(
    predictions: dict[str, dict[str, pa.Table]], resamples: int = 1000, seed: int = 0, patients: pa.Table | None = None
) -> list[dict]:
    """Score `predictions[system][task]`, each a table in meds-evaluation's schema.

    Every system and task is scored on the same resamples. A system named "a - b" is the paired difference, on the
    cases that both have. Task `macro` is the mean over a system's tasks, and its `cases` their sum. An undefined value
    is None: AUROC and AUPRC with one class, any metric with no case, and a macro mean over one of those. A comparator
    has no macro mean unless it has every task, and only AUROC and AUPRC unless it is a probability.

    Where one patient can be several subjects, `patients` has each `subject_id` with its `patient_id`.
    """
    # An entry is one set of cases, or the two sides of a difference.
    entries: dict[str, dict[str, tuple[Cases, ...]]] = {
        system: {
            task: (Cases.from_table(table, f"The {task} predictions of {system}"),) for task, table in tasks.items()
        }
        for system, tasks in predictions.items()
    }
    comparators = [system for system, tasks in predictions.items() if any(map(is_comparator, tasks.values()))]
    ranked = [system for system in comparators if any(map(is_ranks, predictions[system].values()))]
    for first, second in _pairs(list(predictions), comparators):
        sides = {
            task: cases + entries[second][task] for task, cases in entries[first].items() if task in entries[second]
        }
        entries[f"{first} - {second}"] = {task: (a.shared_with(b), b.shared_with(a)) for task, (a, b) in sides.items()}

    distinct = {id(cases): cases for tasks in entries.values() for entry in tasks.values() for cases in entry}
    owners = {key: cases.by_patient(patients).subjects for key, cases in distinct.items()}
    everyone = np.unique(np.concatenate([np.empty(0, np.int64), *owners.values()]))
    columns = {key: np.searchsorted(everyone, own) for key, own in owners.items()}
    scores: dict[int, list[np.ndarray]] = {key: [] for key in distinct}
    with progress(None, "Bootstrap", 1 + resamples, delay=2) as bar:
        for weights in _patient_weights(len(everyone), resamples, seed, max(map(len, distinct.values()), default=0)):
            for key, cases in distinct.items():
                scores[key].append(cases.scores(weights.take(columns[key], axis=1)))
            bar.update(len(weights))

    rows = []
    for system, tasks in entries.items():
        values, counts = {}, {task: len(entry[0]) for task, entry in tasks.items()}
        for task, entry in tasks.items():
            minuend, *subtrahend = (_recentred(np.concatenate(scores[id(cases)])) for cases in entry)
            values[task] = minuend - sum(subtrahend)
        last = system.rpartition(" - ")[2]
        if tasks and (last not in comparators or len(tasks) == max(map(len, predictions.values()))):
            values["macro"], counts["macro"] = np.mean(list(values.values()), axis=0), sum(counts.values())
        for task in values:
            rows += [
                metric_row(system, task, metric, *_interval(values[task][:, at]))
                for at, metric in enumerate(RANK_METRICS if last in ranked else METRICS)
            ]
            rows.append(metric_row(system, task, "cases", counts[task]))
    return rows


def weighted_intervals(
    cases: Cases, weights: np.ndarray, resamples: int
) -> list[tuple[float | None, float | None, float | None]]:
    """Each of the `METRICS` with its interval, for cases that have weights of their own."""
    patients, patient_of = np.unique(cases.subjects, return_inverse=True)
    drawn = _patient_weights(len(patients), resamples, 0)
    scores = _recentred(np.concatenate([cases.scores(counts[:, patient_of] * weights) for counts in drawn]))
    return [_interval(column) for column in scores.T]


def metric_row(
    system: str, task: str, metric: str, value: float | None, low: float | None = None, high: float | None = None
) -> dict[str, Any]:
    return {"system": system, "task": task, "metric": metric, "value": value, "low": low, "high": high}


def ratio_interval(
    numerators: ArrayLike, denominators: ArrayLike, subject_ids: ArrayLike, resamples: int = 1000, seed: int = 0
) -> tuple[float | None, float | None, float | None]:
    """`sum(numerators) / sum(denominators)` over cases, and its interval. None if the denominators sum to 0."""
    parts = [np.asarray(part, dtype=np.float64) for part in (numerators, denominators)]
    patients, patient = np.unique(np.asarray(subject_ids), return_inverse=True)
    if any(part.shape != patient.shape for part in parts):
        raise InputError("A ratio needs one numerator, one denominator and one subject id for each case.")
    by_patient = np.stack([np.bincount(patient, part, len(patients)) for part in parts], axis=1)
    sums = np.concatenate([weights @ by_patient for weights in _patient_weights(len(patients), resamples, seed)])
    with np.errstate(divide="ignore", invalid="ignore"):
        return _interval(sums[:, 0] / sums[:, 1])
