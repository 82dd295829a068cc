"""A dataset's patients, each with their record, their stays and their users' outcomes."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ...data import PreparedDataset
from ...data.aggregates import patient_numbers
from ...models.ehr_spelling import DEATH, milestone_of
from .follow_up import Course, as_hours


@dataclass
class Patient:
    """`number` is shared by the subjects that are one person, such as their unit stays."""

    subject_id: int
    number: int
    table: pa.Table
    course: Course
    #: For each user's outcome: the time, hours and event of each of this patient's cases.
    durations: dict[str, list[tuple[float, float, bool]]]


def read_patients(dataset: PreparedDataset, subjects: np.ndarray) -> Iterator[Patient]:
    """Those of `subjects` who have an event with a time."""
    stays, durations = defaultdict(list), defaultdict(lambda: defaultdict(list))  # type: ignore[var-annotated]
    for stay in dataset.stay_outcomes().to_pylist():
        stays[stay["subject_id"]].append(stay)
    for name in (name for name, task in dataset.tasks.items() if task.horizon_hours):
        for subject, time, hours, observed in zip(*dataset.durations(name).to_pydict().values(), strict=True):
            durations[subject][name].append((float(as_hours(time)), hours, observed))
    numbers = dict(zip(subjects.tolist(), patient_numbers(dataset, subjects).tolist(), strict=True))
    milestones = {code: milestone_of(code) for code in dataset.codes()["code"].to_pylist()}
    for subject, table in dataset.records(subjects):
        own, times = sorted(stays[subject], key=lambda stay: stay["start"]), as_hours(table["time"])
        kinds = np.array([milestones[code] or "" for code in table["code"].to_pylist()])
        starts, ends = (as_hours([stay[name] for stay in own]) for name in ("start", "end"))
        died = np.array([stay["died"] for stay in own], bool)
        death = np.fmin.reduce(np.append(times[kinds == DEATH], ends[died]), initial=np.inf)
        until = max((stay["followed_until"] for stay in own), default=dataset.end_of_source)
        inputs = times[(kinds == "") & ~np.isnan(times)]
        cases = [time for rows in durations[subject].values() for time, *_ in rows]
        if len(times := np.unique(np.concatenate([inputs, starts, cases]))):
            course = Course(times, starts, np.nan_to_num(ends, nan=np.inf), died, death, float(as_hours(until)))
            yield Patient(subject, numbers[subject], table, course, durations[subject])
