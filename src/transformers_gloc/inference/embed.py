"""`gloc embed`: a file with the model's vector for each case of a dataset."""

from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import pyarrow as pa

from ..data import PreparedDataset
from ..errors import InputError
from ..models import EhrQuestionAnsweringPipeline
from .batching import Asked, take_snapshots
from .case_files import CASE_FIELDS, check_case_file
from .predict import points_to_ask, write_cases


def check_embedding_file(out: Path) -> None:
    check_case_file(out, ["embedding"], "embeddings")


def points_of_all_tasks(ask: EhrQuestionAnsweringPipeline, dataset: PreparedDataset, at: datetime | None) -> pa.Table:
    """Each patient and time at which any of the model's tasks can be asked in `dataset`, once."""
    tables = []
    for task in ask.processor.tasks:
        with suppress(InputError):
            tables.append(points_to_ask(ask, dataset, {"task": task}, at))
    if not tables:
        raise InputError(f"No task of the model has its times in {dataset.name}. Give --at, --every or --cases.")
    return pa.concat_tables(tables).group_by(["subject_id", "prediction_time"]).aggregate([])


def write_embeddings(ask: EhrQuestionAnsweringPipeline, dataset: PreparedDataset, points: pa.Table, out: Path) -> int:
    """Write a column `embedding` or, in CSV, `embedding_0` and so on. Returns how many cases have no known event."""
    config, is_flat = ask.model.config, out.suffix.lower() == ".csv"
    width = config.ehr_hidden_size + config.forecast_hidden_size * bool(ask.processor.forecasts)
    names = [f"embedding_{index}" for index in range(width)]
    columns = [(name, pa.float32()) for name in names] if is_flat else [("embedding", pa.list_(pa.float32()))]

    def embed(batch: list[Asked]) -> list[list[dict[str, Any]]]:
        known = {index: snapshot for index, snapshot in enumerate(take_snapshots(ask, batch)) if len(snapshot.events)}
        vectors = ask.answerer.embed(list(known.values())).tolist() if known else []
        rows = {
            index: dict(zip(names, vector, strict=True)) if is_flat else {"embedding": vector}
            for index, vector in zip(known, vectors, strict=True)
        }
        return [[rows.get(index, {})] for index in range(len(batch))]

    return write_cases(ask, dataset, points, out, pa.schema([*CASE_FIELDS, *columns]), embed, "Embedding")
