"""Loading a table's files into typed columns. Every table of every format, and every label file, comes in here."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path

import pyarrow as pa

from ..errors import InputError
from .columns import Kind, UnusualSpelling, as_text, standard
from .database import Database, identifier
from .pipelining import one_ahead
from .spellings import Column, careful
from .table_files import TableFile, open_table, reading

_CHUNK_BYTES = 1 << 25


def load(
    db: Database,
    name: str,
    files: Sequence[Path],
    columns: Mapping[str, Kind],
    required: Collection[str] = (),
    quoted_tabs: bool = True,
) -> int:
    """Load `files` as view `name`, which has `columns` and `source_row`, and return the number of rows.

    A key of `columns` such as "a|b" loads whichever of the two the file has, as `a`. A column that the file lacks is
    null, and an error if it is `required`; there "a|b" asks for either of two columns.
    """
    spellings = {key.split("|")[0]: key.split("|") for key in columns}
    kinds = {key.split("|")[0]: kind for key, kind in columns.items()}
    parts: list[tuple[TableFile, dict[str, str]]] = []
    for path in files:
        with reading(path):
            file = open_table(path, [other for others in spellings.values() for other in others], quoted_tabs)
        if file is not None:
            named = {ours: other for ours in spellings for other in reversed(spellings[ours]) if other in file.names}
            _require(file, named, required)
            parts.append((file, named))

    table = f"{name}_cells"
    try:
        _fill(db, table, _chunks(parts, kinds, standard, typed=True))
    except UnusualSpelling:
        _fill(db, "as_text", _chunks(parts, kinds, as_text, typed=False))
        origin = str(files[0] if len(files) == 1 else files[0].parent)
        values = [
            f"CAST({sql} AS {sql_type}) AS {identifier(part)}"
            for column in kinds.keys() & db.columns("FROM as_text").keys()
            for sql, (part, sql_type) in zip(
                careful(kinds[column], Column(db, "as_text", column, origin)),
                kinds[column].columns(column).items(),
                strict=True,
            )
        ]
        db.run(f"CREATE OR REPLACE TABLE {table} AS SELECT {', '.join(values) or 'NULL'} FROM as_text")
        db.run("DROP TABLE as_text")

    stored = db.columns(f"FROM {table}")
    selected = [
        identifier(part) if part in stored else f"CAST(NULL AS {sql_type}) AS {identifier(part)}"
        for column, kind in kinds.items()
        for part, sql_type in kind.columns(column).items()
    ]
    # DuckDB keeps the order of insertion, also in parallel, so `rowid` counts the files' rows.
    db.run(f"CREATE OR REPLACE VIEW {name} AS SELECT {', '.join(selected)}, rowid + 1 AS source_row FROM {table}")
    return db.value(f"SELECT count(*) FROM {table}")


def _require(file: TableFile, named: Collection[str], required: Collection[str]) -> None:
    for choices in required:
        if not any(column in named or column in file.names for column in choices.split("|")):
            found = f"Its header reads: {', '.join(file.names)[:300]}" if named else "Is its header row missing?"
            raise InputError(f"{file.path} has no column {choices.replace('|', ' or ')}. {found}")


def _chunks(
    parts: Sequence[tuple[TableFile, dict[str, str]]],
    kinds: Mapping[str, Kind],
    convert: Callable[[Kind, str, pa.Array], dict[str, pa.Array]],
    typed: bool,
) -> Iterator[pa.Table]:
    """The rows of all files in order. A chunk lacks the columns that are empty throughout it."""
    held: list[pa.Table] = []
    size = 0
    for file, named in parts:
        types = {theirs: kinds[ours].parsed_as if typed else pa.string() for ours, theirs in named.items()}
        with reading(file.path):
            try:
                for batch in file.batches(types):
                    arrays = {"placeholder": pa.nulls(len(next(iter(batch.values()))), pa.bool_())}
                    for ours, theirs in named.items():
                        if batch[theirs].null_count < len(batch[theirs]):
                            arrays |= convert(kinds[ours], ours, batch[theirs])
                    held.append(pa.table(arrays))
                    size += held[-1].nbytes
                    if size >= _CHUNK_BYTES:
                        yield pa.concat_tables(held, promote_options="default")
                        held, size = [], 0
            except pa.ArrowInvalid as error:
                if typed:  # If the fault is not one of spelling, reading as text meets it again and reports it.
                    raise UnusualSpelling from error
                raise
    if held:
        yield pa.concat_tables(held, promote_options="default")


def _fill(db: Database, table: str, chunks: Iterator[pa.Table]) -> None:
    """Create `table` from `chunks`. A column is added when it is first needed, so empty ones cost nothing."""
    db.run(f"CREATE OR REPLACE TABLE {table} (placeholder BOOLEAN)")
    known = {"placeholder"}
    with closing(one_ahead(chunks)) as coming:
        for chunk in coming:
            db.connection.register("chunk", chunk)
            if not known.issuperset(chunk.column_names):
                for column, sql_type in db.columns("FROM chunk").items():
                    db.run(f"ALTER TABLE {table} ADD COLUMN IF NOT EXISTS {identifier(column)} {sql_type}")
                known.update(chunk.column_names)
            db.run(f"INSERT INTO {table} BY NAME FROM chunk")
            db.connection.unregister("chunk")
