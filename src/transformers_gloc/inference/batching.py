"""Putting a dataset's cases to the pipeline, a batch at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from ..data import PreparedDataset
from ..models import EhrQuestionAnsweringPipeline
from ..models.answering import Query
from ..models.ehr_events import Snapshot
from ..models.ehr_tasks import TaskSpec
from ..progress import progress
from .sharing import map_shared
from .timelines import read_timelines
from .workers import count_workers

Result = TypeVar("Result")
#: A batch holds about this many numbers in one layer of a 64-token chain, whatever the model's width.
BATCH_BUDGET = 2**21
#: A chain, or measuring the evidence, takes at least as long as this many direct answers.
EXPLAINING_COST = 5
#: The pipeline's keywords that say what is asked: a `task`, a `question`, or an `event` with its limit and horizon.
Question = dict[str, Any]


@dataclass(slots=True)
class Point:
    subject_id: int
    prediction_time: datetime
    label: bool | None = None


@dataclass
class Asked:
    """A case with its whole record. `query` is None if the record has no event that the model knows by then."""

    point: Point
    record: pa.Table
    query: Query | None = None


def batch_size(ask: EhrQuestionAnsweringPipeline) -> int:
    return max(1, BATCH_BUDGET // (64 * ask.model.config.hidden_size))


def find_question(ask: EhrQuestionAnsweringPipeline, question: Question) -> TaskSpec:
    """The question as the model understands it. Raises the pipeline's own error if it does not."""
    return ask.processor.find_task(**question)


def ask_in_batches(
    ask: EhrQuestionAnsweringPipeline, dataset: PreparedDataset, points: pa.Table, description: str, **question: Any
) -> Iterator[list[Asked]]:
    """The `points` (subject_id, prediction_time and perhaps boolean_value), each with its query for `question`."""
    find_question(ask, question)
    batches = read_in_batches(dataset, points, batch_size(ask), description)
    return (preprocess(ask, batch, **question) for batch in batches)


def read_in_batches(dataset: PreparedDataset, points: pa.Table, size: int, description: str) -> Iterator[list[Asked]]:
    """The `points` with their records, in the dataset's order. Only one batch of them is ever in memory."""
    with progress(None, description, len(points)) as bar:
        for batch in _batches(dataset, points, size):
            yield batch
            bar.update(len(batch))


def map_batches(
    ask: EhrQuestionAnsweringPipeline,
    dataset: PreparedDataset,
    points: pa.Table,
    description: str,
    function: Callable[[list[Asked]], Result],
    explains: bool = False,
) -> Iterator[Result]:
    """`function` of each batch of `read_in_batches`, in order. A launch's processes, or the cores, share them."""
    size, workers = batch_size(ask), count_workers(ask.model.device, len(points) * (EXPLAINING_COST if explains else 1))
    with progress(None, description, len(points)) as bar:
        batches, name = partial(_batches, dataset, points, size), f"{len(points)} by {size} {description}"
        for count, result in map_shared(lambda batch: (len(batch), function(batch)), batches, name, workers):
            yield result
            bar.update(count)


def _batches(dataset: PreparedDataset, points: pa.Table, size: int) -> Iterator[list[Asked]]:
    points = points.sort_by([("subject_id", "ascending"), ("prediction_time", "ascending")])
    subjects, times = points["subject_id"].to_numpy(), points["prediction_time"].cast(pa.timestamp("us")).to_numpy()
    has_labels = "boolean_value" in points.column_names
    labels = points["boolean_value"].to_numpy() if has_labels else np.full(len(points), None)

    def cases() -> Iterator[Asked]:
        for subject, table in dataset.records(subjects):
            own = slice(subjects.searchsorted(subject), subjects.searchsorted(subject, "right"))
            for time, label in zip(times[own].tolist(), labels[own].tolist(), strict=True):
                yield Asked(Point(subject, time, label), table)

    stream = cases()
    return iter(lambda: list(islice(stream, size)), [])


def take_snapshots(ask: EhrQuestionAnsweringPipeline, batch: list[Asked]) -> list[Snapshot]:
    """Each case's snapshot. A record is read once for all of its patient's cases in the batch."""
    records, processor = {asked.point.subject_id: asked.record for asked in batch}, ask.processor
    timeline_of = dict(read_timelines(records.items(), processor.vocabulary, processor.current_stay_only))
    return [timeline_of[asked.point.subject_id].at(asked.point.prediction_time) for asked in batch]


def preprocess(
    ask: EhrQuestionAnsweringPipeline, batch: list[Asked], explain: bool = True, **question: Any
) -> list[Asked]:
    """`batch`, with each case's `query` filled in. Without `explain`, a forecast's can only be answered directly."""
    queries = ask.queries(find_question(ask, question), take_snapshots(ask, batch), explain)
    for asked, query in zip(batch, queries, strict=True):
        asked.query = query
    return batch


def answer_split(
    ask: EhrQuestionAnsweringPipeline,
    dataset: PreparedDataset,
    task: str,
    split: str,
    modes: tuple[str, ...],
    at_most: int | None = None,
) -> Iterator[tuple[Point, TaskSpec, dict[str, float]]]:
    """Each labelled case that has a known event, the task as calibrated at its time, and its raw log-odds by mode.

    The modes are "direct" and "reasoning". With `at_most`, a seeded sample of that many cases is answered.
    """
    labels = dataset.labels(task, split)
    labels = labels.take(np.sort(np.random.default_rng(0).permutation(len(labels))[:at_most]))
    return answer_cases(ask, dataset, task, labels, modes, f"{task}, {split}")


def answer_cases(
    ask: EhrQuestionAnsweringPipeline,
    dataset: PreparedDataset,
    task: str,
    cases: pa.Table,
    modes: tuple[str, ...],
    description: str,
) -> Iterator[tuple[Point, TaskSpec, dict[str, float]]]:
    """As `answer_split`, for the patients and times of `cases`."""

    def answer(batch: list[Asked]) -> list[tuple[Point, TaskSpec, dict[str, float]]]:
        known = [(asked.point, asked.query) for asked in preprocess(ask, batch, task=task) if asked.query]
        by_mode = [ask.log_odds([query for _, query in known], mode) for mode in modes] if known else []
        return [
            (point, query.task, dict(zip(modes, log_odds, strict=True)))
            for (point, query), *log_odds in zip(known, *by_mode, strict=True)
        ]

    return chain.from_iterable(map_batches(ask, dataset, cases, description, answer, "reasoning" in modes))


def answer_labels(
    ask: EhrQuestionAnsweringPipeline,
    dataset: PreparedDataset,
    task: str,
    split: str,
    modes: tuple[str, ...],
    at_most: int | None = None,
) -> tuple[list[Point], dict[str, list[float]]]:
    """The cases of `answer_split`, and for each mode their raw log-odds."""
    answers = [(point, log_odds) for point, _, log_odds in answer_split(ask, dataset, task, split, modes, at_most)]
    return [point for point, _ in answers], {mode: [log_odds[mode] for _, log_odds in answers] for mode in modes}
