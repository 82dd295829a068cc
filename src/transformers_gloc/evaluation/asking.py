"""Putting a dataset's cases to the pipeline, a batch at a time."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from pathlib import Path

import pyarrow as pa
from safetensors import SafetensorError

from ..data import PreparedDataset
from ..errors import InputError
from ..models import EhrQuestionAnsweringPipeline, GlocEhrForCausalLM, GlocEhrProcessor, RecordError
from ..models.ehr_records import Record
from ..models.pipeline_gloc_ehr import Query
from ..progress import progress

#: A batch holds about this many numbers in one layer of a 64-token chain, whatever the model's width.
BATCH_BUDGET = 2**21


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
    query: Query | None


def load_pipeline(model: str | Path) -> EhrQuestionAnsweringPipeline:
    """The pipeline of a checkpoint, a run's folder or a Hub repo, run by the installed code and not the saved copy."""
    name = str(Path(model) / "model") if (Path(model) / "model" / "config.json").is_file() else str(model)
    if Path(name).exists() and not (Path(name) / "config.json").is_file():
        raise InputError(f"{model} holds no model. Give the `model` folder of a finished run.")
    try:
        processor = GlocEhrProcessor.from_pretrained(name)
        loaded = GlocEhrForCausalLM.from_pretrained(name)
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        raise InputError(f"{model} is no GLoC-EHR checkpoint, or a damaged one: {error}") from None
    return EhrQuestionAnsweringPipeline(loaded, processor=processor)


def batch_size(ask: EhrQuestionAnsweringPipeline) -> int:
    return max(1, BATCH_BUDGET // (64 * ask.model.config.hidden_size))


def ask_in_batches(
    ask: EhrQuestionAnsweringPipeline, dataset: PreparedDataset, points: pa.Table, description: str, **task: str | None
) -> Iterator[list[Asked]]:
    """The `points` (subject_id, prediction_time and perhaps boolean_value) for a `task=` or a `question=`."""
    ask.processor.find_task(task.get("task"), task.get("question"))
    by_subject = defaultdict(list)
    for row in points.to_pylist():
        by_subject[row["subject_id"]].append(Point(row["subject_id"], row["prediction_time"], row.get("boolean_value")))

    def cases() -> Iterator[Asked]:
        for subject, table in dataset.records(by_subject):
            record = Record.of(table)
            for point in by_subject[subject]:
                try:
                    query = ask.preprocess({"record": record, "prediction_time": point.prediction_time}, **task)
                except RecordError:
                    query = None
                yield Asked(point, table, query)

    stream = iter(progress(cases(), description, len(points)))
    return iter(lambda: list(islice(stream, batch_size(ask))), [])


def answer_labels(
    ask: EhrQuestionAnsweringPipeline, dataset: PreparedDataset, task: str, split: str, modes: tuple[str, ...]
) -> tuple[list[Point], dict[str, list[float]]]:
    """A split's cases that have a known event, and their raw log-odds in each of the modes "direct" and "reasoning"."""
    points: list[Point] = []
    log_odds: dict[str, list[float]] = {mode: [] for mode in modes}
    for batch in ask_in_batches(ask, dataset, dataset.labels(task, split), f"{task}, {split}", task=task):
        points += [asked.point for asked in batch if asked.query]
        if queries := [asked.query for asked in batch if asked.query]:
            for mode in modes:
                log_odds[mode] += [reply.log_odds for reply in ask.forward(queries, explain=mode == "reasoning")]
    return points, log_odds
