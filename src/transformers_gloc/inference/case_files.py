"""Files with one row a case, in Parquet, CSV or JSON lines. They are streamed, and appear only when whole."""

import csv
import json
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import InputError
from ..folders import writing

CASE_FIELDS = [("subject_id", pa.int64()), ("source_id", pa.string()), ("prediction_time", pa.timestamp("us"))]
BATCHES_A_ROW_GROUP = 64


def check_case_file(out: Path, columns: Sequence[str], kind: str) -> None:
    """Refuse `out` unless it has a known format and is new, empty or an earlier file with these `columns`."""
    if out.suffix.lower() not in _WRITERS:
        raise InputError(f"The output's name must end in one of {', '.join(_WRITERS)}.")
    if out.exists():
        try:
            with out.open("rb") as file:
                head = str(pq.read_schema(file).names if out.suffix.lower() == ".parquet" else file.read(1000))
        except (OSError, pa.ArrowInvalid):
            head = ""
        names = [*(name for name, _ in CASE_FIELDS), *columns]
        if (out.is_dir() or out.stat().st_size) and not all(name in head for name in names):
            raise InputError(f"{out} exists, and is no file of {kind}. Give another name.")


def write_case_file(out: Path, schema: pa.Schema, tables: Iterator[pa.Table]) -> None:
    with writing(out) as draft:
        _WRITERS[out.suffix.lower()](draft, schema, tables)


def _write_parquet(path: Path, schema: pa.Schema, tables: Iterator[pa.Table]) -> None:
    with pq.ParquetWriter(path, schema) as writer:
        while batches := list(islice(tables, BATCHES_A_ROW_GROUP)):
            writer.write_table(pa.concat_tables(batches))


def _write_jsonl(path: Path, _: pa.Schema, tables: Iterator[pa.Table]) -> None:
    with path.open("w", encoding="utf-8") as file:
        for table in tables:
            file.writelines(json.dumps(row, default=str) + "\n" for row in table.to_pylist())


def _write_csv(path: Path, schema: pa.Schema, tables: Iterator[pa.Table]) -> None:
    """Evidence is one bullet a line, without its events. Text that a spreadsheet would run gets a leading quote."""

    def cell(value: Any) -> Any:
        value = "\n".join(item["text"] for item in value) if isinstance(value, list) else value
        is_formula = isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) and not value[1:].isdigit()
        return f"'{value}" if is_formula else value

    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(schema.names)
        for table in tables:
            writer.writerows(map(cell, row.values()) for row in table.to_pylist())


_WRITERS = {".parquet": _write_parquet, ".csv": _write_csv, ".jsonl": _write_jsonl}
