"""One wide table, described by a few settings. They are turned into a mapping."""

import re
from pathlib import Path

from ...errors import InputError
from ..extract import Extract
from ..io.database import Database
from ..io.files import table_name, without_copies
from ..spelling import COLUMN_NAMES
from .mapping import read_mapping
from .mapping.cells import Cells
from .mapping.language import validate_mapping
from .mapping.locating import table_files
from .mapping.profiles import split_unit
from .mapping.rows import ROW_NUMBER
from .mapping.targets import task_name

LAYOUT = "one table with a column for each variable, with --id-column and --target"


def recognises(source: Path) -> bool:
    """A wide table is never recognised from the source: the user names its columns."""
    return False


def read(source: Path, extract: Extract) -> None:
    db, settings = extract.db, extract.db.settings
    cells = _open(db, source)
    id_column = settings.id_column or next(filter(cells.has, COLUMN_NAMES["subject_id"]), None)
    if id_column is None:
        raise InputError(
            f"Give --id-column, the column of {source} that names the patient, so that no patient is in two splits. "
            f"If there is none, and each row is another patient, give --id-column {ROW_NUMBER}."
        )
    conditions = [cells.parse(target) for target in settings.target]
    columns = [split_unit(condition.column)[0] for condition in conditions]
    labels = {}
    for target, condition, column in zip(settings.target, conditions, columns, strict=True):
        name = task_name(column if columns.count(column) == 1 else f"{column}_{condition.value}")
        if name in labels:
            raise InputError(f"Two targets would both be task {name}. Give one of them, or name them in a mapping.")
        labels[name] = {"target": target, "duration": settings.duration, "horizon": settings.horizon}
    table = {
        "id": id_column,
        "time": settings.time_column,
        "split": settings.split_column,
        "columns": "all",
        "ignore": [name for name in settings.ignore if not re.match(r"\w+/", name)],  # The others are codes.
        "labels": labels,
    }
    mapping = validate_mapping({"tables": {cells.name: table}}, "The settings of the table are wrong:")
    read_mapping(mapping, {cells.name: list(cells.paths)}, extract)


def _open(db: Database, source: Path) -> Cells:
    """The table. Among several, as in a zip with its documentation, it is the one that has the named columns."""
    settings = db.settings
    expected = [settings.id_column, *settings.target, *([] if settings.id_column else COLUMN_NAMES["subject_id"])]
    files = without_copies(table_files(source)) if source.is_dir() else [source]
    if files and all(
        re.match(r"(part|data)[-_.]\d", file.name) for file in files
    ):  # As Spark and DuckDB write a table.
        return Cells(db, source.name, files, expected)
    named = [settings.id_column if settings.id_column != ROW_NUMBER else None, *settings.target]
    tables = [Cells(db, table_name(file) or file.stem, [file], expected) for file in files[:100]]
    if len(tables) > 1:
        tables = [cells for cells in tables if all(map(cells.can_test, filter(None, named)))]
    if len(tables) != 1:
        names = ", ".join(cells.paths[0].name for cells in tables)
        found = f"several tables with the named columns: {names}" if tables else "no table with the named columns"
        raise InputError(f"{source} has {found}. Give one file, or describe the tables with --mapping.")
    if not tables[0].files:
        raise InputError(f"{source} has no rows.")
    return tables[0]
