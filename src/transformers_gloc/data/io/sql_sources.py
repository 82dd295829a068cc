"""PostgreSQL, SQLite and DuckDB as sources. Each is opened read-only, and gives its tables as streams of text.

As text, a table is read by the same rules as its CSV export, whatever types the database gave its columns.
"""

import re
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote as percent_encode
from urllib.parse import unquote

import duckdb
import pyarrow as pa

from ...errors import InputError
from .database import identifier

_BATCH_ROWS = 1 << 16
_USER_TABLES = """SELECT CAST(table_schema AS TEXT), CAST(table_name AS TEXT) FROM information_schema.tables
    WHERE table_schema NOT IN ('information_schema', 'pg_catalog') ORDER BY 1, 2"""


@dataclass(frozen=True)
class PostgresUrl:
    """The address of a PostgreSQL database. It prints without its user, password and options."""

    shown: str
    full: str = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)

    @classmethod
    def parse(cls, address: str) -> Self:
        """Read what follows `postgresql://`. A password may hold `@` or `/` unescaped, as people paste it."""
        option = r"(?<=[?&])((?:ssl)?password=)([^&]*)"
        secrets = [secret for _, secret in re.findall(option, address)]
        address = re.sub(option, lambda match: match[1] + _encoded(match[2]), address)
        login, _, place = address.rpartition("@")
        if re.match(r"[^:@]*(:\d+)?/[^?]*\?", login):  # The @ is in an option, such as user=ann@site.
            login, place = "", address
        user, _, password = login.partition(":")
        login = f"{_encoded(user)}{':' * bool(password)}{_encoded(password)}@" if login else ""
        spellings = {form for secret in (*secrets, password) for form in (secret, unquote(secret), _encoded(secret))}
        hidden = tuple(sorted(filter(None, spellings), key=len, reverse=True))
        return cls(f"postgresql://{place.partition('?')[0]}", f"postgresql://{login}{place}", hidden)

    @property
    def name(self) -> str:
        return re.sub(r"\W", "_", unquote(self.shown.removeprefix("postgresql://").partition("/")[2])) or "database"

    def without_secrets(self, message: str) -> str:
        message = message.replace(self.full, self.shown)
        for secret in self.secrets:
            message = message.replace(secret, "***")
        return message

    def __str__(self) -> str:
        return self.shown


def _encoded(text: str) -> str:
    return percent_encode(unquote(text), safe="")


class SqlSource(ABC):
    """An open database. A table is referred to by its quoted name, with its schema."""

    connection: Any

    def rows(self, sql: str) -> list[tuple[Any, ...]]:
        with closing(self.connection.cursor()) as cursor:
            cursor.execute(sql)
            return cursor.fetchall()

    def tables(self) -> list[tuple[str, str]]:
        """The schema and the name of each table and view."""
        return self.rows(_USER_TABLES)

    def read(self, table: str, limit: int | None = None) -> Iterator[pa.RecordBatch]:
        """The table's rows as text. The first batch is empty, so that a table with no rows still has its columns."""
        with closing(self.connection.cursor()) as cursor:
            cursor.execute(f"SELECT * FROM {table} LIMIT 0")
            schema = pa.schema([(column[0], pa.string()) for column in cursor.description])
            cursor.fetchall()
        yield pa.RecordBatch.from_pylist([], schema)
        texts = ", ".join(f"CAST({identifier(name)} AS TEXT) AS {identifier(name)}" for name in schema.names)
        for columns in self._batches(f"SELECT {texts} FROM {table}" + (f" LIMIT {limit}" if limit else "")):
            yield pa.record_batch(columns, schema=schema)

    @abstractmethod
    def _batches(self, sql: str) -> Iterator[list[Any]]:
        """The columns of a query, some rows at a time."""


class Postgres(SqlSource):
    def __init__(self, url: PostgresUrl) -> None:
        from adbc_driver_postgresql import dbapi

        self.connection = dbapi.connect(url.full, autocommit=True)
        with self.connection.cursor() as cursor:
            # One snapshot for all tables, each in its stored order, so that reading again gives the same dataset.
            cursor.executescript("""
                BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY; SET LOCAL DateStyle = ISO;
                SET LOCAL synchronize_seqscans = off; SET LOCAL max_parallel_workers_per_gather = 0
            """)

    def checksum(self, table: str) -> str:
        """Changes with the table's content. The server computes it, so no row is sent."""
        hashed = "hashtextextended(CAST(ROW(whole.*) AS TEXT), 0)"
        [(total,)] = self.rows(f"SELECT concat(count(*), ' ', sum({hashed})) FROM {table} AS whole")
        return f"{total} {next(self.read(table)).schema.names}"

    def _batches(self, sql: str) -> Iterator[list[Any]]:
        with self.connection.cursor() as cursor:
            cursor.execute(sql)
            yield from (batch.columns for batch in cursor.fetch_record_batch())


class Sqlite(SqlSource):
    def __init__(self, file: Path) -> None:
        self.connection = sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True)
        self.connection.execute("BEGIN")

    def tables(self) -> list[tuple[str, str]]:
        return self.rows("""SELECT 'main', name FROM sqlite_master
            WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*' ORDER BY name""")

    def _batches(self, sql: str) -> Iterator[list[Any]]:
        cursor = self.connection.execute(sql)
        while rows := cursor.fetchmany(_BATCH_ROWS):
            yield list(zip(*rows, strict=True))


class DuckDb(SqlSource):
    def __init__(self, file: Path) -> None:
        # A view in the file must not read other files, or fetch an extension.
        options: Any = {"enable_external_access": False, "memory_limit": "1GB", "temp_directory": ""}
        self.connection = duckdb.connect(file, read_only=True, config=options)

    def _batches(self, sql: str) -> Iterator[list[Any]]:
        return (batch.columns for batch in self.connection.sql(sql).to_arrow_reader(_BATCH_ROWS))


def engine_of(file: Path) -> type[Sqlite | DuckDb] | None:
    """The kind of database that `file` is, by its first bytes. None for any other file, or a folder."""
    if not file.is_file():
        return None
    with file.open("rb") as stream:
        head = stream.read(16)
    return Sqlite if head == b"SQLite format 3\0" else DuckDb if head[8:12] == b"DUCK" and b"\0" in head else None


@contextmanager
def connected(source: PostgresUrl | Path) -> Iterator[Any]:
    """The open `SqlSource`. A driver's error may quote the address, so it is cleaned and never chained."""
    from adbc_driver_manager import Error as AdbcError

    try:
        if isinstance(source, PostgresUrl):
            database: SqlSource = Postgres(source)
        else:
            engine = engine_of(source)
            assert engine is not None
            database = engine(source)
        with closing(database.connection):
            yield database
        return
    except (AdbcError, sqlite3.Error, duckdb.Error, pa.ArrowException, OSError) as error:
        message = " ".join(str(error).split())
    message = source.without_secrets(message) if isinstance(source, PostgresUrl) else message
    raise InputError(f"The database {source} could not be copied: {message}")
