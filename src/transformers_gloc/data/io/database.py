"""The DuckDB connection that a preparation works in, and the ways that outside text enters its SQL."""

import glob
import itertools
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from ..settings import DataSettings
from .clock import Clock

# DuckDB's limit covers its buffers only. The rest is left for Python, Arrow and the allocator.
_BUFFER_SHARE = 0.5
_GB_PER_THREAD = 0.5
_BATCH_CELLS = 1 << 23

_MACROS = r"""
CREATE TYPE event_type AS ENUM
    ('demographic', 'visit', 'condition', 'measurement', 'drug', 'procedure', 'device', 'observation');
CREATE MACRO is_midnight(t) AS epoch_us(t) % 86400000000 = 0;
-- A column whose times are all midnight holds dates. A few rows with a time of day do not change that for the rest.
CREATE MACRO holds_dates(midnights, times) AS midnights >= 0.9 * times;
CREATE MACRO day_end(t) AS CAST(CAST(t AS DATE) AS TIMESTAMP) + INTERVAL 86399 SECOND;
CREATE MACRO span_of(hours) AS to_microseconds(CAST(CAST(hours AS DOUBLE) * 3600e6 AS BIGINT));
CREATE MACRO plain_id(x) AS regexp_replace(trim(x), '^(-?\d+)\.0+$', '\1');
CREATE MACRO one_line(x) AS nullif(trim(regexp_replace(x, '[\s\pC\pZ]+', ' ', 'g')), '');
"""


def quote(text: object) -> str:
    """`text` as an SQL string."""
    return "'" + str(text).replace("'", "''") + "'"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def listed(values: Iterable[object]) -> str:
    """`values` as the right side of IN."""
    return "(" + ", ".join(str(value) if isinstance(value, int) else quote(value) for value in values) + ")"


def among(text: str, values: Iterable[str]) -> str:
    """SQL for whether `text` is one of a few `values`. IN takes long to plan, which adds up over columns."""
    return f"regexp_full_match({text}, {quote('|'.join(map(re.escape, values)))})"


def file_name(path: Path) -> str:
    """`path` as an SQL string that matches this file alone, although DuckDB reads it as a pattern."""
    return quote(glob.escape(str(path.absolute())))


def parquet(*paths: Path) -> str:
    return f"read_parquet([{', '.join(map(file_name, paths))}], hive_partitioning = false)"


class Database:
    """An in-memory database that spills into `scratch`."""

    def __init__(self, scratch: Path, settings: DataSettings) -> None:
        self.scratch, self.settings = scratch, settings
        self._numbers = itertools.count()
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self.connection = duckdb.connect(
            config={
                "memory_limit": f"{int(settings.memory_gb * _BUFFER_SHARE * 1000)}MB",
                "threads": min(cores, int(settings.memory_gb / _GB_PER_THREAD)),
                "temp_directory": str(scratch / "spill"),
                "enable_external_file_cache": False,  # The system caches the files without using our memory.
                "autoinstall_known_extensions": False,
            }
        )
        self.run(f"SET TimeZone = 'UTC'; SET enable_progress_bar = false; {_MACROS}")
        self.clock = Clock(self)

    def close(self) -> None:
        self.connection.interrupt()  # After Ctrl-C a query may run on in DuckDB's threads.
        self.connection.close()

    def new_name(self) -> str:
        """A name that no table or view has yet."""
        return f"table_{next(self._numbers)}"

    def run(self, sql: str) -> None:
        self.connection.execute(sql)

    def rows(self, sql: str) -> list[tuple[Any, ...]]:
        return self.connection.execute(sql).fetchall()

    def value(self, sql: str) -> Any:
        """The first value of the first row, or None if there are no rows."""
        rows = self.rows(sql)
        return rows[0][0] if rows else None

    def arrow(self, sql: str) -> pa.Table:
        return self.connection.sql(sql).to_arrow_table()

    def columns(self, sql: str) -> dict[str, str]:
        """The names and types of a query's columns."""
        return {row[0]: row[1] for row in self.rows(f"DESCRIBE {sql}")}

    def write(self, sql: str, file: Path) -> None:
        """Stream a query's rows, in order, into a Parquet file. DuckDB's own writer needs megabytes for each column."""
        query = self.connection.sql(sql)
        batches = query.to_arrow_reader(min(1 << 17, _BATCH_CELLS // len(query.columns)))
        text = [field.name for field in batches.schema if pa.types.is_string(field.type)]
        with pq.ParquetWriter(file, batches.schema, use_dictionary=text, write_statistics=False) as writer:
            for batch in batches:
                writer.write_batch(batch)

    def store(self, name: str, table: pa.Table | pa.RecordBatchReader) -> None:
        self.connection.register("incoming", table)
        self.run(f"CREATE OR REPLACE TABLE {name} AS FROM incoming")
        self.connection.unregister("incoming")
