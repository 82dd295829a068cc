"""Loading a table's files into typed columns. Every table of every format, and every label file, comes in here."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from uuid import uuid4

import pyarrow as pa
import pyarrow.parquet as pq

from ...errors import InputError
from .columns import Kind, UnusualSpelling, as_text, standard
from .database import Database, identifier, parquet
from .pipelining import one_ahead
from .spellings import Column, careful, decimal_mark
from .table_files import TableFile, open_table, reading

_ROWS = "placeholder"  # An empty column, so that a batch with no values still has a length.
_GROUP_COLUMNS = 100
_ARROW_TYPES = {
    "VARCHAR": pa.dictionary(pa.int32(), pa.string()),
    "BIGINT": pa.int64(),
    "DOUBLE": pa.float64(),
    "TIMESTAMP": pa.timestamp("us"),
    "BOOLEAN": pa.bool_(),
}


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
    return load_columns(db, name, parts, kinds)


def load_columns(
    db: Database,
    name: str,
    parts: Sequence[tuple[TableFile, dict[str, str]]],
    kinds: Mapping[str, Kind],
    limit: int | None = None,
) -> int:
    """Load open files as view `name`, with a column for each of `kinds`, and return the number of rows.

    Each part is a file, with the name that it has for each of those columns. One of its columns may fill several.
    With `limit`, reading stops after the batch that reaches that many rows.
    """
    present = {column: kind for column, kind in kinds.items() if any(column in named for _, named in parts)}
    origin = str(parts[0][0].path if len(parts) == 1 else parts[0][0].path.parent) if parts else name
    headers = {ours: theirs for _, named in parts for ours, theirs in named.items()}
    # The rows wait on disk, where DuckDB reads them column by column, so that size costs no memory.
    staged = db.scratch / f"{uuid4().hex}.parquet"
    stored = [(part, sql_type) for column, kind in present.items() for part, sql_type in kind.columns(column).items()]
    try:
        filled = _stage(staged, stored, _batches(parts, kinds, standard, typed=True), limit)
    except UnusualSpelling:
        text = staged.with_suffix(".text")
        _stage(text, [(column, "VARCHAR") for column in present], _batches(parts, kinds, as_text, typed=False), limit)
        _parse_text(db, text, staged, present, origin, headers)
        filled = {part for part, _ in stored}

    cells = {part: identifier(part) for part in filled}
    for column in (column for column, kind in present.items() if kind is Kind.TIME and column in filled):
        offset, place = cells.get(f"{column}_offset"), f"column {headers[column]} of {origin}"
        cells[column] = db.clock.local(parquet(staged), cells[column], offset, place, column != "prediction_time")
    # Queries get a constant for an empty column, and skip its work.
    selected = [
        f"{cells.get(part, f'CAST(NULL AS {sql_type})')} AS {identifier(part)}"
        for column, kind in kinds.items()
        for part, sql_type in kind.columns(column).items()
    ]
    db.run(f"CREATE OR REPLACE VIEW {name} AS {_numbered(', '.join(selected), staged)}")
    return db.value(f"SELECT count(*) FROM {name}")


def _parse_text(
    db: Database, text: Path, staged: Path, kinds: Mapping[str, Kind], origin: str, headers: Mapping[str, str]
) -> None:
    """Turn the all-text file `text` into the typed file `staged`, judging each column's spelling from all its cells."""
    # Each column is queried several times, and a query takes longer the wider its file. So a wide one is cut up.
    groups = [list(kinds)[start : start + _GROUP_COLUMNS] for start in range(0, len(kinds), _GROUP_COLUMNS)]
    files = [text] if len(groups) == 1 else [text.with_suffix(f".text{number}") for number in range(len(groups))]
    columns: dict[str, Column] = {}
    for group, file in zip(groups, files, strict=True):
        if file != text:
            db.write(f"SELECT {', '.join(map(identifier, group))} FROM {parquet(text)}", file)
        columns |= {name: Column(db, f"({_numbered('*', file)})", name, origin, headers[name]) for name in group}
    mark = decimal_mark([columns[name] for name, kind in kinds.items() if kind is Kind.NUMBER])
    values = [
        f"CAST({sql} AS {sql_type}) AS {identifier(part)}"
        for name, kind in kinds.items()
        for sql, (part, sql_type) in zip(careful(kind, columns[name], mark), kind.columns(name).items(), strict=True)
    ]
    db.write(f"SELECT {', '.join(values)} FROM {parquet(text)}", staged)
    for file in {text, *files}:
        file.unlink()


def _numbered(columns: str, file: Path) -> str:
    return f"SELECT {columns}, file_row_number + 1 AS source_row FROM {parquet(file)}"


def _require(file: TableFile, named: Collection[str], required: Collection[str]) -> None:
    for choices in required:
        if not any(column in named or column in file.names for column in choices.split("|")):
            found = f"Its header reads: {', '.join(file.names)[:300]}" if named else "Is its header row missing?"
            raise InputError(f"{file.path} has no column {choices.replace('|', ' or ')}. {found}")


def _batches(
    parts: Sequence[tuple[TableFile, dict[str, str]]],
    kinds: Mapping[str, Kind],
    convert: Callable[[Kind, str, pa.Array], dict[str, pa.Array]],
    typed: bool,
) -> Iterator[dict[str, pa.Array]]:
    """The rows of all files in order. A batch lacks the columns that are empty throughout it."""
    for file, named in parts:
        types: dict[str, pa.DataType] = {}
        for ours, theirs in named.items():
            types[theirs] = kinds[ours].parsed_as if typed and theirs not in types else pa.string()
        with reading(file.path), closing(one_ahead(file.batches(types))) as batches:
            try:
                for batch in batches:
                    arrays = {_ROWS: pa.nulls(len(next(iter(batch.values()))), pa.bool_())}
                    for ours, theirs in named.items():
                        if batch[theirs].null_count < len(batch[theirs]):
                            arrays |= convert(kinds[ours], ours, batch[theirs])
                    yield arrays
            except pa.ArrowInvalid as error:
                if typed:  # If the fault is not one of spelling, reading as text meets it again and reports it.
                    raise UnusualSpelling from error
                raise


def _stage(
    file: Path, columns: Sequence[tuple[str, str]], batches: Iterator[dict[str, pa.Array]], limit: int | None
) -> set[str]:
    """Write `batches` to `file`, and return the names of the columns that are not empty."""
    filled: set[str] = set()
    rows = 0
    schema = pa.schema([(_ROWS, pa.bool_()), *((name, _ARROW_TYPES[sql_type]) for name, sql_type in columns)])
    text = [name for name, sql_type in columns if sql_type == "VARCHAR"]
    with pq.ParquetWriter(file, schema, use_dictionary=text, store_schema=False, write_statistics=False) as writer:
        for batch in batches:
            arrays = [batch[f.name] if f.name in batch else pa.nulls(len(batch[_ROWS]), f.type) for f in schema]
            writer.write_batch(pa.record_batch(arrays, schema=schema))
            filled.update(batch)
            rows += len(batch[_ROWS])
            if limit and rows >= limit:
                break
    return filled
