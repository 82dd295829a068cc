"""The Medical Event Data Standard, versions 0.3 and 0.4."""

import json
import re
from collections import defaultdict
from pathlib import Path

import pyarrow.parquet as pq

from ...errors import InputError
from ..dataset import SPLITS
from ..etl.labels import LABEL_COLUMNS
from ..extract import Extract
from ..io.columns import Kind
from ..io.database import quote
from ..io.files import is_parquet, walk
from ..io.table_files import reading
from ..io.tables import load
from .ehrshot import is_graded, source_task
from .event_stream import read_events

LAYOUT = "data/**/*.parquet, and usually metadata/"


def _parquet_files(folder: Path) -> list[Path]:
    return [file for file in walk(folder) if is_parquet(file)]


def recognises(source: Path) -> bool:
    files = _parquet_files(source / "data")
    if not files:
        return False
    with reading(files[0]):
        return (source / "metadata" / "dataset.json").exists() or "code" in pq.read_schema(files[0]).names


def read(source: Path, extract: Extract) -> None:
    shards = _parquet_files(source / "data")
    read_events(extract, shards)
    _read_codes(source / "metadata" / "codes.parquet", extract)
    _read_splits(source, shards, extract)
    _read_labels(source / "labels", extract)
    if (description := source / "metadata" / "dataset.json").exists():
        try:
            extract.name = str(json.loads(description.read_bytes()).get("dataset_name") or source.name)
        except (ValueError, AttributeError) as error:
            raise InputError(f"{description} is not a JSON object: {error}") from error


def _read_codes(file: Path, extract: Extract) -> None:
    if not file.exists():
        return
    extract.files_read.add(file)
    with reading(file), pq.ParquetFile(file) as codes:
        if "code" not in codes.schema_arrow.names:
            raise InputError(f"{file} has no column code.")
        extract.db.store("listed_codes", codes.read(["code", "description", "parent_codes"]))
    columns = extract.db.columns("FROM listed_codes")
    description = "description" if "description" in columns else "NULL"
    parents = "parent_codes" if columns.get("parent_codes", "").endswith("[]") else "NULL"
    extract.db.run(f"INSERT INTO dictionary SELECT trim(code), {description}, {parents} FROM listed_codes")
    # MIMIC's conversion describes a test in one of its units only, and gives an infusion's start and end one name.
    extract.db.run(r"""
        UPDATE dictionary SET description = description || if(code LIKE '%END//%', ', ended', ', started')
        WHERE regexp_matches(code, '^(INFUSION_|PROCEDURE//)(START|END)//') AND description <> '';
        INSERT INTO dictionary
        SELECT m.code, d.description, d.parent_codes FROM meanings m
        JOIN dictionary d ON regexp_extract(d.code, '^LAB//(RESULT//)?(\d+)', 2)
            = nullif(regexp_extract(m.code, '^LAB//(RESULT//)?(\d+)', 2), '')
        WHERE m.code NOT IN (SELECT code FROM dictionary WHERE code IS NOT NULL AND description <> '')
    """)


def _read_splits(source: Path, shards: list[Path], extract: Extract) -> None:
    """From the table of splits and from the folders that the shards lie in, which must agree."""
    files = [source / "metadata" / f"{name}_splits.parquet" for name in ("subject", "patient")]
    columns = {"subject_id|patient_id": Kind.ID, "split": Kind.TEXT}
    extract.load_lookup("listed_splits", [file for file in files if file.exists()], columns, ["subject_id", "split"])
    extract.db.run("INSERT INTO source_splits SELECT subject_id, split FROM listed_splits")
    first = 0
    for shard in shards:
        rows = pq.read_metadata(shard).num_rows
        if (folder := shard.relative_to(source / "data").parts[0]) in SPLITS:
            extract.db.run(f"""
                INSERT INTO source_splits SELECT DISTINCT subject_id, '{folder}' FROM events
                WHERE source_row > {first} AND source_row <= {first + rows}
            """)
        first += rows


def _read_labels(folder: Path, extract: Extract) -> None:
    """`labels/<task>.parquet`, or shards under `labels/<task>/`."""
    files: dict[str, list[Path]] = defaultdict(list)
    for file in _parquet_files(folder):
        files[re.sub(r"[^A-Za-z0-9_-]", "_", file.relative_to(folder).parts[0].removesuffix(".parquet"))].append(file)
    columns = {**LABEL_COLUMNS, "integer_value": Kind.INTEGER}
    for name, parts in files.items():
        extract.files_read.update(parts)
        load(extract.db, "shipped", parts, columns, ["subject_id", "prediction_time"])
        label = "coalesce(boolean_value, integer_value > 0)" if is_graded(name) else "boolean_value"
        if name == "chexpert" or not extract.db.value(f"SELECT count({label}) FROM shipped"):
            extract.skipped_tasks[name] = "its labels are not yes or no"
            continue
        extract.tasks[name] = source_task(name)
        extract.db.run(f"""
            INSERT INTO source_labels SELECT {quote(name)}, subject_id, prediction_time, {label} FROM shipped
        """)
