"""Records cut at every time that a run needs, in a memory-mapped Arrow file, and the cases that point at them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from datetime import datetime
from functools import cache, partial
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...models.ehr_events import Events

EVENTS_FILE, CASES_FILE = "events.arrow", "cases.parquet"
RECORDS_A_BATCH = 512


@dataclass(frozen=True, slots=True)
class Case:
    """A record at one time: with a task and its label, or a whole stay with its discharge note's hospital course.

    A question that labels itself has its own `question`, about the `test` of that name and a `direction`.
    `patient_id` joins the subjects that are one person, and is by default the `subject_id`.
    A case of a task that is not `is_standard` lies at a random time in a stay, and not at the task's own hour.
    In a sample, a case stands for `weight` cases. One of a time to event has the `hours_followed`, and whether the
    event `is_observed` at their end. It has no label if it was censored before the horizon.
    """

    record: int
    subject_id: int
    prediction_time: datetime
    split: str
    hours_since_admission: float
    task: str | None = None
    label: bool | None = None
    course: str | None = None
    question: str | None = None
    test: str | None = None
    direction: int = 0
    is_standard: bool = True
    patient_id: int | None = None
    weight: float = 1.0
    hours_followed: float | None = None
    is_observed: bool = False

    @property
    def patient(self) -> int:
        return self.subject_id if self.patient_id is None else self.patient_id


def prevalence(cases: list[Case]) -> float:
    """Among these cases, whatever they stand for."""
    return sum(bool(case.label) for case in cases) / len(cases)


def sampling_shift(cases: list[Case]) -> float:
    """What turns log-odds that were learned from a sample into those of the cases that it stands for."""
    yes, no = ([case.weight for case in cases if case.label == label] or [1] for label in (True, False))
    return float(np.log(np.mean(yes) / np.mean(no)))


class CaseStore:
    def __init__(self, folder: Path):
        self.cases = [Case(**row) for row in pq.read_table(folder / CASES_FILE).to_pylist()]
        self._path = str(folder / EVENTS_FILE)
        self._batch = cache(partial(_read_batch, pa.ipc.open_file(pa.memory_map(self._path))))

    def events(self, record: int) -> Events:
        batch, row = divmod(record, RECORDS_A_BATCH)
        offsets, events = self._batch(batch)
        return events[offsets[row] : offsets[row + 1]]

    def scan(self, records: Iterable[int]) -> Iterator[list[Events]]:
        """The events of `records`, which should be sorted, a few at a time. Nothing of them stays in memory."""
        with pa.OSFile(self._path) as source:
            file = pa.ipc.open_file(source)
            for batch, group in groupby(records, lambda record: record // RECORDS_A_BATCH):
                offsets, events = _read_batch(file, batch)
                yield [events[offsets[row] : offsets[row + 1]] for row in np.array(list(group)) % RECORDS_A_BATCH]

    def length(self, case: Case) -> int:
        """How many concepts, stay by stay, the case's record has."""
        events = self.events(case.record)
        return 1 + int(np.count_nonzero(np.diff(events.concept)))

    def labelled(self, split: str, task: str | None = None) -> list[Case]:
        cases = (case for case in self.cases if case.split == split and case.task and not case.question)
        return [case for case in cases if task in (None, case.task) and case.label is not None]

    def followed(self, task: str) -> list[Case]:
        """The task's cases outside the held-out split, with those that were censored."""
        return [case for case in self.cases if case.task == task and case.split != "held_out" and not case.question]

    def questions(self, split: str) -> list[Case]:
        return [case for case in self.cases if case.split == split and case.question]

    def stays(self, split: str) -> list[Case]:
        """Whole stays or, for a source that has none, each record of a labelled case."""
        stays = [case for case in self.cases if case.split == split and case.task is None]
        return stays or list({case.record: case for case in self.labelled(split)}.values())


def _read_batch(file: pa.RecordBatchFileReader, index: int) -> tuple[np.ndarray, Events]:
    columns = file.get_batch(index).columns
    return columns[0].offsets.to_numpy(), Events(*(column.values.to_numpy() for column in columns))


def write_cases(folder: Path, cases: list[Case]) -> None:
    columns = {field.name: [getattr(case, field.name) for case in cases] for field in fields(Case)}
    pq.write_table(pa.table(columns), folder / CASES_FILE)
