"""Any set of tables, read as a mapping describes them. Wide tables, eICU and PhysioNet 2019 are read this way too."""

from pathlib import Path

from ....errors import InputError
from ...etl.labels import LONG_STAY, MORTALITY, READMISSION
from ...extract import Extract
from ...spelling import canonical_column
from .columns import ColumnPlan, plan_columns
from .events import Events
from .language import Mapping, load_mapping
from .locating import locate
from .outputs import create_tables
from .patients import Patients
from .reuse import settle
from .rows import Rows
from .targets import Target

LAYOUT = "any tables, with --mapping. `gloc map` drafts one"


def recognises(source: Path) -> bool:
    """A mapping is never recognised from the source: the user gives it."""
    return False


def read(source: Path, extract: Extract) -> None:
    if (file := extract.db.settings.mapping) is None:
        raise InputError("Format mapping needs --mapping FILE. `gloc map SOURCE --out FILE` drafts one.")
    mapping = load_mapping(file)
    read_mapping(mapping, locate(source, mapping.files()), extract)


def read_mapping(mapping: Mapping, files: dict[str, list[Path]], extract: Extract, settled: bool = False) -> list[Rows]:
    """Read the tables of `mapping` from `files`, which holds them by the names of `Mapping.files`.

    A `settled` mapping is a shipped one or a model's, so its columns are not checked and its tasks may have one class.
    """
    db, read_tables, has_events = extract.db, [], False
    as_read = dict(mapping.tables)
    create_tables(db)
    extract.name, extract.dated = mapping.name, mapping.is_dated
    # Stays and patients come first, since other tables refer to them.
    for name, table in sorted(mapping.tables.items(), key=lambda item: not (item[1].stay or item[1].patient)):
        dictionary = [table.dictionary.table] if table.dictionary else []
        if absent := [wanted for wanted in (table.file or name, *dictionary) if not files[wanted]]:
            if table.optional:
                continue
            raise InputError(f"The mapping names table {absent[0]}, which the source does not have.")
        extract.files_read.update(file for wanted in (table.file or name, *dictionary) for file in files[wanted])
        rows = Rows(db, mapping, name, files[table.file or name])
        if not rows.cells.files:
            extract.rows_read[name] = 0
            continue
        plan = plan_columns(rows)
        events, patients = Events(rows, plan.events), Patients(rows)
        targets = [Target(rows, task, label) for task, label in table.labels.items()]
        extract.rows_read[name] = rows.load()
        patients.add(extract)
        has_events |= bool(patients.milestones or table.sex)
        has_other_use = any([targets, patients.milestones, table.sex, table.stay, table.split, table.patient])
        has_events |= events.add(extract, files[dictionary[0]] if dictionary else [], has_other_use)
        for target in targets:
            target.add(extract, must_vary=not settled)
        if not settled:
            _record(plan, rows, extract)
            as_read[name] = settle(rows, plan, targets)
        if mapping.is_timeless or len(mapping.tables) == 1 and table.time and not table.code and not table.stay:
            db.run(f"INSERT INTO source_rows SELECT DISTINCT subject, known_at FROM {rows.view} WHERE dropped IS NULL")
        read_tables.append(rows)
    if not settled:
        stored = mapping.model_copy(update={"tables": as_read}).model_dump_json(exclude_defaults=True)
        db.connection.execute("INSERT INTO settled_mapping VALUES (?)", [stored])
    if not has_events:
        raise InputError("No table gives an event. A table needs rows, and a column that is an input.")
    if not any(table.stay for table in mapping.tables.values()):
        for task in (MORTALITY, LONG_STAY, READMISSION):
            if task.name not in extract.tasks:
                extract.skipped_tasks[task.name] = "the source has no stays"
    return read_tables


def _record(plan: ColumnPlan, rows: Rows, extract: Extract) -> None:
    """Enter the table's columns in the audit, and note those that `outputs.finish` is to judge."""
    db = extract.db
    extract.columns[rows.name] = plan.read_as
    noted = [(header, code, None) for header, code in plan.unchosen.items()]
    for values in (*noted, *((header, None, reason) for header, reason in plan.suspects.items())):
        db.connection.execute("INSERT INTO unchosen_columns VALUES (?, ?, ?)", values)
    # The check for label leakage knows a column by its code, which is its header without the unit.
    allowed = set(map(canonical_column, db.settings.allow))
    codes = [column.code for header, column in plan.events.items() if canonical_column(header) in allowed]
    db.settings = db.settings.model_copy(update={"allow": [*db.settings.allow, *codes]})
