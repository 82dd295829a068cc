"""`gloc predict`: a file of answers for the cases of a dataset."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from ..data import PreparedDataset, Task
from ..distributed import is_main
from ..errors import InputError
from ..models import EhrQuestionAnsweringPipeline
from .batching import Asked, Question, find_question, map_batches, take_snapshots
from .case_files import CASE_FIELDS, check_case_file, write_case_file

EVENT = pa.struct(
    [
        ("time", pa.timestamp("us")),
        ("code", pa.string()),
        ("numeric_value", pa.float32()),
        ("text_value", pa.string()),
        ("unit", pa.string()),
        ("source_table", pa.string()),
        ("source_row", pa.int64()),
    ]
)
BULLET = pa.struct(
    [
        ("text", pa.string()),
        ("events", pa.list_(EVENT)),
        ("finding", pa.string()),
        ("probability_without", pa.float64()),
        ("effect", pa.float64()),
        ("value", pa.float64()),
        ("unit", pa.string()),
        ("time", pa.string()),
    ]
)
ANSWER_FIELDS = [
    ("answer", pa.string()),
    ("predicted_boolean_probability", pa.float64()),
    ("threshold", pa.float64()),
    ("calibrated", pa.bool_()),
]
EXPLANATION_FIELDS = [("reasoning", pa.string()), ("evidence", pa.list_(BULLET))]


def points_to_ask(
    ask: EhrQuestionAnsweringPipeline, dataset: PreparedDataset, question: Question, at: datetime | None
) -> pa.Table:
    """Each stay at the time of the question's task or, with `at`, everyone who is in hospital at that time.

    The rows of a wide table are cases of any question.
    """
    spec = find_question(ask, question)
    name = next((name for name, known in ask.processor.tasks.items() if known is spec), None)
    try:
        return dataset.prediction_points(Task(name or "", spec.question, spec.anchor, spec.hours), at)  # type: ignore[arg-type]
    except InputError:
        if name is None and at is None:
            raise InputError("This question has no time of its own. Give one with --at, --every or --cases.") from None
        raise


def check_answer_file(out: Path) -> None:
    check_case_file(out, [name for name, _ in ANSWER_FIELDS], "answers")


def write_answers(
    ask: EhrQuestionAnsweringPipeline,
    dataset: PreparedDataset,
    points: pa.Table,
    out: Path,
    questions: Sequence[Question],
    explain: bool,
) -> int:
    """Write one row for each of `points` and `questions`, and return how many of them have no answer."""
    schema = pa.schema([*CASE_FIELDS, *ANSWER_FIELDS, *EXPLANATION_FIELDS * explain, ("question", pa.string())])
    tasks = [find_question(ask, question) for question in questions]

    def answer(batch: list[Asked]) -> list[list[dict[str, Any]]]:
        rows: list[list[dict[str, Any]]] = [[] for _ in batch]
        snapshots = take_snapshots(ask, batch)
        by_task = [ask.queries(task, snapshots, explain) for task in tasks]
        results = map(ask.postprocess, ask.forward([q for queries in by_task for q in queries if q], explain=explain))
        for task, queries in zip(tasks, by_task, strict=True):
            for own, asked, query in zip(rows, batch, queries, strict=True):
                own.append(_row(next(results), asked.record) if query else {"question": task.question})
        return rows

    return write_cases(ask, dataset, points, out, schema, answer, "Answering", explain)


def write_cases(
    ask: EhrQuestionAnsweringPipeline,
    dataset: PreparedDataset,
    points: pa.Table,
    out: Path,
    schema: pa.Schema,
    rows_of: Callable[[list[Asked]], list[list[dict[str, Any]]]],
    description: str,
    explains: bool = False,
) -> int:
    """Stream the rows that `rows_of` gives for each case of a batch into `out`, and return how many are empty.

    Under a launcher, the processes take a batch each in turn, and the main one writes.
    """
    empty = 0

    def table_of(batch: list[Asked]) -> pa.Table:
        ids = dataset.source_ids(asked.point.subject_id for asked in batch)
        rows = []
        for asked, source_id, own in zip(batch, ids, rows_of(batch), strict=True):
            case = {"subject_id": asked.point.subject_id, "prediction_time": asked.point.prediction_time}
            rows += [row | case | {"source_id": source_id} for row in own]
        return pa.Table.from_pylist(rows, schema)

    def tables() -> Iterator[pa.Table]:
        nonlocal empty
        for table in map_batches(ask, dataset, points, description, table_of, explains):
            empty += table.column(len(CASE_FIELDS)).null_count
            yield table

    if is_main():
        write_case_file(out, schema, tables())
    else:
        deque(tables(), maxlen=0)
    return empty


def _row(result: dict[str, Any], record: pa.Table) -> dict[str, Any]:
    """The pipeline's answer, with each cited row of the record in the place of its index."""
    row = result | {"predicted_boolean_probability": result["probability"]}
    if evidence := result.get("evidence"):
        indices = pa.array([index for item in evidence for index in item["events"]], pa.int64())
        events = iter(record.select(EVENT.names).take(indices).to_pylist())
        row["evidence"] = [item | {"events": list(islice(events, len(item["events"])))} for item in evidence]
    return row
