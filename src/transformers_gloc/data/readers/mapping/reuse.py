"""Reading new rows as a model's own source was read. Guessing again could go another way on a few rows.

A dataset keeps its mapping with every guess settled, and a checkpoint keeps that of the dataset that trained it.
"""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ....errors import InputError
from ...io.database import Database
from ...spelling import canonical_column
from .cells import Cells
from .columns import ColumnPlan
from .language import Mapping, Table, validate_mapping
from .locating import locate, table_files
from .rows import ROW_NUMBER, Rows
from .targets import Target


def settle(rows: Rows, plan: ColumnPlan, targets: Sequence[Target]) -> Table:
    """The table as it was read. It will be published with a model, so a condition that names patients is left out."""
    table, cells = rows.table, rows.cells
    ids = {canonical_column(column) for column in (rows.id, table.patient, table.visit) if column}

    def is_impersonal(condition: str) -> bool:
        return canonical_column(cells.parse(condition).column) not in ids

    settled = {
        "columns": plan.events,
        "all_columns": False,
        "ignore": [header for header in plan.read_as if header not in plan.events],
        "labels": {name: label for target in targets for name, label in target.settled.items()},
        "where": list(filter(is_impersonal, table.where)),
        "split": table.split if table.split and is_impersonal(table.split) else None,
    }
    return table.model_copy(update=settled)


def fit(db: Database, stored: dict[str, Any], source: Path) -> tuple[Mapping, dict[str, list[Path]]] | None:
    """The stored mapping for `source`, and its files. None if `source` does not have the same tables."""
    mapping = validate_mapping(stored, "The model's account of its source is damaged:")
    files = locate(source, mapping.files())
    if len(files) == 1 and not any(files.values()):  # One table may have any name, and lie among others.
        [(name, table)] = list(mapping.tables.items())[:1]
        fitting = [file for file in table_files(source)[:100] if _has_inputs(_open(db, mapping, name, [file]), table)]
        files = dict.fromkeys(files, fitting if len(fitting) == 1 else [])
    opened = {name: _open(db, mapping, name, files[table.file or name]) for name, table in mapping.tables.items()}
    for name, table in mapping.tables.items():
        if not _has_inputs(opened[name], table) if opened[name].files else not (table.optional or opened[name].paths):
            return None
    for name, table in mapping.tables.items():
        if opened[name].files:
            _leave_out_absent(opened[name], table)
            if len(mapping.tables) == 1 and not opened[name].has(table.id or mapping.id or ""):
                table.id = ROW_NUMBER
    return mapping, files


def _inputs(table: Table) -> list[str]:
    return [column for column in (*table.code, *table.columns, table.age, table.sex and table.sex.column) if column]


def _open(db: Database, mapping: Mapping, name: str, files: Sequence[Path]) -> Cells:
    return Cells(db, name, files, [mapping.tables[name].id or mapping.id, *_inputs(mapping.tables[name])])


def _has_inputs(cells: Cells, table: Table) -> bool:
    return 2 * sum(map(cells.has, _inputs(table))) >= len(_inputs(table))


def _leave_out_absent(cells: Cells, table: Table) -> None:
    """New rows need no outcome and no split. An absent input is one that was not measured, unless it was renamed."""
    absent = [column for column in _inputs(table) if not cells.has(column)]
    known = set(map(canonical_column, (*table.columns, *table.ignore)))
    unknown = [header for name, header in cells.headers.items() if name and name not in known]
    if absent and unknown:
        raise InputError(
            f"The table lacks columns that the model reads ({', '.join(absent)[:400]}), and has others that it does "
            f"not know ({', '.join(unknown)[:400]}). Give them the names that they had in training, or drop the others."
        )
    if absent:
        logging.getLogger(__name__).warning("These columns are absent, so count as not measured: %s", ", ".join(absent))
    table.columns = {header: column for header, column in table.columns.items() if cells.has(header)}
    table.age = None if table.age in absent else table.age
    table.sex = None if table.sex and table.sex.column in absent else table.sex
    table.split = table.split if table.split and cells.can_test(table.split) else None
    table.labels = {
        name: label
        for name, label in table.labels.items()
        if cells.can_test(label.target) and (not label.duration or cells.has(label.duration.rpartition(":")[0]))
    }
    table.ignore = []
