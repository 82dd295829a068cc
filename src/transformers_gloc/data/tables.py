"""Loading a table's files into typed columns. Every table of every format, and every label file, comes in here."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import duckdb

from ..errors import InputError
from .database import Database, identifier
from .files import Scan, scan
from .spellings import UNUSUAL, Column, Kind, careful, quick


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
    cells: dict[Path, tuple[Scan, dict[str, tuple[str, str]]]] = {}
    for file in files:
        with reading(file):
            found = scan(db, file, [other for others in spellings.values() for other in others], quoted_tabs)
        if found is not None:
            named = {
                column: found.columns[other]
                for column, others in spellings.items()
                for other in reversed(others)
                if other in found.columns
            }
            _require(file, found, named, required)
            cells[file] = found, named

    present = {column: kind for column, kind in kinds.items() if any(column in named for _, named in cells.values())}
    stored = {part: kind for column in present for part, kind in present[column].columns(column).items()}
    definition = ", ".join(f"{identifier(part)} {kind}" for part, kind in stored.items()) or "nothing BOOLEAN"
    table, absent = f"{name}_cells", ("CAST(NULL AS VARCHAR)", "VARCHAR")
    db.run(f"CREATE OR REPLACE TABLE {table} ({definition})")
    try:
        for file, (found, named) in cells.items():
            values = [sql for column, kind in present.items() for sql in quick(kind, *named.get(column, absent))]
            with reading(file):
                db.run(f"INSERT INTO {table} SELECT {', '.join(values) or 'NULL'} FROM {found.sql}")
    except _UnusualSpelling:
        db.run(f"CREATE TABLE as_text ({', '.join(f'{identifier(column)} VARCHAR' for column in present)})")
        for file, (found, named) in cells.items():
            values = [named.get(column, absent)[0] for column in present]
            with reading(file):
                db.run(f"INSERT INTO as_text SELECT {', '.join(values)} FROM {found.sql}")
        origin = str(files[0] if len(files) == 1 else files[0].parent)
        values = [
            sql for column, kind in present.items() for sql in careful(kind, Column(db, "as_text", column, origin))
        ]
        db.run(f"CREATE OR REPLACE TABLE {table} ({definition})")
        db.run(f"INSERT INTO {table} SELECT {', '.join(values)} FROM as_text; DROP TABLE as_text")

    selected = [
        identifier(part) if part in stored else f"CAST(NULL AS {part_type}) AS {identifier(part)}"
        for column, kind in kinds.items()
        for part, part_type in kind.columns(column).items()
    ]
    # DuckDB inserts rows in the order of the file, also when it reads in parallel, so `rowid` counts the file's rows.
    db.run(f"CREATE OR REPLACE VIEW {name} AS SELECT {', '.join(selected)}, rowid + 1 AS source_row FROM {table}")
    return db.value(f"SELECT count(*) FROM {table}")


def _require(file: Path, found: Scan, named: Collection[str], required: Collection[str]) -> None:
    for choices in required:
        if not any(column in named or column in found.columns for column in choices.split("|")):
            header = ", ".join(found.columns)[:300]
            raise InputError(f"{file} has no column {choices.replace('|', ' or ')}. Its header reads: {header}")


class _UnusualSpelling(Exception):
    pass


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Report a file that cannot be read by its name and the cause."""
    try:
        yield
    except (duckdb.InvalidInputException, duckdb.IOException, duckdb.ConversionException, OSError) as error:
        if str(error).endswith(UNUSUAL):
            raise _UnusualSpelling from error
        # DuckDB goes on to quote the line, which is patient data, and to suggest options that are not ours.
        cause = re.sub(r"(?s)Original Line:.*?\n(?=Expected|Invalid|Value with|Maximum)", "", str(error))
        cause = re.split(r"Possible [fF]ix|Possible [sS]olution|\n\n|Original Line", cause)[0]
        cause = " ".join(re.sub(r"^[\w ]+ Error: ", "", cause).split())
        hint = " Save it in UTF-8." if "unicode" in cause.lower() else ""
        raise InputError(f"{file} cannot be read: {cause.rstrip('.')}.{hint}") from error
