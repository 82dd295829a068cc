"""What a source can be. Whatever is not already a folder or a file of tables is made into one, in scratch space."""

import hashlib
import json
import os
import re
import shutil
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import InputError
from .dataset import PreparedDataset
from .io.database import identifier
from .io.files import walk
from .io.sql_sources import PostgresUrl, SqlSource, connected, engine_of
from .io.workbooks import is_workbook, sheets_as_csv
from .readers import tables_to_read
from .settings import DataSettings

Source: TypeAlias = Path | PostgresUrl | pa.Table


def as_source(source: Any) -> Source:
    """A resolved path, the address of a database, or a data frame as an Arrow table."""
    if isinstance(source, PostgresUrl):
        return source
    if isinstance(source, PreparedDataset):
        source = source.path
    if not isinstance(source, str | os.PathLike):
        return _as_table(source)
    text = os.fspath(source)
    if url := re.fullmatch(r"(?is)\s*postgres(?:ql)?(?:\+\w+)?://(.*?)\s*", text):
        return PostgresUrl.parse(url[1])
    text = re.sub(r"^(sqlite|duckdb):///", "", text)
    if re.search(r"(?i)\w://|\w:/[^/]*:.*@|password\s*=", text) and not os.path.exists(text):  # noqa: PTH110
        raise InputError(  # The text is not quoted, since it may hold a password.
            "The source is neither a path nor a database that can be read. Give PostgreSQL as the text "
            "postgresql://USER@HOST/DATABASE, and SQLite or DuckDB as a file."
        )
    return Path(text).resolve()


def source_path(source: Any) -> Path | None:
    """The resolved path of `source`, or None for a data frame or a database server."""
    found = as_source(source) if isinstance(source, str | os.PathLike | PreparedDataset) else None
    return found if isinstance(found, Path) else None


def describe(source: Source) -> str:
    return "the data frame" if isinstance(source, pa.Table) else str(source)


def _as_table(frame: Any) -> pa.Table:
    """A data frame, a list of dicts, or one row as a dict or a Series."""
    import pandas as pd

    try:
        is_row = isinstance(frame, dict) and all(map(pd.api.types.is_scalar, frame.values()))
        if is_row or isinstance(frame, pd.Series | list):
            frame = pd.DataFrame(frame if isinstance(frame, list) else [dict(frame)])
        if isinstance(frame, pd.DataFrame):
            # A named index is a column, and a column of Python objects may mix numbers with text.
            frame = frame.reset_index([name for name in frame.index.names if name and name not in frame.columns])
            mixed = [name for name, kind in frame.dtypes.items() if kind.name == "object"]
            frame = frame.astype(dict.fromkeys(mixed, "string")).rename(columns=str)
            return pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()
        return pa.table(frame)
    except (TypeError, ValueError, AttributeError, pa.ArrowException) as error:
        raise InputError(
            f"A source is a path, a database's URL or a data frame. This {type(frame).__name__} cannot be read: {error}"
        ) from None


def digest(source: Source, settings: DataSettings) -> str:
    """A digest of the content of `source`, and of the names of the files in a folder."""
    content: Any
    if isinstance(source, pa.Table):
        serialised = pa.BufferOutputStream()
        pq.write_table(source.combine_chunks(), serialised)  # Unlike Arrow's buffers, a file has no unused bytes.
        return hashlib.sha256(serialised.getvalue()).hexdigest()
    if isinstance(source, PostgresUrl):
        with connected(source) as database:
            content = {name: database.checksum(table) for name, table in _chosen_tables(database, settings).items()}
    else:
        # Recent changes to SQLite and DuckDB wait in a log beside the file.
        logs = [log for log in (Path(f"{source}-wal"), Path(f"{source}.wal")) if log.is_file() and log.stat().st_size]
        content = {}
        for file in filter(Path.is_file, walk(source) if source.is_dir() else [source, *logs]):
            with file.open("rb") as stream:
                content[str(file).removeprefix(str(source))] = hashlib.file_digest(stream, "sha256").hexdigest()
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


@contextmanager
def as_files(source: Source, scratch: Path, settings: DataSettings, sample_rows: int | None = None) -> Iterator[Path]:
    """`source` as a path that readers can open. Errors raised meanwhile name the source and not its copy.

    With `sample_rows`, a database gives that many rows of every table, in place of all rows of the tables to be read.
    """
    name = "data frame" if isinstance(source, pa.Table) else source.name.split(".")[0] or "source"
    folder = scratch / "source" / name
    folder.mkdir(parents=True)
    if isinstance(source, pa.Table):
        pq.write_table(source, folder / "table.parquet")
    elif isinstance(source, PostgresUrl) or engine_of(source):
        with connected(source) as database:
            for table_name, table in _chosen_tables(database, settings, every=sample_rows is not None).items():
                batches = database.read(table, sample_rows)
                with pq.ParquetWriter(folder / f"{_file_name(table_name)}.parquet", next(batches).schema) as writer:
                    for batch in batches:
                        writer.write_batch(batch)
    elif source.is_file() and is_workbook(source):
        for sheet, text in sheets_as_csv(source):
            (folder / f"{_file_name(sheet)}.csv").write_bytes(text)
    elif source.is_file() and source.suffix.lower() == ".zip":
        folder = _unzip(source, folder)
    else:
        yield source
        return
    files = list(walk(folder))
    try:
        yield folder
    except InputError as error:
        message = str(error).replace(str(files[0]), str(folder)) if len(files) == 1 else str(error)
        raise InputError(message.replace(str(folder), describe(source))) from None


def _file_name(table: str) -> str:
    return re.sub(r"[/\\\0]", "_", table).lstrip("._") or "table"


def _unzip(archive: Path, folder: Path) -> Path:
    """Unpack `archive`, and return the folder of its content: downloads often wrap that in one more."""
    try:
        with zipfile.ZipFile(archive) as zipped:
            size = sum(member.file_size for member in zipped.infolist())
            if size > shutil.disk_usage(folder).free / 2:
                raise InputError(f"{archive} unpacks to {size / 1e9:,.1f} GB, over half of the output's free disk.")
            zipped.extractall(folder)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"{archive} cannot be unpacked: {error}") from None
    entries = [entry for entry in folder.iterdir() if not entry.name.startswith((".", "_"))]
    is_wrapped = len(entries) == 1 and entries[0].is_dir() and not re.fullmatch("data|hosp|set-.", entries[0].name)
    return entries[0] if is_wrapped else folder


def _chosen_tables(database: SqlSource, settings: DataSettings, every: bool = False) -> dict[str, str]:
    """The quoted name of each table to read, by its name in lower case. They may lie in several schemas."""
    places: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for schema, name in database.tables():
        places[name.lower()].append((schema, name))
    schemas = sorted({schema for found in places.values() for schema, _ in found})
    if settings.db_schema not in (None, *schemas):
        raise InputError(f"The database has no tables in schema {settings.db_schema}. It has: {', '.join(schemas)}.")
    if settings.db_schema:
        # Only OMOP's vocabulary is shared between schemas. Any other table elsewhere holds other patients.
        for name, found in list(places.items()):
            own = [place for place in found if place[0] == settings.db_schema]
            if own or not name.startswith("concept"):
                places[name] = own
    names = [name for name, found in places.items() if found]
    chosen = {name: places[name] for name in (names if every else tables_to_read(names, settings))}
    homes = {schema for name, found in chosen.items() if not name.startswith("concept") for schema, _ in found}
    if len(homes) > 1 and not settings.mapping or any(len(found) > 1 for found in chosen.values()):
        homes = {schema for found in chosen.values() for schema, _ in found}
        raise InputError(f"The tables lie in several schemas: {', '.join(sorted(homes))}. Set db_schema to one.")
    return {name: f"{identifier(schema)}.{identifier(table)}" for name, [(schema, table)] in chosen.items()}
