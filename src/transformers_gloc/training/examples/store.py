"""Records cut at every time that a run needs, in a memory-mapped Arrow file, and the cases that point at them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from datetime import datetime, timedelta
from functools import cache, partial
from itertools import groupby, islice, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...data import PreparedDataset
from ...data.dataset import SPLITS
from ...data.stay_cases import cases_through_stays
from ...errors import InputError
from ...inference.timelines import read_timelines
from ...models.ehr_events import Events
from ...models.ehr_records import Record
from ...models.ehr_vocabulary import EhrVocabulary
from ...progress import progress, say
from ..settings import Questions, Vocabulary

EVENTS_FILE, CASES_FILE = "events.arrow", "cases.parquet"
RECORDS_A_BATCH = 512
MAX_MOMENTS_A_STAY = 4
HOUR = timedelta(hours=1)
KEYS = ["subject_id", "prediction_time"]
COLUMNS = [field.name for field in fields(Events)]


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


CASE_FIELDS = {field.name for field in fields(Case)}
FOLLOW_UP = {"hours": "hours_followed", "observed": "is_observed"}


class Moment(NamedTuple):
    """A cut in the middle of a stay, the record of that whole stay, and the hours from the one to the other."""

    case: Case
    whole_stay: int
    hours_left: float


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


def write_case_store(
    folder: Path, dataset: PreparedDataset, vocabulary: EhrVocabulary, settings: Vocabulary, questions: Questions
) -> tuple[CaseStore, list[Moment]]:
    """Cut each record for its labels and, outside the held-out split, at the end of each stay and at random moments."""
    cases: list[Case] = []
    moments: list[Moment] = []
    records = _cut_records(dataset, vocabulary, _labels(dataset, settings), questions, cases, moments)
    batches = map(_as_batch, iter(lambda: list(islice(records, RECORDS_A_BATCH)), []))
    if (first := next(batches, None)) is None:
        raise InputError("No case has an event of a code that enough training patients share.")
    with pa.ipc.new_file(folder / EVENTS_FILE, first.schema) as writer:
        writer.write_batch(first)
        for batch in batches:
            writer.write_batch(batch)
    write_cases(folder, cases)
    return CaseStore(folder), moments


def write_cases(folder: Path, cases: list[Case]) -> None:
    columns = {field.name: [getattr(case, field.name) for case in cases] for field in fields(Case)}
    pq.write_table(pa.table(columns), folder / CASES_FILE)


def _as_batch(records: list[Events]) -> pa.RecordBatch:
    offsets = np.cumsum([0, *map(len, records)])
    values = (np.concatenate([getattr(events, name) for events in records]) for name in COLUMNS)
    return pa.record_batch([pa.LargeListArray.from_arrays(offsets, column) for column in values], names=COLUMNS)


def _labels(dataset: PreparedDataset, settings: Vocabulary) -> dict[int, list[tuple[datetime, dict]]]:
    """Each patient's labelled times, with the fields of their cases."""
    labels, random = defaultdict(list), np.random.default_rng(0)
    for task, split in product(dataset.tasks, SPLITS):
        tables = {True: dataset.labels(task, split)}
        if split != "held_out":
            tables[False] = cases_through_stays(dataset, task, split, settings.cases_a_stay)
            if dataset.tasks[task].horizon_hours:
                durations = dataset.durations(task, split).rename_columns(FOLLOW_UP)
                tables[True] = durations.join(tables[True], KEYS).sort_by([(key, "ascending") for key in KEYS])
        most = {"train": settings.max_cases, "tuning": settings.max_cases // 7}.get(split)
        for is_standard, table in tables.items():
            table = table.rename_columns({"boolean_value": "label"})
            if most is not None and len(table) > most:
                say(f"{task}: using {most:,} of {len(table):,} {split} cases. Raise vocabulary.max_cases for more.")
                table = _sample(table, most, random)
            for row in table.select([name for name in table.column_names if name in CASE_FIELDS]).to_pylist():
                subject, time = map(row.pop, KEYS)
                labels[subject].append((time, row | {"task": task, "is_standard": is_standard}))
    return labels


def _sample(cases: pa.Table, most: int, random: np.random.Generator) -> pa.Table:
    """`most` cases with their weights. The rarer outcome teaches more, so it is kept whole or takes up to half."""
    is_yes, weights = cases["label"].fill_null(False).to_numpy(), np.zeros(len(cases))
    rare, common = sorted([np.flatnonzero(is_yes), np.flatnonzero(~is_yes)], key=len)
    for rows, count in ((rare, taken := min(len(rare), most // 2)), (common, most - taken)):
        weights[random.permutation(rows)[:count]] = len(rows) / max(count, 1)
    return cases.append_column("weight", pa.array(weights)).filter(weights > 0)


def _cut_records(
    dataset: PreparedDataset,
    vocabulary: EhrVocabulary,
    labels: dict[int, list[tuple[datetime, dict]]],
    questions: Questions,
    cases: list[Case],
    moments: list[Moment],
) -> Iterator[Events]:
    """Yields each cut that holds a known event, and appends what uses it to `cases` or `moments`."""
    splits = {row["subject_id"]: row["split"] for row in dataset.splits().to_pylist()}
    stays, patients = defaultdict(list), dict(zip(*dataset.patients().to_pydict().values(), strict=True))
    for split in ("train", "tuning"):
        for stay in dataset.stays(split).to_pylist():
            stays[stay["subject_id"]].append(stay)
    subjects, count, random = sorted({*labels, *stays}), 0, np.random.default_rng(0)
    moments_a_stay = min(MAX_MOMENTS_A_STAY, questions.moments / max(1, sum(map(len, stays.values()))))
    timelines = read_timelines(dataset.records(subjects), vocabulary, dataset.current_stay_only)
    for subject, timeline in progress(timelines, "Cutting records", len(subjects)):
        record, uses, earlier = timeline.reading.record, defaultdict(list), {}
        for time, use in labels.pop(subject, ()):
            uses[time].append(use)
        for stay in stays[subject]:
            uses[end := _last_event(record, stay["end"])].append({"course": stay["hospital_course"]})
            hours = (end - stay["start"]) / HOUR - min(questions.horizons)
            for share in random.random(int(moments_a_stay + random.random()) * (hours > 0)):
                earlier[stay["start"] + share * hours * HOUR] = end
        cut_at: dict[datetime, Case] = {}
        for time in uses | earlier:
            if len((cut := timeline.at(time)).events):
                hours, patient = cut.hours_since_admission, patients[subject]
                cut_at[time] = Case(count, subject, time, splits[subject], hours, patient_id=patient)
                count += 1
                yield cut.events
        cases += [replace(case, **use) for time, case in cut_at.items() for use in uses[time]]
        for time, end in earlier.items():
            if time in cut_at and end in cut_at:
                moments.append(Moment(cut_at[time], cut_at[end].record, (end - time) / HOUR))


def _last_event(record: Record, end: datetime | None) -> datetime:
    """A source may stop recording before a stay ends, and the gap would tell how long the stay was."""
    times = record.time[record.time <= np.datetime64(end or datetime.max)]
    return times.max().item() if len(times) else end or datetime.max
