"""Prediction files, in the schema of meds-evaluation."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..folders import writing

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
