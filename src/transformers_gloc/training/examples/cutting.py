"""Writes the store of cases: each record, cut at every time that a run needs."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import fields
from datetime import datetime, timedelta
from itertools import chain, islice, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from ...data import PreparedDataset
from ...data.dataset import SPLITS
from ...data.stay_cases import cases_through_stays
from ...errors import InputError
from ...inference.calibration import KEYS
from ...inference.timelines import group_records, read_timelines
from ...inference.workers import count_workers, map_in_workers
from ...models.ehr_events import Events, Timeline
from ...models.ehr_records import Record
from ...models.ehr_vocabulary import EhrVocabulary
from ...progress import progress, say
from ..settings import Questions, Vocabulary
from .store import EVENTS_FILE, RECORDS_A_BATCH, Case, CaseStore, write_cases

MAX_MOMENTS_A_STAY = 4
#: Some records, and the first of their cuts to make. A long record with many labels must not be copied all at once.
Part = tuple[dict[int, pa.Table], int]
CUTS_AT_ONCE = 1024
HOUR = timedelta(hours=1)
COLUMNS = [field.name for field in fields(Events)]
CASE_FIELDS = {field.name for field in fields(Case)}
FOLLOW_UP = {"hours": "hours_followed", "observed": "is_observed"}


class Moment(NamedTuple):
    """A cut in the middle of a stay, the record of that whole stay, and the hours from the one to the other."""

    case: Case
    whole_stay: int
    hours_left: float


class Cut(NamedTuple):
    """One record of the store, with the fields of the cases that use it. A moment's stay ends at `stay_end`."""

    subject_id: int
    time: datetime
    hours_since_admission: float
    uses: list[dict]
    stay_end: datetime | None


class Cutter:
    """Cuts each record for its labels and, outside the held-out split, at each stay's end and at random moments."""

    def __init__(self, dataset: PreparedDataset, vocabulary: EhrVocabulary, settings: Vocabulary, questions: Questions):
        self.dataset, self.vocabulary, self.questions = dataset, vocabulary, questions
        self.labels, self.stays = _labels(dataset, settings), defaultdict(list)
        for stay in (stays := [*dataset.stays("train").to_pylist(), *dataset.stays("tuning").to_pylist()]):
            self.stays[stay["subject_id"]].append(stay)
        self.moments_a_stay = min(MAX_MOMENTS_A_STAY, questions.moments / max(1, len(stays)))

    def __iter__(self) -> Iterator[tuple[list[Cut], pa.RecordBatch]]:
        """The cuts that hold a known event, and their events, some at a time."""
        subjects = sorted({*self.labels, *self.stays})
        workers = count_workers(torch.device("cpu"), sum(map(len, self.labels.values())))
        with progress(None, "Cutting records", len(subjects)) as bar:
            for done, cuts, events in map_in_workers(self._cut, lambda: self._parts(subjects), workers):
                bar.update(done)
                if events is not None:
                    yield cuts, events

    def _parts(self, subjects: list[int]) -> Iterator[Part]:
        def most_cuts(subject: int) -> int:
            labelled = len({time for time, _ in self.labels.get(subject, ())})
            return labelled + len(self.stays.get(subject, ())) * (1 + math.ceil(self.moments_a_stay))

        for group in group_records(self.dataset.records(subjects), lambda subject: most_cuts(subject) / CUTS_AT_ONCE):
            yield from ((group, first) for first in range(0, sum(map(most_cuts, group)), CUTS_AT_ONCE))

    def _cut(self, part: Part) -> tuple[int, list[Cut], pa.RecordBatch | None]:
        (group, first), cuts, records = part, [], []
        timelines = read_timelines(group.items(), self.vocabulary, self.dataset.current_stay_only)
        times = ((subject, line, *each) for subject, line in timelines for each in self._times(subject, line))
        for subject, timeline, time, uses, stay_end in islice(times, first, first + CUTS_AT_ONCE):
            if len((snapshot := timeline.at(time)).events):
                cuts.append(Cut(subject, time, snapshot.hours_since_admission, uses, stay_end))
                records.append(snapshot.events)
        return 0 if first else len(group), cuts, _as_batch(records) if records else None

    def _times(self, subject: int, timeline: Timeline) -> list[tuple[datetime, list[dict], datetime | None]]:
        uses, stay_ends = defaultdict(list), {}
        for time, use in self.labels.get(subject, ()):
            uses[time].append(use)
        for number, stay in enumerate(self.stays.get(subject, ())):
            uses[end := _last_event(timeline.reading.record, stay["end"])].append({"course": stay["hospital_course"]})
            if self.moments_a_stay and (hours := (end - stay["start"]) / HOUR - min(self.questions.horizons)) > 0:
                random = np.random.default_rng([subject % 2**64, number])
                for share in random.random(int(self.moments_a_stay + random.random())):
                    stay_ends[stay["start"] + share * hours * HOUR] = end
        return [(time, uses[time], stay_ends.get(time)) for time in uses | stay_ends]


def write_case_store(
    folder: Path, dataset: PreparedDataset, vocabulary: EhrVocabulary, settings: Vocabulary, questions: Questions
) -> tuple[CaseStore, list[Moment]]:
    cuts: list[Cut] = []

    def batches() -> Iterator[pa.RecordBatch]:
        for own, events in Cutter(dataset, vocabulary, settings, questions):
            cuts.extend(own)
            yield events

    if (first := next(even := _of_even_size(batches()), None)) is None:
        raise InputError("No case has an event of a code that enough training patients share.")
    with pa.ipc.new_file(folder / EVENTS_FILE, first.schema) as writer:
        for batch in chain([first], even):
            writer.write_batch(batch)
    splits, patients = (dict(zip(*t.to_pydict().values(), strict=True)) for t in (dataset.splits(), dataset.patients()))

    def case(record: int, **use: Any) -> Case:
        subject, time, hours, *_ = cuts[record]
        return Case(record, subject, time, splits[subject], hours, patient_id=patients[subject], **use)

    write_cases(folder, [case(record, **use) for record, cut in enumerate(cuts) for use in cut.uses])
    records = {cut[:2]: record for record, cut in enumerate(cuts)}
    return CaseStore(folder), [
        Moment(case(record), records[subject, end], (end - time) / HOUR)
        for record, (subject, time, _, _, end) in enumerate(cuts)
        if end and (subject, end) in records
    ]


def _as_batch(records: list[Events]) -> pa.RecordBatch:
    offsets = np.cumsum([0, *map(len, records)])
    values = (np.concatenate([getattr(events, name) for events in records]) for name in COLUMNS)
    return pa.record_batch([pa.LargeListArray.from_arrays(offsets, column) for column in values], names=COLUMNS)


def _of_even_size(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """The same rows, `RECORDS_A_BATCH` at a time."""
    waiting: list[pa.RecordBatch] = []
    for batch in batches:
        while len(batch) >= (room := RECORDS_A_BATCH - sum(map(len, waiting))):
            yield pa.concat_batches([*waiting, batch[:room]])
            waiting, batch = [], batch[room:]
        waiting.append(batch)
    if any(map(len, waiting)):
        yield pa.concat_batches(waiting)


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


def _last_event(record: Record, end: datetime | None) -> datetime:
    """A source may stop recording before a stay ends, and the gap would tell how long the stay was."""
    times = record.time[record.time <= np.datetime64(end or datetime.max)]
    return times.max().item() if len(times) else end or datetime.max
