"""Answers for a dataset: a file of them for `gloc predict`, and one case for `gloc explain`."""

import csv
import json
from collections import deque
from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..data import PreparedDataset, Task
from ..distributed import is_main, processes, shared_map
from ..errors import InputError
from ..folders import writing
from ..models import EhrQuestionAnsweringPipeline
from .batching import Asked, batch_size, preprocess, read_in_batches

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
ANSWER_FIELDS = [
    ("subject_id", pa.int64()),
    ("source_id", pa.string()),
    ("prediction_time", pa.timestamp("us")),
    ("answer", pa.string()),
    ("predicted_boolean_probability", pa.float64()),
    ("threshold", pa.float64()),
    ("calibrated", pa.bool_()),
]
EXPLANATION_FIELDS = [
    ("reasoning", pa.string()),
    ("evidence", pa.list_(pa.struct([("text", pa.string()), ("events", pa.list_(EVENT))]))),
]
FORMATS = (".parquet", ".csv", ".jsonl")


def points_to_ask(
    ask: EhrQuestionAnsweringPipeline,
    dataset: PreparedDataset,
    task: str | None,
    question: str | None,
    at: datetime | None,
) -> pa.Table:
    spec = ask.processor.find_task(task, question)
    name = next((name for name, known in ask.processor.tasks.items() if known is spec), None)
    if name is None and at is None:
        raise InputError("A question that the model was not trained on has no time of its own. Give one with --at.")
    return dataset.prediction_points(Task(name or "", spec.question, spec.anchor, spec.hours), at)  # type: ignore[arg-type]


def check_answer_file(out: Path) -> None:
    """Only a file of answers may be replaced."""
    if out.suffix.lower() not in FORMATS:
        raise InputError(f"The output's name must end in one of {', '.join(FORMATS)}.")
    if out.exists():
        try:
            with out.open("rb") as file:
                head = str(pq.read_schema(file).names if out.suffix.lower() == ".parquet" else file.read(500))
        except (OSError, pa.ArrowInvalid):
            head = ""
        if (out.is_dir() or out.stat().st_size) and not all(name in head for name, _ in ANSWER_FIELDS):
            raise InputError(f"{out} exists, and is no file of answers. Give another name.")


def write_answers(
    ask: EhrQuestionAnsweringPipeline,
    dataset: PreparedDataset,
    points: pa.Table,
    out: Path,
    explain: bool,
    **task: str | None,
) -> int:
    """Stream the answers into `out`, which appears only when whole. A case with no known event has empty ones.

    Returns how many of those there were. Several processes take a batch each in turn, and the main one writes.
    """
    schema, unanswered = pa.schema(ANSWER_FIELDS + EXPLANATION_FIELDS * explain), 0

    def answer(batch: list[Asked]) -> pa.Table:
        queries = [asked.query for asked in preprocess(ask, batch, **task) if asked.query]
        results = map(ask.postprocess, ask.forward(queries, explain=explain) if queries else [])
        ids = dataset.source_ids(asked.point.subject_id for asked in batch)
        rows = [_row(asked, id_, next(results) if asked.query else {}) for asked, id_ in zip(batch, ids, strict=True)]
        return pa.Table.from_pylist(rows, schema)

    def tables() -> Iterator[pa.Table]:
        nonlocal unanswered
        batches = read_in_batches(dataset, points, batch_size(ask), "Answering")
        while one_each := list(islice(batches, processes().num_processes)):
            for table in shared_map(lambda own: list(map(answer, own)), one_each):
                unanswered += table["answer"].null_count
                yield table

    if not is_main():
        deque(tables(), maxlen=0)
        return unanswered
    with writing(out) as draft:
        write = {".parquet": _write_parquet, ".csv": _write_csv, ".jsonl": _write_jsonl}[out.suffix.lower()]
        write(draft, schema, tables())
    return unanswered


def _row(asked: Asked, source_id: str, result: dict[str, Any]) -> dict[str, Any]:
    return {
        **result,
        "subject_id": asked.point.subject_id,
        "source_id": source_id,
        "prediction_time": asked.point.prediction_time,
        "predicted_boolean_probability": result.get("probability"),
        "evidence": _with_events(result["evidence"], asked.record) if result.get("evidence") else [],
    }


def _with_events(evidence: list[dict[str, Any]], record: pa.Table) -> list[dict[str, Any]]:
    rows = pa.array([row for item in evidence for row in item["events"]], pa.int64())
    events = iter(record.select(EVENT.names).take(rows).to_pylist())
    return [item | {"events": list(islice(events, len(item["events"])))} for item in evidence]


def _write_parquet(path: Path, schema: pa.Schema, tables: Iterator[pa.Table]) -> None:
    with pq.ParquetWriter(path, schema) as writer:
        for table in tables:
            writer.write_table(table)


def _write_jsonl(path: Path, _: pa.Schema, tables: Iterator[pa.Table]) -> None:
    with path.open("w", encoding="utf-8") as file:
        for table in tables:
            file.writelines(json.dumps(row, default=str) + "\n" for row in table.to_pylist())


def _write_csv(path: Path, schema: pa.Schema, tables: Iterator[pa.Table]) -> None:
    """A bullet a line, without its events. Text that a spreadsheet would run as a formula gets a leading quote."""

    def cell(value: Any) -> Any:
        value = "\n".join(item["text"] for item in value) if isinstance(value, list) else value
        is_formula = isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) and not value[1:].isdigit()
        return f"'{value}" if is_formula else value

    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(schema.names)
        for table in tables:
            writer.writerows(map(cell, row.values()) for row in table.to_pylist())


def explain_case(
    ask: EhrQuestionAnsweringPipeline,
    dataset: PreparedDataset,
    subject: str,
    task: str | None,
    question: str | None,
    at: datetime | None,
) -> dict[str, Any]:
    """The keywords of `print_case` and `write_case_page`, at `at` or else in the patient's latest stay that counts."""
    subject_id, spec = dataset.subject_id(subject), ask.processor.find_task(task, question)
    if at is None:
        points = points_to_ask(ask, dataset, task, question, None).filter(pc.field("subject_id") == subject_id)
        if (at := pc.max(points["prediction_time"]).as_py()) is None:
            raise InputError(f"No stay of patient {subject} has reached the time of this question. Give one with --at.")
    if (record := dict(dataset.records([subject_id])).get(subject_id)) is None:
        raise InputError(f"Patient {subject} has no events.")
    codes = dataset.codes()
    return {
        "subject": subject,
        "question": spec.question,
        "prediction_time": at,
        "result": ask(record=record, question=spec.question, prediction_time=at, effects=True),
        "record": record,
        "descriptions": dict(zip(codes["code"].to_pylist(), codes["description"].to_pylist(), strict=True)),
    }
