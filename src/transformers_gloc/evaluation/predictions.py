"""Prediction files, in the schema of meds-evaluation."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..folders import writing
from .metrics.scores import COMPARATOR

#: By system, then by task.
Predictions = dict[str, dict[str, pa.Table]]
SCHEMA = pa.schema(
    [
        ("subject_id", pa.int64()),
        ("prediction_time", pa.timestamp("us")),
        ("boolean_value", pa.bool_()),
        # meds-evaluation fails without this column. Left empty, it scores the probabilities alone.
        ("predicted_boolean_value", pa.bool_()),
        ("predicted_boolean_probability", pa.float32()),
    ]
)


def comparator_tables(scores: dict[str, pa.Table], reverse: bool) -> dict[str, pa.Table]:
    """Predictions from labels that have a `score`, by task. A score that is no probability is replaced by its rank."""
    every = np.unique(np.concatenate([table["score"].to_numpy() for table in scores.values()]))
    is_probability = every[0] >= 0 and every[-1] <= 1 and not np.isin(every, (0, 1)).all()
    schema, tables = SCHEMA.with_metadata({COMPARATOR: b"probabilities" if is_probability else b"ranks"}), {}
    for task, table in scores.items():
        values = table["score"].to_numpy()
        values = values if is_probability else (every.searchsorted(values) + 0.5) / len(every)
        columns = [*(table[name] for name in SCHEMA.names[:3]), [None] * len(table), 1 - values if reverse else values]
        tables[task] = pa.table(columns, schema=schema)
    return tables


def prediction_table(cases: Sequence[Any], probabilities: Any) -> pa.Table:
    """One row for each of `cases`, which have a `subject_id`, a `prediction_time` and a `label`."""
    columns = [[getattr(case, name) for case in cases] for name in ("subject_id", "prediction_time", "label")]
    table = pa.table([*columns, [None] * len(cases), probabilities], schema=SCHEMA)
    return table.sort_by([("subject_id", "ascending"), ("prediction_time", "ascending")])


def prediction_file(folder: Path, system: str, task: str) -> Path:
    return folder / system / f"{task}.parquet"


def write_predictions(folder: Path, predictions: Predictions) -> None:
    for system, tables in predictions.items():
        (folder / system).mkdir(parents=True, exist_ok=True)
        for task, table in tables.items():
            with writing(prediction_file(folder, system, task)) as draft:
                pq.write_table(table, draft)


def read_predictions(folder: Path) -> Predictions:
    systems = sorted(path for path in folder.iterdir() if path.is_dir())
    return {path.name: {file.stem: pq.read_table(file) for file in sorted(path.glob("*.parquet"))} for path in systems}
